"""How coarsely the sampler schedules. A CPU does exact work; a GPU trades some for few syncs and graphs."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Pace:
    tokens_per_check: int  # decode steps between two looks at which completions have ended
    span_multiple: int  # plain attention reads the cache up to a multiple of this
    round_rows: bool  # decode a power of two of rows
    prefill_tokens: int  # the most prompt tokens in one forward pass
    block_tokens: int = 16  # of a block of the KV cache

    @classmethod
    def for_device(cls, device: torch.device) -> "Pace":
        return GPU_PACE if device.type == "cuda" else CPU_PACE

    def rows(self, live: int) -> int:
        return 1 << (live - 1).bit_length() if self.round_rows else live

    def span(self, filled: int) -> int:
        return math.ceil(filled / self.span_multiple) * self.span_multiple


CPU_PACE = Pace(tokens_per_check=1, span_multiple=1, round_rows=False, prefill_tokens=2048)
GPU_PACE = Pace(tokens_per_check=16, span_multiple=256, round_rows=True, prefill_tokens=16384)
