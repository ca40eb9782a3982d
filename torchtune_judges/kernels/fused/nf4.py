"""Matrix products with a weight in torchao's NF4 format, and its dequantization in one launch.

The flattened matrix is cut into blocks of 64 weights. A weight is 4 bits that pick one of 16 levels, times
its block's scale. A scale is 8 bits, divided by the factor of its group of scales, plus their mean. The
kernels round after each of those steps as torchao does, so both compute with the same weights.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32

from torchtune_judges.kernels import reference
from torchtune_judges.kernels.fused.tiles import MIN_TILE

BLOCKS = 64  # NF4 blocks that one program dequantizes
COLUMNS = 64  # output columns per program
MAX_ROWS = 128  # of a tile
# Unpacking takes the time, so a narrow matrix's inputs are split into parts, to start this many programs.
PROGRAMS, MAX_PARTS = 400, 16


def dequantize(weight: Any) -> Tensor:
    out = weight.nf4.new_empty(weight.shape)
    _dequantize[(triton.cdiv(weight.n_blocks, BLOCKS),)](
        *_stored(weight), out, weight.n_blocks, weight.scaler_block_size, weight.block_size, BLOCKS
    )
    return out


def nf4_linear(x: Tensor, weight: Any, addend: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    if inputs % weight.block_size:  # the quantization blocks cross row boundaries
        return reference.add_product(x, dequantize(weight), addend)
    # The tile of `x` must fit shared memory, several times over.
    rows = min(max(MIN_TILE, triton.next_power_of_2(len(x))), 2 * MAX_ROWS // x.itemsize)
    blocks = 2 if rows <= 32 and inputs % (2 * weight.block_size) == 0 else 1
    tiles = triton.cdiv(outputs, COLUMNS)
    parts = min(triton.cdiv(PROGRAMS, tiles), MAX_PARTS, inputs // (blocks * weight.block_size))
    out = x.new_empty(parts, len(x), outputs, dtype=float32 if parts > 1 else x.dtype)
    addend = None if addend is None else addend.contiguous().expand(len(x), outputs)
    _nf4_linear[(tiles, triton.cdiv(len(x), rows), parts)](
        x.contiguous(), *_stored(weight), addend, out, len(x), 0 if addend is None else addend.stride(0),
        inputs, outputs, weight.scaler_block_size, weight.block_size, blocks, rows, COLUMNS,
    )  # fmt: skip
    return out.sum(dim=0).to(x.dtype) if parts > 1 else out[0]


def _stored(weight: Any) -> tuple[Tensor, ...]:
    scales = weight.quantized_scalers, weight.quantization_factor, weight.scaler_mean
    return weight.quantized_data, weight.nf4, *scales


@triton.jit
def _unpack(
    codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, first_blocks,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Dequantizes `BLOCKS` blocks from each of `first_blocks` [count, 1] on, as [count, BLOCKS * BLOCK]."""
    dtype = levels_ptr.dtype.element_ty
    blocks = first_blocks + tl.arange(0, BLOCKS)[None, :]
    factors = tl.load(factors_ptr + blocks // GROUP).to(tl.float32)
    scales = tl.div_rn(tl.load(scales_ptr + blocks).to(tl.float32), factors).to(dtype)
    scales = (scales.to(tl.float32) + tl.load(mean_ptr).to(tl.float32)).to(dtype)
    at = first_blocks * (BLOCK // 2) + tl.arange(0, BLOCKS * BLOCK // 2)[None, :]
    codes = tl.load(codes_ptr + at).to(tl.int32)
    levels = tl.interleave(tl.load(levels_ptr + (codes >> 4)), tl.load(levels_ptr + (codes & 15)))
    weights = levels.reshape(first_blocks.shape[0], BLOCKS, BLOCK) * scales[:, :, None]
    return weights.reshape(levels.shape)


@triton.jit
def _dequantize(
    codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, out_ptr, num_blocks,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    existing = tl.minimum(blocks, num_blocks - 1)
    weights = _unpack(codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, existing, GROUP, BLOCK, 1)
    tl.store(out_ptr + blocks * BLOCK + tl.arange(0, BLOCK)[None, :], weights, blocks < num_blocks)


@triton.jit(do_not_specialize=["num_rows"])
def _nf4_linear(
    x_ptr, codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, addend_ptr, out_ptr,
    num_rows, addend_stride, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    rows, part = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    row_starts = tl.minimum(columns, OUTPUTS - 1) * (INPUTS // BLOCK)
    # The weights are the left operand, which the GPU can take straight from registers.
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for block in range(part * BLOCKS, INPUTS // BLOCK, BLOCKS * tl.num_programs(2)):
        weights = _unpack(
            codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, row_starts + block, GROUP, BLOCK, BLOCKS
        )
        at = rows[:, None] * INPUTS + block * BLOCK + tl.arange(0, BLOCKS * BLOCK)[None, :]
        x = tl.load(x_ptr + at, rows[:, None] < num_rows, 0.0)
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
    inside = (rows[None, :] < num_rows) & (columns < OUTPUTS)
    if addend_ptr is not None:  # before the sum is rounded, or a small LoRA update would round away
        at_addend = addend_ptr + rows[None, :] * addend_stride + columns
        total += tl.load(at_addend, inside & (part == 0), 0.0).to(tl.float32)
    tl.store(out_ptr + (part * num_rows + rows[None, :]) * OUTPUTS + columns, total, inside)
