"""Runs the real scheduler with no model, on long-tailed lengths, with and without paging.

    python -m benchmarks.paging [--median 2000] [--sigma 0.9]

The job is Llama-3.1-8B on 80 GB: a process has 128 prompts of 512 tokens, with two samples of up to 16,384.
Lengths are log-normal. Without paging, the same memory holds a fixed number of full-length rows.
"""

import argparse
import random
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

from benchmarks.shipped_memory import imagine
from torchtune_judges.data import PromptBatch
from torchtune_judges.models.cache import CacheLayout
from torchtune_judges.sampling.local.engine import BatchState
from torchtune_judges.sampling.local.sampler import _single_turns
from torchtune_judges.sampling.local.scheduler import GPU_SCHEDULING, Scheduler

PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 128, 2, 512, 16384
WEIGHT_BYTES, ENTRY_BYTES, PARAMETERS = 15e9, 2**17, 7e9
BYTES_PER_SECOND, FLOPS_PER_SECOND = 3e12, 6e14  # about an H100's


@dataclass
class CountingEngine:
    """Ends each row at its given length, and counts the work."""

    lengths: dict[tuple[int, int], int]
    scheduler: Any = None
    steps: int = 0
    prefilled: int = 0
    entries_read: int = 0
    model: Any = field(default_factory=MagicMock)

    def prefill(self, slots: BatchState, rows: slice, tokens: torch.Tensor, lengths: torch.Tensor) -> None:
        self.prefilled += int(lengths.sum())
        # The noise moves with its row, so it can carry the row's length.
        ends = [self.lengths[row.prompt, row.sample] for row in self.scheduler.live[rows]]
        slots.noise[rows, 0, 0] = torch.tensor(ends, dtype=torch.float32)
        self._emit(slots, rows)

    def decode(self, slots: BatchState, num_rows: int, span: int) -> None:
        self.steps += 1
        self.entries_read += int((slots.count + PROMPT_TOKENS)[~slots.done].sum())
        self._emit(slots, slice(num_rows))

    def _emit(self, slots: BatchState, rows: slice) -> None:
        slots.count[rows] += ~slots.done[rows]
        slots.done[rows] |= slots.count[rows] >= slots.noise[rows, 0, :1]

    @property
    def seconds(self) -> float:
        traffic = self.steps * WEIGHT_BYTES + self.entries_read * ENTRY_BYTES
        return traffic / BYTES_PER_SECOND + 2 * PARAMETERS * self.prefilled / FLOPS_PER_SECOND


def simulate(layout: CacheLayout, lengths: dict[tuple[int, int], int]) -> str:
    arch = SimpleNamespace(vocab_size=1, build_cache=lambda *_: _NoCache())
    slots = BatchState(arch, layout, NEW_TOKENS, [], torch.empty(0))
    engine = CountingEngine(lengths)
    stops = SimpleNamespace(
        strings=[],
        ids=set(),
        max_new_tokens=NEW_TOKENS,
        completion=lambda token_ids, logprobs: len(token_ids),
    )
    engine.scheduler = scheduler = Scheduler(engine, slots, GPU_SCHEDULING, uses_graphs=False)
    prompts = [SimpleNamespace(row=row, repeat=0) for row in range(PROMPTS)]
    batch = PromptBatch(prompts, torch.zeros(PROMPTS, PROMPT_TOKENS), torch.full((PROMPTS,), PROMPT_TOKENS))
    ended = {}
    for rollouts in _single_turns(scheduler, batch, [stops] * PROMPTS, SAMPLES, (0, 0)):
        ended |= {(one.prompt.row, n): size for one in rollouts for n, size in enumerate(one.completions)}
    assert ended == lengths
    total = sum(lengths.values())
    return (
        f"{total / engine.steps:.1f} rows at once on average, in {engine.steps:,} steps; "
        f"{(engine.prefilled - PROMPTS * PROMPT_TOKENS) / total:.1%} of the tokens computed again; "
        f"{engine.seconds:.0f} s by the cost model"
    )


class _NoCache:
    def assign(self, blocks: Any) -> None:
        pass

    def move(self, source: int, target: int) -> None:
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--median", type=int, default=2000, help="of the lengths")
    parser.add_argument("--sigma", type=float, default=0.9, help="of their logarithms")
    args = parser.parse_args()
    keys = [f"sampling.max_new_tokens={NEW_TOKENS}", f"batch_size={PROMPTS}", "gradient_accumulation_steps=1"]
    plan = imagine("llama3_1_8b_length", 80, *keys, "enable_activation_checkpointing=true").plan()
    rng, length = random.Random(0), GPU_SCHEDULING.span(PROMPT_TOKENS + NEW_TOKENS)
    lengths = {
        (prompt, sample): min(NEW_TOKENS, 1 + int(args.median * rng.lognormvariate(0, args.sigma)))
        for prompt in range(PROMPTS)
        for sample in range(SAMPLES)
    }
    rows = plan.cache_tokens // length
    print(f"{plan.cache_tokens:,} tokens of cache; mean length {sum(lengths.values()) / len(lengths):,.0f}")
    print(f"unpaged, {rows} slots:", simulate(CacheLayout(rows, length, length), lengths))
    paged = CacheLayout(plan.sampler_rows, length, GPU_SCHEDULING.block_tokens, plan.cache_tokens)
    print(f"paged, {paged.slots} slots:", simulate(paged, lengths))
