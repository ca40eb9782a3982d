"""Finetuning on stored rows: supervised on demonstrations, or with a preference loss on pairs.

The config's `dataset` decides which. Nothing is sampled, unless the config names a judge to evaluate with.
A fork changes `loss_step`, as docs/forking.md shows.

    tune run --nproc_per_node 8 torchtune_judges/recipes/offline --config my.yaml
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtune_judges.config import OfflineConfig
from torchtune_judges.losses import build_loss
from torchtune_judges.processes import World, launch
from torchtune_judges.run import OfflineRun
from torchtune_judges.training import StoredBatch, StoredExample, accuracy


class Recipe:
    def __init__(self, cfg: OfflineConfig, world: World) -> None:
        self.cfg = cfg
        self.loss = build_loss(cfg.loss)
        self.run = OfflineRun(cfg, world, needs_reference=self.loss.needs_reference)
        self.run.start(self.loss_step)  # scores the held-out rows with the starting model, then resumes

    def train(self) -> None:
        with self.run.saving_on_stop():
            self.run.evaluate_if_due()  # makes up for an evaluation that a stop cut short
            for step, examples in self.run.steps():
                update = self.run.update(examples, self.loss_step)  # one optimizer step, in micro-batches
                self.run.end_step(step, update)  # logs the step, which a checkpoint may now hold
                self.run.save_if_due()
                self.run.evaluate_if_due()

    def loss_step(self, examples: Sequence[StoredExample]) -> dict[str, Tensor]:
        """Returns each example's `loss`, and other values to log. An evaluation reports the same ones."""
        batch = StoredBatch.collate(examples, self.run.world.device)
        # Each model returns the log-probs of the assistant's tokens: [rows, longest answer].
        if not self.run.has_pairs:
            return {"loss": batch.token_losses(self.run.policy(batch.scoring))}
        with torch.no_grad():
            reference = self.run.reference(batch.scoring) if self.run.reference else None
        losses, margin = self.loss(batch.scored(self.run.policy(batch.scoring), reference))
        return {"loss": losses, "margin": margin, "accuracy": accuracy(margin)}


def main(cfg: OfflineConfig, world: World) -> None:
    recipe = Recipe(cfg, world)
    recipe.train()
    recipe.run.finish()


if __name__ == "__main__":
    launch(main, OfflineConfig)
