"""GRPO (arXiv 2402.03300), forked from the online DPO recipe. Diff the two files to see the whole change.

Each step samples completions from the policy, has them scored, and trains on the advantages.
To fork it, change `prompts_to_preferences` (what to train on) or `loss_step` (how), and add any keys of your
own in a subclass of `Config`.

    tune run examples/grpo.py --config examples/grpo.yaml
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean, stdev

import torch
from torch import Tensor

from torchtune_judges.components import build
from torchtune_judges.config import Config, setting
from torchtune_judges.data import PromptBatch, PromptLoader, split_prompts
from torchtune_judges.errors import InputError
from torchtune_judges.judges import Judgement, PreferFinished, build_judge, judge_stream, required_columns
from torchtune_judges.models import open_model
from torchtune_judges.processes import StopSignal, World, launch
from torchtune_judges.records import Completion
from torchtune_judges.reporting.evaluation import Evaluator, sample_held_out
from torchtune_judges.reporting.reporter import Reporter
from torchtune_judges.reporting.run_folder import RunFolder
from torchtune_judges.sampling import Sampler
from torchtune_judges.timing import Stopwatch
from torchtune_judges.training import (
    CompletionBatch,
    Followers,
    Learner,
    Preferences,
    Progress,
    check_components,
    choose_kernels,
    export_model,
    is_due,
    load_policy,
    load_reference,
    plan_memory,
)


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(Config):
    clip: float = setting(0.2, above=0)
    kl_weight: float = setting(0.0, at_least=0)


@dataclass(frozen=True)
class Example:
    prompt_ids: Sequence[int]
    completion: Completion
    advantage: float

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.completion.token_ids)


def with_advantages(preferences: Preferences) -> Iterator[Example]:
    """Each completion's score, standardized within its prompt. A prompt whose scores tie teaches nothing."""
    for judgement in (j for j in preferences.judgements if j.verdict.outcome == "pair"):
        rollout, scores = judgement.rollout, judgement.verdict.scores
        if scores is None or None in scores:
            raise InputError(
                "judge: GRPO needs one that scores each completion, such as RewardPairwiseJudge."
            )
        for completion, score in zip(rollout.completions, scores, strict=True):
            yield Example(
                rollout.prompt.token_ids, completion, (score - fmean(scores)) / (stdev(scores) or 1)
            )


