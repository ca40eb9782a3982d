"""SwiGLU in one pass each way. The backward pass recomputes the activation, which so is never stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


def swiglu(gate_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_up.contiguous())


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _swiglu[(triton.cdiv(out.numel(), BLOCK),)](gate_up, out, *out.shape, BLOCK, num_warps=8)
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Tensor:
        [gate_up] = ctx.saved_tensors
        grad, grid = torch.empty_like(gate_up), (triton.cdiv(grad_out.numel(), BLOCK),)
        _swiglu_backward[grid](gate_up, grad_out.contiguous(), grad, *grad_out.shape, BLOCK, num_warps=8)
        return grad


@triton.jit
def _locate(num_rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's cells of the result, their gates' cells in the input, and which of them exist."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows = at // WIDTH
    return at, at + rows * WIDTH, rows < num_rows


@triton.jit(do_not_specialize=["num_rows"])
def _swiglu(gate_up_ptr, out_ptr, num_rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at, gate_at, inside = _locate(num_rows, WIDTH, BLOCK)
    gate = tl.load(gate_up_ptr + gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + gate_at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + at, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _swiglu_backward(gate_up_ptr, grad_out_ptr, grad_ptr, num_rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    at, gate_at, inside = _locate(num_rows, WIDTH, BLOCK)
    gate = tl.load(gate_up_ptr + gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + gate_at + WIDTH, inside, 0.0).to(tl.float32)
    grad_out = tl.load(grad_out_ptr + at, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(grad_ptr + gate_at, grad_out * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(grad_ptr + gate_at + WIDTH, grad_out * gate * sigmoid, inside)
