"""The recipe's class as first released, for subclasses that use its attributes and hooks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchtune_judges.config import Config
from torchtune_judges.data import PromptBatch
from torchtune_judges.judges import judge_stream
from torchtune_judges.losses import build_loss
from torchtune_judges.processes import World
from torchtune_judges.run import Run
from torchtune_judges.training import Pair, PairBatch, Preferences


class OnlineDPORecipe(Run):
    """It is its own run. A subclass may use any newer name, such as `update`, hence `Run.update(self)`."""

    def __init__(self, cfg: Config, world: World) -> None:
        self.loss = build_loss(cfg.loss)
        super().__init__(cfg, world, self.loss.needs_reference)

    def train(self) -> None:
        with Run.saving_on_stop(self):
            self.evaluate_if_due()
            for step, batches in self.loader:
                self.train_step(step, batches)
                Run.save_if_due(self)
                self.evaluate_if_due()

    def train_step(self, step: int, batches: Iterator[PromptBatch]) -> None:
        Run.begin_step(self, step)
        judged, pairs = [], []
        for batch in batches:
            with self.stop.abandonable():
                judged.append(self.prompts_to_preferences(batch, step))
            pairs += judged[-1].pairs
            if self.world.total(len(pairs)) >= self.cfg.sampling.min_pairs:
                break
        update = Run.update(self, pairs, self.loss_step)
        Run.sync_weights(self, step)
        Run.end_step(self, step, judged, update)

    def prompts_to_preferences(self, batch: PromptBatch, step: int) -> Preferences:
        waves = self.clock.each("sample", self.sampler.stream(batch, seed=(self.cfg.seed, step)))
        with self.clock.phase("judge"):
            return Preferences(judge_stream(self.judge, waves, self.cfg.judge_while_sampling))

    def loss_step(self, pairs: Sequence[Pair]) -> dict[str, Tensor]:
        batch, temperature = PairBatch.collate(pairs, self.world.device), self.cfg.sampling.temperature
        with torch.no_grad():
            reference = self.reference(batch.scoring, temperature) if self.reference else None
        policy = self.policy(batch.scoring, temperature)
        losses, margin = self.loss(batch.scored(policy, reference))
        kl = {} if reference is None else {"kl": (policy - reference).sum(dim=1)}
        metrics = {"loss": losses, "margin": margin, "accuracy": margin > 0, **kl}
        return metrics | {"sampler_gap": batch.sampler_gap(policy)}
