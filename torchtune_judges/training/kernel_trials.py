"""Runs an operation on random inputs of a model's own shapes, to compare two versions of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels.paged import CacheEntry, PagedRows
from torchtune_judges.kernels.plain import Drafts, HeadNorms, Rope
from torchtune_judges.models.family import Attention
from torchtune_judges.models.frozen import NF4_BLOCK, quantized
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.sampling.pace import GPU_PACE

Operation = Callable[..., Any]
TOKENS = 37
WINDOW = 100  # in place of a longer one, which the rows would not reach
POSITIONS = [0, 63, 64, 200, 299]  # of the rows that decode; the cache ends with the last
BLOCK_TOKENS = GPU_PACE.block_tokens


class Trial:
    """Has a method for each field of `Kernels`, which calls a version of it and returns all that it made.

    The norm, RoPE and SwiGLU are our own decoder's alone, and need an `Architecture`.
    Two trials with the same arguments draw the same inputs.
    """

    def __init__(self, arch: Any, sampling: SamplingConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.arch = arch
        self.sampling = sampling
        self.device = device
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def add_norm(self, operation: Operation) -> list[Tensor]:
        dim, eps = self.arch.dim, self.arch.norm_eps
        inputs = x, branch, weight = self._learned((TOKENS, dim), (TOKENS, dim), (dim,))
        outputs = [*operation(x, branch, weight, eps), *operation(x, None, weight, eps)]
        return self._with_gradients(outputs, inputs)

    def rotate(self, operation: Operation) -> list[Tensor]:
        heads, _, _, norms = arguments = self._rotation(TOKENS)
        return self._with_gradients(operation(*arguments), [heads, *norms[:2]] if norms else [heads])

    def swiglu(self, operation: Operation) -> list[Tensor]:
        inputs = self._learned((TOKENS, 2 * self.arch.mlp_dim))
        return self._with_gradients([operation(*inputs)], inputs)

    def packed_attention(self, operation: Operation) -> list[Tensor]:
        """The rows share prefixes of several lengths, and one row is wholly within another."""
        shared, lengths = torch.tensor([[300], [170], [129], [40], [0]]), torch.tensor([300, 171, 260, 40, 3])
        tokens = torch.where(torch.arange(300) < shared, 0, torch.arange(1, 6)[:, None])
        packed, results = PackedTokens.from_rows(tokens, lengths, self.device), []
        for layer in dict.fromkeys(self.arch.attention):
            inputs = self._learned(
                *((len(packed.tokens), n, layer.head_dim) for n in (layer.heads, 2 * layer.kv_heads))
            )
            results += self._with_gradients([operation(*inputs, packed, _window(layer))], inputs)
        return results

    def pick_and_normalize(self, operation: Operation) -> list[Tensor]:
        return list(operation(self._logits(), self._columns(), 0.7))

    def logit_gradient(self, operation: Operation) -> list[Tensor]:
        logits = self._logits()
        normalizer = (logits.float() / 0.7).logsumexp(dim=1) + 0.1
        return [operation(logits, self._columns(), 0.7, normalizer, self._normal(len(logits)).float())]

    @torch.no_grad()
    def rotate_into_cache(self, operation: Operation) -> list[Tensor]:
        entry = self._cache(self.arch.attention[0])
        return [*operation(*self._rotation(len(POSITIONS)), entry), entry.cache]

    def decode_attention(self, operation: Operation) -> list[Tensor]:
        results = []
        for layer in dict.fromkeys(self.arch.attention):
            q = 2 * self._normal(len(POSITIONS), layer.heads, layer.head_dim)
            sinks = 4 + self._normal(layer.heads) if layer.has_sinks else None  # large enough to matter
            results.append(operation(q, self._cache(layer), _window(layer), layer.softcap, sinks))
        return results

    def choose_tokens(self, operation: Operation) -> list[Tensor]:
        noise = torch.rand(len(POSITIONS), 2, generator=self._generator).to(self.device)
        return list(operation(self._logits(), noise, self.sampling))

    def append_tokens(self, operation: Operation) -> list[Tensor]:
        """Four rows: one goes on, one stops, one reaches the cap, and one was done already."""
        with self.device:
            written, position = torch.tensor([[0], [1], [3], [2]]), torch.tensor([[5], [9], [7], [8]])
            done, chosen = (
                torch.tensor([[False], [False], [False], [True]]),
                torch.tensor([[1], [2], [1], [1]]),
            )
            outputs = torch.zeros(4, 5, dtype=torch.long), torch.zeros(4, 5)
            drafts = Drafts(*outputs, written, done, torch.zeros_like(chosen), position)
            is_stop = torch.tensor([False, False, True])
        operation(drafts, chosen, self._normal(4, 1).float(), is_stop)
        return list(drafts)

    def dequantize(self, operation: Operation) -> list[Tensor]:
        return [operation(weight) for weight in self._quantized()]

    def nf4_linear(self, operation: Operation) -> list[Tensor]:
        """With no addend, a bias and a whole one. The rows fill part of a tile, and more than one."""
        results = []
        for weight in self._quantized():
            outputs, inputs = weight.shape
            for rows, addend in [(1, None), (TOKENS, (outputs,)), (130, (130, outputs))]:
                x = self._normal(rows, inputs) * inputs**-0.5
                results.append(operation(x, weight, addend and self._normal(*addend)))
        return results

    def _quantized(self) -> list[Tensor]:
        """A few rows of each width of matrix. Their sizes differ, so that no scale passes for another."""
        widths = dict.fromkeys(matrix.inputs for matrix in self.arch.projections.values())
        shapes = [(NF4_BLOCK if width % NF4_BLOCK else 72, width) for width in widths]
        return [quantized(self._normal(*shape) * self._normal(shape[0], 1)) for shape in shapes]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def _learned(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [self._normal(*shape).requires_grad_() for shape in shapes]

    def _with_gradients(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        upstream = [self._normal(*output.shape) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]

    def _rotation(self, tokens: int) -> tuple[Tensor, int, Rope, HeadNorms | None]:
        arch, size = self.arch, (self.arch.head_dim,)
        heads, q_weight, k_weight = self._learned(
            (tokens, arch.num_heads + 2 * arch.num_kv_heads, *size), size, size
        )
        half = self._normal(tokens, 1, arch.head_dim // 2).float()
        angles = torch.cat([-half, half], dim=2)
        norms = HeadNorms(q_weight, k_weight, arch.norm_eps) if arch.qk_norm else None
        return heads, arch.num_heads, Rope(angles.cos(), angles.sin()), norms

    def _cache(self, layer: Attention) -> CacheEntry:
        """The rows' blocks lie scattered."""
        span = POSITIONS[-1] + 1
        count = len(POSITIONS) * math.ceil(span / BLOCK_TOKENS)
        table = torch.randperm(count, generator=self._generator).view(len(POSITIONS), -1).to(self.device)
        rows = PagedRows(table, torch.tensor(POSITIONS, device=self.device), span, BLOCK_TOKENS)
        return CacheEntry(self._normal(count, 2 * layer.kv_heads, BLOCK_TOKENS, layer.head_dim), rows)

    def _logits(self) -> Tensor:
        return 4 * self._normal(len(POSITIONS), self.arch.vocab_size)

    def _columns(self) -> Tensor:
        """At and beyond both ends."""
        size = self.arch.vocab_size
        return torch.tensor([-1, 0, size // 2, size - 1, size], device=self.device)


def _window(layer: Attention) -> int | None:
    return layer.window and min(layer.window, WINDOW)


@torch.no_grad()
def largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """As a share of each tensor's largest value. Whole numbers must be equal, or the error is infinite."""
    errors = []
    for ours, plain in zip(actual, expected, strict=True):
        if (ours.shape, ours.dtype) != (plain.shape, plain.dtype):
            errors.append(math.inf)
        elif plain.is_floating_point():
            errors.append(((ours.float() - plain.float()).abs().max() / plain.abs().max().clamp(1e-6)).item())
        else:
            errors.append(0 if torch.equal(ours, plain) else math.inf)
    return math.inf if any(map(math.isnan, errors)) else max(errors)
