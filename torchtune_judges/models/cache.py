"""The sampler's cache interface, and the paged KV cache with its prefill, decode and extend passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchtune_judges.kernels import Kernels
from torchtune_judges.kernels.attention import CacheEntry, PagedRows, attention_at, gather_rows
from torchtune_judges.models.base import Attend, Attention, LanguageModel
from torchtune_judges.models.packing import PackedTokens


@dataclass(frozen=True)
class CacheLayout:
    slots: int  # the most sequences that decode at once
    length: int  # the most tokens in a sequence
    block_tokens: int
    max_tokens: int | None = None  # over all sequences. None gives every slot room for `length`.

    @property
    def row_blocks(self) -> int:
        return math.ceil(self.length / self.block_tokens)

    @property
    def num_blocks(self) -> int:
        """The number of blocks to allocate, counted from 1. One sequence of full length always fits."""
        full = self.slots * self.row_blocks
        if self.max_tokens is None:
            return full
        return min(full, max(self.row_blocks, self.max_tokens // self.block_tokens))


class Cache(Protocol):
    """A cache with one slot per sequence. Each pass returns the output layer's input, a row per sequence."""

    states: list[Tensor]  # recurrent state, which a repeated decode step would advance twice

    def assign(self, blocks: Sequence[Sequence[int]]) -> None:
        """Sets the block table of the first `len(blocks)` slots. The other slots get block 0."""

    def prefill(self, model: Any, rows: slice, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Runs each prompt of `tokens` [prompts, length] once, and gives it an equal share of the `rows`."""

    def decode(self, model: Any, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        """Adds a token to each of the first `len(tokens)` slots. All positions must be below `span`."""

    def move(self, source: int, target: int) -> None:
        """Continues a sequence in another slot. Its blocks follow with the next `assign`."""

    def save(self, slot: int, length: int) -> Any:
        """Returns a copy of a slot's state, apart from its blocks. It must have exactly `length` tokens."""

    def restore(self, slot: int, past: Any) -> None: ...

    def extend(self, model: Any, rows: slice, starts: list[int], ids: Sequence[Sequence[int]]) -> Tensor:
        """Appends `ids` to each of the `rows`, whose lengths are `starts`. The longest must come first."""


class KVCache:
    """A paged KV cache, laid out as `kernels.attention` describes.

    The blocks and the block table change only in place, so a CUDA graph that reads them stays valid.
    """

    def __init__(self, attention: Sequence[Attention], layout: CacheLayout, like: Tensor) -> None:
        self.attention = attention
        self.layout = layout
        self.states: list[Tensor] = []
        # Zeros, not empty: attention multiplies masked entries by 0, and 0 * NaN is NaN.
        self.layers = [
            like.new_zeros(1 + layout.num_blocks, 2 * layer.kv_heads, layout.block_tokens, layer.head_dim)
            for layer in attention
        ]
        self._host_table = np.zeros((layout.slots, layout.row_blocks), dtype=np.int64)
        self.table = torch.zeros(self._host_table.shape, dtype=torch.long, device=like.device)

    def assign(self, blocks: Sequence[Sequence[int]]) -> None:
        self._host_table.fill(0)
        for row, own in zip(self._host_table, blocks, strict=False):
            row[: len(own)] = own
        self.table.copy_(torch.from_numpy(self._host_table))

    def prefill(self, model: LanguageModel, rows: slice, tokens: Tensor, lengths: Tensor) -> Tensor:
        packed = PackedTokens.from_rows(tokens[:, : int(lengths.max())], lengths, model.device)
        attend = self.prefill_attention(rows, packed, lengths, model.kernels)
        return model.hidden_states(packed.tokens, packed.positions, attend, packed.last_tokens(lengths))

    def decode(self, model: LanguageModel, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        entries, attend = self.decode_attention(slice(len(tokens)), positions, span, model.kernels)
        return model.hidden_states(tokens, positions, attend, cache=entries)

    def move(self, source: int, target: int) -> None:
        """Does nothing. All state is in the blocks, so there is nothing to move, save or restore."""

    def save(self, slot: int, length: int) -> Any:
        return None

    def restore(self, slot: int, past: Any) -> None:
        pass

    def extend(
        self, model: LanguageModel, rows: slice, starts: list[int], ids: Sequence[Sequence[int]]
    ) -> Tensor:
        cells = [(row, column, token) for row, own in enumerate(ids) for column, token in enumerate(own)]
        row, column, tokens = torch.tensor(cells, device=model.device).unbind(1)
        first, table = torch.tensor(starts, device=model.device), self.table[rows]
        positions, span = first[row] + column, max(n + len(own) for n, own in zip(starts, ids, strict=True))
        size = self.layout.block_tokens
        blocks, offsets = table[row, positions // size], positions % size
        # Attention takes padded rows. Padding gets its row's first position, so that it is not fully masked.
        grid = first[:, None].repeat(1, len(ids[0])).index_put_((row, column), positions)

        def attend(layer: int, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            shape, cache = self.attention[layer], self.layers[layer]
            cache[blocks, :, offsets] = kv
            padded = q.new_zeros(*grid.shape, *q.shape[1:]).index_put_((row, column), q).transpose(1, 2)
            outputs = [
                attention_at(padded[some], gathered, grid[some], shape.window, shape.softcap, sinks)
                for some, gathered in gather_rows(cache, table, span)
            ]
            return torch.cat(outputs)[row, :, column]

        last = torch.tensor([len(own) for own in ids], device=model.device).cumsum(0) - 1
        return model.hidden_states(tokens.contiguous(), positions, attend, last)

    def prefill_attention(
        self, rows: slice, packed: PackedTokens, lengths: Tensor, kernels: Kernels
    ) -> Attend:
        """Returns attention over packed prompts that also stores their keys and values in their blocks."""
        table, size = self._host_table[rows], self.layout.block_tokens
        prompts = np.arange(len(table)) // (len(table) // len(lengths))
        row, position = np.nonzero(np.arange(int(lengths.max())) < lengths.numpy()[prompts, None])
        # A block that several slots share is written once.
        cells, first = np.unique(table[row, position // size] * size + position % size, return_index=True)
        places = np.stack([cells // size, cells % size, prompts[row[first]], position[first]])
        blocks, offsets, *in_prompts = torch.from_numpy(places).to(self.table.device)
        sources = packed.cell_to_token[tuple(in_prompts)]

        def attend(layer: int, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            shape = self.attention[layer]
            self.layers[layer][blocks, :, offsets] = kv.index_select(0, sources)
            return packed.attend(q, kv, kernels, shape.window, shape.softcap, sinks)

        return attend

    def decode_attention(
        self, rows: slice, positions: Tensor, span: int, kernels: Kernels
    ) -> tuple[list[CacheEntry], Attend]:
        """Returns where each layer must store its new keys and values, and attention over the cache."""
        paged = PagedRows(self.table[rows], positions, span, self.layout.block_tokens)
        entries = [CacheEntry(layer, paged) for layer in self.layers]

        def attend(layer: int, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            shape = self.attention[layer]
            return kernels.decode_attention(q, entries[layer], shape.window, shape.softcap, sinks)

        return entries, attend
