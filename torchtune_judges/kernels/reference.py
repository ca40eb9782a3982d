"""The reference implementation of each operation, in plain torch. A fused kernel must compute the same."""

import math
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels.attention import (
    CacheEntry,
    attention,
    attention_at,
    gather_rows,
    materialized_attention,
    row_attention,
)


class Rope(NamedTuple):
    """RoPE's angles at each token's position: fp32, [tokens, 1, head_dim]. `sin`'s first half is negated."""

    cos: Tensor
    sin: Tensor


class HeadNorms(NamedTuple):
    """The RMS norms that some models apply to each query and key before RoPE."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float


class Matrices(NamedTuple):
    """A linear layer's dense tensors. With LoRA, its weight is `weight + lora_b @ lora_a`."""

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None


class DecodeBuffers(NamedTuple):
    """The state of the sequences being decoded. Each tensor is [rows, 1], unless noted otherwise."""

    tokens: Tensor  # [rows, max_new_tokens + 1]; a finished row keeps overwriting the entry after its end
    logprobs: Tensor  # laid out like `tokens`
    written: Tensor  # the number of tokens sampled so far
    done: Tensor
    last_token: Tensor
    position: Tensor  # of the last token, counted from the start of the prompt


class Runs(NamedTuple):
    """Packed tokens as flash attention reads them. A row's run is its tokens that no earlier row shares.

    A run is a suffix of its row, so its queries attend to the row's keys under a bottom-right causal mask.
    """

    query_starts: Tensor  # [runs + 1], int32: where each run starts among the packed tokens
    key_starts: Tensor  # [runs + 1], int32: where each row starts in `key_tokens`
    key_tokens: Tensor  # the packed tokens of each row in turn, without padding


class PackedRows(Protocol):
    """What attention needs of `models.packing.PackedTokens`."""

    @property
    def cell_to_token(self) -> Tensor: ...
    @property
    def token_to_cell(self) -> Tensor: ...
    @property
    def runs(self) -> Runs: ...
    def spread(self, x: Tensor) -> Tensor: ...


def add_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Adds `branch` to the residual stream `x` [tokens, dim], and returns the sum and its RMS norm.

    Without a gradient, the branch may come in parts, [parts, tokens, dim], as from `decode_linear`.
    """
    if branch is not None and branch.ndim == 3:
        branch = branch.sum(dim=0).to(x.dtype)
    total = x if branch is None else x + branch
    return total, F.rms_norm(total, weight.shape, weight, eps)


def rotate(heads: Tensor, num_queries: int, rope: Rope, norms: HeadNorms | None) -> tuple[Tensor, Tensor]:
    """Applies the norms and RoPE to the queries and keys in `heads` [tokens, heads + 2 * kv_heads, head_dim].

    It returns the queries, and the keys followed by the values.
    """
    num_keys = (heads.shape[1] - num_queries) // 2
    q, k, v = heads.split([num_queries, num_keys, num_keys], dim=1)
    if norms is not None:
        q = F.rms_norm(q, norms.q_weight.shape, norms.q_weight, norms.eps)
        k = F.rms_norm(k, norms.k_weight.shape, norms.k_weight, norms.eps)
    cos, sin = rope.cos.to(heads.dtype), rope.sin.to(heads.dtype)
    return rotate_halves(q, cos, sin), torch.cat([rotate_halves(k, cos, sin), v], dim=1)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE, pairing each head's two halves. The first half of `sin` must be negated."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)


def rotate_into_cache(
    heads: Tensor, num_queries: int, rope: Rope, norms: HeadNorms | None, entry: CacheEntry
) -> tuple[Tensor, Tensor]:
    """Applies `rotate` to one token per row, and also stores the keys and values in the cache."""
    q, kv = rotate(heads, num_queries, rope, norms)
    entry.store(kv)
    return q, kv


def swiglu(gate_up: Tensor) -> Tensor:
    """Applies SwiGLU, from [tokens, 2 * width] to [tokens, width]."""
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate) * up


def decode_linear(x: Tensor, matrices: Matrices, gated: bool = False, in_parts: bool = False) -> Tensor:
    """Applies a linear layer to a decode step's few rows, then SwiGLU if `gated`. It has no backward pass.

    With `in_parts`, it returns any fp32 [parts, rows, outputs] whose sum is the result.
    """
    weight, addend, lora_a, lora_b = matrices
    if lora_a is not None and lora_b is not None:
        addend = F.linear(F.linear(x, lora_a), lora_b, addend)
    out = add_product(x, weight, addend)
    out = swiglu(out) if gated else out
    return out.float()[None] if in_parts else out


def dequantize(weight: Any) -> Tensor:
    """Converts torchao's `NF4Tensor` to a dense tensor."""
    return weight.get_original_weight()


