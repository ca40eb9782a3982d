"""Matrix products with a weight in torchao's NF4 format, and its dequantization in one launch.

The flattened matrix is cut into blocks of 64 weights. A weight is 4 bits that pick one of 16 levels, times
its block's scale. A scale is 8 bits, divided by the factor of its group of scales, plus their mean. The
kernels round after each of those steps as torchao does, so both compute with the same weights.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchtune_judges.kernels import reference

BLOCKS = 64  # NF4 blocks that one program dequantizes
COLUMNS = 32  # output columns per program. Few, so that even a small matrix keeps a GPU busy.
MIN_ROWS, MAX_ROWS = 16, 128  # of a tile


def dequantize(weight: Any) -> Tensor:
    out = weight.nf4.new_empty(weight.shape)
    _dequantize[(triton.cdiv(weight.n_blocks, BLOCKS),)](
        *_parts(weight), out, weight.n_blocks, weight.scaler_block_size, weight.block_size, BLOCKS
    )
    return out


def nf4_linear(x: Tensor, weight: Any, addend: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    if inputs % weight.block_size:  # the quantization blocks cross row boundaries
        return reference.add_product(x, dequantize(weight), addend)
    out = x.new_empty(len(x), outputs)
    addend = None if addend is None else addend.contiguous().expand_as(out)
    # The tile of `x` must fit shared memory, several times over.
    rows = min(max(MIN_ROWS, triton.next_power_of_2(len(x))), 2 * MAX_ROWS // x.itemsize)
    _nf4_linear[(triton.cdiv(outputs, COLUMNS), triton.cdiv(len(x), rows))](
        x.contiguous(), *_parts(weight), addend, out, len(x), 0 if addend is None else addend.stride(0),
        inputs, outputs, weight.scaler_block_size, weight.block_size, rows, COLUMNS,
    )  # fmt: skip
    return out


def _parts(weight: Any) -> tuple[Tensor, ...]:
    scales = weight.quantized_scalers, weight.quantization_factor, weight.scaler_mean
    return weight.quantized_data, weight.nf4, *scales


@triton.jit
def _unpack(
    codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, blocks, inside,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Dequantizes these `blocks`, and returns their weights as [blocks, BLOCK]."""
    dtype = levels_ptr.dtype.element_ty
    factors = tl.load(factors_ptr + blocks // GROUP, inside, 1.0).to(tl.float32)
    scales = tl.div_rn(tl.load(scales_ptr + blocks, inside, 0).to(tl.float32), factors).to(dtype)
    scales = (scales.to(tl.float32) + tl.load(mean_ptr).to(tl.float32)).to(dtype)
    at = blocks[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
    codes = tl.load(codes_ptr + at, inside[:, None], 0).to(tl.int32)
    levels = tl.load(levels_ptr + tl.interleave(codes >> 4, codes & 15))
    return (levels.to(tl.float32) * scales.to(tl.float32)[:, None]).to(dtype)


@triton.jit
def _dequantize(
    codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, out_ptr, num_blocks,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    inside = blocks < num_blocks
    weights = _unpack(codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, blocks, inside, GROUP, BLOCK)
    tl.store(out_ptr + blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], weights, inside[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def _nf4_linear(
    x_ptr, codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, addend_ptr, out_ptr,
    num_rows, addend_stride, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_column, is_row = columns < OUTPUTS, rows < num_rows
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(INPUTS // BLOCK):
        x = tl.load(x_ptr + rows * INPUTS + block * BLOCK + tl.arange(0, BLOCK)[None, :], is_row, 0.0)
        blocks = columns * (INPUTS // BLOCK) + block
        weights = _unpack(
            codes_ptr, levels_ptr, scales_ptr, factors_ptr, mean_ptr, blocks, is_column, GROUP, BLOCK
        )
        total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")
    inside = is_row & is_column[None, :]
    if addend_ptr is not None:  # before the sum is rounded, or a small LoRA update would round away
        total += tl.load(addend_ptr + rows * addend_stride + columns[None, :], inside, 0.0).to(tl.float32)
    tl.store(out_ptr + rows * OUTPUTS + columns[None, :], total, inside)
