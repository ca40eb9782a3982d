"""Chooses a run's kernels, using a fused one only if it matches its reference implementation here."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from torchtune_judges.config.blocks import SamplingConfig
from torchtune_judges.config.schema import MachineKeys
from torchtune_judges.errors import InputError, RunError
from torchtune_judges.kernels import NF4_OPERATIONS, REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.attention import CacheEntry, PagedRows
from torchtune_judges.kernels.reference import DecodeBuffers, HeadNorms, Matrices, Rope
from torchtune_judges.models import ModelShape
from torchtune_judges.models.base import Attention
from torchtune_judges.models.lora import NF4_BLOCK, quantized
from torchtune_judges.models.packing import PackedTokens
from torchtune_judges.processes import World
from torchtune_judges.sampling.local.scheduler import GPU_SCHEDULING

log = logging.getLogger(__name__)

# The largest error, as a share of a result's largest value. A reference implementation rounds several times.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Operation = Callable[..., Any]
TOKENS = 37
WINDOW = 100  # caps a longer sliding window, which the test rows would not reach
POSITIONS = [0, 63, 64, 200, 299]  # of the decoding rows; the last one sets the cache's length
ROW_COPIES = {"cuda": (1, 110), "cpu": (1,)}  # on a GPU, attention for a large batch is another binary
BLOCK_TOKENS = GPU_SCHEDULING.block_tokens


@dataclass(frozen=True)
class KernelResult:
    name: str
    agrees: bool
    finding: str


def wants_triton(cfg: MachineKeys, world: World) -> bool:
    return cfg.kernels == "triton" or (cfg.kernels is None and world.device.type == "cuda")


def choose_kernels(arch: ModelShape, cfg: MachineKeys, world: World) -> Kernels:
    """Returns the same kernels on all ranks. Every rank must call this."""
    if not wants_triton(cfg, world):
        return REFERENCE_KERNELS
    operations = {*arch.operations, *(NF4_OPERATIONS if cfg.lora and cfg.lora.quantize_base else ())}
    try:
        kernels = import_fused(world)
    except ImportError as error:
        kernels, failures = (
            REFERENCE_KERNELS,
            dict.fromkeys(sorted(operations), f"Triton is missing ({error})"),
        )
    else:
        unused = {field.name for field in fields(kernels)} - operations
        kernels = replace(kernels, **{name: getattr(REFERENCE_KERNELS, name) for name in unused})
        results = compare_with_reference(kernels, arch, cfg.sampling, world)
        failures = {one.name: one.finding for one in results if not one.agrees}
    failures = dict(world.gather_lists(list(failures.items())))
    if failures:
        listing = "".join(f"\n  {name}: {finding}" for name, finding in failures.items())
        if cfg.kernels == "triton":
            raise RunError(f"kernels: these do not work here:{listing}\nSet kernels=null to go without them.")
        if world.is_main:
            log.warning(
                f"WARNING: these kernels do not work here, so slower PyTorch code runs instead:{listing}"
            )
    return replace(kernels, **{name: getattr(REFERENCE_KERNELS, name) for name in failures})


def import_fused(world: World) -> Kernels:
    if world.device.type == "cpu" and (
        os.environ.get("TRITON_INTERPRET") != "1" or world.dtype != torch.float32
    ):
        raise InputError(
            "kernels: on a CPU, triton runs only in its slow interpreter, which cannot multiply in bf16. "
            "Set kernels=torch, or else TRITON_INTERPRET=1 and dtype=fp32."
        )
    from torchtune_judges.kernels.fused import fused_kernels

    return fused_kernels(world.device, world.dtype)


def compare_with_reference(
    kernels: Kernels, arch: ModelShape, sampling: SamplingConfig, world: World
) -> Iterator[KernelResult]:
    """Tests each fused kernel and its backward pass against the reference, at this model's shapes."""

    def run(name: str, version: Kernels) -> list[torch.Tensor]:
        return getattr(KernelCases(arch, sampling, world.device, world.dtype), name)(getattr(version, name))

    for name in (field.name for field in fields(kernels) if not kernels.is_reference(field.name)):
        expected = run(name, REFERENCE_KERNELS)
        try:
            error = largest_error(run(name, kernels), expected)
        except Exception as failure:  # Triton, the C compiler and the driver each raise their own types
            cause = str(failure.__cause__ or failure).strip().rpartition("\n")[2]
            yield KernelResult(name, False, f"{type(failure).__name__}: {cause}")
        else:
            yield KernelResult(name, error <= TOLERANCE[world.dtype], f"off by {error:.1e} from plain torch")


