"""The sampler's caches for transformers models that cannot use the paged KV cache alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache as TransformersCache

from torchtune_judges.errors import InputError
from torchtune_judges.models.cache import KVCache
from torchtune_judges.models.hf.decoder import HFForwardContext
from torchtune_judges.models.packing import PackedTokens


def cache_tensors(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yields a (dict, key) pair for each tensor in a transformers cache that has a row per sequence."""
    for layer in cache.layers:
        for holder in (vars(layer), *(value for value in vars(layer).values() if isinstance(value, dict))):
            yield from (
                (holder, key) for key, value in holder.items() if isinstance(value, Tensor) and value.ndim > 1
            )


class RecurrentCache(KVCache):
    """A KV cache that also keeps each slot's recurrent state, and swaps it into transformers' to decode."""

    def prefill(self, model: Any, rows: slice, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Prefills one prompt at a time, since padding would corrupt the recurrent state."""
        samples, hidden = (rows.stop - rows.start) // len(tokens), []
        for start, prompt, length in zip(range(rows.start, rows.stop, samples), tokens, lengths, strict=True):
            own, state = slice(start, start + samples), model.new_state()
            packed = PackedTokens.from_rows(prompt[None, : int(length)], length[None], model.device)
            attend = self.prefill_attention(own, packed, length[None], model.kernels)
            hidden.append(
                model.hidden_states(packed.tokens, packed.positions, attend, state=state)[-1].clone()
            )
            values = [holder[key] for holder, key in cache_tensors(state)]
            if not self.states:
                with torch.inference_mode(False):  # so that they can be changed outside inference mode too
                    self.states = [value.new_zeros(self.layout.slots, *value.shape[1:]) for value in values]
                self._lent = state
            for kept, value in zip(self.states, values, strict=True):
                kept[own] = value
        return torch.stack(hidden)

    def decode(self, model: Any, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        return self._step(model, slice(len(tokens)), tokens, positions, span)

    def extend(self, model: Any, rows: slice, starts: list[int], ids: Sequence[Sequence[int]]) -> Tensor:
        """Adds one token at a time, since many recurrent layers accept several only from an empty state."""
        last: dict[int, Tensor] = {}
        for column in range(len(ids[0])):
            cells = [
                (own[column], n + column) for n, own in zip(starts, ids, strict=True) if column < len(own)
            ]
            tokens, positions = torch.tensor(cells, device=model.device).T.contiguous()
            active, span = slice(rows.start, rows.start + len(cells)), max(place for _, place in cells) + 1
            last |= enumerate(self._step(model, active, tokens, positions, span))
        return torch.stack(list(last.values()))

    def save(self, slot: int, length: int) -> Any:
        return [state[slot].clone() for state in self.states]

    def restore(self, slot: int, past: Any) -> None:
        for state, saved in zip(self.states, past, strict=True):
            state[slot] = saved

    def _step(self, model: Any, rows: slice, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        loans = list(zip(cache_tensors(self._lent), (state[rows] for state in self.states), strict=True))
        for (holder, key), state in loans:
            holder[key] = state
        cache, attend = self.decode_attention(rows, positions, span, model.kernels)
        hidden = model.hidden_states(tokens, positions, attend, cache=cache, state=self._lent)
        for (holder, key), state in loans:
            if holder[key] is not state:  # it was replaced, and not changed in place
                state.copy_(holder[key])
        return hidden

    def move(self, source: int, target: int) -> None:
        for state in self.states:
            state[target] = state[source]


class PaddedCache:
    """The slow fallback, which works like `generate`: the model's own cache, over left-padded rows.

    That cache cannot take new rows, so it is rebuilt from all sequences' tokens whenever some start.
    """

    def __init__(self, size: int, length: int, device: torch.device) -> None:
        self.states: list[Tensor] = []
        self.history = torch.zeros(size, length, dtype=torch.long, device=device)
        self.own: Any = None
        self._mask = torch.empty(0)  # [rows, cached tokens]
        self._rows: list[int] = []  # each slot's row in the cache

    def assign(self, blocks: Sequence[Sequence[int]]) -> None:
        """Does nothing, since the model's own cache has no blocks."""

    def prefill(self, model: Any, rows: slice, tokens: Tensor, lengths: Tensor) -> Tensor:
        tokens, self.own = tokens[:, : int(lengths.max())], None
        self.history[rows, : tokens.shape[1]].unflatten(0, (len(tokens), -1))[:] = tokens[:, None]
        packed = PackedTokens.from_rows(tokens, lengths, model.device)
        return model.packed_states(packed, packed.last_tokens(lengths))

    def decode(self, model: Any, tokens: Tensor, positions: Tensor, span: int) -> Tensor:
        count, tokens, positions = len(tokens), tokens[:, None], positions[:, None]
        self.history[:count].scatter_(1, positions, tokens)
        if self.own is None:
            positions = positions + torch.arange(-int(positions.max()), 1, device=positions.device)
            self._mask, positions = (positions >= 0).long(), positions.clamp(min=0)
            tokens = self.history[:count].gather(1, positions)
        else:
            if self._rows[:count] != list(range(len(self._mask))):
                kept = torch.tensor(self._rows[:count], device=tokens.device)
                self.own.reorder_cache(kept)
                self._mask = self._mask[kept]
            self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
            # Padding that no row needs any more would count towards the model's context.
            if self._mask.shape[1] > self.history.shape[1]:
                self.own = None
                return self.decode(model, tokens[:, 0], positions[:, 0], span)
        self._rows = list(range(count))
        hidden, output = model.run(
            HFForwardContext(), tokens, self.own, True, position_ids=positions, attention_mask=self._mask
        )
        self.own = next((value for value in output.values() if isinstance(value, TransformersCache)), None)
        if self.own is None:
            raise InputError("it returns no cache")
        return hidden[:, -1]

    def move(self, source: int, target: int) -> None:
        self.history[target] = self.history[source]
        if self.own is not None:
            self._rows[target] = self._rows[source]

    def save(self, slot: int, length: int) -> Any:
        return self.history[slot, :length].clone()

    def restore(self, slot: int, past: Any) -> None:
        self.history[slot, : len(past)] = past

    def extend(self, model: Any, rows: slice, starts: list[int], ids: Sequence[Sequence[int]]) -> Tensor:
        tokens = self.history[rows].cpu().clone()
        for row, start, own in zip(tokens, starts, ids, strict=True):
            row[start : start + len(own)] = torch.tensor(own)
        return self.prefill(model, rows, tokens, torch.tensor(starts) + torch.tensor(list(map(len, ids))))
