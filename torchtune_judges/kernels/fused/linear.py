"""A decode step's matrix products, with the bias, the LoRA update and SwiGLU in the same kernel.

With few rows, a product takes as long as reading its weights. A program reads the weights of some output
columns. Where that makes too few programs to fill a GPU, the inputs are split as well, and the kernel that
reads the result adds up the parts. The tile sizes were timed on an H100.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from torchtune_judges.kernels.fused.overlap import overlap_options, wait_for_inputs
from torchtune_judges.kernels.fused.tiles import MIN_TILE
from torchtune_judges.kernels.reference import Matrices

MULTIPROCESSORS = 132
COLUMNS, DEPTH = 64, 128  # the outputs of a program, and the inputs that it reads at a time
MAX_PARTS, MAX_LORA_PARTS = 5, 8
MAX_STAGES = 8
# The bytes that a program has in flight. If each can have a multiprocessor to itself, it fills that one's
# shared memory. Otherwise two must fit side by side.
BYTES_ALONE, BYTES_SHARING = 192 * 1024, 100 * 1024


def decode_linear(x: Tensor, matrices: Matrices, gated: bool = False, in_parts: bool = False) -> Tensor:
    x, low_rank = x.contiguous(), None
    matrices = Matrices._make(None if one is None else one.contiguous() for one in matrices)
    if matrices.lora_a is not None:
        low_rank = _launch(x, Matrices(matrices.lora_a), None, False, MAX_LORA_PARTS)
    out = _launch(x, matrices, low_rank, gated, MAX_PARTS if in_parts else 1)
    return out if in_parts else out[0]


def _launch(x: Tensor, matrices: Matrices, low_rank: Tensor | None, gated: bool, most_parts: int) -> Tensor:
    """Returns [parts, rows, outputs], in fp32 if `most_parts` is more than 1."""
    outputs, inputs = matrices.weight.shape
    rows = max(MIN_TILE, triton.next_power_of_2(len(x)))
    is_narrow = not gated and most_parts == 1 and triton.cdiv(outputs, MIN_TILE) < MULTIPROCESSORS * 3 // 4
    columns = MIN_TILE if is_narrow else COLUMNS
    tiles = triton.cdiv(outputs, columns)
    in_flight = BYTES_ALONE if tiles <= MULTIPROCESSORS else BYTES_SHARING
    share = DEPTH * triton.cdiv(inputs, DEPTH * max(1, min(most_parts, MULTIPROCESSORS // tiles)))
    stages = min(MAX_STAGES, share // DEPTH + 2, in_flight // ((rows + columns) * DEPTH * x.itemsize))

    shape = triton.cdiv(inputs, share), len(x), outputs // (1 + gated)
    out = x.new_empty(shape, dtype=float32 if most_parts > 1 else x.dtype)
    low_rank_parts, _, rank = (0, 0, 0) if low_rank is None else low_rank.shape
    _linear[(tiles, len(out))](
        x, matrices.weight, matrices.bias, low_rank, matrices.lora_b, out, len(x),
        inputs, outputs, share, rank, low_rank_parts, gated, rows, columns, DEPTH,
        num_stages=stages, **overlap_options(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x_ptr, weight_ptr, bias_ptr, low_rank_ptr, lora_b_ptr, out_ptr, num_rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SHARE: tl.constexpr,
    RANK: tl.constexpr, LOW_RANK_PARTS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAPS)
    dtype = x_ptr.dtype.element_ty
    part = tl.program_id(1)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if GATED:  # each gate goes beside its own "up" column
        columns = columns // 2 + columns % 2 * (OUTPUTS // 2)
    columns = tl.minimum(columns, OUTPUTS - 1).to(tl.int64)[:, None]

    # The weights are the left operand, since Hopper's fast instructions need 64 rows there.
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for first in range(0, SHARE, DEPTH):
        at = part * SHARE + first + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(weight_ptr + columns * INPUTS + at, at < INPUTS, 0.0)
        x = tl.load(x_ptr + rows * INPUTS + at, (rows < num_rows) & (at < INPUTS), 0.0)
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
    if low_rank_ptr is not None:
        # The update's inputs are dealt out over the parts, too.
        for first in tl.range(part * 64, RANK, tl.num_programs(1) * 64, num_stages=1):
            at = first + tl.arange(0, 64)[None, :]
            low_rank, inside = tl.zeros((ROWS, 64), tl.float32), (rows < num_rows) & (at < RANK)
            for other in tl.static_range(LOW_RANK_PARTS):
                low_rank += tl.load(low_rank_ptr + (other * num_rows + rows) * RANK + at, inside, 0.0)
            factors = tl.load(lora_b_ptr + columns * RANK + at, at < RANK, 0.0)
            total = tl.dot(factors, tl.trans(low_rank.to(dtype)), total, input_precision="ieee")
    if bias_ptr is not None:
        total += tl.where(part == 0, tl.load(bias_ptr + columns).to(tl.float32), 0.0)

    out = tl.trans(total)
    if GATED:  # rounded first, as in training
        gate, up = tl.split(out.to(dtype).to(tl.float32).reshape(ROWS, COLUMNS // 2, 2))
        out = gate * tl.sigmoid(gate) * up
    width = OUTPUTS // (1 + GATED)
    at = tl.program_id(0) * out.shape[1] + tl.arange(0, out.shape[1])[None, :]
    tl.store(out_ptr + (part * num_rows + rows) * width + at, out, (rows < num_rows) & (at < width))
