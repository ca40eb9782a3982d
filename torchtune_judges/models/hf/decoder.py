"""A transformers model as a `LanguageModel`, with its attention and recurrent layers routed to ours."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.pytorch_utils import Conv1D

from torchtune_judges.errors import InputError
from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.attention import CacheEntry
from torchtune_judges.models.base import (
    PREFIX,
    Attend,
    Attention,
    LanguageModel,
    LazyWeights,
    NamedTensors,
    Reader,
)
from torchtune_judges.models.hf.skeleton import find_layers, find_mixers, is_fixed, path_of
from torchtune_judges.models.hf.weights import StoredTensors
from torchtune_judges.models.linear import Linear
from torchtune_judges.models.logprobs import Head
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.models.weights import set_plain

if TYPE_CHECKING:
    from torchtune_judges.models.hf.architecture import HFArchitecture

IMPLEMENTATION = "torchtune_judges"
POSITIONS = ("position_ids", "cache_position")  # models pass these to attention, which needs neither


@dataclass
class HFForwardContext:
    """The state that all layers share during one forward pass."""

    attend: Attend | None = None
    cache: Sequence[CacheEntry] | None = None  # where a decode step stores keys and values
    packed: PackedTokens | None = None  # lets recurrent layers unpack the tokens into rows
    seen: dict[nn.Module, tuple[int, Attention]] = field(
        default_factory=dict
    )  # each attention module's layer index and shape

    def run(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        token = _CURRENT.set(self)
        try:
            return function(*args, **keywords)
        finally:
            _CURRENT.reset(token)


# Many models do not pass keywords down to their attention.
_CURRENT: ContextVar[HFForwardContext] = ContextVar("pass")


@dataclass(frozen=True)
class _Mask:
    """A placeholder for the attention mask, through which the model tells each layer its sliding window."""

    window: int | None

    def __getitem__(self, queries: Any) -> "_Mask":
        """Ignores indexing. Gemma 4 selects the queries whose logits are wanted, and we want them all."""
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
    """Runs our attention for transformers: [batch, heads, length, head_dim] in, axes 1 and 2 swapped out."""
    unknown = [name for name, value in others.items() if isinstance(value, Tensor) and name not in POSITIONS]
    if unknown or not isinstance(attention_mask, _Mask):  # a short probe might not show what these do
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
    """A transformers cache that holds only recurrent state. Keys and values pass through to our attention."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, *args: Any, **keywords: Any) -> int:
        """Returns a huge length, so that the probe catches a model that derives its positions from it."""
        return 2**20


