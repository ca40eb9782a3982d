"""Copies the policy's weights to the sampler and to a moving reference, each on its own schedule."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import Tensor

from torchtune_judges.config.schema import StepKeys, is_due
from torchtune_judges.models import LanguageModel
from torchtune_judges.sampling.base import BaseSampler

Weights = dict[str, Tensor]


class WeightSync:
    """Syncs the sampler and the reference. Every rank must call each method, since a sync gathers shards."""

    def __init__(
        self,
        cfg: StepKeys,
        policy: LanguageModel,
        reference: LanguageModel | None,
        sampler: BaseSampler | None,
    ) -> None:
        self.cfg = cfg
        self.policy = policy
        self.reference = reference
        self.sampler = sampler
        self._reference_moved = False
        self._lagging: Weights | None = None  # a sharded copy of what a lagging sampler holds
        self._sync_sampler()

    def after_step(self, step: int) -> None:
        if is_due(step, self.cfg.sampling.sync_every_n_steps):
            self._sync_sampler()
        if self.reference is not None and is_due(step, self.cfg.reference.sync_every_n_steps):
            targets = self.policy.state_dict()
            for name, weight in self.reference.state_dict().items():
                weight.lerp_(targets[name], self.cfg.reference.mix)
            self._reference_moved = True

    def _sync_sampler(self) -> None:
        if self.sampler is None:
            return
        if self.cfg.sampling.sync_every_n_steps != 1:
            dtype = self.sampler.dtype
            self._lagging = {name: w.to(dtype, copy=True) for name, w in self.policy.state_dict().items()}
        self.sampler.load_weights(self.policy)

    @contextmanager
    def newest_weights(self) -> Iterator[None]:
        """Gives a lagging sampler the policy's current weights within this block."""
        if self.sampler and self._lagging is not None:
            self.sampler.load_weights(self.policy)
        yield
        if self.sampler and self._lagging is not None:
            self.sampler.load_weights(self._lagging)

    def state_dict(self) -> dict[str, Weights]:
        """Returns the weights that cannot be recovered from the policy or the pretrained model."""
        state = {} if self._lagging is None else {"sampler": self._lagging}
        if self.reference is not None and self._reference_moved:
            state["reference"] = self.reference.state_dict()
        return state

    @contextmanager
    def restoring(self, stored: Collection[str]) -> Iterator[dict[str, Weights]]:
        """Yields the tensors, other than the policy's, to load from a checkpoint with the groups `stored`."""
        self._reference_moved = "reference" in stored
        state = {group: weights for group, weights in self.state_dict().items() if group in stored}
        yield state
        if self.sampler and "sampler" in state:
            self.sampler.load_weights(state["sampler"])
        else:
            self._sync_sampler()


def sampler_lag(step: int, steps_ahead: int, sync_every: int | None) -> int:
    """Returns how many steps older the weights that sampled this step are than those that train on it."""
    begun_after = max(0, step - 1 - steps_ahead)
    return step - 1 - (0 if sync_every is None else begun_after // sync_every * sync_every)