class KernelCases:
    """Test inputs for the kernels. Each method calls a version of its kernel, and returns all outputs.

    The norm, RoPE, SwiGLU and `decode_linear` exist only in the native back end, and need an `Architecture`.
    Two instances with the same arguments draw the same inputs.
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
        in_parts = operation(x.detach(), self._normal(3, TOKENS, dim).float(), weight.detach(), eps)
        return [*self._with_gradients(outputs, inputs), *in_parts]

    def rotate(self, operation: Operation) -> list[Tensor]:
        heads, _, _, norms = arguments = self._rotation(TOKENS)
        return self._with_gradients(operation(*arguments), [heads, *norms[:2]] if norms else [heads])

    def swiglu(self, operation: Operation) -> list[Tensor]:
        inputs = self._learned((TOKENS, 2 * self.arch.mlp_dim))
        return self._with_gradients([operation(*inputs)], inputs)

    def packed_attention(self, operation: Operation) -> list[Tensor]:
        """Tests rows that share prefixes of several lengths. One row is a prefix of another."""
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

    def decode_linear(self, operation: Operation) -> list[Tensor]:
        """Tests each kind of result on a few of a matrix's outputs, with and without a bias and LoRA."""
        results, outputs, rank = [], 72, 80
        for rows, inputs, is_adapted, options in [
            (1, self.arch.dim, False, {}),
            (TOKENS, self.arch.dim, True, {"gated": True}),
            (len(POSITIONS), self.arch.mlp_dim, True, {"in_parts": True}),
        ]:
            shapes: list[tuple[int, ...]] = [(outputs, inputs)]
            if is_adapted:
                shapes += [(outputs,), (rank, inputs), (outputs, rank)]  # the bias, A and B
            matrices = Matrices(*(self._normal(*shape) * shape[-1] ** -0.5 for shape in shapes))
            out = operation(self._normal(rows, inputs), matrices, **options)
            results.append(out.sum(dim=0) if "in_parts" in options else out)
        return results

    @torch.no_grad()
    def rotate_into_cache(self, operation: Operation) -> list[Tensor]:
        entry = self._cache(self.arch.attention[0])
        return [*operation(*self._rotation(len(POSITIONS)), entry), entry.cache]

    def decode_attention(self, operation: Operation) -> list[Tensor]:
        results = []
        for layer in dict.fromkeys(self.arch.attention):
            sinks = 4 + self._normal(layer.heads) if layer.has_sinks else None  # large enough to matter
            cache, rows = self._cache(layer)
            for copies in ROW_COPIES[self.device.type]:
                q = 2 * self._normal(copies * len(POSITIONS), layer.heads, layer.head_dim)
                many = replace(
                    rows, table=rows.table.repeat(copies, 1), positions=rows.positions.repeat(copies)
                )
                results.append(operation(q, CacheEntry(cache, many), _window(layer), layer.softcap, sinks))
        return results

    def choose_tokens(self, operation: Operation) -> list[Tensor]:
        noise = torch.rand(len(POSITIONS), 2, generator=self._generator).to(self.device)
        return list(operation(self._logits(), noise, self.sampling))

    def append_tokens(self, operation: Operation) -> list[Tensor]:
        """Tests four rows: one continues, one stops, one reaches the length limit, and one is done."""
        with self.device:
            written, position = torch.tensor([[0], [1], [3], [2]]), torch.tensor([[5], [9], [7], [8]])
            done, chosen = (
                torch.tensor([[False], [False], [False], [True]]),
                torch.tensor([[1], [2], [1], [1]]),
            )
            outputs = torch.zeros(4, 5, dtype=torch.long), torch.zeros(4, 5)
            buffers = DecodeBuffers(*outputs, written, done, torch.zeros_like(chosen), position)
            is_stop = torch.tensor([False, False, True])
        operation(buffers, chosen, self._normal(4, 1).float(), is_stop)
        return list(buffers)

    def dequantize(self, operation: Operation) -> list[Tensor]:
        return [operation(weight) for weight in self._quantized()]

    def nf4_linear(self, operation: Operation) -> list[Tensor]:
        """Tests no addend, a bias and a matrix addend, on rows that fill part of a tile, or several tiles."""
        results = []
        for weight in self._quantized():
            outputs, inputs = weight.shape
            for rows, addend in [(1, None), (TOKENS, (outputs,)), (130, (130, outputs))]:
                x = self._normal(rows, inputs) * inputs**-0.5
                results.append(operation(x, weight, addend and self._normal(*addend)))
        return results

    def _quantized(self) -> list[Tensor]:
        """Quantizes a few rows for each matrix width. Rows differ in magnitude, so a wrong scale shows."""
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
        """Builds a paged KV cache whose blocks are in random order."""
        span = POSITIONS[-1] + 1
        count = len(POSITIONS) * math.ceil(span / BLOCK_TOKENS)
        table = torch.randperm(count, generator=self._generator).view(len(POSITIONS), -1).to(self.device)
        rows = PagedRows(table, torch.tensor(POSITIONS, device=self.device), span, BLOCK_TOKENS)
        return CacheEntry(self._normal(count, 2 * layer.kv_heads, BLOCK_TOKENS, layer.head_dim), rows)

    def _logits(self) -> Tensor:
        return 4 * self._normal(len(POSITIONS), self.arch.vocab_size)

    def _columns(self) -> Tensor:
        """Returns token ids at and beyond both ends of the vocabulary."""
        size = self.arch.vocab_size
        return torch.tensor([-1, 0, size // 2, size - 1, size], device=self.device)


def _window(layer: Attention) -> int | None:
    return layer.window and min(layer.window, WINDOW)


@torch.no_grad()
def largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest error relative to its tensor's largest value. Integers that differ give inf."""
    errors = []
    for ours, plain in zip(actual, expected, strict=True):
        if (ours.shape, ours.dtype) != (plain.shape, plain.dtype):
            errors.append(math.inf)
        elif plain.is_floating_point():
            errors.append(((ours.float() - plain.float()).abs().max() / plain.abs().max().clamp(1e-6)).item())
        else:
            errors.append(0 if torch.equal(ours, plain) else math.inf)
    return math.inf if any(map(math.isnan, errors)) else max(errors)
