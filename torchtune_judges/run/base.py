"""What every kind of run does alike: its folder, its models, stopping, saving, evaluating and finishing."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from torchtune_judges.checkpoint.dtype import with_run_dtype
from torchtune_judges.checkpoint.format import Stateful, TrainingState
from torchtune_judges.checkpoint.manager import CheckpointManager
from torchtune_judges.config.schema import RunConfig
from torchtune_judges.data.loader import PromptLoader, TieRecord
from torchtune_judges.evaluation.evaluator import Evaluator
from torchtune_judges.evaluation.metrics import Metrics
from torchtune_judges.kernels import Kernels
from torchtune_judges.processes.shutdown import StopSignal
from torchtune_judges.processes.timing import PhaseTimer
from torchtune_judges.processes.world import World
from torchtune_judges.reporting.reporter import Reporter
from torchtune_judges.reporting.summary import describe_start
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training.export import export_model, write_quantized_base
from torchtune_judges.training.inputs import Inputs
from torchtune_judges.training.learner import Learner
from torchtune_judges.training.loading import load_policy, load_reference
from torchtune_judges.training.memory import MemoryPlan
from torchtune_judges.training.spending import Spending
from torchtune_judges.training.weight_sync import WeightSync

log = logging.getLogger(__name__)


class BaseRun(ABC):
    """Every rank must call each method, in the same order."""

    evaluator: Evaluator
    plan: MemoryPlan
    weight_sync: WeightSync

    def __init__(self, cfg: RunConfig, world: World) -> None:
        self.cfg = cfg
        self.world = with_run_dtype(cfg, world)
        self.folder = RunFolder(cfg.output_dir)
        self.clock = PhaseTimer(world.device)
        self.stop = StopSignal(self.world, cfg.stop_timeout_seconds, self.clock)
        self._cleanup = ExitStack()
        self._cleanup.callback(self.folder.unlock)

    @contextmanager
    def _cleaning_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._cleanup.close()
            raise

    def _open_folder(self, inputs: Inputs, kernels: Kernels, ties: TieRecord | None = None) -> None:
        """Locks the folder, and finds the step to go on from. It needs no weights."""
        cfg, world = self.cfg, self.world
        self.source = inputs.source
        self.checkpoints = CheckpointManager(cfg, world, self.folder, self.source, inputs.split)
        self.spending = Spending(inputs.askers, self.folder, world)
        self._cleanup.callback(self.spending.close)
        self.spending.keep_ledger(starts_anew=cfg.overwrite)
        self.loader = PromptLoader(inputs.split, cfg, world.rank, world.size, self.checkpoints.position, ties)
        log.info(describe_start(cfg, world, self.source, self.loader, self.plan, kernels))
        self.checkpoints.check_steps_left(self.loader, self.evaluator.is_out_of_patience())

    def _load_models(self, kernels: Kernels, needs_reference: bool) -> None:
        """Loads the starting model as the policy and the reference."""
        cfg, world, plan = self.cfg, self.world, self.plan
        self.policy = load_policy(self.source, cfg, world, kernels)
        self.reference = (
            load_reference(self.source, cfg, world, kernels, self.policy) if needs_reference else None
        )
        last_step = self.loader.last_step
        self.learner = Learner(self.policy, cfg, world, last_step, plan.micro_batch_tokens, plan.padding_cost)

    def _restore(
        self,
        objects: Mapping[str, Stateful],
        safe_classes: Collection[type] = (),
        before_save: Callable[[float | None], None] | None = None,
    ) -> None:
        """Restores the newest checkpoint, if any. Later ones hold the weights and these `objects`."""
        state = TrainingState(self.learner, self.weight_sync, objects, safe_classes)
        self.checkpoints.restore(state, before_save)
        step = self.checkpoints.position.step
        self.spending.resume(step)
        if self.source.quantized_base is not None:
            write_quantized_base(self.policy, self.source, self.folder.base, self.world)
        self.reporter = Reporter(self.folder, self.cfg, self.world, step, self.loader.last_step)

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Wraps the training loop. On a signal or an error, it saves the last complete step first."""
        with self._cleaning_up_on_error(), closing(self.reporter), self._saving_on_stop():
            yield

    def _saving_on_stop(self) -> AbstractContextManager[None]:
        return self.checkpoints.saving_on_stop(self.stop, self.loader, self.spending.wind_down)

    def interruptible(self) -> AbstractContextManager[None]:
        """Wraps work that a stop may interrupt. That work must make no collective call."""
        return self.stop.interruptible()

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
            metrics = self._evaluate(step)
            # This comes before logging, so that a run interrupted here evaluates again on resume.
            with self.stop.no_timeout():
                is_best = self.evaluator.keep_if_best(step, metrics, self.policy, self.source)
            self.reporter.log_evaluation(step, metrics | self.spending.take_metrics(step), is_best)
        if not self.loader.finished and self.evaluator.is_out_of_patience():
            self.loader.end_early()
            self.reporter.log_early_end(self.spending.take_metrics(step, is_last=True))
            self.save_if_due()

    @abstractmethod
    def _evaluate(self, step: int) -> Metrics:
        """Returns the policy's `eval/` metrics."""

    def finish(self) -> None:
        """Writes `final/` and the report."""
        with self._cleanup:
            with self._saving_on_stop(), self.stop.no_timeout():
                export_model(self.policy, self.source, self.folder.final, self.world)
            self.reporter.summarize()
