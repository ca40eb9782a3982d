"""The completions in flight, one a slot: they start, grow a few tokens at a time, and leave."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_judges.errors import Diverged
from torchtune_judges.records import Completion
from torchtune_judges.sampling.engine import Engine
from torchtune_judges.sampling.graphs import GraphedSteps
from torchtune_judges.sampling.pace import Pace
from torchtune_judges.sampling.slots import Slots
from torchtune_judges.sampling.stops import Stops


@dataclass
class Live:
    prompt: int  # index in the batch
    sample: int
    draws: Sequence[int]  # the seed of its random draws
    given: int  # its tokens that were not sampled, such as the prompt's
    count: int = 0  # those that were, at the last look
    turn_start: int = 0  # those of them that are of earlier turns

    @property
    def length(self) -> int:
        return self.given + self.count


class Ended(NamedTuple):
    row: Live
    turn: Completion
    past: Any  # what the cache held of all its tokens but the last, if that was asked for


class Decoding:
    """A row's place in `live` is its slot."""

    def __init__(self, engine: Engine, slots: Slots, stops: Stops, pace: Pace, uses_graphs: bool) -> None:
        self.engine, self.slots, self.stops, self.pace = engine, slots, stops, pace
        self.uses_graphs = uses_graphs
        self.live: list[Live] = []
        self._graphs: GraphedSteps | None = None

    def clear(self) -> None:
        self.live = []
        self.slots.done.fill_(True)

    def room(self, waiting: int, samples: int, prompt_length: int, reserved: int = 0) -> int:
        """How many of the `waiting` prompts to start now. Some slots may be `reserved`."""
        free = self.slots.size - len(self.live) - reserved
        fit = min(waiting, free // samples)
        # A prefill reads all weights, so it waits until it can serve several prompts.
        if self.live and fit < waiting and free < self.slots.size // 8:
            return 0
        return min(fit, math.ceil(self.pace.prefill_tokens / prompt_length))

    def start(self, new: list[Live], tokens: Tensor, lengths: Tensor) -> None:
        """Each prompt of `tokens` [prompts, length] gets an equal share of the `new` rows."""
        self.engine.prefill(self.slots, self._open(new), tokens, lengths)

    def resume(self, rows: list[Live], pasts: Sequence[Any], new_ids: Sequence[Sequence[int]]) -> None:
        """Begins the next turn of rows that have left. Those with the most `new_ids` must come first."""
        starts = [row.length - len(ids) for row, ids in zip(rows, new_ids, strict=True)]
        self.engine.extend(self.slots, self._open(rows), pasts, starts, new_ids)

    def _open(self, new: list[Live]) -> slice:
        shape = (self.slots.max_new_tokens, 2)
        noise = np.stack([np.random.default_rng(row.draws).random(shape, dtype=np.float32) for row in new])
        rows = slice(len(self.live), len(self.live) + len(new))
        self.slots.open(rows, torch.tensor([row.length for row in new]), torch.from_numpy(noise))
        if any(row.count for row in new):
            self.slots.count[rows] = torch.tensor([[row.count] for row in new])
        self.live += new
        return rows

    def decode(self, most_steps: int | None = None) -> None:
        slots, live, pace = self.slots, self.live, self.pace
        if self.uses_graphs and self._graphs is None:  # only now has a prefill made the cache's states
            self._graphs = GraphedSteps([*slots.drafts, *slots.memory.states])
        steps = min(
            most_steps or pace.tokens_per_check, slots.max_new_tokens - min(row.count for row in live)
        )
        num_rows, filled = min(pace.rows(len(live)), slots.size), max(row.length for row in live)
        # The fused kernel stops at each row's own end, so one graph serves all lengths.
        reads_whole_span = self.engine.model.kernels.is_plain("decode_attention")
        for ahead in range(steps):
            span = min(pace.span(filled + ahead), slots.length) if reads_whole_span else slots.length
            step = partial(self.engine.decode, slots, num_rows, span)
            if self._graphs is None:
                step()
            else:
                self._graphs.run((num_rows, span), step)
                self.uses_graphs = self._graphs.failure is None

    def retire(self, with_past: bool = False) -> list[Ended]:
        """Removes the rows that have ended from `live`, and fills their slots from its end."""
        slots, live = self.slots, self.live
        state = torch.cat([slots.count, slots.done], dim=1)[: len(live)].tolist()
        written = slots.tokens[: len(live)].cpu() if self.stops.strings else None
        ended = []
        for slot, (count, done) in reversed(list(enumerate(state))):
            row = live[slot]
            if written is not None:
                turn = written[slot, row.turn_start : count].tolist()
                if end := self.stops.string_end(turn, row.count - row.turn_start):
                    slots.done[slot] = done = True
                    count = row.turn_start + end
            row.count = count
            if done:
                past = slots.memory.save(slot, row.length - 1) if with_past else None
                ended.append(Ended(row, self._turn(slot, row), past))
                last = live.pop()
                if slot < len(live):
                    slots.move(len(live), slot, last.length)
                    live[slot] = last
        return ended

    def _turn(self, slot: int, row: Live) -> Completion:
        own = slice(row.turn_start, row.count)
        token_ids, logprobs = self.slots.tokens[slot, own].tolist(), self.slots.logprobs[slot, own].tolist()
        if not math.isfinite(sum(logprobs)):
            raise Diverged("The policy's logits are not finite. Check its weights, or lower optimizer.lr.")
        return self.stops.completion(token_ids, logprobs)
