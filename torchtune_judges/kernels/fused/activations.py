"""SwiGLU, and the log-softmax over a slice of the vocabulary. Each is one kernel forward and one backward.

SwiGLU's backward pass recomputes the activation, and the softmax makes no fp32 copy of the logits.
"""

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
    """Returns this program's output offsets, the offsets of their gates in the input, and a bounds mask."""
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


def pick_and_normalize(logits: Tensor, columns: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    picked, normalizer = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    _pick_and_normalize[(len(logits),)](
        logits.contiguous(), columns, picked, normalizer, 1 / temperature, logits.shape[1], BLOCK, num_warps=8
    )
    return picked, normalizer


def logit_gradient(
    logits: Tensor, columns: Tensor, temperature: float, normalizer: Tensor, grad: Tensor
) -> Tensor:
    logits, (rows, width) = logits.contiguous(), logits.shape
    _overwrite_with_gradient[(rows,)](
        logits, columns, normalizer, grad.contiguous(), 1 / temperature, width, BLOCK, num_warps=8
    )
    return logits


@triton.jit
def _pick_and_normalize(
    logits_ptr, columns_ptr, picked_ptr, normalizer_ptr, inverse_temperature, width, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * width
    top, total = -float("inf"), 0.0
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + at, at < width, -float("inf")).to(tl.float32) * inverse_temperature
        new_top = tl.maximum(top, tl.max(logits, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top), 0)
        top = new_top
    tl.store(normalizer_ptr + row, top + tl.log(total))
    column = tl.load(columns_ptr + row)
    picked = tl.load(row_ptr + column, (column >= 0) & (column < width), 0.0).to(tl.float32)
    tl.store(picked_ptr + row, picked * inverse_temperature)


@triton.jit
def _overwrite_with_gradient(
    logits_ptr, columns_ptr, normalizer_ptr, grad_ptr, inverse_temperature, width, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * width
    column, normalizer = tl.load(columns_ptr + row), tl.load(normalizer_ptr + row)
    scale = tl.load(grad_ptr + row) * inverse_temperature
    for first in range(0, width, BLOCK):
        at = first + tl.arange(0, BLOCK)
        logits = tl.load(row_ptr + at, at < width, -float("inf")).to(tl.float32) * inverse_temperature
        probs = tl.exp(logits - normalizer)
        tl.store(row_ptr + at, (tl.where(at == column, 1.0, 0.0) - probs) * scale, at < width)
