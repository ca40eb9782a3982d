"""The output layer: log-probs of given tokens, without ever holding a whole [tokens, vocabulary] matrix."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtune_judges.kernels import Kernels
from torchtune_judges.models.linear import linear

# The most logits to materialize at once: enough to fill a GPU, and few enough to stay in a CPU's cache.
CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**22}


@dataclass(frozen=True)
class Scaling:
    """How a model transforms its raw logits: a constant factor, and optionally a tanh soft cap."""

    factor: float = 1.0
    cap: float | None = None

    def __call__(self, raw: Tensor) -> Tensor:
        if self.cap is None:
            return raw if self.factor == 1 else raw * self.factor
        return (self.cap * torch.tanh(raw.float() * (self.factor / self.cap))).to(raw.dtype)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Returns the transform's derivative, given its output `logits`."""
        return self.factor if self.cap is None else (1 - (logits.float() / self.cap) ** 2) * self.factor


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [vocabulary, dim]
    bias: Tensor | None = None
    scaling: Scaling = Scaling()

    def logits(self, hidden: Tensor, vocab_slice: slice) -> Tensor:
        bias = None if self.bias is None else self.bias[vocab_slice]
        return self.scaling(linear(hidden, self.weight[vocab_slice], bias))

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float, kernels: Kernels) -> Tensor:
        """Returns the fp32 log-probs of `targets` [tokens], given `hidden` [tokens, dim]."""
        return _TokenLogprobs.apply(
            hidden, self.weight, self.bias, self.scaling, targets, temperature, kernels
        )


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Splits the vocabulary into slices of about `CHUNK_ELEMENTS` logits each."""
    width = max(1, CHUNK_ELEMENTS[hidden.device.type] // len(hidden) // 64) * 64
    return [slice(start, start + width) for start in range(0, len(weight), width)]


class _TokenLogprobs(torch.autograd.Function):
    """Slices the vocabulary, not the tokens, so no weight gradient is summed over chunks in bf16."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scaling: Scaling,
        targets: Tensor,
        temperature: float,
        kernels: Kernels,
    ) -> Tensor:
        head = Head(weight, bias, scaling)
        parts = [
            kernels.pick_and_normalize(
                head.logits(hidden, vocab_slice), targets - vocab_slice.start, temperature
            )
            for vocab_slice in _slices(hidden, weight)
        ]
        picked, normalizers = (torch.stack(values) for values in zip(*parts, strict=True))
        normalizer = normalizers.logsumexp(dim=0)
        ctx.save_for_backward(hidden, weight, bias, targets, normalizer)
        ctx.scaling, ctx.temperature, ctx.kernels = scaling, temperature, kernels
        return picked.sum(dim=0) - normalizer

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalizer = ctx.saved_tensors
        head = Head(weight, bias, ctx.scaling)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for vocab_slice in _slices(hidden, weight):
            logits = head.logits(hidden, vocab_slice)
            slope = head.scaling.slope(logits)  # first, as the kernel may overwrite the logits
            grad_logits = ctx.kernels.logit_gradient(
                logits, targets - vocab_slice.start, ctx.temperature, normalizer, grad
            )
            if head.scaling != Scaling():
                grad_logits.mul_(slope)
            grad_hidden += linear(grad_logits, weight[vocab_slice].T)
            if grad_weight is not None:
                grad_weight[vocab_slice] = linear(grad_logits.T, hidden.T)
            if grad_bias is not None:
                grad_bias[vocab_slice] = grad_logits.sum(dim=0)
        return grad_hidden.to(hidden.dtype), grad_weight, grad_bias, None, None, None, None
