"""Matrix products on a CPU, through oneDNN where that is faster than torch's own choice.

- Large products in fp32 on AMD's CPUs: torch gives them to MKL, which leaves AVX-512 unused there.
- bf16 on a CPU without the instructions for it: torch falls back on slow loops. These products are computed
  in fp32 and then rounded, which is also the arithmetic of those instructions.
- Products with prepacked weights.
"""

import math
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtune_judges.kernels.reference import Matrices
from torchtune_judges.processes import cpu

_IS_AMD = sys.platform == "linux" and b"AuthenticAMD" in Path("/proc/cpuinfo").read_bytes()
# Below this many multiplications, oneDNN's set-up costs more than it saves. Without AVX-512, it saves none.
LARGE_PRODUCT = 2**26 if _IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512" else math.inf
LARGE_EMULATED_PRODUCT = 2**18
TYPICAL_ROWS = 16  # in a decode step


def has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def product_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which this device multiplies and prepacks matrices of `dtype`."""
    is_emulated = dtype == torch.bfloat16 and has_onednn(device) and not cpu.has_bf16_instructions()
    return torch.float32 if is_emulated else dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `F.linear` for `x` [..., inputs] and `weight` [outputs, inputs], in oneDNN if faster."""
    # The compiler picks its own kernels, and a test of the size would make it recompile.
    may_use_onednn = not torch.compiler.is_compiling() and has_onednn(x.device)
    if may_use_onednn and product_dtype(x.device, x.dtype) == torch.float32:
        large = LARGE_PRODUCT if x.dtype == torch.float32 else LARGE_EMULATED_PRODUCT
        if x.numel() * len(weight) >= large:
            return _OneDNNLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def onednn_linear(x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + addend`, rounded once. It has no backward pass.

    `weight` may be transposed or prepacked. `addend` is a bias, or has the result's shape.
    """
    dtype = product_dtype(x.device, x.dtype)
    if dtype != x.dtype:
        weight = weight if weight.is_mkldnn else weight.to(dtype)
        return onednn_linear(x.to(dtype), weight, None if addend is None else addend.to(dtype)).to(x.dtype)
    if addend is None or addend.ndim == 1:
        return torch.ops.mkldnn._linear_pointwise(x, weight, addend, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, addend, weight, None, "add")


def prepack(weight: Tensor) -> Tensor:
    """Converts a weight to oneDNN's blocked layout, which `F.linear` would do again for every token."""
    weight = weight.to(product_dtype(weight.device, weight.dtype)).contiguous()
    return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)


class Linear(nn.Linear):
    @property
    def matrices(self) -> Matrices:
        return Matrices(self.weight, self.bias)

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
