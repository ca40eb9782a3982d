"""Attention over packed tokens through torch's variable-length flash kernel, which needs no plan per shape.

It sees no padding, and a shared prefix is queried once. Only keys and values are repeated for each row.
"""

import torch
from torch import Tensor

from torchtune_judges.kernels import plain


def packed_attention(q: Tensor, kv: Tensor, packed: plain.PackedRows, window: int | None = None) -> Tensor:
    if not plain.suits_flash(q.shape[2]):  # the model's other layers may suit it
        return plain.packed_attention(q, kv, packed, window)
    query_starts, key_starts, key_tokens = packed.runs
    k, v = kv.index_select(0, key_tokens).chunk(2, dim=1)
    # A bound on both lengths. With 1, the kernel would take its route for decoding.
    longest = max(2, packed.cell_to_token.shape[1])
    # The kernel's window does not count the query's own token.
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    # `varlen_attn` wraps this operator, but takes grouped heads differently in each version of torch.
    out, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, query_starts, key_starts, longest, longest, 0.0, True, return_debug_mask=False, **sides
    )
    return out
