"""The residual addition and the RMS norm after it, as one forward and one backward kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_judges.kernels.fused.overlap import overlap_options, wait_for_inputs
from torchtune_judges.kernels.fused.tiles import Tiles


def add_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _AddNorm.apply(x.contiguous(), None if branch is None else branch.contiguous(), weight, eps)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, normed = x if branch is None else torch.empty_like(x), torch.empty_like(x)
        tiles = Tiles(len(x), len(weight), elements=1024)  # small, so that a decode step's rows spread out
        parts = 0 if branch is None else branch.shape[:-2].numel()
        _add_norm[(tiles.count,)](
            x, branch, weight, total, normed, eps, *x.shape, parts, **tiles.options, **overlap_options()
        )
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.has_branch = eps, branch is not None
        return total, normed

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        tiles = Tiles(*total.shape)
        grad = torch.empty_like(total)
        partials = total.new_empty(tiles.summing_programs, len(weight), dtype=torch.float32)
        given = (total, weight, grad_total.contiguous(), grad_normed.contiguous())
        _add_norm_backward[(len(partials),)](*given, grad, partials, ctx.eps, *total.shape, **tiles.options)
        return grad, grad if ctx.has_branch else None, partials.sum(dim=0).to(weight.dtype), None


@triton.jit(do_not_specialize=["num_rows"])
def _add_norm(
    x_ptr, branch_ptr, weight_ptr, total_ptr, normed_ptr, eps, num_rows,
    DIM: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAPS)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * DIM + columns, (rows < num_rows) & (columns < DIM)
    total = tl.load(x_ptr + at, inside, 0.0)
    weight = tl.load(weight_ptr + columns, columns < DIM, 0.0).to(tl.float32)
    if branch_ptr is not None:
        branch = tl.zeros((ROWS, COLUMNS), tl.float32)
        for part in tl.static_range(PARTS):
            branch += tl.load(branch_ptr + part * num_rows * DIM + at, inside, 0.0).to(tl.float32)
        # Rounded after each sum, so that it makes no difference whether the caller or this kernel adds.
        total = (total.to(tl.float32) + branch.to(total.dtype).to(tl.float32)).to(total.dtype)
        tl.store(total_ptr + at, total, inside)
    x = total.to(tl.float32)
    tl.store(normed_ptr + at, x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps) * weight, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _add_norm_backward(
    total_ptr, weight_ptr, grad_total_ptr, grad_normed_ptr, grad_ptr, partials_ptr, eps, num_rows,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)[None, :]
    weight = tl.load(weight_ptr + columns, columns < DIM, 0.0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, num_rows, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        at, inside = rows * DIM + columns, (rows < num_rows) & (columns < DIM)
        x = tl.load(total_ptr + at, inside, 0.0).to(tl.float32)
        grad_normed = tl.load(grad_normed_ptr + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        unit, grad_unit = x * scale, grad_normed * weight
        grad = scale * (grad_unit - unit * tl.sum(grad_unit * unit, 1, keep_dims=True) / DIM)
        tl.store(grad_ptr + at, grad + tl.load(grad_total_ptr + at, inside, 0.0).to(tl.float32), inside)
        grad_weight += grad_normed * unit
    partial = tl.sum(grad_weight, 0, keep_dims=True)
    tl.store(partials_ptr + tl.program_id(0) * DIM + columns, partial, columns < DIM)
