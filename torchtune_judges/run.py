"""`Run`, the one object that a recipe works with. It builds the components and delegates to them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

import torch

from torchtune_judges.checkpoint.dtype import with_run_dtype
from torchtune_judges.checkpoint.format import AHEAD, LENGTH_CONTROL, TIES, Stateful, TrainingState
from torchtune_judges.checkpoint.manager import CheckpointManager
from torchtune_judges.config.schema import OnlineConfig
from torchtune_judges.data.loader import PromptBatch, PromptLoader, TieRecord
from torchtune_judges.evaluation.evaluator import Evaluator
from torchtune_judges.judges.state import JudgeState, state_classes
from torchtune_judges.kernels import Kernels
from torchtune_judges.processes.shutdown import StopSignal
from torchtune_judges.processes.timing import PhaseTimer
from torchtune_judges.processes.world import World
from torchtune_judges.reporting.reporter import Reporter
from torchtune_judges.reporting.summary import describe_start
from torchtune_judges.sampling import build_sampler
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training.examples import Preferences
from torchtune_judges.training.export import export_model, write_quantized_base
from torchtune_judges.training.inputs import Inputs
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.learner import E, Learner, LossStep, Update
from torchtune_judges.training.length_control import LengthControl
from torchtune_judges.training.loading import load_policy, load_reference
from torchtune_judges.training.memory import plan_memory
from torchtune_judges.training.optimizers import check_components
from torchtune_judges.training.prefetch import RolloutPrefetcher
from torchtune_judges.training.spending import Spending
from torchtune_judges.training.weight_sync import WeightSync, sampler_lag

log = logging.getLogger(__name__)

T = TypeVar("T")


class Run:
    """One run. A recipe uses its `loader`, `sampler`, `judge`, `policy`, `reference`, `clock` and `world`.

    Every rank must call each method, in the same order.
    """

    def __init__(self, cfg: OnlineConfig, world: World, needs_reference: bool) -> None:
        self.cfg = cfg
        self.world = with_run_dtype(cfg, world)
        self.folder = RunFolder(cfg.output_dir)
        self.clock = PhaseTimer(world.device)
        self.stop = StopSignal(self.world, cfg.stop_timeout_seconds, self.clock)
        with ExitStack() as self._cleanup:  # unwound at once if the set-up fails
            self._cleanup.callback(self.folder.unlock)
            kernels = self._set_up_without_weights(needs_reference)
            self._load_weights(kernels, needs_reference)
            self._resume()
            self._cleanup = self._cleanup.pop_all()

    def _set_up_without_weights(self, needs_reference: bool) -> Kernels:
        """Validates the inputs and plans memory before any weights load, so that mistakes fail fast."""
        cfg, world = self.cfg, self.world
        check_components(cfg, world)
        inputs = Inputs.read(cfg, world)
        self.length_control = LengthControl(cfg) if cfg.length_control else None
        self.source, self.judge = inputs.source, replace(inputs.judge, length_control=self.length_control)
        self.evaluator = Evaluator(cfg, world, self.folder, inputs)

        arch, split, longest = self.source.arch, inputs.split, inputs.split.longest_prompt
        kernels, judges = choose_kernels(arch, cfg, world), inputs.all_judges
        self.plan = plan_memory(arch, cfg, world, longest, needs_reference, kernels=kernels, judges=judges)
        limits = self.plan.cache_limits
        self.sampler = build_sampler(self.source, cfg, world, longest, inputs.episodes, cfg.lora, limits)
        self._cleanup.callback(self.sampler.close)

        self.checkpoints = CheckpointManager(cfg, world, self.folder, self.source, split)
        self.spending = Spending(inputs.askers, self.folder, world)
        self._cleanup.callback(self.spending.close)
        self.spending.keep_ledger(starts_anew=cfg.overwrite)
        ties = TieRecord() if cfg.sampling.skip_tied else None
        self.loader = PromptLoader(split, cfg, world.rank, world.size, self.checkpoints.position, ties)
        log.info(describe_start(cfg, world, self.source, self.loader, self.plan, kernels))
        self.checkpoints.check_steps_left(self.loader, self.evaluator.is_out_of_patience())
        return kernels

    def _load_weights(self, kernels: Kernels, needs_reference: bool) -> None:
        """Loads the starting model as the policy and the reference, and syncs it to the sampler."""
        cfg, world, plan = self.cfg, self.world, self.plan
        self.policy = load_policy(self.source, cfg, world, kernels)
        self.reference = (
            load_reference(self.source, cfg, world, kernels, self.policy) if needs_reference else None
        )
        last_step = self.loader.last_step
        self.learner = Learner(self.policy, cfg, world, last_step, plan.micro_batch_tokens, plan.padding_cost)
        self.weight_sync = WeightSync(cfg, self.policy, self.reference, self.sampler)
        self.sampler.wait_for_weights()
        self.sampler.verify(self.policy, self.loader.split.some_prompt)
        self.evaluator.sample_baseline(self.sampler)

    def _resume(self) -> None:
        """Registers the objects that a checkpoint holds, and restores the newest checkpoint, if any."""
        cfg, world = self.cfg, self.world
        has_environments = bool(cfg.environment and cfg.environment.factory)
        self.judge_state = JudgeState(self.judge, saves_steps_ahead=has_environments)
        objects: dict[str, Stateful] = {"judge": self.judge_state}
        if self.loader.ties is not None:
            objects[TIES] = self.loader.ties
        if self.length_control is not None:
            objects[LENGTH_CONTROL] = self.length_control
        self.prefetcher = self._start_prefetcher() if cfg.sampling.steps_ahead else None
        if self.prefetcher is not None:
            objects[AHEAD] = self.prefetcher
        state = TrainingState(self.learner, self.weight_sync, objects, state_classes(self.judge))
        self.checkpoints.restore(state, self.prefetcher.wait_for_verdicts if self.prefetcher else None)
        self.spending.resume(self.checkpoints.position.step)
        if self.source.quantized_base is not None:
            write_quantized_base(self.policy, self.source, self.folder.base, world)
        self.reporter = Reporter(
            self.folder, cfg, world, self.checkpoints.position.step, self.loader.last_step
        )

    def _start_prefetcher(self) -> RolloutPrefetcher:
        """From here on, the recipe's `judge` works in the prefetcher's thread."""
        prefetcher = RolloutPrefetcher(
            self.cfg, self.world, self.loader, self.sampler, self.judge_state, self.clock, self.spending
        )
        self._cleanup.callback(prefetcher.close)
        self.judge = replace(self.judge, submit=prefetcher.submit)
        return prefetcher

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Wraps the training loop. On a signal or an error, it saves the last complete step first."""
        try:
            with closing(self.reporter), self._saving_on_stop():
                yield
        except BaseException:
            self._cleanup.close()
            raise

    def _saving_on_stop(self) -> AbstractContextManager[None]:
        return self.checkpoints.saving_on_stop(self.stop, self.loader, self.spending.wind_down)

    def interruptible(self) -> AbstractContextManager[None]:
        """Wraps work that a stop may interrupt. That work must make no collective call."""
        return self.stop.interruptible()

    def begin_step(self, step: int) -> None:
        """Starts the step's clock, waits for the sampler's weights, and seeds the global generators."""
        self.clock.restart()
        with self.clock.phase("sync"):
            self.sampler.wait_for_weights(self.interruptible)
            self.sampler.verify(self.policy, self.loader.split.some_prompt, step)
        if self.prefetcher and self.prefetcher.is_used:  # the judge's thread owns Python's and NumPy's RNGs
            torch.manual_seed(self.world.library_seed(self.cfg.seed, step))
        else:
            self.world.seed_libraries(self.cfg.seed, step)
            self.spending.begin_step(step)

    def prefetched(
        self, sample_and_judge: Callable[[PromptBatch, int], T], batch: PromptBatch, step: int
    ) -> T:
        """Returns `sample_and_judge(batch, step)`.

        With `sampling.steps_ahead`, that call was made that many steps earlier, and its judging overlapped
        with training. This one then makes the call for a later step.
        """
        if self.prefetcher is None:
            return sample_and_judge(batch, step)
        return self.prefetcher.get(sample_and_judge, batch, step)

    def update(self, examples: Sequence[E], loss_step: LossStep[E]) -> Update:
        """Takes one optimizer step on the mean loss of all ranks' examples, in micro-batches."""
        with self.clock.phase("train"):
            return self.learner.update(examples, loss_step, self.stop.check)

    def sync_weights(self, step: int) -> None:
        """Syncs the policy's weights to the sampler and to a moving reference, when each is due."""
        with self.clock.phase("sync"):
            self.weight_sync.after_step(step)

    def end_step(self, step: int, judged: Sequence[Preferences], update: Update) -> None:
        """Commits and logs the step, then raises if the sampler's log-probs stray from the policy's."""
        judgements = [judgement for preferences in judged for judgement in preferences.judgements]
        self.loader.note_outcomes(
            [(one.rollout.prompt.row, bool(one.pairs)) for one in judgements], self.world
        )
        of_lengths = self.length_control.learn(step, judgements, self.world) if self.length_control else {}
        self.judge_state.commit(step)
        self.checkpoints.commit_step(self.loader.position)

        metrics = {**update.metrics, **of_lengths, **self.clock.read()}
        if self.prefetcher is not None:
            metrics |= self.prefetcher.commit(step, metrics)
        metrics |= self.sampler.take_metrics()
        paid = self.spending.take_metrics(step)
        self.reporter.log_step(step, judgements, self.loader.num_dropped, metrics | paid)
        lag = metrics.get("lag", sampler_lag(step, 0, self.cfg.sampling.sync_every_n_steps))
        self.sampler.check_gap(metrics.get("sampler_gap", 0), int(lag))

    def save_if_due(self) -> None:
        """Saves a checkpoint at the config's intervals, and after the last step."""
        with self.stop.no_timeout():
            self.checkpoints.save_if_due(is_last=self.loader.finished)

    def evaluate_if_due(self) -> None:
        """Evaluates the last step, and ends the loader's steps if `eval.patience` has run out.

        Call it after saving, so that a failing judge costs no training.
        """
        step = self.checkpoints.position.step
        if self.evaluator.is_due(step, is_last=self.loader.finished):
            self._evaluate(step)
        if not self.loader.finished and self.evaluator.is_out_of_patience():
            self.loader.end_early()
            self.reporter.log_early_end(self.spending.take_metrics(step, is_last=True))
            self.save_if_due()

    def _evaluate(self, step: int) -> None:
        paused = self.prefetcher.paused(step, self.interruptible) if self.prefetcher else nullcontext()
        with paused, self.weight_sync.newest_weights():
            metrics = self.evaluator.evaluate(step, self.loader.last_step, self.sampler, self.interruptible)
        # This comes before logging, so that a run interrupted here evaluates again on resume.
        with self.stop.no_timeout():
            is_best = self.evaluator.keep_if_best(step, metrics, self.policy, self.source)
        self.reporter.log_evaluation(step, metrics | self.spending.take_metrics(step), is_best)

    def finish(self) -> None:
        """Writes `final/` and the report."""
        with self._cleanup:
            with self._saving_on_stop(), self.stop.no_timeout():
                export_model(self.policy, self.source, self.folder.final, self.world)
            self.reporter.summarize()
