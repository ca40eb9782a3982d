"""Attention over packed tokens through torch's variable-length flash kernel, which needs no plan per shape.

It sees no padding, and a shared prefix is queried once. Only keys and values are repeated for each row.
"""

import torch
from torch import Tensor

from torchtune_judges.kernels.plain import PackedRows


def packed_attention(q: Tensor, kv: Tensor, packed: PackedRows) -> Tensor:
    query_starts, key_starts, key_tokens = packed.runs
    k, v = kv.index_select(0, key_tokens).chunk(2, dim=1)
    # A bound on both lengths. With 1, the kernel would take its route for decoding.
    longest = max(2, packed.cell_to_token.shape[1])
    # `varlen_attn` wraps this operator, but takes grouped heads differently in each version of torch.
    out, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, query_starts, key_starts, longest, longest, 0.0, is_causal=True, return_debug_mask=False
    )
    return out
