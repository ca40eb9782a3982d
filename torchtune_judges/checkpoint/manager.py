"""Decides where a run starts, and when it saves."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchtune_judges.checkpoint.fingerprint import check_same_run, run_fingerprint, storable, template_digest
from torchtune_judges.checkpoint.format import Checkpoint, TrainingState, save_checkpoint
from torchtune_judges.config.schema import RunConfig, is_due
from torchtune_judges.data.loader import Position, PromptLoader
from torchtune_judges.data.separation import save_row_keys
from torchtune_judges.data.splits import PromptSplit
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.hosted.budget import SECONDS_AFTER_A_SIGNAL, SECONDS_AFTER_AN_ERROR
from torchtune_judges.models.source import ModelSource
from torchtune_judges.processes.shutdown import StopSignal
from torchtune_judges.processes.world import Failed, Stopped, World
from torchtune_judges.storage.atomic import replace_text, sync, written_files
from torchtune_judges.storage.config_history import ConfigHistory
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

RESUME = "To go on, set resume_from_checkpoint=true."
SECONDS_TO_WAIT_ON_STOP = 2.0


class CheckpointManager:
    """Saves and resumes a run. Creating it locks and checks the folder. Every rank must call each method.

    A run then calls `restore` once, and `commit_step` after each update. A checkpoint holds the last
    committed step, whatever has been sampled or judged since.
    """

    def __init__(
        self, cfg: RunConfig, world: World, folder: RunFolder, source: ModelSource, split: PromptSplit
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.folder = folder
        self.source = source
        self.split = split
        if world.is_main:
            folder.lock()
            folder.recover()
        world.barrier()
        saved = folder.checkpoint_to_resume(cfg)
        self.checkpoint = Checkpoint.open(saved) if saved else None  # the one to resume from
        self.position = self.checkpoint.position if self.checkpoint else Position()  # as last committed
        self._saved_step = self._tried_step = self.position.step
        self._check_folder()
        self.fingerprint = run_fingerprint(cfg, source, split, world)
        self._check_fingerprint()

    def _check_folder(self) -> None:
        cfg, folder, source = self.cfg, self.folder, self.source
        if self.checkpoint is None:
            inputs = [one.folder.resolve() for one in (source, source.adapter) if one]
            for path in (folder.final, folder.adapter, folder.best, folder.best / "adapter", folder.base):
                if path.resolve() in inputs:
                    raise InputError(
                        f"output_dir: this run would delete {path}, the model that it starts from."
                    )
        elif cfg.max_steps is not None and cfg.max_steps < self.position.step:
            raise InputError(f"max_steps: is {cfg.max_steps}, but {self.checkpoint.path} is past that.")
        folder.check_usable(cfg)

    def _check_fingerprint(self) -> None:
        folder = self.folder
        if self.checkpoint is not None:
            stored = self.checkpoint.fingerprint
            # Before format 4, only the checkpoint's copy of the template tells what it was.
            if Key.CHAT_TEMPLATE not in stored and isinstance(self.source.chat_template, str):
                stored = stored | {Key.CHAT_TEMPLATE: template_digest(self.checkpoint.chat_template())}
            check_same_run(stored, self.fingerprint, self.checkpoint.path, self.split)
            self.checkpoint.verify(self.world)
        elif not self.cfg.overwrite and (folder.metrics.exists() or written_files(folder.best)):
            check_same_run(stored_fingerprint(folder.path), self.fingerprint, folder.path, self.split)

    def check_steps_left(self, loader: PromptLoader, is_out_of_patience: bool) -> None:
        """Refuses a changed config for a finished run, since no step would ever use it."""
        if self.checkpoint is None:
            return
        if not self.folder.unfinished.exists():
            # With save_at_end, a checkpoint older than the logs is one that the user has gone back to.
            logged = 0 if self.cfg.save_at_end else self.folder.last_metrics().get("step", 0)
            reached = max(self.position.step, logged)
            if loader.finished or loader.last_step <= reached:
                ConfigHistory(self.folder).check_unchanged(self.cfg, reached, "max_steps or epochs")
            elif is_out_of_patience and self.folder.last_metrics()["step"] == reached:
                ConfigHistory(self.folder).check_unchanged(self.cfg, reached, "eval.patience")
        if loader.finished:
            log.info(f"The run has taken all its {self.position.step} steps, so nothing more is trained.")

    def restore(
        self, state: TrainingState, before_save: Callable[[float | None], None] | None = None
    ) -> None:
        """Fills `state` from the newest checkpoint, if there is one, and rewinds the folder to that step.

        Later checkpoints save the same `state`. `before_save` may wait for background work, and its argument
        is the timeout in seconds.
        """
        self._state, self._before_save = state, before_save
        if self.checkpoint is not None:
            self.checkpoint.restore(state)
            log.info(f"Resuming from {self.checkpoint.path}")
        self.commit_step(self.position)
        self.world.barrier()
        if self.world.is_main:
            self.folder.write_logs(self._rewind_folder)
        self.world.barrier()
        self._saved_at = time.monotonic()

    def _rewind_folder(self) -> None:
        # When a run restarts for lack of a checkpoint, `best/` is its only trained model, so it is kept.
        self.folder.rewind(self.position.step, keep_best=not self.cfg.overwrite)
        ConfigHistory(self.folder).rewind(self.position.step)
        replace_text(self.folder.fingerprint, json.dumps(storable(self.fingerprint), indent=2))
        # An online run's pair log says which of its rows it has trained on.
        trained = self.split.train_rows if Key.TRAINS_ON in self.fingerprint else None
        save_row_keys(self.split.dataset, self.folder.row_keys, trained)
        self.folder.mark_unfinished(self.position.step)

    def commit_step(self, position: Position) -> None:
        """Marks a step as complete. Between an update and this call, the run cannot be saved."""
        self.position, self._num_updates = position, self._state.learner.num_updates

    def save_if_due(self, is_last: bool) -> None:
        minutes = self.cfg.save_every_n_minutes
        is_time = minutes is not None and self.world.from_main(
            time.monotonic() - self._saved_at >= 60 * minutes
        )
        is_step = is_due(self.position.step, self.cfg.save_every_n_steps)
        if is_time or is_step or (is_last and self.cfg.save_at_end):
            self.save()

    def save(self, seconds_to_wait: float | None = None) -> None:
        """Saves the last committed step, unless that has been saved or has failed to save before."""
        if self.position.step <= self._tried_step:
            return
        self.world.barrier()  # a rank that has failed meanwhile is noticed here
        self._tried_step = self.position.step
        self._flush_logs()
        if self._before_save is not None:
            self._before_save(seconds_to_wait)
        keep = self.cfg.keep_last_n_checkpoints
        save_checkpoint(
            self.folder.checkpoints, self._state, self.source, self.position, self.fingerprint, keep
        )
        self._saved_step, self._saved_at = self.position.step, time.monotonic()
        if self.world.is_main:
            self.folder.write_logs(lambda: self.folder.mark_unfinished(self._saved_step))

    def _flush_logs(self) -> None:
        """Flushes the logs to disk. A checkpoint ahead of the logs would leave a gap in them on a resume."""
        failure, logs = None, (self.folder.metrics, self.folder.pairs)
        try:
            if self.world.is_main:
                self.folder.write_logs(lambda: sync(*filter(Path.exists, logs)))
        except RunError as error:
            failure = f"Step {self.position.step} is not saved: {error}. Earlier checkpoints are intact."
        if failure := self.world.from_main(failure):
            raise RunError(failure)

    @contextmanager
    def saving_on_stop(
        self, stop: StopSignal, loader: PromptLoader, wind_down: Callable[[float], None]
    ) -> Iterator[None]:
        """Saves before a signal or an error ends this block, unless the error came within an update.

        It then calls `wind_down` on all ranks, with the seconds that it may wait.
        """
        with stop.listening():
            try:
                with stop.sharing_failures(self._is_committed):
                    yield
                    self.world.barrier()
            except Failed as failure:
                failure.explain(f"Step {loader.position.step}", self._save_after_failure())
                wind_down(SECONDS_AFTER_AN_ERROR)
                raise
            except Stopped:
                self.save(SECONDS_TO_WAIT_ON_STOP)
                log.info(f"\nStopped after step {self.position.step}. {RESUME}")
                wind_down(SECONDS_AFTER_A_SIGNAL)
                raise
            except RunError as error:
                raise RunError(f"Step {loader.position.step}: {error}") from error

    def _is_committed(self) -> bool:
        learner = self._state.learner
        return not learner.is_updating and learner.num_updates == self._num_updates

    def _save_after_failure(self) -> str:
        """Tries to save, and returns a message that tells the user the outcome."""
        try:
            self.save(SECONDS_TO_WAIT_ON_STOP)
        except RunError as error:
            return f"{error} {RESUME}"
        if not self._saved_step:
            return "Nothing is saved."
        return f"The run is saved as of step {self._saved_step}. {RESUME}"
