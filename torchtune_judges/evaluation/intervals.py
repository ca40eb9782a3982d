"""95% confidence intervals for a mean."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

Z_95 = 1.959964


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Returns a 95% interval for the mean of scores from 0 to 1. It is conservative for fractional ones."""
    if not scores:
        return 0.0, 1.0
    rate, weight = fmean(scores), Z_95**2 / len(scores)
    spread = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return max(0.0, (rate + weight / 2 - spread) / (1 + weight)), min(
        1.0, (rate + weight / 2 + spread) / (1 + weight)
    )


def t_interval(values: Sequence[float], pseudo: Sequence[float] = ()) -> tuple[float | None, float | None]:
    """Returns Student's 95% interval for the mean. The `pseudo` values count only towards the spread."""
    if len(values) < 2:
        return None, None
    spread = _t_95(len(values) - 1) * stdev([*values, *pseudo]) / math.sqrt(len(values))
    return fmean(values) - spread, fmean(values) + spread


def _t_95(freedom: int) -> float:
    """Returns the t value of a 95% interval. Above 2 degrees of freedom, Cornish-Fisher is within 1%."""
    if freedom <= 2:
        return (12.706, 4.303)[freedom - 1]
    z = Z_95
    terms = [
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    ]
    return z + sum(term / freedom**power for power, term in enumerate(terms, start=1))
