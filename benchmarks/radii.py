"""What `radii=True` costs, and how its curves compare with whole evaluations at other values of ε.

python -m benchmarks.radii --model=trades_mnist.keras --dataset=mnist --examples=1000
"""

import argparse

from tabulate import tabulate

import roboc_keras as rk
from benchmarks import subject
from roboc_keras.balls import named
from roboc_keras.evaluation import summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subject.add_flags(parser, "fashion_mnist", 1000)
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--epsilon", type=float, default=0.3)
    parser.add_argument("--factors", type=float, nargs="*", default=[0.5, 1.2], help="of ε, to check at")
    flags = parser.parse_args()
    examples, clock = subject.examples(flags), subject.fair_clock(flags)

    def timed(factor: float, radii: bool = False) -> tuple[rk.Report, float]:
        classifier, started = subject.classifier(flags), clock()
        ball = named(flags.norm, factor * flags.epsilon)
        return rk.evaluate(classifier, *examples, ball, seed=flags.seed, radii=radii), clock() - started

    (plain, seconds), (with_radii, longer) = timed(1), timed(1, radii=True)
    print(f"{seconds:.1f} s without radii, and {longer:.1f} s with them: {longer / seconds:.1f} times.\n")
    rows = []
    for report in sorted([plain, *(timed(factor)[0] for factor in flags.factors)], key=lambda r: r.epsilon):
        (point,) = summary.radius_curve(with_radii, [report.epsilon])
        shares = (
            getattr(source, f"{name}_accuracy")
            for name in ("robust", "certified")
            for source in (point, report)
        )
        rows.append([summary.epsilon_text(report.epsilon), *map(summary.percent, shares)])
    header = ["ε", "Robust, by radii", "By an evaluation", "Certified, by radii", "By an evaluation"]
    print(tabulate(rows, header, "github"))


if __name__ == "__main__":
    main()
