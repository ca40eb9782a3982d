"""A linear Bradley-Terry model with a Laplace posterior, and the comparisons that would teach it most."""

from dataclasses import dataclass

import numpy as np

from torchtune_judges.judges.logistic import fit_logistic, sigmoid

# Of the prior on each weight. An embedding has length 1, so two unrelated answers differ by about 4 logits.
PRIOR_PRECISION = 0.1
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
        """Picks the gaps whose scores are least certain, each as if the earlier picks had been answered."""
        chance = sigmoid(gaps @ self.weights)
        spread = gaps @ self.covariance
        picks: list[int] = []
        for _ in range(min(count, len(gaps))):
            variances = (spread * gaps).sum(axis=1).round(DECIMALS)
            variances[picks] = -1
            picks.append(pick := int(variances.argmax()))
            information = chance[pick] * (1 - chance[pick])
            shrink = information / (1 + information * variances[pick])
            spread = spread - shrink * np.outer(gaps @ spread[pick], spread[pick])
        return picks
