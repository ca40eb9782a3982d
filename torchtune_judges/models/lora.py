"""LoRA (arXiv 2106.09685): a frozen base model, and a low-rank update beside each matrix of its layers.

The policy, the reference and the sampler share the base. Its weights are plain attributes and not parameters,
so an optimizer, FSDP and a checkpoint never see them.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.dtypes.nf4tensor import NF4Tensor, to_nf4

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.reference import Matrices, add_product
from torchtune_judges.models.base import PREFIX, LanguageModel, LazyWeights, ModelShape, Projection, Reader
from torchtune_judges.models.linear import has_onednn, linear, onednn_linear, prepack
from torchtune_judges.models.weights import load_constants, read_parts, set_plain

NF4_BLOCK = 64
DECODING_ROWS = 128  # up to this many rows, the fused NF4 product beats dequantizing first


class FrozenLinear(nn.Module):
    weight: Tensor  # perhaps in NF4, or prepacked for a CPU
    bias: Tensor | None = None

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """Applies the layer. In bf16, `addend` [rows, outputs] may replace the bias, and must include it."""
        addend = self.bias if addend is None else addend
        if torch.is_grad_enabled():
            return _FrozenProduct.apply(x, addend, self.weight, self.kernels)
        return _product(x, addend, self.weight, self.kernels)


def freeze(model: LanguageModel, weights: LazyWeights, dtype: torch.dtype, quantize: bool) -> LanguageModel:
    """Loads a new model's weights as frozen, one at a time. With `quantize`, its projections are in NF4."""
    read = model.reader(weights)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    shapes = {name: shape for name, shape in shapes.items() if name not in model.arch.head_parameters}
    for path in model.arch.projections:
        model.set_submodule(path, FrozenLinear(model.kernels))
    for name, shape in shapes.items():
        tensor = read(name, shape).to(model.device, dtype)
        if name.removesuffix(".weight") in model.arch.projections:
            if quantize:
                tensor = quantized(tensor)
            elif has_onednn(model.device):
                tensor = prepack(tensor)
        set_plain(model, name, tensor)
        model.frozen[name] = tensor
    load_constants(model, read)
    return model


def check_quantizable(arch: ModelShape) -> None:
    if any(matrix.inputs * matrix.outputs % NF4_BLOCK for matrix in arch.projections.values()):
        raise InputError(f"lora.quantize_base: NF4 needs matrices whose sizes are multiples of {NF4_BLOCK}.")


