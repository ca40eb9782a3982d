"""Preference losses. docs/training.md gives each one's formula.

To add one, write a class that follows `PreferenceLoss`, here or in a file of your own, and name it in the
config's `loss` block.
"""

import inspect
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtune_judges.config.components import Block, NonNegative, build, check_value
from torchtune_judges.errors import InputError


@dataclass(frozen=True)
class ScoredPairs:
    """The inputs of a loss. Each tensor but `confidence` is [2, pairs]: chosen, then rejected."""

    policy: Tensor  # log-probs, summed over each completion
    reference: Tensor  # the same; zeros for a loss that needs no reference
    lengths: Tensor
    confidence: Tensor  # [pairs]: the judge's probability that chosen is the better one

    def margin(self, per_token: bool = False) -> Tensor:
        """Returns the policy-to-reference log-ratio of chosen minus that of rejected."""
        chosen, rejected = (self.policy - self.reference) / (self.lengths if per_token else 1)
        return chosen - rejected


class PreferenceLoss(Protocol):
    @property
    def needs_reference(self) -> bool: ...

    def __call__(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        """Returns each pair's loss and, for the metrics, the margin between its implicit rewards."""
        ...


@dataclass(frozen=True, kw_only=True)
class _Loss:
    """Base class that adds `nll_weight` times the chosen completion's negative log-prob per token."""

    needs_reference: ClassVar[bool] = True
    nll_weight: NonNegative = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            check_value(field.name, getattr(self, field.name), field.type)

    def __call__(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        losses, margin = self.preference_term(pairs)
        return losses - self.nll_weight * pairs.policy[0] / pairs.lengths[0], margin

    def preference_term(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class DPOLoss(_Loss):
    """The DPO loss. With `soft_labels`, the target is the judge's confidence instead of 1."""

    beta: NonNegative = 0.1
    label_smoothing: NonNegative = 0.0
    soft_labels: bool = False
    length_normalized: bool = False

    def preference_term(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        margin = self.beta * pairs.margin(self.length_normalized)
        label = pairs.confidence if self.soft_labels else torch.ones_like(margin)
        label = label + self.label_smoothing * (1 - 2 * label)
        return F.binary_cross_entropy_with_logits(margin, label, reduction="none"), margin


@dataclass(frozen=True, kw_only=True)
class IPOLoss(_Loss):
    """The IPO loss. `beta` is the paper's tau."""

    beta: NonNegative = 0.1
    length_normalized: bool = False

    def preference_term(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        margin = pairs.margin(self.length_normalized)
        return (margin - 1 / (2 * self.beta)) ** 2, self.beta * margin


@dataclass(frozen=True, kw_only=True)
class SLiCLoss(_Loss):
    needs_reference: ClassVar[bool] = False
    delta: NonNegative = 1.0

    def preference_term(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        return F.relu(self.delta - pairs.margin()), pairs.margin()


@dataclass(frozen=True, kw_only=True)
class SimPOLoss(_Loss):
    needs_reference: ClassVar[bool] = False
    beta: NonNegative = 2.0
    gamma: NonNegative = 0.5

    def preference_term(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        margin = self.beta * pairs.margin(per_token=True)
        return -F.logsigmoid(margin - self.gamma), margin


@dataclass(frozen=True)
class TorchtuneLossAdapter:
    """Adapts a loss that takes four tensors of log-probs, such as torchtune's `DPOLoss` and `RSOLoss`."""

    inner: Any
    needs_reference: ClassVar[bool] = True

    def __call__(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        losses, chosen_rewards, rejected_rewards = self.inner(*pairs.policy, *pairs.reference)
        return losses, chosen_rewards - rejected_rewards


def has_soft_labels(block: Block | None) -> bool:
    """Whether a loss reads a stored pair's confidence. Otherwise a column of that name may mean anything."""
    return bool(block and block.get("soft_labels"))


def build_loss(block: Block) -> PreferenceLoss:
    loss = build(block, "loss")
    if hasattr(loss, "needs_reference"):
        return loss
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(*[None] * 4)
    except TypeError:
        raise InputError(
            f"loss: {type(loss).__name__} must set needs_reference to true or false, and take ScoredPairs. "
            "Without that, it must take four tensors of log-probs, as torchtune's DPOLoss does."
        ) from None
    return TorchtuneLossAdapter(loss)
