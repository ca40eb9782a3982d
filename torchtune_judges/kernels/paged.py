"""How a decode step addresses a paged KV cache.

One layer's cache is [blocks, 2 * kv_heads, block_tokens, head_dim], with the keys before the values. A row's
tokens lie in the blocks that its row of the block table names, in that order. Rows may share blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class PagedRows:
    """The rows of one decode step. All layers share this."""

    table: Tensor  # [rows, blocks a row]
    positions: Tensor  # [rows], of each row's new token
    span: int  # no position that counts reaches it
    block_tokens: int

    @cached_property
    def cells(self) -> tuple[Tensor, Tensor]:
        """Each new token's block, and its place in that block."""
        blocks = self.table.gather(1, self.positions[:, None] // self.block_tokens)
        return blocks.squeeze(1), self.positions % self.block_tokens


class CacheEntry(NamedTuple):
    """One layer's cache, and the rows that decode."""

    cache: Tensor
    rows: PagedRows

    def store(self, kv: Tensor) -> None:
        """Writes each row's `kv` [rows, 2 * kv_heads, head_dim] at that row's position."""
        blocks, offsets = self.rows.cells
        self.cache[blocks, :, offsets] = kv


def gather_rows(cache: Tensor, table: Tensor, span: int) -> Iterator[tuple[slice, Tensor]]:
    """Copies of the rows' first `span` entries, as [rows, 2 * kv_heads, span, head_dim], for plain attention.

    The rows come a few at a time, so that no copy is larger than the cache.
    """
    num_blocks, heads, block_tokens, head_dim = cache.shape
    width = -(-span // block_tokens)
    step = max(1, num_blocks // width)
    for start in range(0, len(table), step):
        rows = slice(start, start + step)
        pieces = table[rows, None, :width] * heads + torch.arange(heads, device=table.device)[:, None]
        gathered = cache.flatten(0, 1).index_select(0, pieces.flatten())
        yield rows, gathered.view(len(pieces), heads, -1, head_dim)[:, :, :span]
