"""Paged KV cache addressing, and attention with a sliding window, soft-capping or attention sinks.

One layer's cache is [blocks, 2 * kv_heads, block_tokens, head_dim], with the keys before the values. A
sequence's row of the block table lists its blocks in order. Sequences may share blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# The most attention scores to materialize at once, unless a single row has more
CHUNK_SCORES = 2**26
# On a CPU, torch's attention in bf16 is over ten times slower wherever its library lacks the instructions.
ATTENTION_DTYPES = {"cpu": torch.float32}


@dataclass(frozen=True)
class PagedRows:
    """The block table and positions of the sequences in one decode step. All layers share it."""

    table: Tensor  # [rows, blocks per row]
    positions: Tensor  # [rows], of each row's new token
    span: int  # an exclusive upper bound on the positions of live sequences
    block_tokens: int

    @cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """Returns each new token's block, and its offset in that block."""
        blocks = self.table.gather(1, self.positions[:, None] // self.block_tokens)
        return blocks.squeeze(1), self.positions % self.block_tokens


class CacheEntry(NamedTuple):
    """One layer's KV cache, and the sequences that are being decoded."""

    cache: Tensor
    rows: PagedRows

    def store(self, kv: Tensor) -> None:
        """Writes each row's `kv` [rows, 2 * kv_heads, head_dim] at that row's position."""
        blocks, offsets = self.rows.cells
        self.cache[blocks, :, offsets] = kv


def gather_rows(cache: Tensor, table: Tensor, span: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields copies of each row's first `span` cache entries, as [rows, 2 * kv_heads, span, head_dim].

    This serves unfused attention. Rows come a few at a time, so that no copy is larger than the cache.
    """
    num_blocks, heads, block_tokens, head_dim = cache.shape
    width = -(-span // block_tokens)
    step = max(1, num_blocks // width)
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        pieces = table[rows, None, :width] * heads + torch.arange(heads, device=table.device)[:, None]
        gathered = cache.flatten(0, 1).index_select(0, pieces.flatten())
        yield rows, gathered.view(len(pieces), heads, -1, head_dim)[:, :, :span]


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None, **options: Any) -> Tensor:
    """Runs `scaled_dot_product_attention` in the best dtype for the device, and casts back to `q`'s."""
    dtype = ATTENTION_DTYPES.get(q.device.type, q.dtype)
    return F.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), visible, **options).to(
        q.dtype
    )


def row_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Runs causal attention on padded rows. Each tensor is [rows, heads or kv_heads, length, head_dim]."""
    _, heads, length, _ = q.shape
    visible = (
        torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - (window or length))
    )
    if softcap is None and sinks is None:
        # On a GPU, no fused kernel takes both a mask and grouped heads.
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        return attention(q, k, v, visible)
    # Recompute the scores in the backward pass. Otherwise every layer would keep its scores in memory.
    chunks = zip(*(x.split(max(1, CHUNK_SCORES // (heads * length**2))) for x in (q, k, v)), strict=True)
    return torch.cat(
        [
            checkpoint(materialized_attention, *chunk, visible, softcap, sinks, use_reentrant=False)
            for chunk in chunks
        ]
    )


def attention_at(
    q: Tensor,
    cache: Tensor,
    positions: Tensor,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attends from `q` [rows, heads, queries, head_dim] at `positions` [rows, queries] to `cache`."""
    k, v = cache.chunk(2, dim=1)
    step, outputs = max(1, CHUNK_SCORES // (q.shape[0] * q.shape[1] * k.shape[2])), []
    for own, last in zip(q.split(step, dim=2), positions[:, None, :, None].split(step, dim=2), strict=True):
        entries = torch.arange(k.shape[2], device=q.device)
        visible = (entries <= last) & (entries > last - (window or k.shape[2]))
        if softcap is not None or sinks is not None:
            outputs.append(materialized_attention(own, k, v, visible[:, None], softcap, sinks))
        else:  # treat the heads that share a KV head as extra queries, so the cache is read once
            grouped = own.unflatten(1, (k.shape[1], -1)).flatten(2, 3)
            visible = visible.repeat(1, 1, q.shape[1] // k.shape[1], 1)
            outputs.append(attention(grouped, k, v, visible).reshape(own.shape))
    return torch.cat(outputs, dim=2)


def materialized_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Computes attention with materialized scores. `softcap` bounds them with a tanh.

    The mask `visible` broadcasts to [rows, kv_heads, heads per group, queries, keys]. A head's entry in
    `sinks` is the score of one extra key, whose value is 0.
    """
    groups = (k.shape[1], q.shape[1] // k.shape[1])
    grouped = q.unflatten(1, groups).flatten(2, 3)
    scores = (grouped @ k.mT).float().unflatten(2, (groups[1], -1)) * q.shape[3] ** -0.5
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(*groups, 1, 1).expand(*scores.shape[:4], 1)], dim=4)
    weights = scores.softmax(dim=4)[..., : k.shape[2]].to(v.dtype)
    return (weights.flatten(2, 3) @ v).reshape(q.shape)
