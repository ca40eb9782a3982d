"""Means and intervals."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

Z_95 = 1.959964


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are not None, if there are any."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def wilson_interval(scores: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of scores from 0 to 1. Scores in between make it wider than it need be."""
    if not scores:
        return 0.0, 1.0
    rate, weight = fmean(scores), Z_95**2 / len(scores)
    spread = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return max(0.0, (rate + weight / 2 - spread) / (1 + weight)), min(
        1.0, (rate + weight / 2 + spread) / (1 + weight)
    )
