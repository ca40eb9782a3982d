"""What a sampler remembers of each completion in flight, and the passes that fill it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.kernels.scores import attention_at
from torchtune_judges.models.family import Attend, Attention, LanguageModel
from torchtune_judges.models.packing import PackedTokens


class Cache(Protocol):
    """It has a slot for each completion. Each pass returns the output layer's input, one row a sequence."""

    states: list[Tensor]  # what a decode step changes anew if it is repeated

    def prefill(self, model: Any, rows: slice, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Runs each prompt of `tokens` [prompts, length] once, and gives it an equal share of the `rows`."""

    def decode(self, model: Any, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        """Adds a token to each of the first slots. No position reaches `span`."""

    def move(self, source: int, target: int, span: int) -> None:
        """Continues a sequence in another slot."""

    def save(self, slot: int, length: int) -> Any:
        """A copy of a sequence that has just this many tokens in the cache."""

    def restore(self, slot: int, past: Any) -> None: ...

    def extend(self, model: Any, rows: slice, starts: list[int], ids: Sequence[Sequence[int]]) -> Tensor:
        """Adds `ids` to each of the `rows`, whose lengths are `starts`. The most ids must come first."""


class KVCache:
    """Keys and values in tensors that change only in place, so a CUDA graph that reads them stays valid."""

    def __init__(self, attention: Sequence[Attention], size: int, length: int, like: Tensor) -> None:
        self.attention = attention
        self.states: list[Tensor] = []
        shapes = [(size, 2 * layer.kv_heads, length, layer.head_dim) for layer in attention]
        # Zeros, not empty: attention multiplies masked entries by 0, and 0 * NaN is NaN.
        blocks = {shape: like.new_zeros(count, *shape) for shape, count in Counter(shapes).items()}
        unassigned = {shape: iter(block) for shape, block in blocks.items()}
        self.blocks = list(blocks.values())  # layers of one shape share a tensor, and move in one launch
        self.layers = [next(unassigned[shape]) for shape in shapes]

    def prefill(self, model: LanguageModel, rows: slice, tokens: Tensor, lengths: Tensor) -> Tensor:
        packed = PackedTokens.from_rows(tokens[:, : int(lengths.max())], lengths, model.device)
        attend = self.prefill_attention(rows, packed, model.kernels)
        return model.hidden_states(packed.tokens, packed.positions, attend, packed.last_tokens(lengths))

    def decode(self, model: LanguageModel, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        rows = slice(len(tokens))
        attend = self.decode_attention(rows, positions, span, model.kernels)
        return model.hidden_states(tokens, positions, attend, cache=[layer[rows] for layer in self.layers])

    def move(self, source: int, target: int, span: int) -> None:
        for block in self.blocks:
            block[:, target, :, :span] = block[:, source, :, :span]

    def save(self, slot: int, length: int) -> Any:
        return [block[:, slot, :, :length].clone() for block in self.blocks]

    def restore(self, slot: int, past: Any) -> None:
        for block, saved in zip(self.blocks, past, strict=True):
            block[:, slot, :, : saved.shape[2]] = saved

    def extend(
        self, model: LanguageModel, rows: slice, starts: list[int], ids: Sequence[Sequence[int]]
    ) -> Tensor:
        cells = [(row, column, token) for row, own in enumerate(ids) for column, token in enumerate(own)]
        row, column, tokens = torch.tensor(cells, device=model.device).unbind(1)
        first = torch.tensor(starts, device=model.device)
        positions, span = first[row] + column, max(n + len(own) for n, own in zip(starts, ids, strict=True))
        # Attention takes padded rows. Padding has its row's first position, so that it sees something.
        grid = first[:, None].repeat(1, len(ids[0])).index_put_((row, column), positions)

        def attend(layer: int, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            shape, cache = self.attention[layer], self.layers[layer][rows, :, :span]
            cache[row, :, positions] = kv
            padded = q.new_zeros(*grid.shape, *q.shape[1:]).index_put_((row, column), q).transpose(1, 2)
            return attention_at(padded, cache, grid, shape.window, shape.softcap, sinks)[row, :, column]

        last = torch.tensor([len(own) for own in ids], device=model.device).cumsum(0) - 1
        return model.hidden_states(tokens.contiguous(), positions, attend, last)

    def prefill_attention(self, rows: slice, packed: PackedTokens, kernels: Kernels) -> Attend:
        """Attention over packed prompts, which also copies each one's keys and values to all its slots."""

        def attend(layer: int, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            shape, spread = self.attention[layer], packed.spread(kv)
            self.layers[layer][rows, :, : spread.shape[2]].unflatten(0, (len(spread), -1))[:] = spread[
                :, None
            ]
            return packed.attend(layer, q, kv, kernels, shape.window, shape.softcap, sinks)

        return attend

    def decode_attention(self, rows: slice, positions: Tensor, span: int, kernels: Kernels) -> Attend:
        """Attention to the first `span` entries, among which the model has stored the new ones."""

        def attend(layer: int, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            shape, cache = self.attention[layer], self.layers[layer][rows, :, :span]
            if sinks is not None:  # the fused kernel has none
                return PLAIN.decode_attention(q, cache, positions, shape.window, shape.softcap, sinks)
            return kernels.decode_attention(q, cache, positions, shape.window, shape.softcap)

        return attend
