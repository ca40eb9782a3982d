"""Where a run starts, and what it has saved."""

import json
import logging

from torchtune_judges.config import Config
from torchtune_judges.data import Position
from torchtune_judges.data.loader import PromptSplit
from torchtune_judges.errors import InputError
from torchtune_judges.files import sync
from torchtune_judges.models import ModelSource
from torchtune_judges.processes import World
from torchtune_judges.reporting.run_folder import RunFolder
from torchtune_judges.training.checkpoints import Checkpoint, list_checkpoints, save_checkpoint
from torchtune_judges.training.followers import Followers, is_due
from torchtune_judges.training.identity import check_same_run, run_identity
from torchtune_judges.training.learner import Learner

log = logging.getLogger(__name__)


class Progress:
    """Making one checks that the run may use its folder. Nothing there changes before `begin`."""

    def __init__(
        self, cfg: Config, world: World, folder: RunFolder, source: ModelSource, split: PromptSplit
    ) -> None:
        self.cfg = cfg
        self.world = world
        self.folder = folder
        self.source = source
        if world.is_main:
            folder.lock()
        world.barrier()
        saved = list_checkpoints(folder.checkpoints) if cfg.resume_from_checkpoint else []
        self.checkpoint = Checkpoint.open(saved[-1]) if saved else None
        self.position = self.checkpoint.position if self.checkpoint else Position()
        self._saved_step = self.position.step

        # A run that was killed before its first checkpoint may start again.
        restarts = cfg.resume_from_checkpoint and folder.identity.exists() and not folder.final.exists()
        if self.checkpoint is None:
            if folder.final.resolve() == source.folder.resolve():
                raise InputError(
                    f"output_dir: this run would delete {folder.final}, the model that it starts from."
                )
            if not (cfg.overwrite or restarts):
                folder.check_unused()
        elif cfg.max_steps is not None and cfg.max_steps < self.position.step:
            raise InputError(f"max_steps: is {cfg.max_steps}, but {self.checkpoint.path} is past that.")

        self.identity = run_identity(cfg, source, split, world)
        if self.checkpoint is not None:
            check_same_run(self.checkpoint.identity, self.identity, self.checkpoint.path)
        elif restarts and folder.metrics.exists() and not cfg.overwrite:
            check_same_run(
                json.loads(folder.identity.read_text(encoding="utf-8")), self.identity, folder.path
            )

    def begin(self, learner: Learner, followers: Followers) -> None:
        """Restores the newest checkpoint, if any, and takes the folder back to that step."""
        self._trained = learner, followers
        if self.checkpoint is not None:
            self.checkpoint.restore(learner, followers)
            log.info(f"Resuming from {self.checkpoint.path}")
        self.world.barrier()
        if self.world.is_main:
            self.folder.rewind(self.position.step)
            self.folder.identity.write_text(json.dumps(self.identity, indent=2), encoding="utf-8")
        self.world.barrier()

    def save_if_due(self, is_last: bool) -> None:
        if is_due(self.position.step, self.cfg.save_every_n_steps) or (is_last and self.cfg.save_at_end):
            self.save()

    def save_on_stop(self) -> None:
        self.save()
        log.info(f"\nStopped after step {self.position.step}. To go on, set resume_from_checkpoint=true.")

    def save(self) -> None:
        if self.position.step > self._saved_step:
            if self.world.is_main:  # a checkpoint must never be ahead of the logs
                sync(self.folder.metrics, self.folder.pairs)
            keep = self.cfg.keep_last_n_checkpoints
            save_checkpoint(
                self.folder.checkpoints, *self._trained, self.source, self.position, self.identity, keep
            )
            self._saved_step = self.position.step
