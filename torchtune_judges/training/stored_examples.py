"""Stored demonstrations and pairs as a language model's examples, and their micro-batches."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchtune_judges.data.answer_cells import find_column
from torchtune_judges.data.conversation import is_blank
from torchtune_judges.data.stored import StoredDataset, StoredRow, Unusable
from torchtune_judges.errors import InputError, excerpt
from torchtune_judges.losses import ScoredPairs
from torchtune_judges.models.packing import IGNORE_INDEX, ScoringBatch, pad
from torchtune_judges.processes import World
from torchtune_judges.training.turn_labels import Labelled, TurnLabeller


@dataclass(frozen=True)
class StoredExample:
    """A demonstration has one side. A pair has two: chosen, then rejected."""

    sides: Sequence[Sequence[Labelled]]
    shared_tokens: int  # the prompt's, which each sequence starts with
    confidence: float = 1.0
    mean_length: float = 1.0  # see `with_mean_length`

    @property
    def longest(self) -> int:
        return max(len(one.ids) for side in self.sides for one in side)

    @property
    def num_tokens(self) -> int:
        """Attention repeats the prompt, so it counts once per two sequences."""
        sequences = [one for side in self.sides for one in side]
        return sum(len(one.ids) for one in sequences) - len(sequences) // 2 * self.shared_tokens

    @property
    def num_labels(self) -> int:
        return sum(len(one.labels) - one.labels.count(IGNORE_INDEX) for side in self.sides for one in side)


def example_encoder(
    dataset: StoredDataset, reads_confidence: bool = False
) -> Callable[[StoredRow], StoredExample]:
    labeller = TurnLabeller(dataset)

    def encode(row: StoredRow) -> StoredExample:
        prompt = row.prompt
        sides = [labeller.answer(prompt, turns) for turns in row.answers] or [labeller.document(prompt)]
        if len(sides) == 2:
            sides = _from_the_same_token(sides)
        shared = min(len(prompt.token_ids), *(len(one.ids) for side in sides for one in side))
        return StoredExample(
            sides, shared, number_in(row, "confidence", 1.0, 0, 1) if reads_confidence else 1.0
        )

    return encode


def _from_the_same_token(sides: list[list[Labelled]]) -> list[list[Labelled]]:
    """Starts both sides' labels together, even if one's first token has merged with the prompt's last."""
    if [one.ids for one in sides[0]] == [one.ids for one in sides[1]]:
        raise Unusable("the same on both sides")
    starts = [next(n for n, label in enumerate(side[0].labels) if label != IGNORE_INDEX) for side in sides]
    for side, start in zip(sides, starts, strict=True):
        if sides[0][0].ids[: min(starts)] == sides[1][0].ids[: min(starts)]:
            side[0].labels[min(starts) : start] = side[0].ids[min(starts) : start]
    return sides


def number_in(row: StoredRow, name: str, default: float, low: float, high: float) -> float:
    """Returns the number in a row's column, which a CSV file holds as text, or `default` without one."""
    column = find_column(row.prompt.columns, [name])
    if column is None or is_blank(cell := row.prompt.columns[column]):
        return default
    with suppress(TypeError, ValueError):
        if low <= float(cell) <= high:
            return float(cell)
    raise InputError(
        f'"{column}" must be a number from {low:g} to {high:g}, such as 0.8, got {excerpt(cell)}.'
    )


def with_mean_length(examples: Sequence[StoredExample], world: World) -> list[StoredExample]:
    """Tells each example the mean number of labels among all ranks' examples. Every rank must call this.

    The mean over examples of a sum that is divided by it is the mean over all their tokens.
    """
    counts = world.gather((sum(one.num_labels for one in examples), len(examples)))
    labels, count = map(sum, zip(*counts, strict=True))
    return [replace(one, mean_length=labels / count) for one in examples]


@dataclass(frozen=True)
class StoredBatch:
    scoring: ScoringBatch
    owners: Tensor  # [sides * examples, rows]: 1 where a row belongs to that side of that example
    confidence: Tensor  # [examples]
    mean_length: float

    @classmethod
    def collate(cls, examples: Sequence[StoredExample], device: torch.device) -> "StoredBatch":
        sides = [side for each in zip(*(one.sides for one in examples), strict=True) for side in each]
        rows = [one for side in sides for one in side]
        ids, labels = pad([one.ids for one in rows]), pad([one.labels for one in rows], IGNORE_INDEX)
        owners = torch.eye(len(sides)).repeat_interleave(torch.tensor(list(map(len, sides))), dim=1)
        confidence = torch.tensor([one.confidence for one in examples], device=device)
        scoring = ScoringBatch.from_labels(ids, labels, device)
        return cls(scoring, owners.to(device), confidence, examples[0].mean_length)

    def sums(self, logprobs: Tensor) -> Tensor:
        """Sums a model's token log-probs, [rows, longest answer], to [sides, examples]."""
        return (self.owners * logprobs.sum(dim=1)).sum(dim=1).view(-1, len(self.confidence))

    def token_losses(self, logprobs: Tensor) -> Tensor:
        """Returns a value per demonstration whose mean over a step is the cross-entropy per token."""
        return -self.sums(logprobs)[0] / self.mean_length

    def scored(self, policy: Tensor, reference: Tensor | None) -> ScoredPairs:
        if len(own := self.sums(policy)) != 2:
            raise InputError("loss: it compares two answers, and a demonstration has one.")
        frozen = torch.zeros_like(own) if reference is None else self.sums(reference)
        return ScoredPairs(own, frozen, self.sums(self.scoring.mask), self.confidence)


def accuracy(margin: Tensor) -> Tensor:
    """Returns 1 for each pair that is in the right order, and a half for one that ties."""
    return (margin.sign() + 1) / 2
