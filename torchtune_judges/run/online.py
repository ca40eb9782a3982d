"""`Run`, the one object that an online recipe works with. It builds the components and delegates to them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch

from torchtune_judges.checkpoint.format import (
    AHEAD,
    LEARNED_JUDGE,
    LENGTH_CONTROL,
    TIES,
    Stateful,
)
from torchtune_judges.config.schema import OnlineConfig
from torchtune_judges.data.loader import PromptBatch, TieRecord
from torchtune_judges.evaluation.evaluator import Evaluator
from torchtune_judges.evaluation.metrics import Metrics
from torchtune_judges.judges.state import JudgeState, state_classes
from torchtune_judges.kernels import Kernels
from torchtune_judges.models import ModelSource
from torchtune_judges.processes.world import World
from torchtune_judges.run.base import BaseRun
from torchtune_judges.sampling import build_sampler
from torchtune_judges.training.examples import Preferences
from torchtune_judges.training.inputs import Inputs
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.learner import E, LossStep, Update
from torchtune_judges.training.length_control import LengthControl
from torchtune_judges.training.loading import load_teacher, open_teacher
from torchtune_judges.training.memory import plan_memory
from torchtune_judges.training.optimizers import check_components
from torchtune_judges.training.prefetch import RolloutPrefetcher
from torchtune_judges.training.teaching import Teaching, find_student
from torchtune_judges.training.weight_sync import WeightSync, sampler_lag

T = TypeVar("T")


class Run(BaseRun):
    """A recipe uses its `loader`, `sampler`, `judge`, `policy`, `reference`, `clock` and `world`.

    `teacher` names another model with the policy's vocabulary, which is then loaded frozen as `teacher`.
    """

    cfg: OnlineConfig

    def __init__(
        self, cfg: OnlineConfig, world: World, needs_reference: bool, teacher: str | None = None
    ) -> None:
        super().__init__(cfg, world)
        with self._cleaning_up_on_error():
            check_components(cfg, self.world)
            inputs = Inputs.read(cfg, self.world)
            self.replay = inputs.replay
            needs_reference |= self.replay is not None and self.replay.needs_reference
            teacher_source = open_teacher(teacher, inputs.source, cfg, self.world) if teacher else None
            kernels = self._set_up_without_weights(inputs, needs_reference, teacher_source)
            self._load_models(kernels, needs_reference)
            if teacher_source is not None:
                teacher_kernels = choose_kernels(teacher_source.arch, cfg, self.world)
                self.teacher = load_teacher(teacher_source, cfg, self.world, teacher_kernels)
            self._start_sampler()
            self._resume()

    def _set_up_without_weights(
        self, inputs: Inputs, needs_reference: bool, teacher: ModelSource | None
    ) -> Kernels:
        """Validates the inputs and plans memory before any weights load, so that mistakes fail fast."""
        cfg, world, source = self.cfg, self.world, inputs.source
        self.length_control = LengthControl(cfg) if cfg.length_control else None
        self.judge = replace(inputs.judge, length_control=self.length_control)
        student = find_student(inputs.judge, inputs.all_judges, cfg)
        self.teaching = Teaching(student, cfg, world, self.folder) if student else None
        self.evaluator = Evaluator(cfg, world, self.folder, inputs)

        kernels, longest = choose_kernels(source.arch, cfg, world), inputs.split.longest_prompt
        beside = inputs.all_judges, inputs.sizes, teacher.arch if teacher else None
        self.plan = plan_memory(source.arch, cfg, world, longest, needs_reference, None, kernels, *beside)
        limits = self.plan.cache_limits
        self.sampler = build_sampler(source, cfg, world, longest, inputs.episodes, cfg.lora, limits)
        self._cleanup.callback(self.sampler.close)

        self._open_folder(inputs, kernels, TieRecord() if cfg.sampling.skip_tied else None)
        if self.teaching is not None:
            self._cleanup.callback(self.teaching.close)
            self.teaching.open_labels(starts_anew=cfg.overwrite)
        return kernels

    def _start_sampler(self) -> None:
        """Gives the sampler the starting model, and samples that model's answers to evaluate against."""
        self.weight_sync = WeightSync(self.cfg, self.policy, self.reference, self.sampler)
        self.sampler.wait_for_weights()
        self.sampler.verify(self.policy, self.loader.split.some_prompt)
        self.evaluator.sample_baseline(self.sampler)

    def _resume(self) -> None:
        """Names the objects that a checkpoint holds, and restores the newest checkpoint, if any."""
        cfg = self.cfg
        self.judge_state = JudgeState(self.judge, saves_steps_ahead=cfg.has_factories)
        self.prefetcher = self._start_prefetcher() if cfg.sampling.steps_ahead else None
        objects: dict[str, Stateful | None] = {
            "judge": self.judge_state,
            TIES: self.loader.ties,
            LENGTH_CONTROL: self.length_control,
            LEARNED_JUDGE: self.teaching,
            AHEAD: self.prefetcher,
        }
        present = {name: one for name, one in objects.items() if one is not None}
        before_save = self.prefetcher.wait_for_verdicts if self.prefetcher else None
        self._restore(present, state_classes(self.judge), before_save)
        if self.teaching is not None:
            self.teaching.resume(self.checkpoints.position.step, self.loader.last_step)

    def _start_prefetcher(self) -> RolloutPrefetcher:
        """From here on, the recipe's `judge` works in the prefetcher's thread."""
        prefetcher = RolloutPrefetcher(
            self.cfg, self.world, self.loader, self.sampler, self.judge_state, self.clock, self.spending
        )
        self._cleanup.callback(prefetcher.close)
        self.judge = replace(self.judge, submit=prefetcher.submit)
        return prefetcher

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
        """Takes one optimizer step, in micro-batches, on the mean loss of all ranks' examples and any replay.

        A learned judge first asks its teacher, since a stop can still save the run until the step is taken.
        """
        if self.teaching is not None:
            with self.clock.phase("judge"):
                self.teaching.teach(self.interruptible)
        with self.clock.phase("train"):
            step = self.loader.position.step
            replay = self.replay.part(step, self.policy, self.reference, self.world) if self.replay else None
            return self.learner.update(examples, loss_step, self.stop.check, replay)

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
        taught = self.teaching.commit(step) if self.teaching else {}
        self.checkpoints.commit_step(self.loader.position)

        metrics: dict[str, Any] = {**update.metrics, **of_lengths, **taught, **self.clock.read()}
        if self.prefetcher is not None:
            metrics |= self.prefetcher.commit(step, metrics)
        metrics |= self.sampler.take_metrics()
        paid = self.spending.take_metrics(step)
        self.reporter.log_step(step, judgements, self.loader.num_dropped, metrics | paid)
        lag = metrics.get("lag", sampler_lag(step, 0, self.cfg.sampling.sync_every_n_steps))
        self.sampler.check_gap(metrics.get("sampler_gap", 0), int(lag))

    def _evaluate(self, step: int) -> Metrics:
        paused = self.prefetcher.paused(step, self.interruptible) if self.prefetcher else nullcontext()
        untaught = self.teaching.student.evaluating() if self.teaching else nullcontext()
        with paused, untaught, self.weight_sync.newest_weights():
            return self.evaluator.evaluate(step, self.loader.last_step, self.sampler, self.interruptible)