def in_rows(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a recurrent module's forward to take packed tokens. Rows are right-padded, which is harmless."""

    def on_packed_tokens(hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        packed = _CURRENT.get().packed
        if packed is None:
            return forward(hidden_states, *args, **keywords)
        return packed.from_cells(forward(packed.to_cells(hidden_states[0]), *args, **keywords))[None]

    return on_packed_tokens


def checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a layer's forward in activation checkpointing. It is recomputed in its original context."""
    return lambda *args, **keywords: checkpoint(
        _CURRENT.get().run, forward, *args, use_reentrant=False, **keywords
    )


class Tap(nn.Module):
    """Replaces the output layer and records its input, so the model's own logits are never computed."""

    def __init__(self, head: nn.Linear, tied_to: nn.Module | None) -> None:
        super().__init__()
        self.taken: list[Tensor] = []
        self.bias = head.bias
        vars(self)["tied_to"] = tied_to  # not as a child, or its weight would have two names
        if tied_to is None:
            self.weight = head.weight

    def __getattr__(self, name: str) -> Any:
        return self.tied_to.weight if name == "weight" and self.tied_to else super().__getattr__(name)

    def forward(self, hidden: Tensor) -> Tensor:
        self.taken.append(hidden)
        return hidden.new_empty(*hidden.shape[:-1], 0)


def _set_attribute(module: nn.Module, name: str, tensor: Tensor, persistent: bool = True) -> None:
    vars(module)[name] = tensor


class HFDecoder(LanguageModel):
    arch: "HFArchitecture"
    tap: Tap

    def __init__(
        self,
        arch: "HFArchitecture",
        device: torch.device,
        dtype: torch.dtype,
        kernels: Kernels = REFERENCE_KERNELS,
    ) -> None:
        super().__init__(arch, device, kernels)
        self.lm = lm = arch.skeleton(dtype, IMPLEMENTATION if arch.is_packed else "eager")
        self._detach_constants()
        self._replace_projections()
        self.float()

        head, embedding = lm.get_output_embeddings(), lm.get_input_embeddings()
        self.output_name = path_of(self, embedding if arch.tied_embeddings else head) + ".weight"
        tap = Tap(head, embedding if arch.tied_embeddings else None)
        lm.set_submodule(path_of(lm, head), tap)
        vars(self).update(layers=find_layers(lm), tap=tap)  # not registered, as `lm` already owns them
        for mixer in find_mixers(lm):
            mixer.forward = in_rows(mixer.forward)
        keywords = inspect.signature(lm.forward).parameters
        self._cache_keyword = next(
            (key for key in ("cache", "cache_params") if key in keywords), "past_key_values"
        )

    def _detach_constants(self) -> None:
        """Makes buffers and fixed parameters plain attributes, so nothing casts, shards or empties them."""
        stored, precise = self.state_dict(), getattr(self.lm, "_keep_in_fp32_modules_strict", None) or ()
        fixed = [
            (name, torch.ones(p.shape, dtype=p.dtype)) for name, p in self.named_parameters() if is_fixed(p)
        ]
        for name, value in [*self.named_buffers(remove_duplicate=False), *fixed]:
            is_precise = name in stored and any(part in name for part in precise)
            tensor = value.to(self.device, torch.float32 if is_precise else value.dtype, copy=True)
            set_plain(self, name, tensor)
            if name in stored:
                self.constants[name] = tensor
            if name.endswith("inv_freq"):  # some versions of LongRoPE register it again in each pass
                rope = self.get_submodule(name.rpartition(".")[0])
                rope.register_buffer = partial(_set_attribute, rope)  # type: ignore[method-assign]

    def _replace_projections(self) -> None:
        """Swaps in our linear layers, which are faster on a CPU. GPT-2's store their weights transposed."""
        self._transposed = set()
        for path, shape in self.arch.projections.items():
            old = self.get_submodule(path)
            if isinstance(old, Conv1D):
                self._transposed.add(f"{path}.weight")
            self.set_submodule(path, Linear(shape.inputs, shape.outputs, old.bias is not None, device="meta"))

    @property
    def head(self) -> Head:
        return Head(self.tap.weight, self.tap.bias, self.arch.scaling)

    def run(
        self, current: HFForwardContext, tokens: Tensor, state: Any, use_cache: bool = False, **inputs: Tensor
    ) -> tuple[Tensor, Any]:
        """Runs `tokens` [batch, length], and returns the output layer's input and the model's own output."""
        keywords = {self._cache_keyword: state, "use_cache": use_cache or state is not None}
        output = current.run(self.lm, input_ids=tokens, **keywords, **inputs)
        return self.tap.taken.pop(), output

    def new_state(self) -> StateCache:
        return StateCache(config=self.lm.config)

    def hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None = None,
        cache: Any = None,
        state: StateCache | None = None,
        packed: PackedTokens | None = None,
    ) -> Tensor:
        """Runs the model. A recurrent layer continues from `state`, or unpacks its rows with `packed`."""
        shape = (1, -1) if cache is None else (-1, 1)
        if state is None and cache is not None:
            state = self.new_state()  # without one, transformers would read the positions on the host
        current = HFForwardContext(attend, cache, packed)
        hidden, _ = self.run(current, tokens.view(shape), state, position_ids=positions.view(shape))
        return hidden.flatten(0, 1) if keep is None else hidden.flatten(0, 1).index_select(0, keep)

    def packed_states(self, packed: PackedTokens, keep: Tensor) -> Tensor:
        if self.arch.is_packed:
            attend = self.packed_attention(packed)
            return self.hidden_states(packed.tokens, packed.positions, attend, keep, packed=packed)
        rows = packed.to_cells(packed.tokens)
        hidden, _ = self.run(HFForwardContext(), rows, None, attention_mask=torch.ones_like(rows))
        return packed.from_cells(hidden).index_select(0, keep)

    def checkpoint_layers(self) -> None:
        for layer in self.layers:
            layer.forward = checkpointed(layer.forward)

    def reader(self, weights: LazyWeights) -> Reader:
        return partial(self.read, StoredTensors(self.arch, weights).read)

    def read(self, read_hf: Reader, name: str, shape: torch.Size) -> Tensor:
        """Reads one of our tensors through `read_hf`, which uses transformers' names and layout."""
        if name in self._transposed:
            return read_hf(name.removeprefix(PREFIX), shape[::-1]).T.contiguous()
        return read_hf(name.removeprefix(PREFIX), shape)

    def as_stored(
        self, tensors: NamedTensors, weights: Callable[[], LazyWeights]
    ) -> Iterator[tuple[str, Tensor]]:
        own = (
            (name.removeprefix(PREFIX), tensor.T if name in self._transposed else tensor)
            for name, tensor in tensors
        )
        return StoredTensors(self.arch, weights()).with_trained(own)

    def untrained(self, weights: LazyWeights) -> Mapping[str, Tensor]:
        return StoredTensors(self.arch, weights).without(
            {name.removeprefix(PREFIX) for name in self.state_dict()}
        )
