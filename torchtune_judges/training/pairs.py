"""From verdicts to batches of pairs. Only sampled ids go in: no text is tokenized again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchtune.data import padded_collate_dpo

from torchtune_judges.judges import Judgement
from torchtune_judges.losses import ScoredPairs
from torchtune_judges.models import ScoringBatch
from torchtune_judges.models.packing import IGNORE_INDEX
from torchtune_judges.records import Completion

PromptAndCompletion = tuple[Sequence[int], Completion]


@dataclass(frozen=True)
class Pair:
    prompt_ids: Sequence[int]
    chosen: Completion
    rejected: Completion
    confidence: float = 1.0

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.chosen.token_ids) + len(self.rejected.token_ids)


@dataclass(frozen=True)
class Preferences:
    """One process's judged prompts."""

    judgements: list[Judgement]

    @property
    def pairs(self) -> list[Pair]:
        """Those with a winner. A tie or an abstention is never trained on."""
        won = [judgement for judgement in self.judgements if judgement.verdict.outcome == "pair"]
        return [Pair(j.rollout.prompt.token_ids, j.chosen, j.rejected, j.verdict.confidence) for j in won]


def _ids_and_labels(prompt_ids: Sequence[int], completion: Completion) -> tuple[list[int], list[int]]:
    return [*prompt_ids, *completion.token_ids], [IGNORE_INDEX] * len(prompt_ids) + [*completion.token_ids]


def _pad(rows: Sequence[Sequence[float]], value: int = 0) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


@dataclass(frozen=True)
class CompletionBatch:
    """A micro-batch of completions, for a loss that needs no pairs."""

    scoring: ScoringBatch
    sampler_logprobs: Tensor  # [rows, longest completion], 0 past a row's end

    @staticmethod
    def of(rows: Sequence[PromptAndCompletion], device: torch.device) -> "CompletionBatch":
        input_ids, labels = zip(*(_ids_and_labels(*row) for row in rows), strict=True)
        scoring = ScoringBatch.from_labels(_pad(input_ids), _pad(labels, IGNORE_INDEX), device)
        return CompletionBatch(scoring, _pad([completion.logprobs for _, completion in rows]).to(device))

    @property
    def lengths(self) -> Tensor:
        """Completion tokens per row."""
        return self.scoring.mask.sum(dim=1)

    def sampler_gap(self, logprobs: Tensor) -> Tensor:
        """Per row, the mean distance between a token's log-prob here and in the sampler."""
        return (logprobs - self.sampler_logprobs).abs().sum(dim=1) / self.lengths


@dataclass(frozen=True)
class PairBatch(CompletionBatch):
    """A micro-batch of pairs. Its rows are all chosen completions, then all rejected ones."""

    confidence: Tensor  # [pairs]

    @classmethod
    def collate(cls, pairs: Sequence[Pair], device: torch.device) -> "PairBatch":
        keys = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")
        sides = (
            _ids_and_labels(p.prompt_ids, p.chosen) + _ids_and_labels(p.prompt_ids, p.rejected) for p in pairs
        )
        input_ids, labels = padded_collate_dpo([dict(zip(keys, row, strict=True)) for row in sides])
        logprobs = _pad([pair.chosen.logprobs for pair in pairs] + [pair.rejected.logprobs for pair in pairs])
        confidence = torch.tensor([pair.confidence for pair in pairs], dtype=torch.float32, device=device)
        return cls(ScoringBatch.from_labels(input_ids, labels, device), logprobs.to(device), confidence)

    def scored(self, policy: Tensor, reference: Tensor | None) -> ScoredPairs:
        """From each model's token log-probs, [2 * pairs, longest completion]."""
        reference = torch.zeros_like(policy) if reference is None else reference
        policy, reference = (logprobs.sum(dim=1).view(2, -1) for logprobs in (policy, reference))
        return ScoredPairs(policy, reference, self.lengths.view(2, -1), self.confidence)
