"""Chooses the next token in one pass over the logits, and a few more with top-k, top-p or min-p.

As in the plain version, one random number picks a block of the vocabulary and the other a token in it, so the
same numbers give the same token. A block's mass is kept relative to its own top logit.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels.fused.cutoffs import key_of, load_blocks, read_cutoff, tally, tally_sizes
from torchtune_judges.kernels.fused.tiles import Tiles
from torchtune_judges.kernels.reference import DecodeBuffers

LOWEST = tl.constexpr(-1e30)  # stands in for -inf, whose difference with itself is NaN
NO_FILTERS = (None, None, None, None, None)


ROWS = 128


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
    """The last arguments of `_is_kept`. A filter that is off is None."""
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
    """The first launch stores each block's top logit and mass. A second stores what the filters leave."""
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
    """The index at which the running sum passes that share of the total. It never has the weight 0."""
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

    # Even from logits that are NaN, the token must be one that the embedding has.
    token = tl.minimum(block * WIDTH + column, VOCABULARY - 1)
    normalizer = tl.log(tl.sum(load_blocks(block_masses_ptr, 0.0, BLOCKS) * scales, 0))
    tl.store(tokens_ptr + row, token)
    tl.store(
        logprobs_ptr + row, (tl.load(row_ptr + token).to(tl.float32) - top) * inverse_temperature - normalizer
    )


def append_tokens(buffers: DecodeBuffers, tokens: Tensor, logprobs: Tensor, is_stop: Tensor) -> None:
    num_rows, width = buffers.tokens.shape
    _append[(triton.cdiv(num_rows, ROWS),)](*buffers, tokens, logprobs, is_stop, num_rows, width, ROWS)


# Prefill appends to slots from any row on, so the addresses are aligned in every possible way.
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
