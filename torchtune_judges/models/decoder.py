"""Our own decoder, for the Llama, Mistral and Qwen families. It has no dropout.

It works on a flat run of tokens and leaves attention to its caller, so the same layers serve packed
training batches, prefill and cached decoding.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchtune.training import set_activation_checkpointing

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.kernels.plain import HeadNorms, Rope
from torchtune_judges.models.architecture import Architecture
from torchtune_judges.models.family import Attend, LanguageModel, LazyWeights, NamedTensors, Reader
from torchtune_judges.models.linear import Linear
from torchtune_judges.models.logprobs import Head
from torchtune_judges.models.weights import read_stacked, to_hf


@dataclass(frozen=True)
class Pass:
    """What all layers of one pass through the model share."""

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
        self, x: Tensor, branch: Tensor | None, shared: Pass, keep: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Takes and returns the residual stream [tokens, dim], with a branch that is yet to be added to it.

        The next norm's kernel adds that branch for free. `keep` picks the tokens to return.
        """
        kernels, eps = shared.kernels, self.arch.norm_eps
        x, normed = kernels.add_norm(x, branch, self.attention_norm.weight, eps)
        attended = self.attention(normed, shared)
        if keep is not None:
            x, attended = x.index_select(0, keep), attended.index_select(0, keep)
        x, normed = kernels.add_norm(x, self.attention_out(attended.flatten(1)), self.mlp_norm.weight, eps)
        branch = self.down(kernels.swiglu(self.gate_up(normed)))
        # Training adds at once, or activation checkpointing would have two tensors to keep.
        return (x + branch, None) if torch.is_grad_enabled() else (x, branch)

    def attention(self, x: Tensor, shared: Pass) -> Tensor:
        arch = self.arch
        heads = self.qkv(x).unflatten(1, (-1, arch.head_dim))
        norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, arch.norm_eps) if arch.qk_norm else None
        if shared.cache is None:
            q, kv = shared.kernels.rotate(heads, arch.num_heads, shared.rope, norms)
        else:
            entry = shared.cache[self.index]
            q, kv = shared.kernels.rotate_into_cache(heads, arch.num_heads, shared.rope, norms, entry)
        return shared.attend(self.index, q, kv)


class Decoder(LanguageModel):
    arch: Architecture

    def __init__(self, arch: Architecture, device: torch.device, kernels: Kernels = PLAIN) -> None:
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
        shared = Pass(self.kernels, self._rope(positions), attend, cache)
        x, branch = self.embedding(tokens), None
        for layer in self.layers:
            x, branch = layer(x, branch, shared, keep if layer is self.layers[-1] else None)
        _, normed = self.kernels.add_norm(x, branch, self.norm.weight, self.arch.norm_eps)
        return normed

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
