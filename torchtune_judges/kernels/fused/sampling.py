"""Samples the next token and appends it. It reads the logits once, or a few times with top-k, top-p or min-p.

As in the reference implementation, one random number picks a block of the vocabulary and another a token in
it, so the same numbers give the same token. A block's mass is stored relative to its own top logit.

The lowest logit that top-k or top-p keeps is found by radix selection, without sorting. A float's bits map to
an integer key with the same order. The cut-off's key is found four bits (one digit) at a time, from the top:
each pass over the logits tallies how much lies at or above each of 16 candidates. That is 4 passes for bf16,
and 8 for fp32. Top-k tallies tokens, and top-p the probability of those that top-k kept.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels.fused.tiles import Tiles
from torchtune_judges.kernels.reference import DecodeBuffers

LOWEST = tl.constexpr(-1e30)  # stands in for -inf, whose difference with itself is NaN
NO_FILTERS = (None, None, None, None, None)

ROWS = 128

PARTS = {"cuda": 16, "cpu": 1}  # programs that share a row
BLOCK = {"cuda": 512, "cpu": 8192}


def choose_tokens(logits: Tensor, noise: Tensor, cfg: SamplingConfig) -> tuple[Tensor, Tensor]:
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    temperature, width = cfg.temperature or 1.0, math.isqrt(vocabulary)
    tiles = Tiles(triton.cdiv(vocabulary, width), width)
    sizes = {"VOCABULARY": vocabulary, "BLOCKS": tiles.num_rows, "WIDTH": width, **tally_sizes(logits)}
    tops = logits.new_empty(rows, tiles.num_rows, dtype=torch.float32)

    def weigh(filters: tuple[Any, ...]) -> Tensor:
        masses = torch.empty_like(tops)
        _weigh_blocks[(rows, tiles.count)](
            logits, tops, masses, 1 / temperature, *filters, filters is NO_FILTERS, **sizes, **tiles.options
        )
        return masses

    masses = weigh(NO_FILTERS)
    filters = _filters(logits, tops, cfg)
    kept_masses = masses if filters is NO_FILTERS else weigh(filters)
    tokens, logprobs = (logits.new_empty(rows, 1, dtype=dtype) for dtype in (torch.long, torch.float32))
    _draw[(rows,)](
        logits, tops, masses, kept_masses, noise.contiguous(), tokens, logprobs, 1 / temperature, *filters,
        cfg.temperature == 0, **sizes,
    )  # fmt: skip
    return tokens, logprobs


def _filters(logits: Tensor, tops: Tensor, cfg: SamplingConfig) -> tuple[Any, ...]:
    """Returns the filter arguments of `_is_kept`, with None for each filter that is off."""
    top_k = cfg.top_k if cfg.top_k is not None and cfg.top_k < logits.shape[1] else None
    top_p = cfg.top_p if cfg.top_p < 1 else None
    # Min-p keeps the logits that are at most this far below the top one.
    reach = -cfg.temperature * math.log(cfg.min_p) if cfg.min_p > 0 else None
    if cfg.temperature == 0 or (top_k, top_p, reach) == (None, None, None):
        return NO_FILTERS
    return *tally(logits, tops, cfg.temperature, top_k, top_p), top_k, top_p, reach


@triton.jit
def _is_kept(
    logits, tops_ptr, counts_ptr, masses_ptr, top_k, top_p, reach,
    BLOCKS: tl.constexpr, DIGITS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    kept = key_of(logits) >= read_cutoff(counts_ptr, masses_ptr, top_k, top_p, DIGITS, PARTS)
    if reach is not None:
        kept &= logits >= tl.max(load_blocks(tops_ptr, LOWEST, BLOCKS), 0) - reach
    return kept


@triton.jit
def _weigh_blocks(
    logits_ptr, tops_ptr, out_ptr, inverse_temperature, counts_ptr, masses_ptr, top_k, top_p, reach,
    IS_FIRST: tl.constexpr, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
    DIGITS: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Stores each block's top logit and mass. A second launch stores the mass that the filters keep."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    at = blocks[:, None] * WIDTH + columns
    inside = (columns < WIDTH) & (at < VOCABULARY)
    logits = tl.load(logits_ptr + row * VOCABULARY + at, inside, -float("inf")).to(tl.float32)
    tops = tl.maximum(tl.max(logits, 1), LOWEST)
    weights = tl.exp((logits - tops[:, None]) * inverse_temperature)
    if IS_FIRST:
        tl.store(tops_ptr + row * BLOCKS + blocks, tops, blocks < BLOCKS)
    else:
        kept = _is_kept(logits, tops_ptr, counts_ptr, masses_ptr, top_k, top_p, reach, BLOCKS, DIGITS, PARTS)
        weights = tl.where(kept, weights, 0.0)
    tl.store(out_ptr + row * BLOCKS + blocks, tl.sum(weights, 1), blocks < BLOCKS)


@triton.jit
def _invert_cdf(weights, uniform):
    """Returns the index at which the CDF exceeds `uniform`. It never returns an index of weight 0."""
    indices = tl.arange(0, weights.shape[0])
    cdf = tl.cumsum(weights.to(tl.float64), 0)
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    return tl.min(tl.where((weights > 0) & (cdf > uniform * tl.max(cdf, 0)), indices, last), 0)


@triton.jit
def _draw(
    logits_ptr, tops_ptr, block_masses_ptr, kept_masses_ptr, noise_ptr, tokens_ptr, logprobs_ptr,
    inverse_temperature, counts_ptr, masses_ptr, top_k, top_p, reach,
    IS_GREEDY: tl.constexpr, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
    DIGITS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * VOCABULARY
    tops = load_blocks(tops_ptr, LOWEST, BLOCKS)
    top = tl.max(tops, 0)
    scales = tl.exp((tops - top) * inverse_temperature)
    if IS_GREEDY:
        block = tl.argmax(tops, 0)
    else:
        block = _invert_cdf(load_blocks(kept_masses_ptr, 0.0, BLOCKS) * scales, tl.load(noise_ptr + 2 * row))

    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    at = block * WIDTH + columns
    logits = tl.load(row_ptr + at, (columns < WIDTH) & (at < VOCABULARY), -float("inf")).to(tl.float32)
    if IS_GREEDY:
        column = tl.argmax(logits, 0)
    else:
        kept = _is_kept(logits, tops_ptr, counts_ptr, masses_ptr, top_k, top_p, reach, BLOCKS, DIGITS, PARTS)
        weights = tl.where(kept, tl.exp((logits - tl.max(logits, 0)) * inverse_temperature), 0.0)
        column = _invert_cdf(weights, tl.load(noise_ptr + 2 * row + 1))

    # Even if the logits are NaN, the token must be a valid index into the embedding.
    token = tl.minimum(block * WIDTH + column, VOCABULARY - 1)
    normalizer = tl.log(tl.sum(load_blocks(block_masses_ptr, 0.0, BLOCKS) * scales, 0))
    tl.store(tokens_ptr + row, token)
    tl.store(
        logprobs_ptr + row, (tl.load(row_ptr + token).to(tl.float32) - top) * inverse_temperature - normalizer
    )


def append_tokens(buffers: DecodeBuffers, tokens: Tensor, logprobs: Tensor, is_stop: Tensor) -> None:
    num_rows, width = buffers.tokens.shape
    _append[(triton.cdiv(num_rows, ROWS),)](*buffers, tokens, logprobs, is_stop, num_rows, width, ROWS)


# Prefill appends from any slot onwards, so these pointers can have any alignment.
ANYWHERE = ["tokens_ptr", "logprobs_ptr", "written_ptr", "done_ptr", "last_token_ptr", "position_ptr"]


@triton.jit(do_not_specialize=["num_rows", "width"], do_not_specialize_on_alignment=ANYWHERE)
def _append(
    tokens_ptr, logprobs_ptr, written_ptr, done_ptr, last_token_ptr, position_ptr,
    new_tokens_ptr, new_logprobs_ptr, is_stop_ptr, num_rows, width, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < num_rows
    goes_on = inside & (tl.load(done_ptr + rows, inside, 1) == 0)
    token, written = tl.load(new_tokens_ptr + rows, inside, 0), tl.load(written_ptr + rows, inside, 0)
    position = tl.load(position_ptr + rows, inside, 0)
    tl.debug_barrier()  # every thread reads the counters before any writes them
    tl.store(tokens_ptr + rows * width + written, token, inside)
    tl.store(logprobs_ptr + rows * width + written, tl.load(new_logprobs_ptr + rows, inside, 0.0), inside)
    tl.store(last_token_ptr + rows, token, inside)
    tl.store(written_ptr + rows, written + 1, goes_on)
    tl.store(position_ptr + rows, position + 1, goes_on)
    tl.store(done_ptr + rows, (tl.load(is_stop_ptr + token) != 0) | (written + 1 == width - 1), goes_on)


def tally_sizes(logits: Tensor) -> dict[str, int]:
    """Returns the launch keywords for a kernel that reads tallies."""
    parts = PARTS["cpu" if logits.is_cpu else "cuda"]
    return {"DIGITS": 4 if logits.dtype == torch.bfloat16 else 8, "PARTS": parts}


def tally(
    logits: Tensor, block_tops: Tensor, temperature: float, top_k: int | None, top_p: float | None
) -> tuple[Tensor | None, Tensor | None]:
    """Returns each filter's tallies, [rows, digits, parts, 16], from which `read_cutoff` gets its key."""
    sizes, block = tally_sizes(logits), BLOCK["cpu" if logits.is_cpu else "cuda"]
    shape = (len(logits), sizes["DIGITS"], sizes["PARTS"], 16)
    counts, masses = (
        None if limit is None else logits.new_empty(shape, dtype=torch.float32) for limit in (top_k, top_p)
    )
    # Each launch fills in one digit: of `masses` if that is given, and otherwise of `counts`.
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
    """Returns the highest key of `num_digits` digits whose tally at or above it still reaches `limit`."""
    cells = tl.arange(0, PARTS)[:, None] * 16 + tl.arange(0, 16)[None, :]
    row_ptr = tallies_ptr + tl.program_id(0) * DIGITS * PARTS * 16
    filled = num_digits * PARTS * 16
    if IS_SHARE:  # the tally of the first digit's lowest candidate is the row's total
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
    """Returns the lowest key that both top-k and top-p keep in this program's row."""
    key = tl.zeros((), tl.uint32)
    if counts_ptr is not None:
        key = _read_digits(counts_ptr, top_k, DIGITS, False, DIGITS, PARTS)
    if masses_ptr is not None:
        key = tl.maximum(key, _read_digits(masses_ptr, top_p, DIGITS, True, DIGITS, PARTS))
    return key


@triton.jit
def load_blocks(values_ptr, other, BLOCKS: tl.constexpr):
    """Loads this program's row of a [rows, blocks] tensor, padded with `other`."""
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
