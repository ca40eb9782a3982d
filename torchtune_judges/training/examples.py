"""Training examples and their micro-batches. Only sampled ids go in: no text is tokenized again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor
from torchtune.data import padded_collate_dpo

from torchtune_judges.errors import InputError
from torchtune_judges.judges import Judgement
from torchtune_judges.judges.protocol import Unjudged
from torchtune_judges.losses import ScoredPairs
from torchtune_judges.models import ScoringBatch
from torchtune_judges.models.packing import CompletionBatch, ids_and_labels, pad
from torchtune_judges.records import Completion


@dataclass(frozen=True)
class Weighted:
    """A completion with a weight for the loss, such as its score or its advantage."""

    prompt_ids: Sequence[int]
    completion: Completion
    weight: float = 1.0

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_ids) + tokens_after_prompt(self.completion)


@dataclass(frozen=True)
class Group:
    """The completions of one prompt."""

    members: list[Weighted]

    def standardized(self) -> list[Weighted]:
        """Returns the members with their weights scaled to mean 0 and standard deviation 1."""
        weights = [member.weight for member in self.members]
        mean, deviation = fmean(weights), stdev(weights) or 1.0
        return [replace(member, weight=(member.weight - mean) / deviation) for member in self.members]


def tokens_after_prompt(completion: Completion) -> int:
    """Counts the tokens that a completion adds to a micro-batch. An episode's own prompt may be unshared."""
    if (episode := completion.episode) is None:
        return len(completion.token_ids)
    return (
        len(completion.token_ids)
        + len(episode.prompt_ids or ())
        + sum(len(ids) for _, ids in episode.inserts)
    )


@dataclass(frozen=True)
class WeightedBatch(CompletionBatch):
    weights: Tensor  # [rows, 1]

    @classmethod
    def collate(cls, examples: Sequence[Weighted], device: torch.device) -> "WeightedBatch":
        batch = cls.of([(example.prompt_ids, example.completion) for example in examples], device)
        weights = torch.tensor([[example.weight] for example in examples], dtype=torch.float32, device=device)
        return cls(batch.scoring, batch.sampler_logprobs, weights)


@dataclass(frozen=True)
class Pair:
    prompt_ids: Sequence[int]
    chosen: Completion
    rejected: Completion
    confidence: float = 1.0
    # All completions in this prompt's pairs, if it has several. Those pairs share a micro-batch.
    group: Sequence[Completion] = ()

    @property
    def num_tokens(self) -> int:
        """Counts the whole group's tokens. Attention repeats the prompt, so it counts once per two rows."""
        completions = self.group or (self.chosen, self.rejected)
        return math.ceil(len(completions) / 2) * len(self.prompt_ids) + sum(
            map(tokens_after_prompt, completions)
        )


@dataclass(frozen=True)
class Preferences:
    """One rank's judged prompts."""

    judgements: Sequence[Judgement]

    @property
    def samples(self) -> list[Weighted]:
        """Returns every completion, whatever its verdict. It needs no judge."""
        rollouts = (judgement.rollout for judgement in self.judgements)
        return [
            Weighted(rollout.prompt.token_ids, one) for rollout in rollouts for one in rollout.completions
        ]

    @property
    def _judged(self) -> Sequence[Judgement]:
        if any(isinstance(judgement.verdict, Unjudged) for judgement in self.judgements):
            raise InputError("judge: this recipe trains on verdicts, so its config needs a judge.")
        return self.judgements

    @property
    def pairs(self) -> list[Pair]:
        """Returns the pairs that have a winner. A tie or an abstention is never trained on."""
        pairs = []
        for judgement in self._judged:
            rollout, indices = judgement.rollout, judgement.pairs
            used = sorted({index for pair in indices for index in pair}) if len(indices) > 1 else []
            group = [rollout.completions[index] for index in used]
            for pair in indices:
                chosen, rejected = (rollout.completions[index] for index in pair)
                confidence = judgement.confidence(pair)
                pairs.append(Pair(rollout.prompt.token_ids, chosen, rejected, confidence, group or ()))
        return pairs

    @property
    def scored_groups(self) -> list[Group]:
        """Returns each prompt's completions, weighted by their scores. Skips ties and abstentions."""
        groups = []
        for judgement in self._judged:
            rollout, scores = judgement.rollout, judgement.verdict.scores
            if judgement.verdict.outcome != "pair":
                continue
            if scores is None:
                raise InputError(
                    "judge: this recipe needs one that scores each completion, such as RewardPairwiseJudge."
                )
            members = zip(rollout.completions, scores, strict=True)
            ids = rollout.prompt.token_ids
            groups.append(Group([Weighted(ids, one, score) for one, score in members if score is not None]))
        return groups


@dataclass(frozen=True)
class PairBatch(CompletionBatch):
    """A micro-batch of pairs. Its rows are all chosen completions, then all rejected ones."""

    confidence: Tensor  # [pairs]

    @classmethod
    def collate(cls, pairs: Sequence[Pair], device: torch.device) -> "PairBatch":
        keys = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")
        sides = (
            ids_and_labels(p.prompt_ids, p.chosen) + ids_and_labels(p.prompt_ids, p.rejected) for p in pairs
        )
        # torch reads an array several times faster than a list, and a GPU is idle meanwhile.
        rows = [dict(zip(keys, map(np.array, row), strict=True)) for row in sides]
        input_ids, labels = padded_collate_dpo(rows)
        completions = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
        logprobs = pad([completion.logprobs for completion in completions], dtype=torch.float32)
        confidence = torch.tensor([pair.confidence for pair in pairs], dtype=torch.float32, device=device)
        return cls(ScoringBatch.from_labels(input_ids, labels, device), logprobs.to(device), confidence)

    def scored(self, policy: Tensor, reference: Tensor | None) -> ScoredPairs:
        """Sums each model's token log-probs, [2 * pairs, longest completion], for the loss."""
        reference = torch.zeros_like(policy) if reference is None else reference
        policy, reference = (logprobs.sum(dim=1).view(2, -1) for logprobs in (policy, reference))
        return ScoredPairs(policy, reference, self.lengths.view(2, -1), self.confidence)
