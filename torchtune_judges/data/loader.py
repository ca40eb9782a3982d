"""Splits each step's prompts among the ranks, and draws a prompt less often while it keeps tying."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchtune.data import padded_collate

from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data.mixtures import Mixture
from torchtune_judges.data.splits import PromptSplit
from torchtune_judges.processes.world import World
from torchtune_judges.records import Prompt, TrainerState

MAX_STREAK = 3  # each tie halves a prompt's weight, down to this power of 2


@dataclass
class TieRecord:
    """Counts each prompt's consecutive ties, for `sampling.skip_tied`. It is the same on every rank."""

    streaks: dict[int, int] = field(default_factory=dict)  # consecutive ties, by row
    # `streaks` as of the first request for each epoch's order, which comes early when sampling ahead
    by_epoch: dict[int, dict[int, int]] = field(default_factory=dict)

    def note(self, outcomes: Iterable[tuple[int, bool]], epoch: int) -> None:
        """Records a step's outcomes: each row, with whether it gave a pair."""
        for row, gave_pair in sorted(outcomes):
            streak = self.streaks.pop(row, 0)
            if not gave_pair:
                self.streaks[row] = min(streak + 1, MAX_STREAK)
        self.by_epoch = {number: streaks for number, streaks in self.by_epoch.items() if number >= epoch}

    def redraw(self, rows: np.ndarray, epoch: int, seed: int, shuffle: bool) -> np.ndarray:
        """Returns `len(rows)` draws. Each row is drawn in proportion to its weight, rounded up or down."""
        streaks = self.by_epoch.setdefault(epoch, dict(self.streaks))
        weights = 0.5 ** np.array([streaks.get(row, 0) for row in rows.tolist()])
        if len(set(weights)) < 2:
            return rows
        rng = np.random.default_rng([seed, epoch, 3])
        points = (np.arange(len(rows)) + rng.random()) / len(rows) * weights.sum()
        drawn = rows[np.searchsorted(weights.cumsum(), points)]
        return rng.permutation(drawn) if shuffle else drawn

    def state_dict(self) -> dict[str, Any]:
        return {"streaks": self.streaks, "by_epoch": self.by_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def by_row(streaks: dict[str, int]) -> dict[int, int]:  # JSON has turned the keys into text
            return {int(row): streak for row, streak in streaks.items()}

        self.streaks = by_row(state.get("streaks", {}))
        self.by_epoch = {int(epoch): by_row(own) for epoch, own in state.get("by_epoch", {}).items()}


@dataclass(frozen=True)
class PromptBatch:
    """One rank's prompts for a step. It can be empty at the end of an epoch."""

    prompts: Sequence[Prompt]
    tokens: Tensor  # [prompts, longest], right-padded
    lengths: Tensor  # [prompts]

    @classmethod
    def collate(cls, prompts: Sequence[Prompt], pad_id: int) -> "PromptBatch":
        if not prompts:
            return cls([], torch.zeros(0, 0, dtype=torch.long), torch.zeros(0, dtype=torch.long))
        rows = [{"tokens": list(prompt.token_ids), "length": len(prompt.token_ids)} for prompt in prompts]
        batch = padded_collate(rows, pad_direction="right", keys_to_pad=["tokens"], padding_idx=pad_id)
        return cls(prompts, batch["tokens"], batch["length"])


@dataclass(frozen=True)
class Position:
    """A run's position in the data. It counts rows over all ranks, so it holds for any world size."""

    step: int = 0
    epoch: int = 0
    rows_in_epoch: int = 0
    steps_in_epoch: int = 0


class PromptLoader:
    """Yields each step's prompts for this rank. An epoch's last step may be short, so no row is lost."""

    def __init__(
        self,
        split: PromptSplit,
        cfg: DataKeys,
        rank: int,
        world_size: int,
        start: Position,
        ties: TieRecord | None = None,
    ) -> None:
        self.split = split
        self.cfg = cfg
        self.rank = rank
        self.world_size = world_size
        self.ties = ties  # for `sampling.skip_tied`
        self.start = self.position = start
        self.dropped_rows: list[int] = []  # overlong ones, in this step and on this rank
        self._has_ended = False
        self._order = lru_cache(maxsize=1)(self._drawn)
        self.step_rows = cfg.batch_size * cfg.gradient_accumulation_steps * world_size

    @property
    def num_dropped(self) -> int:
        return len(self.dropped_rows)

    def _steps_left_in_epoch(self, at: Position) -> int:
        by_rows = math.ceil((len(self.split.train_rows) - at.rows_in_epoch) / self.step_rows)
        limit = self.cfg.max_steps_per_epoch
        return by_rows if limit is None else max(0, min(by_rows, limit - at.steps_in_epoch))

    @cached_property
    def last_step(self) -> int:
        """The number of the last step. With `sampling.min_pairs`, the prompts may run out before it."""
        if self.cfg.sampling.min_pairs and self.cfg.max_steps is not None:
            return self.cfg.max_steps
        later_epochs = self.cfg.epochs - self.start.epoch - 1
        left = self._steps_left_in_epoch(self.start) + later_epochs * self._steps_left_in_epoch(Position())
        last = self.start.step + max(0, left)
        return last if self.cfg.max_steps is None else min(last, self.cfg.max_steps)

    @property
    def finished(self) -> bool:
        at = self.position
        epochs_done = at.epoch + (not self._steps_left_in_epoch(at))
        return self._has_ended or at.step >= self.last_step or epochs_done >= self.cfg.epochs

    def end_early(self) -> None:
        """Makes this step the last. `last_step` stays as it was planned."""
        self._has_ended = True

    def __iter__(self) -> Iterator[tuple[int, Iterator[PromptBatch]]]:
        """Yields each step's number, from 1, and its batches: one, or more with `sampling.min_pairs`."""
        while not self.finished:
            at = self.position
            if not self._steps_left_in_epoch(at):
                at = Position(at.step, at.epoch + 1)
            self.position = replace(at, step=at.step + 1, steps_in_epoch=at.steps_in_epoch + 1)
            self.dropped_rows = []
            yield self.position.step, self._batches()

    def fork(self) -> "PromptLoader":
        """Returns a loader that yields the same steps from the same start, and advances independently."""
        return PromptLoader(self.split, self.cfg, self.rank, self.world_size, self.start, self.ties)

    def note_outcomes(self, outcomes: list[tuple[int, bool]], world: World) -> None:
        """Records whether each of this rank's rows in a step gave a pair. Every rank must call this."""
        if self.ties is not None:
            outcomes = [*outcomes, *((row, False) for row in self.dropped_rows)]
            self.ties.note(world.gather_lists(outcomes), self.position.epoch)

    def take_rows(self) -> np.ndarray:
        """Returns all ranks' next batch of row numbers, and moves past them."""
        at = self.position
        rows = self._order(at.epoch)[at.rows_in_epoch : at.rows_in_epoch + self.step_rows]
        self.position = replace(at, rows_in_epoch=at.rows_in_epoch + len(rows))
        return rows

    def _batches(self) -> Iterator[PromptBatch]:
        draws: Counter[int] = Counter()
        for _ in range(self.cfg.sampling.max_rounds if self.cfg.sampling.min_pairs else 1):
            at = self.position
            if not len(rows := self.take_rows()):
                return
            epoch = at.epoch + at.rows_in_epoch / len(self.split.train_rows)
            state = TrainerState(at.step - 1, self.last_step, epoch)
            kept = []
            for index, row in enumerate(rows.tolist()):
                if index % self.world_size == self.rank:
                    prompt = replace(self.split.dataset[row], trainer_state=state, repeat=draws[row])
                    if self.split.fits(prompt):
                        kept.append(prompt)
                    else:
                        self.dropped_rows.append(prompt.row)
                draws[row] += 1
            yield PromptBatch.collate(kept, self.split.dataset.tokenizer.pad_id)

    def _drawn(self, epoch: int) -> np.ndarray:
        """Returns the epoch's rows in order. A redrawn row comes from the same part of a mixture."""
        order, dataset = self._shuffled(epoch), self.split.dataset
        if self.ties is None:
            return order
        order, starts = order.copy(), dataset.starts if isinstance(dataset, Mixture) else [0, len(dataset)]
        for own in [(start <= order) & (order < end) for start, end in pairwise(starts)]:
            order[own] = self.ties.redraw(order[own], epoch, self.cfg.seed, self.cfg.shuffle)
        return order

    def _shuffled(self, epoch: int) -> np.ndarray:
        rows = self.split.train_rows
        if isinstance(self.split.dataset, Mixture):
            return self.split.dataset.epoch_order(rows, epoch, self.cfg.seed if self.cfg.shuffle else None)
        return (
            np.random.default_rng([self.cfg.seed, epoch, 1]).permutation(rows) if self.cfg.shuffle else rows
        )
