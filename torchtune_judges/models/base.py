"""The model interface for training and sampling. The `native` and `hf` back ends each implement it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.kernels import Kernels
from torchtune_judges.models.logprobs import Head
from torchtune_judges.models.packing import PackedTokens, ScoringBatch

if TYPE_CHECKING:
    from torchtune_judges.models.cache import Cache, CacheLayout

PREFIX = "lm."  # what a model on transformers' classes puts before their parameter names

# Each tensor is read on demand, so no rank holds a whole model beside its shard.
LazyWeights = Mapping[str, Callable[[], Tensor]]
NamedTensors = Iterable[tuple[str, Tensor]]
# Takes the name and shape of one of the model's tensors, and returns its stored value
Reader = Callable[[str, torch.Size], Tensor]
# (layer index, q [tokens, heads, head_dim], keys then values [tokens, 2 * kv_heads, head_dim]) -> like q
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class Attention:
    """One layer's attention shape. `window` is its sliding window, and `softcap` bounds its scores."""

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
    parts: Mapping[str, int]  # each module's output size

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class PassSettings:
    """The settings that decide how much memory a training pass takes."""

    width: int  # bytes per element
    recomputes: bool  # whether activation checkpointing is on
    has_flash: bool
    has_fused_mlp: bool
    prompt_share: float  # the prompt's share of a pair's tokens. In attention, both rows hold it.
    row_length: int


@dataclass(frozen=True)
class Activations:
    """Memory use in bytes per token, for the memory plan."""

    at_output: float  # held during the output layer's backward pass
    at_layers: float  # held during the last layers' backward pass, including the current layer's temporaries
    in_padding: float  # the part of that which a padding token also takes
    in_prefill: float
    cache_entry: float
    # These three are not per token, but per sampler slot, per micro-batch and per logit.
    slot_state: float = 0
    scores: float = 0
    per_logit: float = 0
    is_paged: bool = True  # if false, each row of the cache is as long as the longest


class ModelShape(Protocol):
    """A model's description, without weights. A back end supplies its model, cache and costs through this."""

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
        """The most tokens of a prompt and its completion together."""

    @property
    def layer_parameters(self) -> int:
        """The number of parameters in the largest layer."""

    @property
    def embedding_parameters(self) -> int:
        """The number of parameters outside the layers."""

    @property
    def operations(self) -> Collection[str]:
        """The names of the `Kernels` fields that the model uses."""

    @property
    def has_static_decode(self) -> bool:
        """Whether a decode step is free of host syncs, so that a CUDA graph can capture it."""

    @property
    def head_parameters(self) -> Sequence[str]:
        """The names of a reward model's last layers, which LoRA trains whole. A language model has none."""

    @property
    def fingerprint(self) -> Mapping[str, Any]:
        """The values that must not change when a run is resumed. Checkpoints store them."""

    def build_model(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels = ...
    ) -> "LanguageModel":
        """Builds a model that will compute in `dtype`. Its parameters are in fp32, on the meta device."""

    def build_cache(self, layout: "CacheLayout", like: Tensor) -> "Cache":
        """Builds a sampler's cache, with the device and dtype of `like`."""

    def cache_entry_bytes(self, width: int) -> float:
        """Returns the size of one token's keys and values over all layers, at `width` bytes per element."""

    def activations(self, settings: PassSettings) -> Activations:
        """Estimates the memory per token, for the memory plan."""


class LanguageModel(nn.Module):
    """A causal language model. Its parameters start on the meta device, to be sharded before allocation."""

    layers: nn.ModuleList  # the units of sharding and of activation checkpointing
    base: "LanguageModel"  # the frozen base model, if this one has LoRA adapters
    output_name: str  # the name of the output layer's weight

    def __init__(self, arch: ModelShape, device: torch.device, kernels: Kernels) -> None:
        super().__init__()
        self.arch = arch
        self.device = device
        self.kernels = kernels
        self.constants: dict[str, Tensor] = {}  # tensors that are read from the files, and never trained
        self.frozen: dict[str, Tensor] = {}  # the former parameters, after `lora.freeze`
        self.lora: LoraConfig | None = None  # after `lora.with_adapters`

    @property
    def head(self) -> Head:
        raise NotImplementedError

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None, cache: Any = None
    ) -> Tensor:
        """Returns the output layer's input for `tokens` and `positions` [tokens], or only at indices `keep`.

        With a `cache`, which has a `CacheEntry` for each layer, each token's keys and values are stored there
        before `attend` is called.
        """
        raise NotImplementedError

    def checkpoint_layers(self) -> None:
        """Turns on activation checkpointing for each layer."""
        raise NotImplementedError

    def reader(self, weights: LazyWeights) -> Reader:
        """Returns a function that reads this model's tensors from a Hugging Face folder's `weights`."""
        raise NotImplementedError

    def as_stored(
        self, tensors: NamedTensors, weights: Callable[[], LazyWeights]
    ) -> Iterator[tuple[str, Tensor]]:
        """Converts unsharded parameters to Hugging Face tensors, named and split like those in `weights`."""
        raise NotImplementedError

    def untrained(self, weights: LazyWeights) -> Mapping[str, Tensor]:
        """Returns the part of a folder's `weights` that `as_stored` needs."""
        return {}

    def compile_layers(self) -> None:
        """Applies torch.compile to the small operations that have no fused kernel."""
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
        """Returns each completion token's fp32 log-prob, as [rows, longest completion] padded with 0."""
        hidden = self.packed_states(batch.packed, batch.sources)
        logprobs = self.head.logprobs(hidden, batch.targets, temperature, self.kernels)
        logprobs = logprobs if batch.copies is None else logprobs.index_select(0, batch.copies)
        return logprobs.new_zeros(batch.mask.shape).masked_scatter(batch.mask, logprobs)
