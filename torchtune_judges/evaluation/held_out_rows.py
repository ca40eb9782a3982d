"""Evaluates a model on the stored rows of the held-out prompts, with the recipe's own loss."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torchtune_judges.evaluation.metrics import Metrics, compared
from torchtune_judges.training.learner import Learner, LossStep

RATES = ("accuracy",)


class HeldOutRows:
    """Every rank must call each method. Create it while the policy is the starting model."""

    def __init__(
        self, examples: Sequence[Any], sizes: Sequence[int], learner: Learner, loss_step: LossStep[Any]
    ) -> None:
        """`examples` are this rank's share of all prompts' rows, and `sizes` counts each prompt's rows."""
        self.examples = examples
        self.sizes = sizes
        self.learner = learner
        self.loss_step = loss_step
        self.start = self._by_prompt()

    def evaluate(self) -> Metrics:
        metrics: Metrics = {}
        for name, values in self._by_prompt().items():
            metrics |= compared(name, values, self.start[name], is_rate=name in RATES)
        return metrics

    def _by_prompt(self) -> Mapping[str, list[float]]:
        """A prompt's rows are alike, so they count as one observation."""
        world = self.learner.world
        parts = world.gather(self.learner.measure(self.examples, self.loss_step))
        means = {}
        for name in parts[0]:
            rows = (parts[n % world.size][name][n // world.size] for n in range(sum(self.sizes)))
            means[name] = [fmean([next(rows) for _ in range(size)]) for size in self.sizes]
        return means
