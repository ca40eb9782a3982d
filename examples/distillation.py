"""On-policy distillation (arXiv 2306.13649), forked from the online DPO recipe. It needs no judge.

Each step samples completions from the policy, and moves each token's probability towards a teacher model's.
Diff this against the recipe to see the whole change.

    tune run examples/distillation.py --config examples/distillation.yaml
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptBatch
from torchtune_judges.judges import judge_stream
from torchtune_judges.processes import World, launch
from torchtune_judges.run import Run
from torchtune_judges.training import Preferences, Weighted, WeightedBatch


class Config(OnlineConfig):
    teacher: str  # a hub id or a folder, with the tokenizer of `pretrained`


class Recipe:
    def __init__(self, cfg: Config, world: World) -> None:
        self.cfg = cfg
        self.run = Run(cfg, world, needs_reference=False, teacher=cfg.teacher)

    def train(self) -> None:
        with self.run.saving_on_stop():
            self.run.evaluate_if_due()  # makes up for an evaluation that a stop cut short
            for step, batches in self.run.loader:
                self.train_step(step, batches)
                self.run.save_if_due()
                self.run.evaluate_if_due()

    def train_step(self, step: int, batches: Iterator[PromptBatch]) -> None:
        """Every rank runs this on its own prompts. The update and the weight sync are collective."""
        self.run.begin_step(step)  # waits until the sampler holds its weights
        judged, examples = [], []
        for batch in batches:  # just one, unless `sampling.min_pairs` asks for more examples
            with self.run.interruptible():  # a stop signal may cut this short
                # Calls the method. With `sampling.steps_ahead`, it calls it for a later step instead, and
                # returns the result of the earlier call for this one.
                preferences = self.run.prefetched(self.prompts_to_preferences, batch, step)
                examples += self.examples(preferences)
            judged.append(preferences)
            if self.run.world.total(len(examples)) >= self.cfg.sampling.min_pairs:
                break
        update = self.run.update(examples, self.loss_step)  # one optimizer step, in micro-batches
        self.run.sync_weights(step)  # from the policy to the sampler
        self.run.end_step(step, judged, update)  # logs the step, which a checkpoint may now hold

    def prompts_to_preferences(self, batch: PromptBatch, step: int) -> Preferences:
        """Samples each prompt's completions, and returns their verdicts in the order of the data's rows."""
        # A lazy stream of groups of rollouts, so that judging can overlap sampling. The clock only times it.
        rollouts = self.run.clock.each("sample", self.run.sampler.stream(batch, seed=(self.cfg.seed, step)))
        with self.run.clock.phase("judge"):
            return Preferences(judge_stream(self.run.judge, rollouts, self.cfg.judge_while_sampling))

    def examples(self, preferences: Preferences) -> list[Weighted]:
        """What to train on: every completion. Without a judge, none has a verdict."""
        return preferences.samples

    def loss_step(self, examples: Sequence[Weighted]) -> dict[str, Tensor]:
        """Returns a micro-batch's `loss`, and other values to log. Each is averaged over all examples."""
        batch = WeightedBatch.collate(examples, self.run.world.device)
        temperature = self.cfg.sampling.temperature
        with torch.no_grad():
            teacher = self.run.teacher(batch.scoring, temperature)
        policy = self.run.policy(batch.scoring, temperature)
        # On the policy's own tokens, half this square has the gradient of each position's reverse KL.
        metrics = {"loss": batch.mean_per_row((policy - teacher) ** 2 / 2)}
        metrics["kl_to_teacher"] = batch.mean_per_row(policy - teacher)
        return metrics | {"sampler_gap": batch.sampler_gap(policy)}


def main(cfg: Config, world: World) -> None:
    recipe = Recipe(cfg, world)
    recipe.train()
    recipe.run.finish()


if __name__ == "__main__":
    launch(main, Config)
