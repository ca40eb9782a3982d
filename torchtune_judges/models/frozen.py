"""A model whose weights never change, so that the policy, the reference and the sampler can share them.

Its weights are plain attributes and no parameters. So an optimizer, FSDP and a checkpoint never see them.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchao.dtypes.nf4tensor import NF4Tensor, to_nf4

from torchtune_judges.errors import InputError
from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.kernels.plain import add_product
from torchtune_judges.models.family import LanguageModel, LazyWeights, ModelShape
from torchtune_judges.models.linear import has_onednn, linear, onednn_linear, prepack
from torchtune_judges.models.weights import load_constants, set_plain

NF4_BLOCK = 64
DECODING_ROWS = 256  # up to so many, reading NF4 in the product beats unpacking it for a faster product


class FrozenLinear(nn.Module):
    weight: Tensor  # perhaps in NF4, or prepacked for a CPU
    bias: Tensor | None = None

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """In bf16, `addend` [rows, outputs] may take the place of the bias, which it must then include."""
        addend = self.bias if addend is None else addend
        if torch.is_grad_enabled():
            return _FrozenProduct.apply(x, addend, self.weight, self.kernels)
        return _product(x, addend, self.weight, self.kernels)


def freeze(model: LanguageModel, weights: LazyWeights, dtype: torch.dtype, quantize: bool) -> LanguageModel:
    """Fills a new model, one tensor at a time. With `quantize`, its projections are in NF4."""
    read = model.reader(weights)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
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


def dense(weight: Tensor, kernels: Kernels = PLAIN) -> Tensor:
    return kernels.dequantize(weight) if isinstance(weight, NF4Tensor) else weight.to_dense()


def _product(x: Tensor, addend: Tensor | None, weight: Tensor, kernels: Kernels) -> Tensor:
    if weight.is_mkldnn:
        return onednn_linear(x, weight, addend)
    reads_nf4 = isinstance(weight, NF4Tensor) and not kernels.is_plain("nf4_linear")
    if reads_nf4 and x.shape[:-1].numel() <= DECODING_ROWS:
        return kernels.nf4_linear(x.flatten(0, -2), weight, addend).unflatten(0, x.shape[:-1])
    if addend is None or addend.ndim == 1:
        return linear(x, dense(weight, kernels), addend)
    return (onednn_linear if has_onednn(x.device) else add_product)(x, dense(weight, kernels), addend)


class _FrozenProduct(torch.autograd.Function):
    """It computes no gradient for the weight, and keeps no unpacked copy of it for the backward pass."""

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
