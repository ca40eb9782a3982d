"""Hands a transformers model's attention, and the input of its recurrent layers, to the pass in progress."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from torchtune_judges.errors import InputError
from torchtune_judges.kernels.paged import CacheEntry
from torchtune_judges.models.family import Attend, Attention
from torchtune_judges.models.packing import PackedTokens

IMPLEMENTATION = "torchtune_judges"
POSITIONS = ("position_ids", "cache_position")  # which models hand on to attention, though it needs neither


@dataclass
class Pass:
    """What all layers of one pass through the model share."""

    attend: Attend | None = None
    cache: Sequence[CacheEntry] | None = None  # where a decode step stores keys and values
    packed: PackedTokens | None = None  # by which recurrent layers get their rows back
    seen: dict[nn.Module, tuple[int, Attention]] = field(
        default_factory=dict
    )  # each attention module's index

    def run(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        token = _CURRENT.set(self)
        try:
            return function(*args, **keywords)
        finally:
            _CURRENT.reset(token)


# Many models do not pass keywords down to their attention.
_CURRENT: ContextVar[Pass] = ContextVar("pass")


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask, so that the model itself tells each layer its window."""

    window: int | None

    def __getitem__(self, queries: Any) -> "_Mask":
        """Gemma 4 picks the queries whose logits are wanted, which here are all."""
        return self


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: _Mask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention function. It takes [batch, heads, length, head_dim], and swaps axes 1 and 2."""
    unknown = [name for name, value in others.items() if isinstance(value, Tensor) and name not in POSITIONS]
    if unknown or not isinstance(attention_mask, _Mask):  # a short trial might not show what these do
        raise InputError(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    current: Any = _CURRENT.get()
    (batch, heads, length, key_dim), value_dim = q.shape, v.shape[3]
    head_dim = max(key_dim, value_dim)  # latent attention has narrower values than keys
    q, k, v = (_widened(x.transpose(1, 2).flatten(0, 1), head_dim) for x in (q, k.type_as(v), v))
    # Our kernels scale the scores by 1 / sqrt(head_dim).
    if not math.isclose(factor := (scaling or key_dim**-0.5) * head_dim**0.5, 1):
        q = q * factor
    kv = torch.cat([k, v], dim=1)

    shape = Attention(heads, k.shape[1], head_dim, attention_mask.window, softcap, s_aux is not None)
    layer, _shape = current.seen.setdefault(module, (len(current.seen), shape))
    if current.cache is not None:
        current.cache[layer].store(kv)
    out = current.attend(layer, q.type_as(v).contiguous(), kv, s_aux)
    return out[..., :value_dim].unflatten(0, (batch, length)).contiguous(), None


def _widened(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *args, local_size=None, **_: _Mask(local_size))


class StateCache(DynamicCache):
    """transformers' cache, for recurrent state alone. Keys and values pass through it to our attention."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, *args: Any, **keywords: Any) -> int:
        """Far off, so that the survey notices a model that counts positions from here."""
        return 2**20


def in_rows(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A recurrent module's forward, for packed tokens. Padding follows a row's tokens, and so is harmless."""

    def on_packed_tokens(hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        packed = _CURRENT.get().packed
        if packed is None:
            return forward(hidden_states, *args, **keywords)
        return packed.from_cells(forward(packed.to_cells(hidden_states[0]), *args, **keywords))[None]

    return on_packed_tokens


def checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's forward that the backward pass runs again, within the pass that it first ran in."""
    return lambda *args, **keywords: checkpoint(
        _CURRENT.get().run, forward, *args, use_reentrant=False, **keywords
    )
