"""A Bradley-Terry reward model from labelled pairs, on a decoder or an encoder.

Its `final/` is a sequence classifier with one output, for `get_model_reward` or transformers.
A fork changes `loss_step`, as docs/forking.md shows.

    tune run --nproc_per_node 8 torchtune_judges/recipes/reward_model --config my.yaml
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from torchtune_judges.config import RewardModelConfig
from torchtune_judges.processes import World, launch
from torchtune_judges.run import RewardModelRun
from torchtune_judges.training import RewardBatch, RewardPair, accuracy


class Recipe:
    def __init__(self, cfg: RewardModelConfig, world: World) -> None:
        self.cfg = cfg
        self.run = RewardModelRun(cfg, world)
        self.run.start(self.loss_step)  # scores the held-out rows with the starting model, then resumes

    def train(self) -> None:
        with self.run.saving_on_stop():
            self.run.evaluate_if_due()  # makes up for an evaluation that a stop cut short
            for step, pairs in self.run.steps():
                update = self.run.update(pairs, self.loss_step)  # one optimizer step, in micro-batches
                self.run.end_step(step, update)  # logs the step, which a checkpoint may now hold
                self.run.save_if_due()
                self.run.evaluate_if_due()

    def loss_step(self, pairs: Sequence[RewardPair]) -> dict[str, Tensor]:
        """Returns each pair's `loss`, and other values to log. An evaluation reports the same ones."""
        batch = RewardBatch.collate(pairs, self.run.world.device)
        chosen, rejected = self.run.policy(batch.inputs).chunk(2)
        margin = chosen - rejected
        losses = -F.logsigmoid(margin - batch.margins)
        # The loss sees only differences, so without this term the scores may drift far from 0.
        losses = losses + self.cfg.center_rewards_coefficient * (chosen + rejected) ** 2
        return {"loss": losses, "margin": margin, "accuracy": accuracy(margin)}


def main(cfg: RewardModelConfig, world: World) -> None:
    recipe = Recipe(cfg, world)
    recipe.train()
    recipe.run.finish()


if __name__ == "__main__":
    launch(main, RewardModelConfig)
