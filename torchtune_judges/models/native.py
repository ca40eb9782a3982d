"""The native back end: our own decoder for the Llama, Mistral and Qwen families. It has no dropout.

It works on a flat run of tokens and leaves attention to its caller, so the same layers serve packed
training batches, prefill and cached decoding.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchtune.training import set_activation_checkpointing
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from torchtune_judges.errors import InputError
from torchtune_judges.kernels import NF4_OPERATIONS, REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.reference import HeadNorms, Rope
from torchtune_judges.models.base import (
    Activations,
    Attend,
    Attention,
    LanguageModel,
    LazyWeights,
    NamedTensors,
    PassSettings,
    Projection,
    Reader,
)
from torchtune_judges.models.cache import CacheLayout, KVCache
from torchtune_judges.models.linear import Linear
from torchtune_judges.models.logprobs import Head
from torchtune_judges.models.weights import read_parts

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The other kinds change their frequencies with the sequence's length, which a KV cache cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
FEW_ROWS = 64  # up to this many, `decode_linear` beats cuBLAS
HF_MODULES = {
    "embedding": ["model.embed_tokens"],
    "norm": ["model.norm"],
    "output": ["lm_head"],
    "score": ["score"],  # a reward model's
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    num_layers: int
    dim: int
    mlp_dim: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    context: int  # capped at the sliding window, so all attention within it is full
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    windows: tuple[int | None, ...] = ()  # each layer's sliding window, if any has one
    sliding_context: int | None = None  # the full context of a model with sliding windows

    operations = frozenset(field.name for field in fields(Kernels)) - set(NF4_OPERATIONS)
    has_static_decode = True
    head_parameters: ClassVar[Sequence[str]] = ()

    @property
    def max_length(self) -> int:
        return self.sliding_context or self.context

    @cached_property
    def attention(self) -> list[Attention]:
        windows = self.windows or [None] * self.num_layers
        return [Attention(self.num_heads, self.num_kv_heads, self.head_dim, window) for window in windows]

    @cached_property
    def projections(self) -> dict[str, Projection]:
        q, kv = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        in_layer = {
            "qkv": (self.dim, [q, kv, kv]),
            "attention_out": (q, [self.dim]),
            "gate_up": (self.dim, [self.mlp_dim, self.mlp_dim]),
            "down": (self.mlp_dim, [self.dim]),
        }
        projections = {}
        for layer in range(self.num_layers):
            for name, (inputs, sizes) in in_layer.items():
                parts = [f"model.layers.{layer}.{part}" for part in HF_MODULES[name]]
                projections[f"layers.{layer}.{name}"] = Projection(
                    inputs, dict(zip(parts, sizes, strict=True))
                )
        return projections

    @property
    def fingerprint(self) -> dict[str, Any]:
        """The values that a resume checks. The keys are stored, so they must not follow a field's rename."""
        return {
            "vocab_size": self.vocab_size,
            "num_layers": self.num_layers,
            "dim": self.dim,
            "mlp_dim": self.mlp_dim,
            "num_heads": self.num_heads,
            "num_kv_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "norm_eps": self.norm_eps,
            "qkv_bias": self.qkv_bias,
            "attention_out_bias": self.attention_out_bias,
            "mlp_bias": self.mlp_bias,
            "qk_norm": self.qk_norm,
            "tied_embeddings": self.tied_embeddings,
            "context": self.context,
            # Another machine may round these two differently.
            "rope_frequencies": f"{self.rope_frequencies[-1]:.3e}",
            "rope_scale": f"{self.rope_scale:.4f}",
            "windows": self.windows,
            "sliding_context": self.sliding_context,
        }

    @property
    def layer_parameters(self) -> int:
        """The number of parameters in one layer's matrices."""
        return self.dim * (2 * (self.num_heads + self.num_kv_heads) * self.head_dim + 3 * self.mlp_dim)

    @property
    def embedding_parameters(self) -> int:
        """The number of parameters in the embedding and the output layer."""
        return self.vocab_size * self.dim * (1 if self.tied_embeddings else 2)

    @property
    def num_parameters(self) -> int:
        """The number of parameters, not counting the few in norms and biases."""
        return self.num_layers * self.layer_parameters + self.embedding_parameters

    def build_model(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels = REFERENCE_KERNELS
    ) -> "Decoder":
        return Decoder(self, device, kernels)

    def build_cache(self, layout: CacheLayout, like: Tensor) -> KVCache:
        return KVCache(self.attention, layout, like)

    def cache_entry_bytes(self, width: int) -> float:
        return 2 * width * self.num_layers * self.num_kv_heads * self.head_dim

    def activations(self, settings: PassSettings) -> Activations:
        """Counts the values that a layer saves for its norms, its MLP and its attention."""
        width, has_flash = settings.width, settings.has_flash
        q_dim, kv_dim = self.num_heads * self.head_dim, 2 * self.num_kv_heads * self.head_dim
        mlp = (3 if settings.has_fused_mlp else 4) * self.mlp_dim
        in_rows = (1 + settings.prompt_share) * (kv_dim if has_flash else 2 * q_dim + kv_dim)
        saved = 4 * self.dim + mlp + in_rows + (q_dim + kv_dim if self.qk_norm else 0)
        saved += 2 * q_dim + kv_dim if has_flash else q_dim + 2 * self.head_dim
        layers_saved = 1 if settings.recomputes else self.num_layers
        checkpoints = self.num_layers * self.dim if settings.recomputes else 0
        return Activations(
            at_output=width * ((checkpoints or layers_saved * saved) + 6 * self.dim),
            at_layers=width * (checkpoints + layers_saved * saved + 2 * self.mlp_dim + 2 * self.dim),
            in_padding=0 if has_flash else width * layers_saved * in_rows,
            in_prefill=width * (mlp + 6 * self.dim),
            cache_entry=self.cache_entry_bytes(width),
        )

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        """Reads a transformers config. Raises `InputError` if the native decoder does not support it."""
        if reason := unsupported_reason(config):
            raise InputError(reason)
        rope_type = config.rope_parameters["rope_type"]
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if rope_type == "default":
            exponents = torch.arange(0, head_dim, 2).float() / head_dim
            frequencies, scale = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            config.head_dim = head_dim
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)

        family = config.model_type
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        windows = tuple(
            config.sliding_window if family == "mistral" or kind == "sliding_attention" else None
            for kind in kinds
        )
        window = next(filter(None, windows), None)
        return cls(
            vocab_size=config.vocab_size,
            num_layers=config.num_hidden_layers,
            dim=config.hidden_size,
            mlp_dim=config.intermediate_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            norm_eps=config.rms_norm_eps,
            qkv_bias=family == "qwen2" or attention_bias,
            attention_out_bias=attention_bias,
            mlp_bias=family == "llama" and config.mlp_bias,
            qk_norm=family == "qwen3",
            tied_embeddings=config.tie_word_embeddings,
            context=min(config.max_position_embeddings, window or config.max_position_embeddings),
            rope_frequencies=tuple(frequencies.tolist()),
            rope_scale=scale,
            windows=windows if window else (),
            sliding_context=config.max_position_embeddings if window else None,
        )


