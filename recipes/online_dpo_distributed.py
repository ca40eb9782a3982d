"""Online DPO: a full finetune on one process or many.

Each step samples two completions per prompt from the policy, lets a judge choose, and trains on those pairs.
To fork it, change `prompts_to_preferences` (what to train on) or `loss_step` (how), and add any keys of your
own in a subclass of `Config`.

    tune run --nproc_per_node 8 torchtune_judges/recipes/online_dpo_distributed --config my.yaml
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtune_judges.components import build
from torchtune_judges.config import Config
from torchtune_judges.data import Position, PromptBatch, PromptLoader, split_prompts
from torchtune_judges.judges import PreferFinished, build_judge, judge_stream, required_columns
from torchtune_judges.launch import launch
from torchtune_judges.models import open_model
from torchtune_judges.reporting.evaluation import Evaluator, describe_change
from torchtune_judges.reporting.reporter import Reporter
from torchtune_judges.reporting.run_folder import RunFolder
from torchtune_judges.reporting.timing import Stopwatch
from torchtune_judges.sampling import Sampler
from torchtune_judges.training import (
    Learner,
    Pair,
    PairBatch,
    Preferences,
    device_capacity,
    export_model,
    load_policy,
    load_reference,
    plan_memory,
)
from torchtune_judges.world import World


class OnlineDPORecipe:
    def __init__(self, cfg: Config, world: World) -> None:
        self.cfg = cfg
        self.world = world
        self.clock = Stopwatch(world.device)

        # Whatever can be refused comes first, so that a mistake costs seconds.
        self.folder = RunFolder(cfg.output_dir)
        if not cfg.overwrite:
            self.folder.check_unused()
        self.source = open_model(cfg)
        self.loss = build(cfg.loss, "loss")
        self.judge = build_judge(cfg.judge, rank=world.rank)
        if cfg.prefer_finished:
            self.judge = PreferFinished(self.judge)
        dataset = build(
            cfg.dataset, "dataset", self.source.tokenizer, required_columns=required_columns(self.judge)
        )
        arch = self.source.arch
        split = split_prompts(
            dataset, cfg.eval.num_prompts, cfg.seed, arch.context, cfg.sampling.max_new_tokens
        )
        self.loader = PromptLoader(split, cfg, world.rank, world.size, Position())
        plan = plan_memory(arch, cfg, world, split.longest_prompt, device_capacity(world.device))
        self.sampler = Sampler(
            arch,
            self.source.tokenizer,
            cfg.sampling,
            world.device,
            world.dtype,
            max_rows=plan.sampler_rows,
            keep_cache=plan.keep_cache,
            compile=cfg.compile,
        )

        self.policy = load_policy(self.source, cfg, world)
        self.reference = load_reference(self.source, cfg, world)
        self.learner = Learner(self.policy, cfg, world, self.loader.last_step, plan.micro_batch_tokens)
        self.sampler.load_weights(self.policy)

        world.gather(None)
        if world.is_main:
            self.folder.clear()
        self.evaluator = Evaluator(split.held_out, self.sampler, self.judge, self.folder, world, cfg.seed)
        if cfg.eval.num_prompts:
            self.evaluator.sample_start()
        self.reporter = Reporter(self.folder, cfg, world, 0, self.loader.last_step)

    def train(self) -> None:
        for position, batch in self.loader:
            step = position.step
            self.clock.restart()
            preferences = self.prompts_to_preferences(batch, step)
            with self.clock.phase("train"):
                update = self.learner.update(preferences.pairs, self.loss_step)
            with self.clock.phase("sync"):
                self.sampler.load_weights(self.policy)

            metrics: dict[str, float | None] = {**update.metrics, **self.clock.read()}
            if self.evaluates_at(step):
                metrics |= self.evaluator.evaluate(step)
            self.reporter.log_step(step, preferences.judgements, batch.num_dropped, metrics)

    def prompts_to_preferences(self, batch: PromptBatch, step: int) -> Preferences:
        """Samples each prompt's completions, and has the judge choose. It makes no collective call."""
        waves = self.clock.each("sample", self.sampler.stream(batch, seed=(self.cfg.seed, step)))
        with self.clock.phase("judge"):
            return Preferences(judge_stream(self.judge, waves, self.cfg.judge_while_sampling))

    def loss_step(self, pairs: Sequence[Pair]) -> dict[str, Tensor]:
        """The loss of a micro-batch, and other values to log. Each is averaged over the step's pairs."""
        batch = PairBatch.collate(pairs, self.world.device)
        temperature = self.cfg.sampling.temperature
        with torch.no_grad():
            reference = self.reference(batch.scoring, temperature).sum(dim=1)
        token_logprobs = self.policy(batch.scoring, temperature)
        policy = token_logprobs.sum(dim=1)
        losses, chosen_rewards, rejected_rewards = self.loss(*policy.chunk(2), *reference.chunk(2))
        return {
            "loss": losses,
            "kl": policy - reference,
            "margin": chosen_rewards - rejected_rewards,
            "accuracy": chosen_rewards > rejected_rewards,
            "sampler_gap": batch.sampler_gap(token_logprobs),
        }

    def evaluates_at(self, step: int) -> bool:
        every = self.cfg.eval.every_n_steps
        return self.cfg.eval.num_prompts > 0 and (
            step == self.loader.last_step or bool(every and step % every == 0)
        )

    def finish(self) -> None:
        self.reporter.close()
        export_model(self.policy, self.source, self.folder.final, self.world)
        if self.world.is_main:
            if self.cfg.eval.num_prompts:
                print(f"\n{describe_change(self.folder)}\n")
            print(f"The trained model is in {self.folder.final}")


def main(cfg: Config, world: World) -> None:
    recipe = OnlineDPORecipe(cfg, world)
    recipe.train()
    recipe.finish()


if __name__ == "__main__":
    launch(main, Config)
