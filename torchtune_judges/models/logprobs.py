"""Log-probs of given tokens, without ever holding a whole [tokens, vocabulary] matrix."""

from typing import Any

import torch
from torch import Tensor

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.models.linear import linear

# Logits that exist at once: enough to fill a GPU, and few enough to stay in a CPU's cache.
CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, kernels: Kernels = PLAIN
) -> Tensor:
    """`log_softmax(hidden @ weight.T / temperature)` at `targets`, in fp32.

    Shapes: `hidden` [tokens, dim], `weight` [vocabulary, dim], `targets` and the result [tokens].
    """
    return _TokenLogprobs.apply(hidden, weight, targets, temperature, kernels)


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Of the vocabulary."""
    width = max(1, CHUNK_ELEMENTS[hidden.device.type] // len(hidden) // 64) * 64
    return [slice(start, start + width) for start in range(0, len(weight), width)]


class _TokenLogprobs(torch.autograd.Function):
    """Slices the vocabulary, not the tokens, so no weight gradient is summed over chunks in bf16."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, kernels: Kernels
    ) -> Tensor:
        parts = [
            kernels.pick_and_normalize(linear(hidden, weight[words]), targets - words.start, temperature)
            for words in _slices(hidden, weight)
        ]
        picked, normalizers = (torch.stack(values) for values in zip(*parts, strict=True))
        normalizer = normalizers.logsumexp(dim=0)
        ctx.save_for_backward(hidden, weight, targets, normalizer)
        ctx.temperature, ctx.kernels = temperature, kernels
        return picked.sum(dim=0) - normalizer

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, weight, targets, normalizer = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for words in _slices(hidden, weight):
            grad_logits = ctx.kernels.logit_gradient(
                linear(hidden, weight[words]), targets - words.start, ctx.temperature, normalizer, grad
            )
            grad_hidden += linear(grad_logits, weight[words].T)
            if grad_weight is not None:
                grad_weight[words] = linear(grad_logits.T, hidden.T)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None
