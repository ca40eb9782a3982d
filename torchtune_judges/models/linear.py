"""Matrix products that go through oneDNN where that is faster: large ones, in fp32, on a CPU.

torch gives those to MKL, which leaves AVX-512 unused on AMD's processors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below this many multiplications, oneDNN's set-up costs more than it saves.
LARGE_PRODUCT = 2**26


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for `x` [rows, inputs] and `weight` [outputs, inputs]."""
    # The compiler picks its own kernels, and a test of the size would make it recompile.
    may_use_onednn = not torch.compiler.is_compiling() and has_onednn(x.device, x.dtype)
    if may_use_onednn and len(x) * weight.numel() >= LARGE_PRODUCT:
        return _OneDNNLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It has no backward pass. `weight` may be transposed or prepacked."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_bias = grad.sum(dim=0) if ctx.needs_input_grad[2] else None
        return onednn_linear(grad, weight.T), onednn_linear(grad.T, x.T), grad_bias
