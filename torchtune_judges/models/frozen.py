"""A model whose weights never change, so that the policy, the reference and the sampler can share them.

Its weights are plain attributes and no parameters. So an optimizer, FSDP and a checkpoint never see them.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchao.dtypes.nf4tensor import NF4Tensor, to_nf4

from torchtune_judges.errors import InputError
from torchtune_judges.models.family import LanguageModel, LazyWeights, ModelShape
from torchtune_judges.models.linear import has_onednn, linear, onednn_linear, prepack
from torchtune_judges.models.weights import load_constants, set_plain

NF4_BLOCK = 64


class FrozenLinear(nn.Module):
    weight: Tensor  # perhaps in NF4, or prepacked for a CPU
    bias: Tensor | None = None

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """In bf16, `addend` [rows, outputs] may take the place of the bias, which it must then include."""
        addend = self.bias if addend is None else addend
        if torch.is_grad_enabled():
            return _FrozenProduct.apply(x, addend, self.weight)
        return _product(x, addend, self.weight)


def freeze(model: LanguageModel, weights: LazyWeights, dtype: torch.dtype, quantize: bool) -> LanguageModel:
    """Fills a new model, one tensor at a time. With `quantize`, its projections are in NF4."""
    read = model.reader(weights)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    for path in model.arch.projections:
        model.set_submodule(path, FrozenLinear())
    for name, shape in shapes.items():
        tensor = read(name, shape).to(model.device, dtype)
        if name.removesuffix(".weight") in model.arch.projections:
            if quantize:
                tensor = to_nf4(tensor, NF4_BLOCK, math.gcd(tensor.numel() // NF4_BLOCK, 256))
            elif has_onednn(model.device, dtype):
                tensor = prepack(tensor)
        set_plain(model, name, tensor)
        model.frozen[name] = tensor
    load_constants(model, read)
    return model


def check_quantizable(arch: ModelShape) -> None:
    if any(matrix.inputs * matrix.outputs % NF4_BLOCK for matrix in arch.projections.values()):
        raise InputError(f"lora.quantize_base: NF4 needs matrices whose sizes are multiples of {NF4_BLOCK}.")


def dense(weight: Tensor) -> Tensor:
    return weight.get_original_weight() if isinstance(weight, NF4Tensor) else weight.to_dense()


def _product(x: Tensor, addend: Tensor | None, weight: Tensor) -> Tensor:
    if weight.is_mkldnn:
        return onednn_linear(x, weight, addend)
    if addend is None or addend.ndim == 1:
        return linear(x, dense(weight), addend)
    return torch.addmm(addend, x, dense(weight).T)


class _FrozenProduct(torch.autograd.Function):
    """It computes no gradient for the weight, and keeps no unpacked copy of it for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return _product(x, addend, weight).detach()  # autograd would refuse in-place changes to a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        needs_x, needs_addend, _ = ctx.needs_input_grad
        return linear(grad, dense(ctx.weight).T) if needs_x else None, grad if needs_addend else None, None
