"""The query and key norms, RoPE and the cache write in one kernel, and their backward pass in another.

Each row of a tile is a head, loaded as two halves because RoPE pairs them. Value heads are left unchanged.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_judges.kernels.attention import CacheEntry
from torchtune_judges.kernels.fused.overlap import overlap_options, wait_for_inputs
from torchtune_judges.kernels.fused.tiles import Tiles
from torchtune_judges.kernels.reference import HeadNorms, Rope

NO_NORMS = (None, None, 0.0)


def rotate(heads: Tensor, num_queries: int, rope: Rope, norms: HeadNorms | None) -> tuple[Tensor, Tensor]:
    out = _Rotate.apply(heads.contiguous(), num_queries, *rope, *(norms or NO_NORMS))
    return out.split([num_queries, heads.shape[1] - num_queries], dim=1)


def rotate_into_cache(
    heads: Tensor, num_queries: int, rope: Rope, norms: HeadNorms | None, entry: CacheEntry
) -> tuple[Tensor, Tensor]:
    out = _forward(heads.contiguous(), num_queries, (*rope, *(norms or NO_NORMS)), entry)
    return out[:, :num_queries], out[:, num_queries:]


def _layout(heads: Tensor, num_queries: int) -> tuple[Tiles, dict[str, int]]:
    tokens, num_heads, head_dim = heads.shape
    tiles = Tiles(tokens * num_heads, head_dim // 2, elements=2048)
    sizes = {"QUERIES": num_queries, "KEYS": (num_heads - num_queries) // 2, "HALF": head_dim // 2}
    return tiles, {"num_rows": tiles.num_rows, **sizes, **tiles.options}


def _forward(heads: Tensor, num_queries: int, factors: tuple[Any, ...], entry: CacheEntry | None) -> Tensor:
    """Launches the forward kernel. `factors` holds the fields of `Rope`, then those of `HeadNorms`."""
    out = torch.empty_like(heads)
    tiles, layout = _layout(heads, num_queries)
    destination: tuple[Any, ...] = (None, None, None, 0, 0)
    if entry is not None:
        cache, rows = entry
        destination = (cache, rows.table, rows.positions, rows.table.stride(0), rows.block_tokens)
    _rotate[(tiles.count,)](heads, out, *factors, *destination, **layout, **overlap_options())
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, num_queries: int, *factors: Any) -> Tensor:
        cos, sin, q_weight, k_weight, ctx.eps = factors
        # Without norms the operation is linear, so its backward pass needs no input.
        ctx.save_for_backward(None if q_weight is None else heads, cos, sin, q_weight, k_weight)
        ctx.num_queries = num_queries
        return _forward(heads, num_queries, factors, None)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        heads, *factors = ctx.saved_tensors
        grad = grad_out.new_empty(grad_out.shape)
        tiles, layout = _layout(grad, ctx.num_queries)
        partials = grad.new_empty(tiles.summing_programs, 2, grad.shape[2], dtype=torch.float32)
        _rotate_backward[(len(partials),)](
            heads, grad_out.contiguous(), grad, partials, *factors, ctx.eps, **layout
        )
        grad_weights = (None, None) if heads is None else partials.sum(dim=0).to(grad.dtype).unbind()
        return grad, None, None, None, *grad_weights, None


@triton.jit
def _load_halves(pointers, inside, HALF: tl.constexpr):
    return tl.load(pointers, inside, 0.0).to(tl.float32), tl.load(pointers + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(pointers, low, high, inside, HALF: tl.constexpr):
    tl.store(pointers, low, inside)
    tl.store(pointers + HALF, high, inside)


@triton.jit
def _load_cos_sin(cos_ptr, sin_ptr, tokens, columns, turns, HALF: tl.constexpr):
    """Loads the second halves of cos and sin, where sin is not negated. Unrotated heads get the angle 0."""
    at = tokens * 2 * HALF + HALF + columns
    return tl.load(cos_ptr + at, turns, 1.0), tl.load(sin_ptr + at, turns, 0.0)


@triton.jit
def _load_weights(q_weight_ptr, k_weight_ptr, columns, is_query, HALF: tl.constexpr):
    q_low, q_high = _load_halves(q_weight_ptr + columns, columns < HALF, HALF)
    k_low, k_high = _load_halves(k_weight_ptr + columns, columns < HALF, HALF)
    return tl.where(is_query, q_low, k_low), tl.where(is_query, q_high, k_high)


@triton.jit
def _row_mean(low, high, HALF: tl.constexpr):
    return tl.sum(low + high, 1, keep_dims=True) / (2 * HALF)


@triton.jit(do_not_specialize=["num_rows", "table_stride"])
def _rotate(
    heads_ptr, out_ptr, cos_ptr, sin_ptr, q_weight_ptr, k_weight_ptr, eps,
    cache_ptr, table_ptr, positions_ptr, table_stride, BLOCK_TOKENS: tl.constexpr, num_rows,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAPS)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    tokens, heads = rows // (QUERIES + 2 * KEYS), rows % (QUERIES + 2 * KEYS)
    at, inside = rows * 2 * HALF + columns, (rows < num_rows) & (columns < HALF)
    turns = heads < QUERIES + KEYS

    low, high = _load_halves(heads_ptr + at, inside, HALF)
    if q_weight_ptr is not None:
        weight_low, weight_high = _load_weights(q_weight_ptr, k_weight_ptr, columns, heads < QUERIES, HALF)
        scale = tl.rsqrt(_row_mean(low * low, high * high, HALF) + eps)
        low = tl.where(turns, low * scale * weight_low, low)
        high = tl.where(turns, high * scale * weight_high, high)
    cos, sin = _load_cos_sin(cos_ptr, sin_ptr, tokens, columns, inside & turns, HALF)
    out_low, out_high = low * cos - high * sin, high * cos + low * sin
    _store_halves(out_ptr + at, out_low, out_high, inside, HALF)

    if cache_ptr is not None:
        positions = tl.load(positions_ptr + tokens, rows < num_rows, 0)
        blocks = tl.load(table_ptr + tokens * table_stride + positions // BLOCK_TOKENS, rows < num_rows, 0)
        entry = ((blocks * 2 * KEYS + heads - QUERIES) * BLOCK_TOKENS + positions % BLOCK_TOKENS) * 2 * HALF
        _store_halves(cache_ptr + entry + columns, out_low, out_high, inside & (heads >= QUERIES), HALF)


@triton.jit
def _store_sums(pointers, low, high, inside, HALF: tl.constexpr):
    _store_halves(pointers, tl.sum(low, 0, keep_dims=True), tl.sum(high, 0, keep_dims=True), inside, HALF)


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_backward(
    heads_ptr, grad_out_ptr, grad_ptr, partials_ptr, cos_ptr, sin_ptr, q_weight_ptr, k_weight_ptr,
    eps, num_rows,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)[None, :]
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    q_sum_low, q_sum_high, k_sum_low, k_sum_high = zeros, zeros, zeros, zeros
    for first in range(tl.program_id(0) * ROWS, num_rows, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        tokens, heads = rows // (QUERIES + 2 * KEYS), rows % (QUERIES + 2 * KEYS)
        at, inside = rows * 2 * HALF + columns, (rows < num_rows) & (columns < HALF)
        is_query, turns = heads < QUERIES, heads < QUERIES + KEYS

        out_low, out_high = _load_halves(grad_out_ptr + at, inside, HALF)
        cos, sin = _load_cos_sin(cos_ptr, sin_ptr, tokens, columns, inside & turns, HALF)
        grad_low, grad_high = out_low * cos + out_high * sin, out_high * cos - out_low * sin
        if q_weight_ptr is not None:
            low, high = _load_halves(heads_ptr + at, inside & turns, HALF)
            scale = tl.rsqrt(_row_mean(low * low, high * high, HALF) + eps)
            low, high = low * scale, high * scale
            q_sum_low += tl.where(is_query, grad_low * low, 0.0)
            q_sum_high += tl.where(is_query, grad_high * high, 0.0)
            k_sum_low += tl.where(is_query, 0.0, grad_low * low)
            k_sum_high += tl.where(is_query, 0.0, grad_high * high)

            weight_low, weight_high = _load_weights(q_weight_ptr, k_weight_ptr, columns, is_query, HALF)
            weighted_low, weighted_high = grad_low * weight_low, grad_high * weight_high
            along = _row_mean(weighted_low * low, weighted_high * high, HALF)
            grad_low = tl.where(turns, scale * (weighted_low - low * along), grad_low)
            grad_high = tl.where(turns, scale * (weighted_high - high * along), grad_high)
        _store_halves(grad_ptr + at, grad_low, grad_high, inside, HALF)

    if q_weight_ptr is not None:
        partial_ptr = partials_ptr + tl.program_id(0) * 4 * HALF + columns
        _store_sums(partial_ptr, q_sum_low, q_sum_high, columns < HALF, HALF)
        _store_sums(partial_ptr + 2 * HALF, k_sum_low, k_sum_high, columns < HALF, HALF)
