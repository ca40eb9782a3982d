"""The calls of `Slots` as first released, for our own decoder. The sampler itself makes none of them."""

from typing import Any

import torch
from torch import Tensor

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.models.family import Attend
from torchtune_judges.models.packing import PackedTokens


class ReleasedSlots:
    @property
    def cache(self: Any) -> Tensor:
        """[layers, slots, 2 * kv_heads, length, head_dim]"""
        return self.memory.blocks[0]

    def prefill_attention(self: Any, rows: slice, packed: PackedTokens, kernels: Kernels = PLAIN) -> Attend:
        return self.memory.prefill_attention(rows, packed, kernels)

    def decode_inputs(self: Any, rows: slice, span: int) -> tuple[Tensor, Tensor, Attend]:
        """For a model that is given no cache: tokens, positions, and `attend`."""
        positions = self.position[rows, 0].clone()
        read = self.memory.decode_attention(rows, positions, span, PLAIN)

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            self.cache[layer, rows][torch.arange(len(kv)), :, positions] = kv
            return read(layer, q, kv)

        return self.last_token[rows, 0].clone(), positions, attend
