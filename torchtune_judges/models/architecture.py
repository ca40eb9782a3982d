"""The shape of a model, read from its Hugging Face config."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from torchtune_judges.errors import InputError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# The other kinds change their frequencies with the sequence's length, which a KV cache cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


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
    context: int
    rope_frequencies: tuple[float, ...]
    rope_scale: float

    @property
    def layer_parameters(self) -> int:
        """Those of one layer's matrices."""
        return self.dim * (2 * (self.num_heads + self.num_kv_heads) * self.head_dim + 3 * self.mlp_dim)

    @property
    def embedding_parameters(self) -> int:
        """With the output layer's."""
        return self.vocab_size * self.dim * (1 if self.tied_embeddings else 2)

    @property
    def num_parameters(self) -> int:
        """Without the few of norms and biases."""
        return self.num_layers * self.layer_parameters + self.embedding_parameters

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        """Reads a transformers config of one of the supported families."""
        rope_type = config.rope_parameters["rope_type"]
        if rope_type not in ROPE_TYPES:
            raise InputError(f'RoPE type "{rope_type}" is not supported. Supported: {", ".join(ROPE_TYPES)}.')
        if config.hidden_act != "silu":
            raise InputError(f'The activation "{config.hidden_act}" is not supported. Supported: silu.')
        if getattr(config, "quantization_config", None):
            raise InputError("A quantized model cannot be finetuned in full. Use its unquantized weights.")

        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if rope_type == "default":
            exponents = torch.arange(0, head_dim, 2).float() / head_dim
            frequencies, scale = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            config.head_dim = head_dim
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)

        family = config.model_type
        attention_bias = family in ("llama", "qwen3") and config.attention_bias
        # Within one window, sliding attention is full attention. So the window is the context.
        slides = family == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
        window = config.sliding_window if slides else None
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
        )
