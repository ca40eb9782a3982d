"""Finds the lowest logit that top-k or top-p keeps, without sorting.

A float's bits can be mapped to an integer key of the same order. The cut-off's key is found four bits at a
time, from the top: a pass over the logits tallies how much lies at or above each of 16 candidates. That is 4
passes for bf16, and 8 for fp32. Top-k tallies tokens, and top-p the probability of those that top-k kept.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PARTS = {"cuda": 16, "cpu": 1}  # programs that share a row
BLOCK = {"cuda": 512, "cpu": 8192}


def tally_sizes(logits: Tensor) -> dict[str, int]:
    """The keywords for a kernel that reads tallies."""
    parts = PARTS["cpu" if logits.is_cpu else "cuda"]
    return {"DIGITS": 4 if logits.dtype == torch.bfloat16 else 8, "PARTS": parts}


def tally(
    logits: Tensor, block_tops: Tensor, temperature: float, top_k: int | None, top_p: float | None
) -> tuple[Tensor | None, Tensor | None]:
    """Each filter's tallies, [rows, digits, parts, 16], from which `read_cutoff` gets its key."""
    sizes, block = tally_sizes(logits), BLOCK["cpu" if logits.is_cpu else "cuda"]
    shape = (len(logits), sizes["DIGITS"], sizes["PARTS"], 16)
    counts, masses = (
        None if limit is None else logits.new_empty(shape, dtype=torch.float32) for limit in (top_k, top_p)
    )
    # A launch fills one digit of the last of the two that it is given.
    searches: list[tuple[Tensor | None, Tensor | None]] = [(counts, None)] if top_k is not None else []
    searches += [(counts, masses)] if top_p is not None else []
    for tallies in searches:
        for digit in range(sizes["DIGITS"]):
            _tally_digit[(len(logits), sizes["PARTS"])](
                logits, block_tops, *tallies, top_k, top_p, 1 / temperature, digit,
                logits.shape[1], block_tops.shape[1], block, **sizes,
            )  # fmt: skip
    return counts, masses


@triton.jit
def key_of(logits):
    bits = logits.to(tl.uint32, bitcast=True)
    return bits ^ tl.where(bits >> 31 == 1, 0xFFFFFFFF, 0x80000000).to(tl.uint32)


@triton.jit
def _read_digits(
    tallies_ptr, limit, num_digits, IS_SHARE: tl.constexpr, DIGITS: tl.constexpr, PARTS: tl.constexpr
):
    """The highest key of `num_digits` digits that still has `limit` at or above it."""
    cells = tl.arange(0, PARTS)[:, None] * 16 + tl.arange(0, 16)[None, :]
    row_ptr = tallies_ptr + tl.program_id(0) * DIGITS * PARTS * 16
    filled = num_digits * PARTS * 16
    if IS_SHARE:  # the first digit's lowest candidate has everything above it
        at = tl.arange(0, PARTS) * 16
        limit *= tl.sum(tl.load(row_ptr + at, at < filled, 0.0), 0)
    key = tl.zeros((), tl.uint32)
    for digit in tl.static_range(DIGITS):
        own = digit * PARTS * 16 + cells
        above = tl.sum(tl.load(row_ptr + own, own < filled, 0.0), 0)
        value = tl.max(tl.where((above >= limit) & (digit < num_digits), tl.arange(0, 16), 0), 0)
        key |= value.to(tl.uint32) << (28 - 4 * digit)
    return key


@triton.jit
def read_cutoff(counts_ptr, masses_ptr, top_k, top_p, DIGITS: tl.constexpr, PARTS: tl.constexpr):
    """The lowest key that both filters keep in this program's row."""
    key = tl.zeros((), tl.uint32)
    if counts_ptr is not None:
        key = _read_digits(counts_ptr, top_k, DIGITS, False, DIGITS, PARTS)
    if masses_ptr is not None:
        key = tl.maximum(key, _read_digits(masses_ptr, top_p, DIGITS, True, DIGITS, PARTS))
    return key


@triton.jit
def load_blocks(values_ptr, other, BLOCKS: tl.constexpr):
    """This program's row of a [rows, blocks] tensor, padded with `other`."""
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    return tl.load(values_ptr + tl.program_id(0) * BLOCKS + blocks, blocks < BLOCKS, other)


@triton.jit(do_not_specialize=["digit"])
def _tally_digit(
    logits_ptr, block_tops_ptr, counts_ptr, masses_ptr, top_k, top_p, inverse_temperature, digit,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
    DIGITS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if masses_ptr is None:
        tallies_ptr = counts_ptr
        known = _read_digits(counts_ptr, top_k, digit, False, DIGITS, PARTS)
    else:
        tallies_ptr = masses_ptr
        known = _read_digits(masses_ptr, top_p, digit, True, DIGITS, PARTS)
        top_k_cutoff = read_cutoff(counts_ptr, None, top_k, None, DIGITS, PARTS)
        top = tl.max(load_blocks(block_tops_ptr, -float("inf"), BLOCKS), 0)
    candidates = known | (tl.arange(0, 16).to(tl.uint32)[:, None] << (28 - 4 * digit).to(tl.uint32))

    above = tl.zeros((16, BLOCK), tl.float32)
    for first in range(part * BLOCK, VOCABULARY, PARTS * BLOCK):
        at = first + tl.arange(0, BLOCK)[None, :]
        logits = tl.load(logits_ptr + row * VOCABULARY + at, at < VOCABULARY, -float("inf")).to(tl.float32)
        keys = key_of(logits)
        if masses_ptr is None:
            amounts = tl.where(at < VOCABULARY, 1.0, 0.0)
        else:
            amounts = tl.where(keys >= top_k_cutoff, tl.exp((logits - top) * inverse_temperature), 0.0)
        above += tl.where(keys >= candidates, amounts, 0.0)
    tl.store(tallies_ptr + ((row * DIGITS + digit) * PARTS + part) * 16 + tl.arange(0, 16), tl.sum(above, 1))
