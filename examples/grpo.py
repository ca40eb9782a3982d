"""GRPO (arXiv 2402.03300), forked from the online DPO recipe. Diff the two files to see the whole change.

Each step samples completions from the policy, has a judge compare them, and trains on the result at once.
To fork it, change `examples` (what to train on) and `loss_step` (how). docs/forking.md shows how.

    tune run examples/grpo.py --config examples/grpo.yaml
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchtune_judges.config import OnlineConfig, setting
from torchtune_judges.data import PromptBatch
from torchtune_judges.judges import judge_stream
from torchtune_judges.processes import World, launch
from torchtune_judges.run import Run
from torchtune_judges.training import Preferences, Weighted, WeightedBatch


class Config(OnlineConfig):
    clip: float = setting(0.2, above=0)
    kl_weight: float = setting(0.0, at_least=0)


class Recipe:
    def __init__(self, cfg: Config, world: World) -> None:
        self.cfg = cfg
        self.run = Run(cfg, world, needs_reference=cfg.kl_weight > 0)

    def train(self) -> None:
        with self.run.saving_on_stop():
            self.run.evaluate_if_due()  # makes up for an evaluation that a stop cut short
            for step, batches in self.run.loader:
                self.train_step(step, batches)
                self.run.save_if_due()
                self.run.evaluate_if_due()

    def train_step(self, step: int, batches: Iterator[PromptBatch]) -> None:
        self.run.begin_step(step)
        judged, examples = [], []
        for batch in batches:  # just one, unless `sampling.min_pairs` asks for more examples
            with self.run.interruptible():
                preferences = self.run.prefetched(self.prompts_to_preferences, batch, step)
                examples += self.examples(preferences)
            judged.append(preferences)
            if self.run.world.total(len(examples)) >= self.cfg.sampling.min_pairs:
                break
        update = self.run.update(examples, self.loss_step)
        self.run.sync_weights(step)
        self.run.end_step(step, judged, update)

    def prompts_to_preferences(self, batch: PromptBatch, step: int) -> Preferences:
        """Samples completions for prompts that torchtune's `padded_collate` has batched, and judges them."""
        rollouts = self.run.clock.each("sample", self.run.sampler.stream(batch, seed=(self.cfg.seed, step)))
        with self.run.clock.phase("judge"):
            return Preferences(judge_stream(self.run.judge, rollouts, self.cfg.judge_while_sampling))

    def examples(self, preferences: Preferences) -> list[Weighted]:
        """What to train on: each completion, weighted by its score's distance from its prompt's mean."""
        return [example for group in preferences.scored_groups for example in group.standardized()]

    def loss_step(self, examples: Sequence[Weighted]) -> dict[str, Tensor]:
        """The loss of a micro-batch, and other values to log. Each is averaged over the step's examples."""
        batch = WeightedBatch.collate(examples, self.run.world.device)
        temperature = self.cfg.sampling.temperature
        with torch.no_grad():
            reference = self.run.reference(batch.scoring, temperature) if self.run.reference else None
        policy = self.run.policy(batch.scoring, temperature)
        ratio, advantage = (policy - batch.sampler_logprobs).exp(), batch.weights
        clipped = ratio.clamp(1 - self.cfg.clip, 1 + self.cfg.clip)
        losses = -torch.minimum(ratio * advantage, clipped * advantage)
        if reference is not None:
            losses = losses + self.cfg.kl_weight * ((reference - policy).exp() - (reference - policy) - 1)
        metrics = {"loss": batch.mean_per_row(losses)}
        return metrics | {"sampler_gap": batch.sampler_gap(policy)}


def main(cfg: Config, world: World) -> None:
    recipe = Recipe(cfg, world)
    recipe.train()
    recipe.run.finish()


if __name__ == "__main__":
    launch(main, Config)
