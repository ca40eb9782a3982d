"""Means and intervals."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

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


def t_interval(values: Sequence[float], pseudo: Sequence[float] = ()) -> tuple[float | None, float | None]:
    """Student's 95% interval for the mean. The `pseudo` values count towards the spread alone."""
    if len(values) < 2:
        return None, None
    spread = _t_95(len(values) - 1) * stdev([*values, *pseudo]) / math.sqrt(len(values))
    return fmean(values) - spread, fmean(values) + spread


def _t_95(freedom: int) -> float:
    """Past the first two, Cornish and Fisher's series is within 1%."""
    if freedom <= 2:
        return (12.706, 4.303)[freedom - 1]
    z = Z_95
    terms = [
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    ]
    return z + sum(term / freedom**power for power, term in enumerate(terms, start=1))


def pass_at(k: int, passes: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, include one that passes."""
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)
