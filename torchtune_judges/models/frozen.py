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
from torchtune_judges.models.architecture import Architecture
from torchtune_judges.models.decoder import Decoder
from torchtune_judges.models.linear import Linear, linear
from torchtune_judges.models.weights import LazyWeights, read_stacked

NF4_BLOCK = 64


class FrozenLinear(nn.Module):
    weight: Tensor  # perhaps in NF4
    bias: Tensor | None = None

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """`addend` [rows, outputs] takes the place of the bias, which the caller must have added to it."""
        return _FrozenProduct.apply(x, self.bias if addend is None else addend, self.weight)


class FrozenDecoder(Decoder):
    """With `quantize`, its layers' matrices are in NF4. Each tensor is read and converted in turn."""

    def __init__(
        self,
        arch: Architecture,
        weights: LazyWeights,
        device: torch.device,
        dtype: torch.dtype,
        kernels: Kernels = PLAIN,
        quantize: bool = False,
    ) -> None:
        super().__init__(arch, device, kernels)
        self.is_quantized = quantize
        shapes = {name: parameter.shape for name, parameter in self.named_parameters()}
        for path, module in list(self.named_modules()):
            if isinstance(module, Linear):
                self.set_submodule(path, FrozenLinear())
        self.tensors: dict[str, Tensor] = {}
        for name, shape in shapes.items():
            path, _, kind = name.rpartition(".")
            module, tensor = self.get_submodule(path), read_stacked(name, shape, weights).to(device, dtype)
            if not isinstance(module, FrozenLinear):
                delattr(module, kind)
            elif quantize and kind == "weight":
                tensor = to_nf4(tensor, NF4_BLOCK, math.gcd(tensor.numel() // NF4_BLOCK, 256))
            setattr(module, kind, tensor)
            self.tensors[name] = tensor


def check_quantizable(arch: Architecture) -> None:
    outputs = (arch.num_heads * arch.head_dim, arch.num_kv_heads * arch.head_dim * 2, arch.mlp_dim)
    if any(arch.dim * size % NF4_BLOCK for size in outputs):
        raise InputError(f"lora.quantize_base: NF4 needs matrices whose sizes are multiples of {NF4_BLOCK}.")


def dense(weight: Tensor) -> Tensor:
    return weight.get_original_weight() if isinstance(weight, NF4Tensor) else weight


class _FrozenProduct(torch.autograd.Function):
    """It computes no gradient for the weight, and keeps no dequantized copy of it for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor) -> Tensor:
        ctx.weight = weight
        if addend is None or addend.ndim == 1:
            return linear(x, dense(weight), addend)
        if x.dtype == torch.float32:
            return linear(x, dense(weight)).add_(addend)
        # Added before the product is rounded. Afterwards, a small update would round away.
        return torch.addmm(addend, x, dense(weight).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        needs_x, needs_addend, _ = ctx.needs_input_grad
        return linear(grad, dense(ctx.weight).T) if needs_x else None, grad if needs_addend else None, None
