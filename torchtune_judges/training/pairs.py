"""From verdicts to batches of pairs. Only sampled ids go in: no text is tokenized again."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchtune.data import padded_collate_dpo

from torchtune_judges.judges import Judgement
from torchtune_judges.models import ScoringBatch
from torchtune_judges.models.packing import IGNORE_INDEX
from torchtune_judges.records import Completion


@dataclass(frozen=True)
class Pair:
    prompt_ids: Sequence[int]
    chosen: Completion
    rejected: Completion

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + len(self.chosen.token_ids) + len(self.rejected.token_ids)


@dataclass(frozen=True)
class Preferences:
    """One process's judged prompts for a step."""

    judgements: list[Judgement]

    @property
    def pairs(self) -> list[Pair]:
        """Those with a winner. A tie or an abstention is never trained on."""
        won = [judgement for judgement in self.judgements if judgement.verdict.outcome == "pair"]
        return [Pair(j.rollout.prompt.token_ids, j.chosen, j.rejected) for j in won]


@dataclass(frozen=True)
class PairBatch:
    """A micro-batch. Its rows are all chosen completions, then all rejected ones."""

    scoring: ScoringBatch
    sampler_logprobs: Tensor  # [2 * pairs, longest completion], 0 past a row's end

    @classmethod
    def collate(cls, pairs: Sequence[Pair], device: torch.device) -> "PairBatch":
        rows: list[dict[str, list[int]]] = [{} for _ in pairs]
        for row, pair in zip(rows, pairs, strict=True):
            for side, completion in (("chosen", pair.chosen), ("rejected", pair.rejected)):
                row[f"{side}_input_ids"] = [*pair.prompt_ids, *completion.token_ids]
                row[f"{side}_labels"] = [IGNORE_INDEX] * len(pair.prompt_ids) + [*completion.token_ids]
        input_ids, labels = padded_collate_dpo(rows, ignore_idx=IGNORE_INDEX)
        completions = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
        logprobs = pad_sequence([torch.tensor(c.logprobs) for c in completions], batch_first=True)
        return cls(ScoringBatch.from_labels(input_ids, labels, device), logprobs.to(device))

    @property
    def lengths(self) -> Tensor:
        """Completion tokens per row, [2 * pairs]."""
        return self.scoring.mask.sum(dim=1)

    def sampler_gap(self, logprobs: Tensor) -> Tensor:
        """Per row, the mean distance between a token's log-prob here and in the sampler."""
        return (logprobs - self.sampler_logprobs).abs().sum(dim=1) / self.lengths
