"""Chooses the next token. It sorts nothing, never waits for the host, and takes its randomness as input."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtune_judges.config import SamplingConfig


def choose_tokens(logits: Tensor, noise: Tensor, cfg: SamplingConfig) -> tuple[Tensor, Tensor]:
    """A token and its log-prob, [rows, 1], from `logits` [rows, vocabulary] and uniform `noise` [rows, 2].

    The log-prob is at the sampling temperature, before top-k, top-p and min-p. Temperature 0 is greedy.
    """
    logprobs = (logits.float() / (cfg.temperature or 1.0)).log_softmax(dim=1)
    if cfg.temperature == 0:
        tokens = logprobs.argmax(dim=1, keepdim=True)
    else:
        tokens = _draw(truncate(logprobs.exp(), cfg), noise)
    return tokens, logprobs.gather(1, tokens)


def truncate(probs: Tensor, cfg: SamplingConfig) -> Tensor:
    """Zeroes what top-k, then top-p, then min-p rule out. Tokens as likely as the last one kept stay too."""
    if cfg.top_k is not None and cfg.top_k < probs.shape[1]:
        probs = probs * (probs >= probs.topk(cfg.top_k, sorted=False).values.amin(dim=1, keepdim=True))
    if cfg.top_p < 1:
        probs = probs * (probs >= _nucleus_floor(probs, cfg.top_p))
    if cfg.min_p > 0:
        probs = probs * (probs >= cfg.min_p * probs.amax(dim=1, keepdim=True))
    return probs


def _nucleus_floor(probs: Tensor, top_p: float) -> Tensor:
    """The largest probability such that the tokens at or above it hold `top_p` of the mass."""
    # Positive floats are ordered like their bits, so 30 halvings find the exact value in [0, 1].
    needed = top_p * probs.sum(dim=1, keepdim=True)
    bits = torch.zeros_like(needed, dtype=torch.int32)
    for bit in reversed(range(30)):
        raised = bits + (1 << bit)
        mass = torch.where(probs >= raised.view(torch.float32), probs, 0).sum(dim=1, keepdim=True)
        bits = torch.where(mass >= needed, raised, bits)
    return bits.view(torch.float32)


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Draws a block of the vocabulary, then a token in it: two short running sums for one long one."""
    rows, size = weights.shape
    width = math.isqrt(size)
    blocks = F.pad(weights, (0, -size % width)).view(rows, -1, width)
    block = _invert_cdf(blocks.sum(dim=2), noise[:, :1])
    within = blocks.gather(1, block[:, :, None].expand(rows, 1, width)).squeeze(1)
    return block * width + _invert_cdf(within, noise[:, 1:])


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cdf = weights.cumsum(dim=1, dtype=torch.float64)
    return (cdf <= uniform * cdf[:, -1:]).sum(dim=1, keepdim=True)
