"""One decoder for the policy, the reference and the sampler. It has no dropout.

It works on a flat run of tokens and leaves attention to its caller, so the same layers serve packed
training batches, prefill and cached decoding.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtune_judges.models.architecture import Architecture
from torchtune_judges.models.linear import Linear
from torchtune_judges.models.logprobs import token_logprobs
from torchtune_judges.models.packing import ScoringBatch

# (layer index, q [tokens, heads, head_dim], keys then values [tokens, 2 * kv_heads, head_dim]) -> like q
Attend = Callable[[int, Tensor, Tensor], Tensor]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in torchtune, TORCH_COMPILE_BACKEND names the backend."""
    return torch.compile(function, dynamic=True, backend=os.environ.get("TORCH_COMPILE_BACKEND", "inductor"))


class Layer(nn.Module):
    def __init__(self, arch: Architecture, index: int) -> None:
        super().__init__()
        self.index = index
        self.head_counts = [arch.num_heads, arch.num_kv_heads, arch.num_kv_heads]
        self.attention_norm = nn.RMSNorm(arch.dim, arch.norm_eps)
        self.qkv = Linear(arch.dim, sum(self.head_counts) * arch.head_dim, arch.qkv_bias)
        self.q_norm = nn.RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(arch.head_dim, arch.norm_eps) if arch.qk_norm else nn.Identity()
        self.attention_out = Linear(arch.num_heads * arch.head_dim, arch.dim, arch.attention_out_bias)
        self.mlp_norm = nn.RMSNorm(arch.dim, arch.norm_eps)
        self.gate_up = Linear(arch.dim, 2 * arch.mlp_dim, arch.mlp_bias)
        self.down = Linear(arch.mlp_dim, arch.dim, arch.mlp_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend, keep: Tensor | None) -> Tensor:
        """`x` is [tokens, dim], `cos` and `sin` [tokens, 1, head_dim]. `keep` picks the tokens to return."""
        attended = attend(self.index, *self.before_attention(x, cos, sin))
        if keep is not None:
            x, attended = x.index_select(0, keep), attended.index_select(0, keep)
        return self.after_attention(x, attended)

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(x)).unflatten(1, (sum(self.head_counts), -1))
        q, k, v = heads.split(self.head_counts, dim=1)
        return rotate(self.q_norm(q), cos, sin), torch.cat([rotate(self.k_norm(k), cos, sin), v], dim=1)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attention_out(attended.flatten(1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=1)
        return x + self.down(F.silu(gate) * up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE that pairs each head's two halves. The first half of `sin` is negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


class Decoder(nn.Module):
    """Its parameters start on the meta device, so that they can be sharded before they take memory."""

    def __init__(self, arch: Architecture, device: torch.device) -> None:
        super().__init__()
        self.arch = arch
        with torch.device("meta"):
            self.embedding = nn.Embedding.from_pretrained(
                torch.empty(arch.vocab_size, arch.dim), freeze=False
            )
            self.layers = nn.ModuleList(Layer(arch, index) for index in range(arch.num_layers))
            self.norm = nn.RMSNorm(arch.dim, arch.norm_eps)
            self.output = None if arch.tied_embeddings else nn.Linear(arch.dim, arch.vocab_size, bias=False)
        # Not a buffer: casting the model to bf16 must not round the frequencies.
        frequencies = torch.tensor(arch.rope_frequencies, device=device)
        self.frequencies = torch.cat([-frequencies, frequencies])

    def compile_layers(self) -> None:
        """Compiles all but attention. Those parts see only a token count, so new lengths do not recompile."""
        for layer in self.layers:
            for name in ("before_attention", "after_attention"):
                setattr(layer, name, compiled(getattr(layer, name)))

    @property
    def output_weight(self) -> Tensor:
        return self.embedding.weight if self.output is None else self.output.weight

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        """The output layer's input for `tokens` and `positions` [tokens]: for all, or for those in `keep`."""
        x = self.embedding(tokens)
        angles = positions[:, None, None] * self.frequencies
        cos, sin = ((wave * self.arch.rope_scale).to(x.dtype) for wave in (angles.cos(), angles.sin()))
        for layer in self.layers:
            x = layer(x, cos, sin, attend, keep if layer is self.layers[-1] else None)
        return self.norm(x)

    def forward(self, batch: ScoringBatch, temperature: float = 1.0) -> Tensor:
        """Each completion token's log-prob in fp32, [rows, longest completion], and 0 past a row's end."""
        packed = batch.packed
        hidden = self.hidden_states(packed.tokens, packed.positions, packed.attend, keep=batch.sources)
        logprobs = token_logprobs(hidden, self.output_weight, batch.targets, temperature)
        return logprobs.new_zeros(batch.mask.shape).masked_scatter(batch.mask, logprobs)