def unsupported_reason(config: Any) -> str | None:
    """Returns why the native decoder cannot run this model, or None if it can."""
    if config.model_type not in FAMILIES:
        return f'The type "{config.model_type}" is not supported. Supported: {", ".join(FAMILIES)}.'
    if (rope_type := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        return f'RoPE type "{rope_type}" is not supported. Supported: {", ".join(ROPE_TYPES)}.'
    if config.hidden_act != "silu":
        return f'The activation "{config.hidden_act}" is not supported. Supported: silu.'
    if getattr(config, "quantization_config", None):
        return "A quantized model cannot be finetuned. Use its unquantized weights."
    return None


@dataclass(frozen=True)
class ForwardContext:
    """The state that all layers share during one forward pass."""

    kernels: Kernels
    rope: Rope
    attend: Attend
    cache: Any


class Layer(nn.Module):
    def __init__(self, arch: Architecture, index: int) -> None:
        super().__init__()
        self.arch = arch
        self.index = index
        self.attention_norm = nn.RMSNorm(arch.dim, arch.norm_eps)
        self.qkv = Linear(arch.dim, (arch.num_heads + 2 * arch.num_kv_heads) * arch.head_dim, arch.qkv_bias)
        if arch.qk_norm:
            self.q_norm = nn.RMSNorm(arch.head_dim, arch.norm_eps)
            self.k_norm = nn.RMSNorm(arch.head_dim, arch.norm_eps)
        self.attention_out = Linear(arch.num_heads * arch.head_dim, arch.dim, arch.attention_out_bias)
        self.mlp_norm = nn.RMSNorm(arch.dim, arch.norm_eps)
        self.gate_up = Linear(arch.dim, 2 * arch.mlp_dim, arch.mlp_bias)
        self.down = Linear(arch.mlp_dim, arch.dim, arch.mlp_bias)

    def forward(
        self, x: Tensor, branch: Tensor | None, shared: ForwardContext, keep: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Takes and returns the residual stream [tokens, dim], with a branch that is yet to be added to it.

        The next norm's kernel adds that branch for free. `keep` picks the tokens to return.
        """
        kernels, eps = shared.kernels, self.arch.norm_eps
        x, normed = kernels.add_norm(x, branch, self.attention_norm.weight, eps)
        attended = self.attention(self.qkv(normed), shared)
        if keep is not None:
            x, attended = x.index_select(0, keep), attended.index_select(0, keep)
        x, normed = kernels.add_norm(x, self.attention_out(attended.flatten(1)), self.mlp_norm.weight, eps)
        branch = self.down(kernels.swiglu(self.gate_up(normed)))
        # Training adds the branch now. Otherwise activation checkpointing would keep two tensors.
        return (x + branch, None) if torch.is_grad_enabled() else (x, branch)

    def decode(self, x: Tensor, branch: Tensor | None, shared: ForwardContext) -> tuple[Tensor, Tensor]:
        """Computes `forward` for a few rows, through `decode_linear`. Each branch comes in parts."""
        add_norm, linear, eps = shared.kernels.add_norm, shared.kernels.decode_linear, self.arch.norm_eps
        x, normed = add_norm(x, branch, self.attention_norm.weight, eps)
        attended = self.attention(linear(normed, self.qkv.matrices), shared)
        branch = linear(attended.flatten(1), self.attention_out.matrices, in_parts=True)
        x, normed = add_norm(x, branch, self.mlp_norm.weight, eps)
        activated = linear(normed, self.gate_up.matrices, gated=True)
        return x, linear(activated, self.down.matrices, in_parts=True)

    def attention(self, qkv: Tensor, shared: ForwardContext) -> Tensor:
        arch = self.arch
        heads = qkv.unflatten(1, (-1, arch.head_dim))
        norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, arch.norm_eps) if arch.qk_norm else None
        if shared.cache is None:
            q, kv = shared.kernels.rotate(heads, arch.num_heads, shared.rope, norms)
        else:
            entry = shared.cache[self.index]
            q, kv = shared.kernels.rotate_into_cache(heads, arch.num_heads, shared.rope, norms, entry)
        return shared.attend(self.index, q, kv)


class Decoder(LanguageModel):
    arch: Architecture

    def __init__(
        self, arch: Architecture, device: torch.device, kernels: Kernels = REFERENCE_KERNELS
    ) -> None:
        super().__init__(arch, device, kernels)
        self.output_name = "embedding.weight" if arch.tied_embeddings else "output.weight"
        with torch.device("meta"):
            self.embedding = nn.Embedding.from_pretrained(
                torch.empty(arch.vocab_size, arch.dim), freeze=False
            )
            self.layers = nn.ModuleList(Layer(arch, index) for index in range(arch.num_layers))
            self.norm = nn.RMSNorm(arch.dim, arch.norm_eps)
            self.output = None if arch.tied_embeddings else nn.Linear(arch.dim, arch.vocab_size, bias=False)
        # Not a buffer: casting the model to bf16 must not round the frequencies.
        frequencies = torch.tensor(arch.rope_frequencies, dtype=torch.float32, device=device)
        self.frequencies = torch.cat([-frequencies, frequencies])

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.output is None else self.output.weight

    @property
    def head(self) -> Head:
        return Head(self.output_weight)

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None, cache: Any = None
    ) -> Tensor:
        shared = ForwardContext(self.kernels, self._rope(positions), attend, cache)
        x, branch = self.embedding(tokens), None
        is_fused = cache is not None and self._has_fused_products(len(tokens))
        layers: list[Any] = list(self.layers)
        for layer in layers:
            if is_fused:
                x, branch = layer.decode(x, branch, shared)
            else:
                x, branch = layer(x, branch, shared, keep if layer is layers[-1] else None)
        _, normed = self.kernels.add_norm(x, branch, self.norm.weight, self.arch.norm_eps)
        return normed

    def _has_fused_products(self, rows: int) -> bool:
        if self.kernels.is_reference("decode_linear") or rows > FEW_ROWS:
            return False
        return getattr(self.layers[0].qkv, "matrices", None) is not None  # a prepacked layer has none

    def _rope(self, positions: Tensor) -> Rope:
        angles, scale = positions[:, None, None] * self.frequencies, self.arch.rope_scale
        cos, sin = angles.cos(), angles.sin()
        return Rope(cos, sin) if scale == 1 else Rope(cos * scale, sin * scale)

    def checkpoint_layers(self) -> None:
        set_activation_checkpointing(self, {Layer})

    def reader(self, weights: LazyWeights) -> Reader:
        return partial(read_stacked, weights=weights)

    def as_stored(
        self, tensors: NamedTensors, weights: Callable[[], LazyWeights]
    ) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            yield from to_hf(name, tensor, self.arch).items()


def hf_names(name: str) -> list[str]:
    """Returns the names of the Hugging Face tensors that a parameter stacks."""
    *layer, module, kind = name.split(".")
    prefix = f"model.layers.{layer[1]}." if layer else ""
    return [f"{prefix}{part}.{kind}" for part in HF_MODULES[module]]


def output_sizes(name: str, total: int, arch: Architecture) -> list[int]:
    """Returns the number of rows of each tensor that a parameter stacks."""
    if ".qkv." in name:
        return [count * arch.head_dim for count in (arch.num_heads, arch.num_kv_heads, arch.num_kv_heads)]
    count = len(hf_names(name))
    return [total // count] * count


def read_stacked(name: str, shape: torch.Size, weights: LazyWeights) -> Tensor:
    return read_parts(hf_names(name), shape, weights)


def to_hf(name: str, weight: Tensor, arch: Architecture) -> dict[str, Tensor]:
    """Splits one unsharded parameter into Hugging Face's tensors, on the CPU."""
    parts = weight.split(output_sizes(name, len(weight), arch))
    return {key: part.to("cpu", copy=True) for key, part in zip(hf_names(name), parts, strict=True)}