def nf4_linear(x: Tensor, weight: Any, addend: Tensor | None) -> Tensor:
    """Computes `add_product` with an `NF4Tensor`, for a decode step's few rows. It has no backward pass."""
    return add_product(x, dequantize(weight), addend)


def add_product(x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """Returns `x @ weight.T + addend`, rounded once. `addend` is a bias, or has the result's shape."""
    return F.linear(x, weight) if addend is None else torch.addmm(addend, x, weight.T)


def suits_flash(head_dim: int) -> bool:
    """Returns whether the flash attention kernel supports this head size."""
    return head_dim <= 256 and head_dim % 8 == 0


def packed_attention(q: Tensor, kv: Tensor, packed: PackedRows, window: int | None = None) -> Tensor:
    """Computes causal attention within each row, on packed `q` and `kv` from `rotate`, shaped like `q`.

    With a `window`, a token sees only that many tokens, including itself.
    """
    k, v = packed.spread(kv).chunk(2, dim=1)
    if window is not None:
        out = row_attention(packed.spread(q), k, v, window, None, None)
    else:
        # On a GPU only flash attention supports grouped heads. torch's fallback keeps all scores, in fp32.
        if not q.is_cpu and (q.dtype == torch.float32 or not suits_flash(q.shape[2])):
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        out = attention(packed.spread(q), k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, packed.token_to_cell)


def attention_by_run(q: Tensor, kv: Tensor, packed: PackedRows, window: int | None = None) -> Tensor:
    """Computes `packed_attention` one run at a time, so that a shared token's query is scored only once.

    That is faster where rows share most of their tokens, as a completion does under many criteria.
    """
    query_starts, key_starts, key_tokens = packed.runs
    outputs = []
    for (first, end), keys in zip(
        pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True
    ):
        own = kv.index_select(0, key_tokens[slice(*keys)]).transpose(0, 1)[None]
        positions = torch.arange(own.shape[2] - (end - first), own.shape[2], device=q.device)[None]
        out = attention_at(q[first:end].transpose(0, 1)[None], own, positions, window, None, None)
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


def decode_attention(
    q: Tensor,
    entry: CacheEntry,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends from each row's `q` [rows, heads, head_dim] to its cache, up to and including its position.

    With a `window`, it sees only that many entries. `softcap` and `sinks` are as in `materialized_attention`.
    """
    entries, last = torch.arange(entry.rows.span, device=q.device), entry.rows.positions[:, None, None, None]
    visible = entries <= last
    if window is not None:
        visible &= entries > last - window
    outputs = []
    for rows, gathered in gather_rows(entry.cache, entry.rows.table, entry.rows.span):
        k, v = gathered.chunk(2, dim=1)
        if softcap is not None or sinks is not None:
            out = materialized_attention(q[rows, :, None], k, v, visible[rows, None], softcap, sinks)
        else:  # treat the heads that share a KV head as extra queries, so the cache is read once
            out = attention(q[rows].unflatten(1, (k.shape[1], -1)), k, v, visible[rows])
        outputs.append(out.flatten(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def append_tokens(buffers: DecodeBuffers, tokens: Tensor, logprobs: Tensor, is_stop: Tensor) -> None:
    """Adds a token to each row that is not done. `is_stop` [vocabulary] marks the tokens that end a row."""
    buffers.tokens.scatter_(1, buffers.written, tokens)
    buffers.logprobs.scatter_(1, buffers.written, logprobs)
    buffers.last_token.copy_(tokens)
    goes_on = ~buffers.done
    buffers.written.add_(goes_on)
    buffers.position.add_(goes_on)
    buffers.done.logical_or_(is_stop[tokens] | (buffers.written == buffers.tokens.shape[1] - 1))


def pick_and_normalize(logits: Tensor, columns: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns each row's logit at `columns` and its log-sum-exp, for a vocabulary slice at this temperature.

    `logits` is [tokens, width], and may be overwritten. The rest are [tokens]. A column out of range gives 0.
    """
    scaled = logits.float().div_(temperature)
    inside = columns.clamp(0, logits.shape[1] - 1)
    picked = scaled.gather(1, inside[:, None]).squeeze(1)
    return picked.where(inside == columns, 0), scaled.logsumexp(dim=1)


def logit_gradient(
    logits: Tensor, columns: Tensor, temperature: float, normalizer: Tensor, grad: Tensor
) -> Tensor:
    """Returns the gradient of a slice's logits, from the log-probs' `grad` and the full row's log-sum-exp."""
    probs = logits.float().div_(temperature).sub_(normalizer[:, None]).exp_()
    inside = columns.clamp(0, logits.shape[1] - 1)
    probs.scatter_add_(1, inside[:, None], -(inside == columns).float()[:, None])
    return probs.mul_(-grad[:, None] / temperature).to(logits.dtype)


def choose_tokens(logits: Tensor, noise: Tensor, cfg: SamplingConfig) -> tuple[Tensor, Tensor]:
    """Samples from `logits` [rows, vocabulary] with uniform `noise` [rows, 2]. Temperature 0 is greedy.

    Returns tokens and log-probs, each [rows, 1]. Log-probs apply the temperature, not top-k, top-p or min-p.
    """
    logprobs = (logits.float() / (cfg.temperature or 1.0)).log_softmax(dim=1)
    if cfg.temperature == 0:
        tokens = logprobs.argmax(dim=1, keepdim=True)
    else:
        tokens = _draw(truncate(logprobs.exp(), cfg), noise)
    return tokens, logprobs.gather(1, tokens)


def truncate(probs: Tensor, cfg: SamplingConfig) -> Tensor:
    """Zeroes what top-k, then top-p, then min-p rule out. Tokens that tie with the last one kept stay too."""
    if cfg.top_k is not None and cfg.top_k < probs.shape[1]:
        probs = probs * (probs >= probs.topk(cfg.top_k, sorted=False).values.amin(dim=1, keepdim=True))
    if cfg.top_p < 1:
        probs = probs * (probs >= _nucleus_floor(probs, cfg.top_p))
    if cfg.min_p > 0:
        probs = probs * (probs >= cfg.min_p * probs.amax(dim=1, keepdim=True))
    return probs


def _nucleus_floor(probs: Tensor, top_p: float) -> Tensor:
    """Returns the largest probability such that the tokens at or above it hold `top_p` of the mass."""
    # Positive floats are ordered like their bits, so 30 halvings find the exact value in [0, 1].
    needed = top_p * probs.sum(dim=1, keepdim=True)
    bits = torch.zeros_like(needed, dtype=torch.int32)
    for bit in reversed(range(30)):
        raised = bits + (1 << bit)
        mass = torch.where(probs >= raised.view(torch.float32), probs, 0).sum(dim=1, keepdim=True)
        bits = torch.where(mass >= needed, raised, bits)
    return bits.view(torch.float32)


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Draws a block of the vocabulary, then a token in it, so two short cumsums replace one long one."""
    rows, size = weights.shape
    width = math.isqrt(size)
    blocks = F.pad(weights, (0, -size % width)).view(rows, -1, width)
    block = _invert_cdf(blocks.sum(dim=2), noise[:, :1])
    within = blocks.gather(1, block[:, :, None].expand(rows, 1, width)).squeeze(1)
    return block * width + _invert_cdf(within, noise[:, 1:])


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cdf = weights.cumsum(dim=1, dtype=torch.float64)
    return (cdf <= uniform * cdf[:, -1:]).sum(dim=1, keepdim=True)
