"""A linear Bradley-Terry model with a Laplace posterior, and the comparisons that would teach it most."""

from dataclasses import dataclass

import numpy as np

from torchtune_judges.judges.logistic import fit_logistic, sigmoid

# Of the prior on each weight. Two unrelated answers lie about 1 apart, and so differ by about 3 logits.
PRIOR_PRECISION = 0.1
ANSWER_VARIANCE = 4.0  # 1 / (p (1 - p)) for an even pair
DECIMALS = 9  # so that equally useful comparisons come in the same order on any machine


@dataclass(frozen=True)
class Posterior:
    """A `gap` is one completion's features minus another's."""

    weights: np.ndarray
    covariance: np.ndarray

    @classmethod
    def fit(cls, gaps: np.ndarray, first_wins: np.ndarray) -> "Posterior":
        """Takes `gaps` [comparisons, features], and for each the probability that the first is better."""
        return cls(*fit_logistic(gaps, first_wins, PRIOR_PRECISION))

    def probability(self, gap: np.ndarray) -> float:
        """Returns the chance that the teacher prefers the first, averaged over the posterior."""
        variance = gap @ self.covariance @ gap
        return float(sigmoid(gap @ self.weights / np.sqrt(1 + np.pi * variance / 8)))

    def least_sure(self, gaps: np.ndarray, count: int) -> list[int]:
        """Picks the gaps whose answers would remove the most variance from the scores of all `gaps`.

        The largest variance alone would pick oddities, which say little of other pairs. Each pick is made as
        if the earlier ones had been answered.
        """
        spread, moments = gaps @ self.covariance, gaps.T @ gaps
        picks: list[int] = []
        for _ in range(min(count, len(gaps))):
            variances = (spread * gaps).sum(axis=1) + ANSWER_VARIANCE
            gains = ((spread @ moments * spread).sum(axis=1) / variances).round(DECIMALS)
            gains[picks] = -1
            picks.append(pick := int(gains.argmax()))
            spread = spread - np.outer(gaps @ spread[pick], spread[pick]) / variances[pick]
        return picks
