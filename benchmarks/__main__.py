"""Every benchmark, each in a process of its own. Run it on an idle machine."""

import argparse
import subprocess
import sys

PARTS = (
    "pgd_step",
    "training",
    "recipe_step",
    "attacks",
    "suites",
    "loading",
    "head",
    "startup",
    "serving",
    "predicting",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
for part in parser.parse_args().only:
    print(f"\n## {part}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{part}"], check=True)
