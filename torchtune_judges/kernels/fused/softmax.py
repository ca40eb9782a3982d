"""The log-prob's softmax over a slice of the vocabulary, in one pass each way and with no fp32 copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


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
