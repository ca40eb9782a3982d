"""Rejection-sampling finetuning, forked from the online DPO recipe. Diff the two to see the whole change.

Each step samples completions from the policy, has a judge compare them, and trains on the result at once.
A fork changes `prompts_to_preferences`, `examples` or `loss_step`, as docs/forking.md shows.

    tune run examples/rejection_sampling.py --config examples/rejection_sampling.yaml
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from torchtune_judges.config import Block, OnlineConfig
from torchtune_judges.data import PromptBatch
from torchtune_judges.judges import judge_stream
from torchtune_judges.processes import World, launch
from torchtune_judges.run import Run
from torchtune_judges.training import Preferences, Weighted, WeightedBatch


class Config(OnlineConfig):
    judge: Block  # required


class Recipe:
    def __init__(self, cfg: Config, world: World) -> None:
        self.cfg = cfg
        self.run = Run(cfg, world, needs_reference=False)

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
        """What to train on: each prompt's best completion, if the judge named a winner."""
        return [Weighted(pair.prompt_ids, pair.chosen) for pair in preferences.pairs]

    def loss_step(self, examples: Sequence[Weighted]) -> dict[str, Tensor]:
        """Returns a micro-batch's `loss`, and other values to log. Each is averaged over all examples."""
        batch = WeightedBatch.collate(examples, self.run.world.device)
        temperature = self.cfg.sampling.temperature
        policy = self.run.policy(batch.scoring, temperature)
        metrics = {"loss": batch.mean_per_row(-policy)}
        return metrics | {"sampler_gap": batch.sampler_gap(policy)}


def main(cfg: Config, world: World) -> None:
    recipe = Recipe(cfg, world)
    recipe.train()
    recipe.run.finish()


if __name__ == "__main__":
    launch(main, Config)
