"""Where a run starts, and what it has saved."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchtune_judges.checkpoint.fingerprint import check_same_run, run_fingerprint, storable, template_digest
from torchtune_judges.checkpoint.format import Checkpoint, save_checkpoint
from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import Position, PromptLoader
from torchtune_judges.data.loader import TieRecord
from torchtune_judges.data.separation import save_row_keys
from torchtune_judges.data.splits import PromptSplit, check_enough_prompts
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.judges.state import JudgeState
from torchtune_judges.models import ModelSource
from torchtune_judges.processes import Stopped, StopSignal, World
from torchtune_judges.processes.world import Failed
from torchtune_judges.storage.atomic import replace_text, sync, written_files
from torchtune_judges.storage.config_history import ConfigHistory
from torchtune_judges.storage.fingerprint_keys import Key
from torchtune_judges.storage.ownership import list_checkpoints, stored_fingerprint
from torchtune_judges.storage.run_folder import RunFolder
from torchtune_judges.training.learner import Learner
from torchtune_judges.training.prefetch import RolloutPrefetcher
from torchtune_judges.training.weight_sync import WeightSync, is_due

log = logging.getLogger(__name__)


RESUME = "To go on, set resume_from_checkpoint=true."
STOPPING_SECONDS = 2.0


class CheckpointManager:
    """Making one checks that the run may use its folder. Nothing there changes before `begin`."""

    def __init__(
        self, cfg: OnlineConfig, world: World, folder: RunFolder, source: ModelSource, split: PromptSplit
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.folder = folder
        self.source = source
        self.split = split
        self.lookahead: RolloutPrefetcher | None = None  # to be set after `begin`
        check_enough_prompts(split, cfg)
        if world.is_main:
            folder.lock()
            folder.recover()
        world.barrier()
        saved = list_checkpoints(folder.checkpoints) if cfg.resume_from_checkpoint else []
        self.checkpoint = Checkpoint.open(saved[-1]) if saved else None
        self.position = self.checkpoint.position if self.checkpoint else Position()
        self._saved_step = self._tried_step = self.position.step

        if self.checkpoint is None:
            inputs = [source.folder, *([source.adapter.folder] if source.adapter else [])]
            for path in (folder.final, folder.adapter, folder.best, folder.best / "adapter", folder.base):
                if path.resolve() in map(Path.resolve, inputs):
                    raise InputError(
                        f"output_dir: this run would delete {path}, the model that it starts from."
                    )
        elif cfg.max_steps is not None and cfg.max_steps < self.position.step:
            raise InputError(f"max_steps: is {cfg.max_steps}, but {self.checkpoint.path} is past that.")
        folder.check_usable(cfg)
        restarts = self.checkpoint is None and not cfg.overwrite

        self.fingerprint = run_fingerprint(cfg, source, split, world)
        if self.checkpoint is not None:
            stored = self.checkpoint.fingerprint
            # Before format 4, only the checkpoint's copy of the template tells what it was.
            if Key.CHAT_TEMPLATE not in stored and isinstance(source.chat_template, str):
                stored = stored | {Key.CHAT_TEMPLATE: template_digest(self.checkpoint.chat_template())}
            check_same_run(stored, self.fingerprint, self.checkpoint.path, split)
            self.checkpoint.verify(world)
        elif restarts and (folder.metrics.exists() or written_files(folder.best)):
            check_same_run(stored_fingerprint(folder.path), self.fingerprint, folder.path, split)
        self.ties = None
        if cfg.sampling.skip_tied:
            self.ties = TieRecord.from_json(self.checkpoint.ties() if self.checkpoint else {})
            if cfg.epochs == 1:
                log.warning("Warning: sampling.skip_tied acts from the second epoch on, and epochs is 1.")

    def commit_step(self, position: Position) -> None:
        """Marks a step as complete, once its update is done. A save from here on holds this step."""
        self._judge_state.commit(position.step)
        self.position, self._num_updates = position, self._learner.num_updates

    def begin(self, learner: Learner, weight_sync: WeightSync, judge_state: JudgeState) -> None:
        """Restores the newest checkpoint, if any, and takes the folder back to that step."""
        self._learner, self._weight_sync, self._judge_state = learner, weight_sync, judge_state
        if self.checkpoint is not None:
            self.checkpoint.restore(learner, weight_sync)
            judge_state.load_state_dict(self.checkpoint.judge_state(self.world, judge_state.judge))
            log.info(f"Resuming from {self.checkpoint.path}")
        self._num_updates = learner.num_updates
        self.world.barrier()
        if self.world.is_main:
            self.folder.write_logs(self._take_folder_back)
        self.world.barrier()
        self._saved_at = time.monotonic()

    def _take_folder_back(self) -> None:
        # A run that starts again for want of a checkpoint has no other trained model than its best.
        self.folder.rewind(self.position.step, keep_best=not self.cfg.overwrite)
        ConfigHistory(self.folder).rewind(self.position.step)
        replace_text(self.folder.fingerprint, json.dumps(storable(self.fingerprint), indent=2))
        save_row_keys(self.split.dataset, self.folder.row_keys)
        self.folder.mark_unfinished(self.position.step)

    def check_has_effect(self, loader: PromptLoader) -> None:
        """A run with no step left is not recorded under settings that it never used."""
        if self.checkpoint is None:
            return
        if not self.folder.unfinished.exists():
            # With save_at_end, a checkpoint older than the logs is one that the user has gone back to.
            logged = 0 if self.cfg.save_at_end else self.folder.last_metrics().get("step", 0)
            reached = max(self.position.step, logged)
            if loader.finished or loader.last_step <= reached:
                ConfigHistory(self.folder).check_describes(self.cfg, reached)
        if loader.finished:
            log.info(f"The run has taken all its {self.position.step} steps, so nothing more is trained.")

    @contextmanager
    def safeguard(self, stop: StopSignal, loader: PromptLoader) -> Iterator[None]:
        """Saves before a signal or an error ends this block, unless the error struck within an update."""
        with stop.listening():
            try:
                with stop.sharing_failures(self._is_between_updates):
                    yield
                    self.world.barrier()
            except Stopped:
                self.save_on_stop(loader.position.step)
                raise
            except RunError as error:
                raise RunError(f"Step {loader.position.step}: {error}") from error

    def _is_between_updates(self) -> bool:
        return not self._learner.is_updating and self._learner.num_updates == self._num_updates

    def save_if_due(self, is_last: bool) -> None:
        minutes = self.cfg.save_every_n_minutes
        is_time = minutes is not None and self.world.from_main(
            time.monotonic() - self._saved_at >= 60 * minutes
        )
        if (
            is_time
            or is_due(self.position.step, self.cfg.save_every_n_steps)
            or (is_last and self.cfg.save_at_end)
        ):
            self.save(seconds_to_wait=None)

    def save_on_stop(self, current_step: int) -> None:
        """Call it while handling `Stopped`."""
        cause, step = sys.exception(), self.position.step
        if not isinstance(cause, Failed):
            self.save()
            log.info(f"\nStopped after step {step}. {RESUME}")
            return
        try:
            self.save()
            outcome = f"The run is saved as of step {self._saved_step}." if self._saved_step else ""
        except RunError as error:
            outcome = str(error)
        cause.explain(f"Step {current_step}", f"{outcome} {RESUME}" if outcome else "Nothing is saved.")

    def save(self, seconds_to_wait: float | None = STOPPING_SECONDS) -> None:
        """A save that failed is not tried again. It may wait so long for the verdicts of the steps ahead."""
        if self.position.step > self._tried_step:
            self.world.barrier()  # where a process that has failed meanwhile is noticed
            self._tried_step = self.position.step
            self._complete_logs()
            if self.lookahead:
                self.lookahead.wait_for_verdicts(seconds_to_wait)
            ahead = self.lookahead.state_dict() if self.lookahead else {}
            save_checkpoint(
                self.folder.checkpoints,
                self._learner,
                self._weight_sync,
                self.source,
                self.position,
                self.fingerprint,
                self.cfg.keep_last_n_checkpoints,
                self._judge_state.state_dict(),
                ahead,
                self.ties.as_json() if self.ties else None,
            )
            self._saved_step, self._saved_at = self.position.step, time.monotonic()
            if self.world.is_main:
                self.folder.write_logs(lambda: self.folder.mark_unfinished(self._saved_step))

    def _complete_logs(self) -> None:
        """A checkpoint must never be ahead of the logs, or a resume would leave a gap in them."""
        failure, logs = None, (self.folder.metrics, self.folder.pairs)
        try:
            if self.world.is_main:
                self.folder.write_logs(lambda: sync(*filter(Path.exists, logs)))
        except RunError as error:
            failure = f"Step {self.position.step} is not saved: {error}. Earlier checkpoints are whole."
        if failure := self.world.from_main(failure):
            raise RunError(failure)
