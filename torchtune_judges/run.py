"""Builds the parts of an online training run, and does the chores around each step."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from torchtune_judges.checkpoint.dtype import with_run_dtype
from torchtune_judges.checkpoint.format import AHEAD, TIES, Stateful, TrainingState
from torchtune_judges.checkpoint.manager import CheckpointManager
from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptLoader
from torchtune_judges.data.loader import PromptBatch, TieRecord
from torchtune_judges.evaluation.evaluator import Evaluator, HeldOutSamples, sample_evaluation
from torchtune_judges.judges.state import JudgeState, state_classes
from torchtune_judges.processes import StopSignal, World
from torchtune_judges.processes.timing import PhaseTimer
from torchtune_judges.reporting.reporter import Reporter
from torchtune_judges.reporting.summary import describe_start
from torchtune_judges.sampling import build_sampler
from torchtune_judges.sampling.vllm import VLLMSampler
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training import Preferences
from torchtune_judges.training.export import export_model, write_quantized_base
from torchtune_judges.training.inputs import Inputs
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.learner import E, Learner, LossStep, Update
from torchtune_judges.training.loading import load_policy, load_reference
from torchtune_judges.training.memory import plan_memory
from torchtune_judges.training.optimizers import check_components
from torchtune_judges.training.prefetch import RolloutPrefetcher
from torchtune_judges.training.server_checks import ServerCheck, check_gap
from torchtune_judges.training.weight_sync import WeightSync, is_due, sampler_lag

log = logging.getLogger(__name__)


class Run:
    """Holds what a recipe works with: `loader`, `sampler`, `judge`, `policy`, `reference` and `clock`.

    It never calls the recipe, but for the loss that `update` is given. Every process must call each method.
    """

    def __init__(self, cfg: OnlineConfig, world: World, needs_reference: bool) -> None:
        self.cfg = cfg
        self.world = world = with_run_dtype(cfg, world)
        self.needs_reference = needs_reference
        self.folder = RunFolder(cfg.output_dir)
        self.clock = PhaseTimer(world.device)
        self.stop = StopSignal(world, cfg.stop_timeout_seconds, self.clock)
        self._lookahead: RolloutPrefetcher | None = None
        self._server_check: ServerCheck | None = None
        self._cleanup = ExitStack()
        self._cleanup.callback(self.folder.unlock)
        try:
            self.set_up_without_weights()
            self.load_weights()
        except BaseException:
            self._cleanup.close()
            raise

    def set_up_without_weights(self) -> None:
        """Whatever can be refused comes first, so that a mistake costs seconds."""
        cfg, world = self.cfg, self.world
        check_components(cfg, world)
        inputs = Inputs.read(cfg, world)
        self.judge, self.eval_judges, self.source = inputs.judge, inputs.eval_judges, inputs.source
        self._best_model = inputs.best
        arch, split = self.source.arch, inputs.split
        self.held_out = split.held_out[world.rank :: world.size]

        self.kernels = choose_kernels(arch, cfg, world)
        judges = list(self.eval_judges.values())
        self.plan = plan_memory(
            arch, cfg, world, split.longest_prompt, self.needs_reference, kernels=self.kernels, judges=judges
        )
        self.sampler = build_sampler(
            self.source,
            cfg,
            world,
            split.longest_prompt,
            self.plan.sampler_rows,
            self.plan.cache_tokens,
            self.plan.keep_cache,
            inputs.episodes,
        )
        self._cleanup.callback(self.sampler.close)
        self.checkpoints = CheckpointManager(cfg, world, self.folder, self.source, split)
        self.loader = PromptLoader(
            split,
            cfg,
            world.rank,
            world.size,
            self.checkpoints.position,
            TieRecord() if cfg.sampling.skip_tied else None,
        )
        log.info(describe_start(cfg, world, self.source, self.loader, self.plan, self.kernels))
        self.checkpoints.check_steps_left(self.loader)

    def load_weights(self) -> None:
        cfg, world, plan, last_step = self.cfg, self.world, self.plan, self.loader.last_step
        self.policy = load_policy(self.source, cfg, world, self.kernels)
        self.reference = (
            load_reference(self.source, cfg, world, self.kernels, self.policy)
            if self.needs_reference
            else None
        )
        self.learner = Learner(self.policy, cfg, world, last_step, plan.micro_batch_tokens, plan.padding_cost)
        self.weight_sync = WeightSync(cfg, self.policy, self.reference, self.sampler)

        if isinstance(self.sampler, VLLMSampler):
            self.sampler.wait_for_weights()
            self._server_check = ServerCheck(
                self.sampler, self.policy, self.loader.split.some_prompt(), world
            )
            self._server_check.run()

        # Until a checkpoint is restored, the policy is the starting model.
        start = self.sample_held_out()
        self.evaluator = Evaluator(self.held_out, start, self.eval_judges, self.folder, world, last_step)
        self._judge_state = judge_state = JudgeState(
            self.judge, bool(cfg.environment and cfg.environment.factory)
        )
        objects: dict[str, Stateful] = {"judge": judge_state}
        if self.loader.ties is not None:
            objects[TIES] = self.loader.ties
        if cfg.sampling.steps_ahead:
            loader = PromptLoader(
                self.loader.split, cfg, world.rank, world.size, self.loader.start, self.loader.ties
            )
            objects[AHEAD] = self._lookahead = RolloutPrefetcher(
                cfg, world, loader, self.sampler, judge_state, self.clock
            )
            self.judge = replace(self.judge, submit=self._lookahead.submit)
            self._cleanup.callback(self._lookahead.close)
        state = TrainingState(self.learner, self.weight_sync, objects, state_classes(self.judge))
        self.checkpoints.restore(state, self._lookahead.wait_for_verdicts if self._lookahead else None)
        if cfg.lora and cfg.lora.quantize_base:
            write_quantized_base(self.policy, self.source, self.folder.base, world)
        self.reporter = Reporter(self.folder, cfg, world, self.checkpoints.position.step, last_step)

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Encloses the loop. A signal or an error then saves the last whole step before it ends the run."""
        try:
            with closing(self.reporter), self.checkpoints.saving_on_stop(self.stop, self.loader):
                yield
        except BaseException:
            self._cleanup.close()
            raise

    def interruptible(self) -> AbstractContextManager[None]:
        """Encloses work that a stop may cut short. That work must make no collective call."""
        return self.stop.interruptible()

    def begin_step(self, step: int) -> None:
        """Starts the step's clock, seeds the libraries that a judge may draw from, and samples ahead."""
        self.clock.restart()
        with self.clock.phase("sync"):
            self.sampler.wait_for_weights(self.stop.interruptible)
            if self._server_check is not None:
                self._server_check.run_if_due(step, self.cfg.sampling)
        if self._lookahead is None:
            self.world.seed_libraries(self.cfg.seed, step)
            return
        torch.manual_seed(self.world.library_seed(self.cfg.seed, step))  # the judge's thread has the others

    def prefetched(self, method: Callable[[PromptBatch, int], Any], batch: PromptBatch, step: int) -> Any:
        return method(batch, step) if self._lookahead is None else self._lookahead.get(method, batch, step)

    def update(self, examples: Sequence[E], loss_step: LossStep[E]) -> Update:
        """One optimizer step on the mean loss of all processes' examples, in micro-batches."""
        with self.clock.phase("train"):
            return self.learner.update(examples, loss_step, self.stop.check)

    def sync_weights(self, step: int) -> None:
        """Passes the policy's weights on to the sampler and to a moving reference, if they are due."""
        with self.clock.phase("sync"):
            self.weight_sync.after_step(step)

    def end_step(self, step: int, judged: Sequence[Preferences], update: Update) -> None:
        """Marks the step as whole, and logs it."""
        judgements = [judgement for preferences in judged for judgement in preferences.judgements]
        if self.loader.ties is not None:
            outcomes = [(one.rollout.prompt.row, bool(one.pairs)) for one in judgements]
            outcomes += [(row, False) for row in self.loader.dropped_rows]
            self.loader.ties.note(self.world.gather_lists(outcomes), self.loader.position.epoch)
        if self._lookahead is not None:
            self._lookahead.commit(step)
        self._judge_state.commit(step)
        self.checkpoints.commit_step(self.loader.position)
        metrics, lag = (
            {**update.metrics, **self.clock.read()},
            sampler_lag(step, self.cfg.sampling.steps_ahead, self.cfg.sampling.sync_every_n_steps),
        )
        if self._lookahead is not None:
            metrics["lag"] = lag
            metrics["trainer_idle_seconds"] = metrics["seconds/sample"] + metrics.get("seconds/judge", 0)
            metrics["sampler_idle_seconds"] = self._lookahead.idle_seconds(metrics["step_seconds"])
        if isinstance(self.sampler, VLLMSampler):
            metrics["sync_bytes"] = self.sampler.writer.take_bytes_written()
        self.reporter.log_step(step, judgements, self.loader.num_dropped, metrics)
        if isinstance(self.sampler, VLLMSampler):
            check_gap(metrics, self.cfg.sampling, lag)

    def save_if_due(self) -> None:
        """A checkpoint is due at the config's interval, and after the last step."""
        with self.stop.no_timeout():
            self.checkpoints.save_if_due(is_last=self.loader.finished)

    def evaluate_if_due(self) -> None:
        """Call it after saving, so that a judge that fails here costs no training."""
        step = self.checkpoints.position.step
        is_time = self.loader.finished or is_due(step, self.cfg.eval.every_n_steps)
        if self.loader.split.held_out and is_time and self.reporter.lacks_evaluation(step):
            as_of_now = (
                self._lookahead.paused(step, self.stop.interruptible) if self._lookahead else nullcontext()
            )
            with as_of_now, self.weight_sync.newest_weights():
                self.sampler.wait_for_weights(self.stop.interruptible)
                metrics = self.evaluator.evaluate(step, self.sample_held_out, self.stop.interruptible())
            # Before the log has it, so that a resumed run evaluates again if this is cut short.
            with self.stop.no_timeout():
                best = self._best_model
                is_best = best is not None and best.consider(
                    step, metrics, self.policy, self.source, self.world
                )
            self.reporter.log_evaluation(step, metrics, is_best)

    def sample_held_out(self) -> HeldOutSamples:
        return sample_evaluation(self.sampler, self.held_out, self.cfg.seed, self.cfg.eval_sampling)

    def finish(self) -> None:
        """Writes `final/` and the report."""
        try:
            with self.checkpoints.saving_on_stop(self.stop, self.loader), self.stop.no_timeout():
                export_model(self.policy, self.source, self.folder.final, self.world)
            self.reporter.summarize()
        finally:
            self._cleanup.close()
