"""95% intervals for the population that the examples were drawn from."""

import math
import statistics

_Z = statistics.NormalDist().inv_cdf(0.975)


def interval(accuracy: float, examples: int) -> tuple[float, float]:
    """Wilson's interval for an accuracy."""
    from scipy import stats

    low, high = stats.binomtest(round(accuracy * examples), examples).proportion_ci(method="wilson")
    return float(low), float(high)


def paired_interval(wins: int, losses: int, examples: int) -> tuple[float, float]:
    """Bonett and Price's (2012) interval for the difference of two accuracies on the same examples.

    `wins` and `losses` count the examples that only the first model gets right, and only the second.
    """
    won, lost = (wins + 1) / (examples + 2), (losses + 1) / (examples + 2)
    half_width = _Z * math.sqrt((won + lost - (won - lost) ** 2) / (examples + 2))
    return max(won - lost - half_width, -1.0), min(won - lost + half_width, 1.0)
