"""Matrix products that go through oneDNN where that is faster: large ones, in fp32, on AMD's CPUs.

torch gives those to MKL, which leaves AVX-512 unused there. On Intel's, MKL is the faster one.
"""

import math
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_IS_AMD = sys.platform == "linux" and b"AuthenticAMD" in Path("/proc/cpuinfo").read_bytes()
# Below this many multiplications, oneDNN's set-up costs more than it saves. Without AVX-512, it saves none.
LARGE_PRODUCT = 2**26 if _IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512" else math.inf
TYPICAL_ROWS = 16  # of a decode step


def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for `x` [..., inputs] and `weight` [outputs, inputs]."""
    # The compiler picks its own kernels, and a test of the size would make it recompile.
    may_use_onednn = not torch.compiler.is_compiling() and has_onednn(x.device, x.dtype)
    if may_use_onednn and x.numel() * len(weight) >= LARGE_PRODUCT:
        return _OneDNNLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It has no backward pass. `weight` may be transposed or prepacked."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def prepack(weight: Tensor) -> Tensor:
    """The weight in oneDNN's blocked layout, into which `F.linear` would rearrange it for every token."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)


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
        x, rows = x.flatten(0, -2), grad.flatten(0, -2)
        grad_bias = rows.sum(dim=0) if ctx.needs_input_grad[2] else None
        return onednn_linear(grad, weight.T), onednn_linear(rows.T, x.T), grad_bias
