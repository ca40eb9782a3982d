"""Splits prompts into training and held-out ones, and deals each step's prompts to the processes."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor
from torchtune.data import padded_collate

from torchtune_judges.config.schema import DataKeys
from torchtune_judges.data.dataset import PromptDataset
from torchtune_judges.errors import InputError
from torchtune_judges.records import Prompt, TrainerState

log = logging.getLogger(__name__)

# A data set up to this size is tokenized at the start. In a larger one, a prompt is measured in its turn.
MAX_SCREENED_ROWS = 10_000
NUM_MEASURED = 1000


@dataclass(frozen=True)
class PromptBatch:
    """One process's prompts for a step. It can be empty at an epoch's end."""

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
class PromptSplit:
    dataset: PromptDataset
    train_rows: np.ndarray
    held_out: list[Prompt]
    max_prompt_tokens: int
    longest_prompt: int  # in a large data set, of those with the most bytes


def split_prompts(
    dataset: PromptDataset, num_held_out: int, seed: int, context: int, max_new_tokens: int
) -> PromptSplit:
    """Drops overlong prompts and holds some out. No copy of a held-out prompt stays in training."""
    room = context - max_new_tokens
    limit = math.inf if dataset.max_prompt_tokens is None else dataset.max_prompt_tokens
    if room < 1:
        raise InputError(f"sampling.max_new_tokens: must be below the model's context of {context} tokens.")
    if dataset.num_empty:
        log.warning(f"Skipped {dataset.num_empty} rows with an empty prompt.")

    rows = np.arange(len(dataset))
    screened = len(dataset) <= MAX_SCREENED_ROWS
    # In a large data set: the prompts with the most bytes, and a sample of all, since tokens differ in size.
    largest = np.argsort(dataset.prompt_sizes)[-NUM_MEASURED:]
    measured = rows if screened else np.concatenate([largest, rows[:: len(rows) // NUM_MEASURED + 1]])
    lengths = np.array([len(dataset[row].token_ids) for row in measured])
    if screened:
        rows = rows[lengths <= limit]
        if not len(rows):
            raise InputError(
                f"dataset.max_prompt_tokens: is {limit}, but the shortest prompt has {min(lengths)}."
            )
        if lengths[longest := rows[lengths[rows].argmax()]] > room:
            raise InputError(
                f"sampling.max_new_tokens: {max_new_tokens} and the {lengths[longest]} prompt tokens of "
                f"{dataset[longest].origin} exceed the model's context of {context}. "
                f"Lower it, or set dataset.max_prompt_tokens={room} to drop such prompts."
            )
        if dropped := len(dataset) - len(rows):
            log.warning(
                f"Dropped {dropped} of {len(dataset)} prompts over dataset.max_prompt_tokens={limit}."
            )
    max_prompt_tokens = int(min(limit, room))

    hashes = np.frombuffer(dataset.prompt_hashes, dtype=np.int64)
    held_out: dict[int, Prompt] = {}
    for row in map(int, np.random.default_rng(seed).permutation(rows)):
        if len(held_out) == num_held_out:
            break
        if hashes[row] not in held_out and len((prompt := dataset[row]).token_ids) <= max_prompt_tokens:
            held_out[hashes[row]] = prompt
    train_rows = rows[~np.isin(hashes[rows], np.array(list(held_out), dtype=np.int64))]
    longest_prompt = int(lengths.max(initial=0, where=lengths <= max_prompt_tokens))
    if not screened and lengths[0] > max_prompt_tokens:  # prompts that were not measured may reach the limit
        longest_prompt = max_prompt_tokens
    return PromptSplit(dataset, train_rows, list(held_out.values()), max_prompt_tokens, longest_prompt)


def check_enough_prompts(split: PromptSplit, cfg: DataKeys) -> None:
    if not len(split.train_rows):
        raise InputError(
            f"eval.num_prompts: holding out {cfg.eval.num_prompts} leaves none of the "
            f"{len(split.held_out)} distinct prompts to train on. Lower it, or set it to 0."
        )


@dataclass(frozen=True)
class Position:
    """How far a run has come. It counts rows over all processes, so it holds for any number of them."""

    step: int = 0
    epoch: int = 0
    rows_in_epoch: int = 0
    steps_in_epoch: int = 0


class PromptLoader:
    """Deals out each step's prompts. An epoch's last step is short: no prompt is lost or repeated."""

    def __init__(
        self, split: PromptSplit, cfg: DataKeys, rank: int, world_size: int, start: Position
    ) -> None:
        check_enough_prompts(split, cfg)
        self.split = split
        self.cfg = cfg
        self.rank = rank
        self.world_size = world_size
        self.start = self.position = start
        self.num_dropped = 0  # in this step, on this process
        self._order = lru_cache(maxsize=1)(self._shuffled)
        self.step_rows = cfg.batch_size * cfg.gradient_accumulation_steps * world_size

    def _steps_left_in_epoch(self, at: Position) -> int:
        by_rows = math.ceil((len(self.split.train_rows) - at.rows_in_epoch) / self.step_rows)
        limit = self.cfg.max_steps_per_epoch
        return by_rows if limit is None else max(0, min(by_rows, limit - at.steps_in_epoch))

    @cached_property
    def last_step(self) -> int:
        """With a quota of pairs, the prompts may run out before this step."""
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
        return at.step >= self.last_step or epochs_done >= self.cfg.epochs

    def __iter__(self) -> Iterator[tuple[int, Iterator[PromptBatch]]]:
        """Each step's number, from 1, and its batches: one, and more for a step that asks for more pairs."""
        while not self.finished:
            at = self.position
            if not self._steps_left_in_epoch(at):
                at = Position(at.step, at.epoch + 1)
            self.position = replace(at, step=at.step + 1, steps_in_epoch=at.steps_in_epoch + 1)
            self.num_dropped = 0
            yield self.position.step, self._batches()

    def _batches(self) -> Iterator[PromptBatch]:
        for _ in range(self.cfg.sampling.max_rounds if self.cfg.sampling.min_pairs else 1):
            at = self.position
            rows = self._order(at.epoch)[at.rows_in_epoch : at.rows_in_epoch + self.step_rows]
            if not len(rows):
                return
            self.position = replace(at, rows_in_epoch=at.rows_in_epoch + len(rows))
            epoch = at.epoch + at.rows_in_epoch / len(self.split.train_rows)
            state = TrainerState(at.step - 1, self.last_step, epoch)
            own = rows[self.rank :: self.world_size]
            prompts = [replace(self.split.dataset[row], trainer_state=state) for row in own]
            kept = [prompt for prompt in prompts if len(prompt.token_ids) <= self.split.max_prompt_tokens]
            self.num_dropped += len(prompts) - len(kept)
            yield PromptBatch.collate(kept, self.split.dataset.tokenizer.pad_id)

    def _shuffled(self, epoch: int) -> np.ndarray:
        rows = self.split.train_rows
        return (
            np.random.default_rng([self.cfg.seed, epoch, 1]).permutation(rows) if self.cfg.shuffle else rows
        )
