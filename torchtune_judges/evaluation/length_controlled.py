"""Estimates the win rate that a model would have if its answers were as long as the baseline's.

A logistic regression explains each verdict by the two lengths, and is read where they are equal (after arXiv
2404.04475). How a judge weighs length is unknown, so there are three terms in the difference, and waves over
all lengths for a judge that likes a certain one. One term is the bare sign, which a model that is always the
longer cannot be told apart from. So without overlap, the interval widens to nearly all rates.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchtune_judges.evaluation.intervals import Z_95
from torchtune_judges.judges.logistic import fit_logistic, sigmoid

# The priors' standard deviations in log-odds: for the model's own lead, then for each length term. Length has
# the wider prior, so a gain that either could explain goes mostly to length.
PRIOR = np.array([2.0, 4.0, 4.0, 6.0, 1.5, 1.5, 1.0, 1.0])
WAVES = np.pi * np.arange(1, 5)


class Outcome(NamedTuple):
    share: float  # of the win, for the new answer
    length: int
    baseline_length: int
    is_identical: bool


def length_controlled_win_rate(
    prompts: Sequence[Sequence[Outcome]], z: float = Z_95
) -> tuple[float | None, float, float]:
    """Returns the rate and its interval. A prompt's outcomes together count as one observation."""
    outcomes = [outcome for own in prompts for outcome in own]
    if not outcomes:
        return None, 0.0, 1.0
    num_prompts = sum(map(bool, prompts))
    # Identical answers tie whatever the model is worth. Left in, they would pin the fit to 50% at zero.
    differing = [outcome for outcome in outcomes if not outcome.is_identical]
    rate, low, high = _at_equal_length(differing, len(outcomes) / num_prompts, z)
    share = len(differing) / len(outcomes)
    padded = (share * num_prompts + 2) / (num_prompts + 4)
    share_margin = z * math.sqrt(padded * (1 - padded) / num_prompts) * max(abs(rate - 0.5), 0.5 - share)
    mixed = 0.5 + share * (rate - 0.5)
    below, above = (math.hypot(share * gap, share_margin) for gap in (rate - low, high - rate))
    return mixed, max(0.0, mixed - below), min(1.0, mixed + above)


def _at_equal_length(outcomes: Sequence[Outcome], per_prompt: float, z: float) -> list[float]:
    lengths = np.array([[one.length, one.baseline_length] for one in outcomes], dtype=float).reshape(-1, 2)
    gaps, everyone = lengths[:, 0] - lengths[:, 1], np.unique(lengths)
    gaps /= math.sqrt(gaps @ gaps / max(1, len(gaps))) or 1
    waves = np.cos(np.searchsorted(everyone, lengths)[..., None] / max(1, len(everyone)) * WAVES)
    terms = [np.ones_like(gaps), np.sign(gaps), np.tanh(2 * gaps), gaps, waves[:, 0] - waves[:, 1]]
    features = np.column_stack(terms) * PRIOR
    weights, covariance = fit_logistic(features, np.array([one.share for one in outcomes]), per_prompt)
    margin = z * math.sqrt(per_prompt * covariance[0, 0])
    return sigmoid(PRIOR[0] * (weights[0] + np.array([0, -margin, margin]))).tolist()
