"""The two interfaces that a judge may implement, and the verdict that it gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from torchtune_judges.errors import InputError
from torchtune_judges.records import Rollout


def is_ahead(score: float, other: float, margin: float) -> bool:
    # Sums such as 0.1 + 0.2 and 0.3 differ by rounding alone, which is no preference.
    return score - other > margin + 1e-12 * max(abs(score), abs(other))


class OrderedPair(NamedTuple):
    winner: int
    loser: int
    confidence: float


@dataclass(frozen=True)
class Verdict:
    """A judge's answer on one rollout. Each sequence has one entry per completion, in sampled order."""

    outcome: Literal["pair", "tie", "abstain"]
    winner: int | None = None
    confidence: float = 1.0  # the probability that the winner is the better one
    scores: Sequence[float | None] | None = None  # None for a completion that is left out
    rewards: Mapping[str, Sequence[float | None]] = field(default_factory=dict)  # averaged in the metrics
    extra: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # booleans are counted in the metrics
    loser: int | None = None  # needed only among more than two completions
    margin: float = field(default=0.0, compare=False)  # scores within this distance tie
    # In a group ranked two at a time, the only pairs to train on. Otherwise the scores order every pair.
    ordered_pairs: Sequence[OrderedPair] | None = None

    def __post_init__(self) -> None:
        if self.outcome not in ("pair", "tie", "abstain"):
            raise InputError(f'A verdict\'s outcome is "pair", "tie" or "abstain", not {self.outcome!r}.')
        if (self.outcome == "pair") != (self.winner is not None):
            raise InputError('A verdict has a winner if, and only if, its outcome is "pair".')
        if not 0 <= self.confidence <= 1:
            raise InputError(f"A verdict's confidence is a probability, not {self.confidence!r}.")

    @property
    def order(self) -> tuple[int, int]:
        """The indices of the winner and the loser, or the sampled order if there is no winner."""
        if self.winner is None:
            return 0, 1
        return self.winner, 1 - self.winner if self.loser is None else self.loser

    @classmethod
    def from_scores(cls, scores: Sequence[float | None], margin: float = 0.0, **details: Any) -> "Verdict":
        """Builds a verdict in which the highest score beats the lowest, or a tie if within `margin`."""
        scores = [None if score is None else float(score) for score in scores]
        known = [score for score in scores if score is not None]
        if len(known) < min(2, len(scores)) or not all(map(math.isfinite, known)):
            raise InputError(f"A verdict's scores must be finite, got {scores}.")
        if not is_ahead(max(known), min(known), margin):
            return cls("tie", scores=scores, margin=margin, **details)
        best, worst = scores.index(max(known)), scores.index(min(known))
        return cls("pair", best, scores=scores, loser=worst, margin=margin, **details)


@dataclass(frozen=True)
class Unjudged(Verdict):
    """The verdict on every rollout of a run that has no judge."""

    outcome: Literal["pair", "tie", "abstain"] = "abstain"


@runtime_checkable
class PairwiseJudge(Protocol):
    """A class with this one method is a complete judge."""

    def judge(self, prompt: str, candidates: list[str]) -> int:
        """Returns the index of the better candidate. For a chat, `prompt` is the last user message."""
        ...


@runtime_checkable
class BatchJudge(Protocol):
    """A judge that sees whole rollouts, and may tie or abstain. Training calls this.

    It gets two completions at a time, unless it has `ranks_many = True`.
    """

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        """Returns one verdict per rollout, in order."""
        ...
