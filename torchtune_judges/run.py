"""Builds the parts of an online training run, and does the chores around each step."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptLoader, build_dataset, split_prompts
from torchtune_judges.judges import BatchJudge, PreferFinished, build_judge, required_columns
from torchtune_judges.models import open_model
from torchtune_judges.processes import StopSignal, World
from torchtune_judges.records import Completion
from torchtune_judges.reporting.evaluation import Evaluator, sample_held_out
from torchtune_judges.reporting.reporter import Reporter
from torchtune_judges.reporting.summary import describe_start
from torchtune_judges.run_folder import RunFolder
from torchtune_judges.sampling import Sampler
from torchtune_judges.timing import Stopwatch
from torchtune_judges.training import (
    Followers,
    Learner,
    Preferences,
    Progress,
    Update,
    check_components,
    choose_kernels,
    export_model,
    is_due,
    load_policy,
    load_reference,
    plan_memory,
)
from torchtune_judges.training.adapters import check_lora
from torchtune_judges.training.learner import E, LossStep

log = logging.getLogger(__name__)


class Run:
    """Holds what a recipe works with: `loader`, `sampler`, `judge`, `policy`, `reference` and `clock`.

    It never calls the recipe, but for the loss that `update` is given. Every process must call each method.
    """

    def __init__(self, cfg: OnlineConfig, world: World, needs_reference: bool) -> None:
        self.cfg = cfg
        self.world = world
        self.needs_reference = needs_reference
        self.folder = RunFolder(cfg.output_dir)
        self.clock = Stopwatch(world.device)
        self.stop = StopSignal(world, cfg.stop_timeout_seconds, self.clock)
        try:
            self.set_up_without_weights()
            self.load_weights()
        except BaseException:
            self.folder.unlock()
            raise

    def set_up_without_weights(self) -> None:
        """Whatever can be refused comes first, so that a mistake costs seconds."""
        cfg, world = self.cfg, self.world
        check_components(cfg, world)
        judge = build_judge(cfg.judge, rank=world.rank)
        self.judge: BatchJudge = PreferFinished(judge) if cfg.prefer_finished else judge
        self.eval_judges = {"": judge}
        if cfg.eval.judge is not None:
            self.eval_judges = {
                "": build_judge(cfg.eval.judge, "eval.judge", world.rank),
                "training_judge/": judge,
            }

        self.source = open_model(cfg, world)
        check_lora(self.source, cfg.lora)
        arch, tokenizer = self.source.arch, self.source.tokenizer
        dataset = build_dataset(cfg.dataset, tokenizer, required_columns(*self.eval_judges.values()))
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
        log.info(describe_start(cfg, world, self.source, self.loader, self.plan, self.kernels))

    def load_weights(self) -> None:
        cfg, world, plan, last_step = self.cfg, self.world, self.plan, self.loader.last_step
        self.policy = load_policy(self.source, cfg, world, self.kernels)
        self.reference = (
            load_reference(self.source, cfg, world, self.kernels, self.policy)
            if self.needs_reference
            else None
        )
        self.learner = Learner(self.policy, cfg, world, last_step, plan.micro_batch_tokens, plan.padding_cost)
        self.followers = Followers(cfg, self.policy, self.reference, self.sampler)

        # Until a checkpoint is restored, the policy is the starting model.
        start = self.sample_held_out(0)
        self.evaluator = Evaluator(self.held_out, start, self.eval_judges, self.folder, world, last_step)
        self.progress.begin(self.learner, self.followers, self.judge)
        self.reporter = Reporter(self.folder, cfg, world, self.progress.position.step, last_step)

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Encloses the loop. A signal or an error then saves the last whole step before it ends the run."""
        try:
            with closing(self.reporter), self.progress.safeguard(self.stop, self.loader):
                yield
        except BaseException:
            self.folder.unlock()
            raise

    def interruptible(self) -> AbstractContextManager[None]:
        """Encloses work that a stop may cut short. That work must make no collective call."""
        return self.stop.abandonable()

    def begin_step(self, step: int) -> None:
        """Starts the step's clock, and seeds the libraries that a judge or a loss may draw from."""
        self.clock.restart()
        self.world.seed_libraries(self.cfg.seed, step)

    def update(self, examples: Sequence[E], loss_step: LossStep[E]) -> Update:
        """One optimizer step on the mean loss of all processes' examples, in micro-batches."""
        with self.clock.phase("train"):
            return self.learner.update(examples, loss_step, self.stop.check)

    def sync_weights(self, step: int) -> None:
        """Passes the policy's weights on to the sampler and to a moving reference, if they are due."""
        with self.clock.phase("sync"):
            self.followers.after_step(step)

    def end_step(self, step: int, judged: Sequence[Preferences], update: Update) -> None:
        """Marks the step as whole, and logs it."""
        self.progress.position = self.loader.position
        judgements = [judgement for preferences in judged for judgement in preferences.judgements]
        self.reporter.log_step(
            step, judgements, self.loader.num_dropped, {**update.metrics, **self.clock.read()}
        )

    def save_if_due(self) -> None:
        """A checkpoint is due at the config's interval, and after the last step."""
        with self.stop.patience():
            self.progress.save_if_due(is_last=self.loader.finished)

    def evaluate_if_due(self) -> None:
        """Call it after saving, so that a judge that fails here costs no training."""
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
        """Writes `final/` and the report."""
        try:
            with self.progress.safeguard(self.stop, self.loader), self.stop.patience():
                export_model(self.policy, self.source, self.folder.final, self.world)
            self.reporter.summarize()
        finally:
            self.folder.unlock()
