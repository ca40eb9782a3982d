"""Schedules the sequences in flight over the batch's slots and the KV cache's blocks.

A sequence gets blocks as it grows. When they run out, the shortest sequence is preempted: it gives up its
slot and its blocks, and a later prefill computes its tokens again. Its random draws depend on the position
alone, so it then continues as it would have.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from torchtune_judges.errors import Diverged
from torchtune_judges.records import Completion
from torchtune_judges.sampling.base import StopConditions
from torchtune_judges.sampling.local.engine import BatchState, Engine
from torchtune_judges.sampling.local.graphs import CudaGraphRunner

# A sequence starts only if all can then grow by this fraction of `max_new_tokens`, to avoid preemptions.
HEADROOM = 1 / 32


@dataclass(frozen=True)
class SchedulerConfig:
    """How coarsely to schedule. A CPU wastes no work, and a GPU wastes some for fewer syncs and graphs."""

    tokens_per_check: int  # decode steps between checks for finished sequences
    span_multiple: int  # reference attention reads the cache up to a multiple of this
    round_rows: bool  # round the decode batch up to a power of two
    prefill_tokens: int  # the most prompt tokens in one forward pass
    block_tokens: int = 16  # tokens per block of the KV cache

    @classmethod
    def for_device(cls, device: torch.device) -> "SchedulerConfig":
        return GPU_SCHEDULING if device.type == "cuda" else CPU_SCHEDULING

    def rows(self, live: int) -> int:
        return 1 << (live - 1).bit_length() if self.round_rows else live

    def span(self, filled: int) -> int:
        return math.ceil(filled / self.span_multiple) * self.span_multiple


CPU_SCHEDULING = SchedulerConfig(tokens_per_check=1, span_multiple=1, round_rows=False, prefill_tokens=2048)
GPU_SCHEDULING = SchedulerConfig(
    tokens_per_check=16, span_multiple=256, round_rows=True, prefill_tokens=16384
)


class BlockPool:
    """Allocates the KV cache's blocks. A sequence holds a list of block numbers, which is changed in place.

    Block 0 is never allocated. Empty slots write there.
    """

    def __init__(self, size: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self._free = list(range(size, 0, -1))
        self._users = [0] * (size + 1)

    @property
    def num_free(self) -> int:
        return len(self._free)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def missing(self, blocks: list[int], tokens: int) -> int:
        """Returns how many more blocks a sequence needs to hold this many tokens."""
        return max(0, self.blocks_for(tokens) - len(blocks))

    def grow(self, blocks: list[int], tokens: int) -> None:
        blocks += self.share([self._free.pop() for _ in range(self.missing(blocks, tokens))])

    def share(self, blocks: list[int]) -> list[int]:
        """Shares the blocks with another sequence. They must be full, as nothing writes to a full block."""
        for block in blocks:
            self._users[block] += 1
        return list(blocks)

    def release(self, blocks: list[int]) -> None:
        while blocks:
            block = blocks.pop()
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)


@dataclass(eq=False)
class SequenceState:
    prompt: int  # index in the batch
    sample: int
    seed: Sequence[int]  # the seed of its random draws
    context: Sequence[int]  # all its tokens before this turn
    stops: StopConditions
    count: int = 0  # the number of tokens sampled, as of the last check
    turn_start: int = 0  # how many of those belong to earlier turns
    blocks: list[int] = field(default_factory=list)
    past: Any = None  # between two turns: what its slot held, such as a recurrent state
    # While it is preempted: this turn's tokens so far
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.context) + self.count - self.turn_start


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        slots: BatchState,
        scheduling: SchedulerConfig,
        uses_graphs: bool,
    ) -> None:
        self.engine, self.slots, self.scheduling = engine, slots, scheduling
        self.uses_graphs = uses_graphs
        self._graphs: CudaGraphRunner | None = None
        self.clear()

    def clear(self) -> None:
        self.live: list[SequenceState] = []  # a sequence's index here is its slot
        self.waiting: list[SequenceState] = []  # sequences without blocks. They go before new prompts.
        self.parked: list[SequenceState] = []  # sequences between turns, which still have their blocks
        self.pool = BlockPool(self.slots.layout.num_blocks, self.slots.layout.block_tokens)
        self.slots.done.fill_(True)

    @property
    def has_work(self) -> bool:
        return bool(self.live or self.waiting)

    def num_schedulable(self, waiting: int, samples: int, prompt_length: int, reserved: int = 0) -> int:
        """Returns how many of the `waiting` prompts to start now, leaving `reserved` slots free."""
        if self.waiting:
            return 0
        free = self.slots.size - len(self.live) - reserved
        fit = min(waiting, free // samples)
        # A prefill reads all weights, so it waits until it can serve several prompts.
        if not fit or (self.live and fit < waiting and free < self.slots.size // 8):
            return 0
        shared = prompt_length // self.pool.block_tokens
        own = self.pool.blocks_for(self._with_headroom(prompt_length)) - shared
        with_blocks = max(self._spare_blocks() // (shared + samples * own), 0 if self.live else 1)
        return min(fit, with_blocks, math.ceil(self.scheduling.prefill_tokens / prompt_length))

    def start(self, groups: list[list[SequenceState]]) -> None:
        """Prefills groups of equal size. A group's sequences have one context, and share its full blocks."""
        started = []
        for group in groups:
            if self._allocate(group):
                started.append(group)
            else:
                self.waiting += group
        if started:
            sequences = [torch.tensor([*first.context, *first.token_ids]) for first, *_ in started]
            lengths = torch.tensor([len(sequence) for sequence in sequences])
            slots = self._open([row for group in started for row in group])
            self.engine.prefill(self.slots, slots, pad_sequence(sequences, batch_first=True), lengths)

    def resume(self, rows: list[SequenceState], new_ids: Sequence[Sequence[int]]) -> None:
        """Begins the next turn of sequences whose contexts now end with `new_ids`, sorted longest first."""
        kept = []
        for row, ids in zip(rows, new_ids, strict=True):
            if row.blocks and self.pool.missing(row.blocks, row.length) <= self.pool.num_free:
                self.parked.remove(row)
                self.pool.grow(row.blocks, row.length)
                kept.append((row, row.past, row.length - len(ids), ids))
                row.past = None
            else:
                self.release(row)
                self.waiting.append(row)
        if kept:
            rows, pasts, starts, new_ids = map(list, zip(*kept, strict=True))
            self.engine.extend(self.slots, self._open(rows), pasts, starts, new_ids)

    def release(self, row: SequenceState) -> None:
        """Frees the blocks and saved state of a sequence that has no slot."""
        self.pool.release(row.blocks)
        row.past = None
        if row in self.parked:
            self.parked.remove(row)

    def advance(self, most_steps: int | None = None) -> None:
        """Restarts waiting sequences if there are blocks for them, and otherwise decodes a few tokens."""
        if rows := self._take_waiting():
            self.start([[row] for row in rows])
        else:
            self._decode(most_steps or self.scheduling.tokens_per_check)

    def retire(self, park: bool = False) -> list[tuple[SequenceState, Completion]]:
        """Removes and returns the sequences whose turn has ended. With `park`, they keep their blocks."""
        slots, live = self.slots, self.live
        state = torch.cat([slots.count, slots.done], dim=1)[: len(live)].tolist()
        has_own_stops = any(row.stops.strings or row.stops.ids != slots.stop_ids for row in live)
        written = slots.tokens[: len(live)].cpu() if has_own_stops else None
        ended = []
        for slot, (count, done) in reversed(list(enumerate(state))):
            row = live[slot]
            if written is not None:
                turn = written[slot, row.turn_start : count].tolist()
                if end := row.stops.end(turn, row.count - row.turn_start):
                    done, count = True, row.turn_start + end
            row.count = count
            if done or count == row.stops.max_new_tokens:
                ended.append((row, row.stops.completion(*self._turn(slot))))
                if park:
                    row.past = slots.cache.save(slot, row.length - 1)
                    self.parked.append(row)
                else:
                    self.release(row)
                self._vacate(slot)
        return ended

    def _with_headroom(self, length: int) -> int:
        return min(length + math.ceil(HEADROOM * self.slots.max_new_tokens), self.slots.length)

    def _spare_blocks(self) -> int:
        wanted = sum(self.pool.missing(row.blocks, self._with_headroom(row.length)) for row in self.live)
        return self.pool.num_free - wanted

    def _allocate(self, group: list[SequenceState]) -> bool:
        """Allocates blocks for a group's tokens so far. Returns False if there are too few."""
        pool, length = self.pool, group[0].length
        shared = length // pool.block_tokens
        if shared + len(group) * (pool.blocks_for(length) - shared) > pool.num_free:
            return False
        pool.grow(group[0].blocks, length)
        for row in group[1:]:
            row.blocks = pool.share(group[0].blocks[:shared])
            pool.grow(row.blocks, length)
        return True

    def _take_waiting(self) -> list[SequenceState]:
        """Takes the longest waiting sequences that fit the pool and a prefill, at least one if idle."""
        if not self.waiting:
            return []
        self.waiting.sort(key=lambda row: -row.length)
        longest = self.waiting[0].length
        while not self.live and self.pool.blocks_for(longest) > self.pool.num_free:
            self.release(self.parked[-1])
        spare, count = self._spare_blocks(), 0
        for row in self.waiting[: max(1, self.scheduling.prefill_tokens // longest)]:
            spare -= self.pool.blocks_for(self._with_headroom(row.length))
            if spare < 0 and (count or self.live):
                break
            count += 1
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        return taken

    def _open(self, new: list[SequenceState]) -> slice:
        shape = (self.slots.max_new_tokens, 2)
        noise = np.stack([np.random.default_rng(row.seed).random(shape, dtype=np.float32) for row in new])
        rows = slice(len(self.live), len(self.live) + len(new))
        lengths, counts = torch.tensor([(row.length, row.count) for row in new]).unbind(1)
        self.slots.open(rows, lengths, counts, torch.from_numpy(noise))
        for slot, row in enumerate(new, rows.start):
            if row.token_ids:
                self.slots.write(slot, row.turn_start, row.token_ids, row.logprobs)
                row.token_ids, row.logprobs = [], []
        self.live += new
        self.slots.cache.assign([row.blocks for row in self.live])
        return rows

    def _decode(self, most_steps: int) -> None:
        slots, live, scheduling = self.slots, self.live, self.scheduling
        if self.uses_graphs and self._graphs is None:  # a prefill must first create the cache's states
            self._graphs = CudaGraphRunner([*slots.buffers, *slots.cache.states], self.engine.capture_stream)
        steps = min(most_steps, slots.max_new_tokens - min(row.count for row in live))
        # The device would take a sequence with a lower limit past it, and so past the end of its slot.
        limited = [row for row in live if row.stops.max_new_tokens < slots.max_new_tokens]
        steps = min([steps, *(row.stops.max_new_tokens - row.count for row in limited)])
        self._grow(steps)
        num_rows, filled = min(scheduling.rows(len(live)), slots.size), max(row.length for row in live)
        # The fused kernel stops at each row's own end, so one graph serves all lengths.
        reads_whole_span = self.engine.model.kernels.is_reference("decode_attention")
        for ahead in range(steps):
            span = min(scheduling.span(filled + ahead), slots.length) if reads_whole_span else slots.length
            step = partial(self.engine.decode, slots, num_rows, span)
            if self._graphs is None:
                step()
            else:
                self._graphs.run((num_rows, span), step, len(live))
                self.uses_graphs = self._graphs.failure is None

    def _grow(self, steps: int) -> None:
        """Allocates blocks for `steps` more tokens, preempting if needed. One sequence always fits."""

        def tokens(row: SequenceState) -> int:
            return min(row.length - 1 + steps, self.slots.length)  # the last token is not cached yet

        while sum(self.pool.missing(row.blocks, tokens(row)) for row in self.live) > self.pool.num_free:
            if self.parked:
                self.release(self.parked[-1])
            else:
                self._preempt(min(self.live, key=lambda row: row.length))
        for row in self.live:
            self.pool.grow(row.blocks, tokens(row))
        self.slots.cache.assign([row.blocks for row in self.live])

    def _preempt(self, row: SequenceState) -> None:
        slot = self.live.index(row)
        row.token_ids, row.logprobs = self._turn(slot)
        self._vacate(slot)
        self.release(row)
        self.waiting.append(row)

    def _vacate(self, slot: int) -> None:
        """Frees a slot, and moves the last live sequence into it."""
        last = self.live.pop()
        if slot < len(self.live):
            self.slots.move(len(self.live), slot)
            self.live[slot] = last
        self.slots.close(len(self.live))

    def _turn(self, slot: int) -> tuple[list[int], list[float]]:
        """Returns the tokens of this slot's turn so far, and their log-probs."""
        own = slice(self.live[slot].turn_start, self.live[slot].count)
        token_ids, logprobs = self.slots.tokens[slot, own].tolist(), self.slots.logprobs[slot, own].tolist()
        if not math.isfinite(sum(logprobs)):
            raise Diverged("The policy's logits are not finite. Check its weights, or lower optimizer.lr.")
        return token_ids, logprobs
