"""Log-probs of given tokens, without ever holding a whole [tokens, vocabulary] matrix."""

from typing import Any

import torch
from torch import Tensor

from torchtune_judges.models.linear import linear

# Logits that exist at once: enough to fill a GPU, and few enough to stay in a CPU's cache.
CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """`log_softmax(hidden @ weight.T / temperature)` at `targets`, in fp32.

    Shapes: `hidden` [tokens, dim], `weight` [vocabulary, dim], `targets` and the result [tokens].
    """
    return _TokenLogprobs.apply(hidden, weight, targets, temperature)


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Any:
    """For each slice of the vocabulary: its fp32 logits, each target's column, and whether it is there."""
    width = max(1, CHUNK_ELEMENTS[hidden.device.type] // len(hidden) // 64) * 64
    for start in range(0, len(weight), width):
        words = slice(start, start + width)
        logits = linear(hidden, weight[words]).float().div_(temperature)
        offsets = targets[:, None] - start
        columns = offsets.clamp(0, logits.shape[1] - 1)
        yield words, logits, columns, columns == offsets


class _TokenLogprobs(torch.autograd.Function):
    """Slices the vocabulary, not the tokens, so no weight gradient is summed over chunks in bf16."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        picked = torch.zeros(len(hidden), 1, device=hidden.device)
        normalizer = torch.full_like(picked, -torch.inf)
        for _, logits, columns, present in _chunks(hidden, weight, targets, temperature):
            picked = torch.where(present, logits.gather(1, columns), picked)
            normalizer = torch.logaddexp(normalizer, logits.logsumexp(dim=1, keepdim=True))
        ctx.save_for_backward(hidden, weight, targets, normalizer)
        ctx.temperature = temperature
        return (picked - normalizer).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, targets, normalizer = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight)
        scale = -grad[:, None] / ctx.temperature
        for words, logits, columns, present in _chunks(hidden, weight, targets, ctx.temperature):
            error = logits.sub_(normalizer).exp_().scatter_add_(1, columns, -present.float())
            grad_logits = error.mul_(scale).to(hidden.dtype)
            grad_hidden += linear(grad_logits, weight[words].T)
            grad_weight[words] = linear(grad_logits.T, hidden.T)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None
