"""Fused attention: paged attention for decoding, and flash attention for packed tokens.

In decoding, each row has one query token, and reads only its own cache entries. A Triton program takes one KV
head of one row, with all the query heads that share it, so the cache is read once. A small batch would leave
most of a GPU idle, so each row's entries are split over several programs, and a second kernel merges them.

Packed tokens go through torch's variable-length flash kernel, which needs no plan per shape. It sees no
padding, and a shared prefix is queried once. Only keys and values are repeated for each row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_judges.kernels import reference
from torchtune_judges.kernels.attention import CacheEntry
from torchtune_judges.kernels.fused.overlap import is_hopper, overlap_options, wait_for_inputs
from torchtune_judges.kernels.fused.tiles import MIN_TILE

PROGRAMS = {"cuda": 1024, "cpu": 8}  # enough to keep the device busy, though rows differ in length
MAX_SPLITS = 32
# The most keys that a program reads at a time, and their bytes. Hopper has the shared memory for more.
TILE_LIMITS, HOPPER_TILE_LIMITS = (64, 2**14), (128, 2**15)
LOWEST = tl.constexpr(-1e30)  # stands in for -inf, whose difference with itself is NaN


def decode_attention(
    q: Tensor,
    entry: CacheEntry,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    (cache, paged), (rows, heads, head_dim) = entry, q.shape
    kv_heads = cache.shape[1] // 2
    group_tile, dim_tile = (max(MIN_TILE, triton.next_power_of_2(n)) for n in (heads // kv_heads, head_dim))
    most_keys, most_bytes = HOPPER_TILE_LIMITS if is_hopper() else TILE_LIMITS
    tile = max(MIN_TILE, min(most_keys, most_bytes // (dim_tile * q.itemsize)))
    wanted = triton.cdiv(PROGRAMS["cpu" if q.is_cpu else "cuda"], rows * kv_heads)
    tiles = triton.cdiv(min(window or paged.span, paged.span), tile)
    splits = min(wanted, tiles, MAX_SPLITS)

    partials = q.new_empty(rows, heads, splits, head_dim, dtype=torch.float32)
    normalizers = q.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend_to_split[(rows, kv_heads, splits)](
        q, cache, paged.table, paged.positions, partials, normalizers,
        *q.stride()[:2], paged.table.stride(0), head_dim**-0.5, window, softcap, paged.block_tokens,
        heads // kv_heads, head_dim, group_tile, dim_tile, tile,
        num_stages=1 if splits == tiles else 2, **overlap_options(),
    )  # fmt: skip
    out = q.new_empty(q.shape)
    _merge_splits[(rows * heads,)](
        partials, normalizers, sinks, out, splits, heads, head_dim, dim_tile, triton.next_power_of_2(splits),
        num_warps=1, **overlap_options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride"])
def _attend_to_split(
    q_ptr, cache_ptr, table_ptr, positions_ptr, partials_ptr, normalizers_ptr,
    q_row_stride, q_head_stride, table_stride, scale,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    GROUP_TILE: tl.constexpr, DIM_TILE: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAPS)
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    end = tl.load(positions_ptr + row).to(tl.int32) + 1
    begin = 0
    if WINDOW is not None:
        begin = tl.maximum(end - WINDOW, 0)
    share = tl.cdiv(end - begin, splits * TILE) * TILE
    begin += split * share
    end = tl.minimum(end, begin + share)

    members, dims = tl.arange(0, GROUP_TILE), tl.arange(0, DIM_TILE)[None, :]
    heads = kv_head * GROUP + members
    is_real = (members[:, None] < GROUP) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + row * q_row_stride + heads[:, None] * q_head_stride + dims, is_real, 0.0)
    values_ptr = cache_ptr + kv_heads * BLOCK_TOKENS * HEAD_DIM

    top = tl.full((GROUP_TILE,), LOWEST, tl.float32)
    total = tl.zeros((GROUP_TILE,), tl.float32)
    out = tl.zeros((GROUP_TILE, DIM_TILE), tl.float32)
    for first in range(begin, end, TILE):
        entries = first + tl.arange(0, TILE)
        blocks = tl.load(table_ptr + row * table_stride + entries // BLOCK_TOKENS, entries < end, 0)
        places = (blocks * 2 * kv_heads + kv_head) * BLOCK_TOKENS + entries % BLOCK_TOKENS
        at, inside = places[:, None] * HEAD_DIM + dims, (entries[:, None] < end) & (dims < HEAD_DIM)
        keys, values = tl.load(cache_ptr + at, inside, 0.0), tl.load(values_ptr + at, inside, 0.0)
        # "ieee" keeps fp32 from being rounded to TF32.
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        scores = tl.where(entries[None, :] < end, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        out = out * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top = new_top

    # The top score adds 1 to the total, so this changes only an empty split.
    total = tl.where(total == 0, 1.0, total)
    cells = (row * kv_heads * GROUP + heads) * splits + split
    tl.store(partials_ptr + cells[:, None] * HEAD_DIM + dims, out / total[:, None], is_real)
    tl.store(normalizers_ptr + cells, top + tl.log(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partials_ptr, normalizers_ptr, sinks_ptr, out_ptr, splits,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIM_TILE: tl.constexpr, SPLIT_TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAPS)
    head, split, dims = tl.program_id(0), tl.arange(0, SPLIT_TILE), tl.arange(0, DIM_TILE)
    cells = head * splits + split
    normalizers = tl.load(normalizers_ptr + cells, split < splits, -float("inf"))
    sink = LOWEST  # the score of one more entry, whose value is 0
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head % HEADS).to(tl.float32)
    top = tl.maximum(tl.max(normalizers, 0), sink)
    weights = tl.exp(normalizers - top)
    inside = (split[:, None] < splits) & (dims[None, :] < HEAD_DIM)
    partials = tl.load(partials_ptr + cells[:, None] * HEAD_DIM + dims[None, :], inside, 0.0)
    out = tl.sum(partials * weights[:, None], 0) / (tl.sum(weights, 0) + tl.exp(sink - top))
    tl.store(out_ptr + head * HEAD_DIM + dims, out, dims < HEAD_DIM)


def packed_attention(
    q: Tensor, kv: Tensor, packed: reference.PackedRows, window: int | None = None
) -> Tensor:
    if not reference.suits_flash(q.shape[2]):  # checked per call, since a model's layers may differ
        return reference.packed_attention(q, kv, packed, window)
    query_starts, key_starts, key_tokens = packed.runs
    k, v = kv.index_select(0, key_tokens).chunk(2, dim=1)
    # An upper bound on the query and key lengths. With 1, the kernel would take its decoding path.
    longest = max(2, packed.cell_to_token.shape[1])
    # The kernel's window does not count the query's own token.
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    # `varlen_attn` wraps this operator, but takes grouped heads differently in each version of torch.
    out, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, query_starts, key_starts, longest, longest, 0.0, True, return_debug_mask=False, **sides
    )
    return out