def quantized(weight: Tensor) -> Tensor:
    return to_nf4(weight, NF4_BLOCK, math.gcd(weight.numel() // NF4_BLOCK, 256))


def dense(weight: Tensor, kernels: Kernels = REFERENCE_KERNELS) -> Tensor:
    return kernels.dequantize(weight) if isinstance(weight, NF4Tensor) else weight.to_dense()


def _product(x: Tensor, addend: Tensor | None, weight: Tensor, kernels: Kernels) -> Tensor:
    if weight.is_mkldnn:
        return onednn_linear(x, weight, addend)
    reads_nf4 = isinstance(weight, NF4Tensor) and not kernels.is_reference("nf4_linear")
    if reads_nf4 and x.shape[:-1].numel() <= DECODING_ROWS:
        return kernels.nf4_linear(x.flatten(0, -2), weight, addend).unflatten(0, x.shape[:-1])
    if addend is None or addend.ndim == 1:
        return linear(x, dense(weight, kernels), addend)
    return (onednn_linear if has_onednn(x.device) else add_product)(x, dense(weight, kernels), addend)


class _FrozenProduct(torch.autograd.Function):
    """A product with a frozen weight. It computes no weight gradient, and saves no dequantized copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, kernels: Kernels) -> Tensor:
        ctx.weight, ctx.kernels = weight, kernels
        # Detached, as autograd would refuse in-place changes to a view.
        return _product(x, addend, weight, kernels).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, needs_addend, *_ = ctx.needs_input_grad
        # Where bf16 is emulated, a prepacked weight is in fp32.
        grad_x = linear(grad, dense(ctx.weight, ctx.kernels).to(grad.dtype).T) if needs_x else None
        return grad_x, grad if needs_addend else None, None, None


class AdaptedLinear(nn.Module):
    """A linear layer with LoRA. Each part of a fused one has an adapter, stacked in `lora_A` and `lora_B`."""

    def __init__(self, base: FrozenLinear, shape: Projection, lora: LoraConfig) -> None:
        super().__init__()
        self.base = base
        self.weight = base.weight  # some transformers models look up its dtype
        self.outputs = list(shape.parts.values())
        self.scale = lora.alpha / lora.rank
        self.lora_A = nn.Parameter(torch.empty(len(self.outputs) * lora.rank, shape.inputs, device="meta"))
        self.lora_B = nn.Parameter(torch.empty(shape.outputs, lora.rank, device="meta"))
        self._kept_factor: Tensor | None = None

    @property
    def factor(self) -> Tensor:
        kept = self._kept_factor
        return second_factor(self.lora_B, self.outputs, self.scale) if kept is None else kept

    @property
    def matrices(self) -> Matrices | None:
        """The layer's tensors, unless its weight is quantized or prepacked."""
        if isinstance(self.weight, NF4Tensor) or self.weight.is_mkldnn:
            return None
        return Matrices(self.weight, self.base.bias, self.lora_A, self.factor)

    def forward(self, x: Tensor) -> Tensor:
        rows, factor = x.flatten(0, -2), self.factor
        low_rank = linear(rows, self.lora_A)
        if x.dtype == torch.float32:
            out = self.base(rows).addmm_(low_rank, factor.T)
        else:  # added before the product is rounded. Afterwards, a small update would round away.
            out = self.base(rows, linear(low_rank, factor, self.base.bias))
        return out.unflatten(0, x.shape[:-1])

    def keep_factor(self) -> None:
        """Caches `second_factor` to save a sampler launches. It updates in place, so CUDA graphs see it."""
        factor = second_factor(self.lora_B, self.outputs, self.scale)
        self._kept_factor = factor if self._kept_factor is None else self._kept_factor.copy_(factor)


def second_factor(lora_b: Tensor, outputs: list[int], scale: float) -> Tensor:
    """Returns scaled B as a block diagonal, [all outputs, parts * rank], so one product serves all parts."""
    return scale * torch.block_diag(*lora_b.split(outputs))


def with_adapters(base: LanguageModel, lora: LoraConfig) -> LanguageModel:
    """Builds a model that shares a frozen `base`'s weights. Its parameters are the adapters, still empty."""
    model = base.arch.build_model(base.device, base.head.weight.dtype, base.kernels)
    model.lora = lora
    vars(model)["base"] = base  # not as a child, which wrappers would reach into
    model.copy_constants(base)
    for name, tensor in base.frozen.items():
        set_plain(model, name, tensor)
    for path, shape in base.arch.projections.items():
        model.set_submodule(path, AdaptedLinear(base.get_submodule(path), shape, lora))  # type: ignore[arg-type]
    return model


def count_parameters(arch: ModelShape, rank: int) -> int:
    return rank * sum(len(shape.parts) * shape.inputs + shape.outputs for shape in arch.projections.values())


def fresh_adapters(arch: ModelShape, rank: int, seed: int) -> LazyWeights:
    """Returns new adapters under Hugging Face's names. A is seeded by name. B is 0, so the update is 0."""

    def uniform(name: str, inputs: int) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        return (2 * torch.rand(rank, inputs, generator=generator) - 1) / math.sqrt(inputs)

    weights: dict[str, Callable[[], Tensor]] = {}
    for shape in arch.projections.values():
        for part, outputs in shape.parts.items():
            weights[f"{part}.lora_A"] = partial(uniform, f"{part}.lora_A", shape.inputs)
            weights[f"{part}.lora_B"] = partial(torch.zeros, outputs, rank)
    return weights


def adapter_reader(arch: ModelShape, weights: LazyWeights) -> Reader:
    def read(name: str, shape: torch.Size) -> Tensor:
        if name in arch.head_parameters:
            return read_parts([name.removeprefix(PREFIX)], shape, weights)
        path, _, kind = name.rpartition(".")
        return read_parts([f"{part}.{kind}" for part in arch.projections[path].parts], shape, weights)

    return read


def starting_adapters(arch: ModelShape, rank: int, seed: int, stored: LazyWeights) -> Reader:
    """Returns a reader of the `stored` adapters, with new ones for the other projections."""
    return adapter_reader(arch, {**fresh_adapters(arch, rank, seed), **stored})


def split_adapters(adapters: Mapping[str, Tensor], arch: ModelShape) -> Iterator[tuple[str, Tensor]]:
    """Splits the unsharded, stacked adapters into Hugging Face's tensors, by their names."""
    for name, stacked in adapters.items():
        if name in arch.head_parameters:
            yield name.removeprefix(PREFIX), stacked.to("cpu", copy=True)
            continue
        path, _, kind = name.rpartition(".")
        parts = arch.projections[path].parts
        pieces = stacked.chunk(len(parts)) if kind == "lora_A" else stacked.split(list(parts.values()))
        for part, piece in zip(parts, pieces, strict=True):
            yield f"{part}.{kind}.weight", piece.to("cpu", copy=True)


def merged_weights(
    base: LanguageModel, adapters: Mapping[str, Tensor], lora: LoraConfig
) -> Iterator[tuple[str, Tensor]]:
    """Yields each of the base's tensors in fp32, merged with its update from the unsharded `adapters`."""
    for name, stored in base.frozen.items():
        weight, path = dense(stored).float(), name.removesuffix(".weight")
        if shape := base.arch.projections.get(path):
            first, second = (adapters[f"{path}.lora_{letter}"].float() for letter in "AB")
            weight = (
                weight + second_factor(second, list(shape.parts.values()), lora.alpha / lora.rank) @ first
            )
        yield name, weight
    yield from ((name, adapters[name].float()) for name in base.arch.head_parameters)