class OnlineDPORecipe:
    def __init__(self, cfg: GRPOConfig, world: World) -> None:
        self.cfg = cfg
        self.world = world
        self.folder = RunFolder(cfg.output_dir)
        self.clock = Stopwatch(world.device)
        self.stop = StopSignal(world, cfg.stop_timeout_seconds, self.clock)
        self.set_up_without_weights()
        self.load_weights()

    def train(self) -> None:
        with closing(self.reporter), self.progress.safeguard(self.stop, self.loader):
            self.evaluate_if_due()  # makes up for an evaluation that a stop cut short
            for step, batches in self.loader:
                self.train_step(step, batches)
                with self.stop.patience():
                    self.progress.save_if_due(is_last=self.loader.finished)
                self.evaluate_if_due()

    def train_step(self, step: int, batches: Iterator[PromptBatch]) -> None:
        self.clock.restart()
        self.world.seed_libraries(self.cfg.seed, step)
        judgements: list[Judgement] = []
        pairs: list[Example] = []
        for batch in batches:  # just one, unless `sampling.min_pairs` asks for more
            with self.stop.abandonable():
                preferences = self.prompts_to_preferences(batch, step)
            judgements += preferences.judgements
            pairs += with_advantages(preferences)
            if self.world.total(len(pairs)) >= self.cfg.sampling.min_pairs:
                break
        with self.clock.phase("train"):
            update = self.learner.update(pairs, self.loss_step, self.stop.check)
        with self.clock.phase("sync"):
            self.followers.after_step(step)
        self.progress.position = self.loader.position
        self.reporter.log_step(
            step, judgements, self.loader.num_dropped, {**update.metrics, **self.clock.read()}
        )

    def prompts_to_preferences(self, batch: PromptBatch, step: int) -> Preferences:
        """Samples each prompt's completions, and has the judge choose. It makes no collective call."""
        waves = self.clock.each("sample", self.sampler.stream(batch, seed=(self.cfg.seed, step)))
        with self.clock.phase("judge"):
            return Preferences(judge_stream(self.judge, waves, self.cfg.judge_while_sampling))

    def loss_step(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """The loss of a micro-batch, and other values to log. Each is averaged over the step's pairs."""
        batch = CompletionBatch.of([(e.prompt_ids, e.completion) for e in examples], self.world.device)
        temperature = self.cfg.sampling.temperature
        with torch.no_grad():
            reference = self.reference(batch.scoring, temperature) if self.reference else None
        policy = self.policy(batch.scoring, temperature)
        advantage = policy.new_tensor([[example.advantage] for example in examples])
        ratio = (policy - batch.sampler_logprobs).exp()
        losses = -torch.minimum(
            ratio * advantage, ratio.clamp(1 - self.cfg.clip, 1 + self.cfg.clip) * advantage
        )
        if reference is not None:
            losses = losses + self.cfg.kl_weight * ((reference - policy).exp() - (reference - policy) - 1)
        metrics = {"loss": (losses * batch.scoring.mask).sum(dim=1) / batch.lengths}
        return metrics | {"sampler_gap": batch.sampler_gap(policy)}

    def evaluate_if_due(self) -> None:
        """It comes after saving, so that a judge that fails here costs no training."""
        step = self.progress.position.step
        is_time = self.loader.finished or is_due(step, self.cfg.eval.every_n_steps)
        if self.cfg.eval.num_prompts and is_time and self.reporter.lacks_evaluation(step):
            with self.followers.newest_weights():
                metrics = self.evaluator.evaluate(
                    step, lambda: self.sample_held_out(step), self.stop.abandonable()
                )
            self.reporter.log_evaluation(step, metrics)

    def sample_held_out(self, step: int) -> list[Completion]:
        return sample_held_out(self.sampler, self.held_out, self.cfg.seed, step)

    def finish(self) -> None:
        with self.progress.safeguard(self.stop, self.loader), self.stop.patience():
            export_model(self.policy, self.source, self.folder.final, self.world)
        self.reporter.summarize()

    def set_up_without_weights(self) -> None:
        """Whatever can be refused comes first, so that a mistake costs seconds."""
        cfg, world = self.cfg, self.world
        check_components(cfg, world)
        self.needs_reference = cfg.kl_weight > 0
        self.judge = build_judge(cfg.judge, rank=world.rank)
        self.eval_judges = {"": self.judge}
        if cfg.eval.judge is not None:
            self.eval_judges = {
                "": build_judge(cfg.eval.judge, "eval.judge", world.rank),
                "training_judge/": self.judge,
            }
        if cfg.prefer_finished:
            self.judge = PreferFinished(self.judge)

        self.source = open_model(cfg, world)
        arch, tokenizer = self.source.arch, self.source.tokenizer
        dataset = build(
            cfg.dataset, "dataset", tokenizer, required_columns=required_columns(*self.eval_judges.values())
        )
        split = split_prompts(
            dataset, cfg.eval.num_prompts, cfg.seed, arch.context, cfg.sampling.max_new_tokens
        )
        self.held_out = split.held_out[world.rank :: world.size]

        self.kernels = choose_kernels(arch, cfg, world)
        self.plan = plan_memory(
            arch, cfg, world, split.longest_prompt, self.needs_reference, kernels=self.kernels
        )
        self.sampler = Sampler(
            arch,
            tokenizer,
            cfg.sampling,
            world.device,
            world.dtype,
            max_rows=self.plan.sampler_rows,
            keep_cache=self.plan.keep_cache,
            compile=cfg.compile,
        )
        self.progress = Progress(cfg, world, self.folder, self.source, split)
        self.loader = PromptLoader(split, cfg, world.rank, world.size, self.progress.position)

    def load_weights(self) -> None:
        cfg, world = self.cfg, self.world
        self.policy = load_policy(self.source, cfg, world, self.kernels)
        self.reference = (
            load_reference(self.source, cfg, world, self.kernels) if self.needs_reference else None
        )
        self.learner = Learner(
            self.policy,
            cfg,
            world,
            self.loader.last_step,
            self.plan.micro_batch_tokens,
            self.plan.padding_cost,
        )
        self.followers = Followers(cfg, self.policy, self.reference, self.sampler)

        # Until a checkpoint is restored, the policy is the starting model.
        self.evaluator = Evaluator(
            self.held_out,
            self.sample_held_out(0),
            self.eval_judges,
            self.folder,
            world,
            self.loader.last_step,
        )
        self.progress.begin(self.learner, self.followers, self.judge)
        self.reporter = Reporter(self.folder, cfg, world, self.progress.position.step, self.loader.last_step)


def main(cfg: GRPOConfig, world: World) -> None:
    recipe = OnlineDPORecipe(cfg, world)
    recipe.train()
    recipe.finish()


if __name__ == "__main__":
    launch(main, GRPOConfig)
