"""What training and sampling ask of a model. The `native` and the `hf` back end each implement it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from torchtune_judges.config.schema import LoraConfig
from torchtune_judges.kernels import Kernels
from torchtune_judges.models.logprobs import Head
from torchtune_judges.models.packing import PackedTokens, ScoringBatch

if TYPE_CHECKING:
    from torchtune_judges.models.cache import Cache, CacheLayout

# Each tensor is read when it is called for, so no process holds a whole model beside its shard.
LazyWeights = Mapping[str, Callable[[], Tensor]]
NamedTensors = Iterable[tuple[str, Tensor]]
# From the name and shape of one of the model's tensors to its stored value
Reader = Callable[[str, torch.Size], Tensor]
# (layer index, q [tokens, heads, head_dim], keys then values [tokens, 2 * kv_heads, head_dim]) -> like q
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class Attention:
    """One layer's. With a `window`, a token sees only that many tokens. `softcap` bounds the scores."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False


@dataclass(frozen=True)
class Projection:
    """A linear layer that LoRA adapts. It stacks the Hugging Face modules in `parts`."""

    inputs: int
    parts: Mapping[str, int]  # the outputs of each

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class PassSettings:
    """What decides how much memory a training pass takes."""

    width: int  # the bytes of one value
    recomputes: bool  # with activation checkpointing
    has_flash: bool
    has_fused_mlp: bool
    prompt_share: float  # the prompt's share of a pair's tokens. In attention, both rows hold it.
    row_length: int


@dataclass(frozen=True)
class Activations:
    """The bytes that one token takes."""

    at_output: float  # saved by the time of the output layer's backward pass
    at_layers: float  # saved by the time of the last layers', with those of the layer at work
    in_padding: float  # what a token's worth of padding takes of that
    in_prefill: float
    cache_entry: float
    # These are not for a token, but for a sampler's slot, a micro-batch and a logit.
    slot_state: float = 0
    scores: float = 0
    per_logit: float = 0
    is_paged: bool = True  # or else each row of the cache is as long as the longest


class ModelShape(Protocol):
    """A model before its weights are read. A back end supplies its model, cache and costs through this."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def dim(self) -> int: ...
    @property
    def num_layers(self) -> int: ...
    @property
    def tied_embeddings(self) -> bool: ...
    @property
    def num_parameters(self) -> int: ...
    @property
    def attention(self) -> Sequence[Attention]: ...
    @property
    def projections(self) -> Mapping[str, Projection]: ...
    @property
    def max_length(self) -> int:
        """Of a prompt and its completion together."""

    @property
    def layer_parameters(self) -> int:
        """Those of the largest layer."""

    @property
    def embedding_parameters(self) -> int:
        """Those outside the layers."""

    @property
    def operations(self) -> Collection[str]:
        """The fields of `Kernels` that it computes with."""

    @property
    def has_static_decode(self) -> bool:
        """Whether a decode step never waits for the host, so that a CUDA graph can hold it."""

    @property
    def fingerprint(self) -> Mapping[str, Any]:
        """What must not change when a run is resumed. Checkpoints store this."""

    def build_model(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels = ...
    ) -> "LanguageModel":
        """A model that is to compute in `dtype`. Its parameters are in fp32, on the meta device."""

    def build_cache(self, layout: "CacheLayout", like: Tensor) -> "Cache":
        """A sampler's cache, with the device and the type of `like`."""

    def cache_entry_bytes(self, width: int) -> float:
        """The size of one token's keys and values in all layers."""

    def activations(self, settings: PassSettings) -> Activations:
        """The memory that a token takes, for the memory plan."""


class LanguageModel(nn.Module):
    """Its parameters start on the meta device, so that they can be sharded before they take memory."""

    layers: nn.ModuleList  # the units of sharding and of activation checkpointing
    base: "LanguageModel"  # the frozen one under the adapters, if it has any
    output_name: str  # the parameter that is the output layer's weight

    def __init__(self, arch: ModelShape, device: torch.device, kernels: Kernels) -> None:
        super().__init__()
        self.arch = arch
        self.device = device
        self.kernels = kernels
        self.constants: dict[str, Tensor] = {}  # tensors that are read from the files, and never trained
        self.frozen: dict[str, Tensor] = {}  # the former parameters, after `frozen.freeze`
        self.lora: LoraConfig | None = None  # after `lora.with_adapters`

    @property
    def head(self) -> Head:
        raise NotImplementedError

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None, cache: Any = None
    ) -> Tensor:
        """The output layer's input for `tokens` and `positions` [tokens]: for all, or for those in `keep`.

        With a `cache`, which has a `CacheEntry` for each layer, each token's keys and values are stored there
        before `attend` is called.
        """
        raise NotImplementedError

    def checkpoint_layers(self) -> None:
        """Has each layer compute its activations again in the backward pass."""
        raise NotImplementedError

    def reader(self, weights: LazyWeights) -> Reader:
        """For the tensors of a Hugging Face folder."""
        raise NotImplementedError

    def as_stored(
        self, tensors: NamedTensors, weights: Callable[[], LazyWeights]
    ) -> Iterator[tuple[str, Tensor]]:
        """From each whole parameter to the tensors of a folder like the one that has those `weights`."""
        raise NotImplementedError

    def untrained(self, weights: LazyWeights) -> Mapping[str, Tensor]:
        """As much of a folder's tensors as `as_stored` needs."""
        return {}

    def compile_layers(self) -> None:
        """Has torch.compile fuse the small operations that have no kernel of their own."""
        self.kernels = self.kernels.with_compiler()

    def copy_constants(self, other: "LanguageModel") -> None:
        for name, constant in self.constants.items():
            constant.copy_(other.constants[name])

    def packed_attention(self, packed: PackedTokens) -> Attend:
        def attend(layer: int, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
            shape = self.arch.attention[layer]
            return packed.attend(q, kv, self.kernels, shape.window, shape.softcap, sinks)

        return attend

    def packed_states(self, packed: PackedTokens, keep: Tensor) -> Tensor:
        return self.hidden_states(packed.tokens, packed.positions, self.packed_attention(packed), keep)

    def forward(self, batch: ScoringBatch, temperature: float = 1.0) -> Tensor:
        """Each completion token's log-prob in fp32, [rows, longest completion], and 0 past a row's end."""
        hidden = self.packed_states(batch.packed, batch.sources)
        logprobs = self.head.logprobs(hidden, batch.targets, temperature, self.kernels)
        logprobs = logprobs if batch.copies is None else logprobs.index_select(0, batch.copies)
        return logprobs.new_zeros(batch.mask.shape).masked_scatter(batch.mask, logprobs)
