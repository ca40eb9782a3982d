"""`BaseJudge`, which gives the built-in judges their text methods, and `LengthPairwiseJudge`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from tqdm import tqdm

from torchtune_judges.concurrency.threads import no_grad
from torchtune_judges.config.components import check_arguments
from torchtune_judges.errors import InputError, printable
from torchtune_judges.judges.batching import check_batch, check_candidates, judge_all
from torchtune_judges.judges.protocol import Unjudged, Verdict
from torchtune_judges.records import Completion, Rollout

BATCH = 64


class BaseJudge(ABC):
    """Gives `judge`, `judge_all` and `run` to a class that implements `compare`. Only rank 0 prints."""

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank

    @abstractmethod
    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        """Returns one verdict per rollout, in order."""

    def judge(self, prompt: str, candidates: list[str], **columns: Any) -> int:
        """Returns the index of the better candidate, or 0 on a tie or an abstention."""
        check_candidates(candidates)
        [verdict] = self.compare([Rollout.from_texts(prompt, candidates, columns)])
        return verdict.winner or 0

    def judge_all(
        self, prompts: Sequence[str], completions: Sequence[Sequence[str]], pbar: bool = True
    ) -> list[int]:
        """Returns what `judge` would for each prompt, computed in batches."""
        pbar = pbar and self.rank == 0 and len(prompts) > 0
        if type(self).judge is not BaseJudge.judge:
            return judge_all(self.judge, prompts, completions, pbar)
        check_batch(prompts, completions)
        rollouts = [Rollout.from_texts(*texts, {}) for texts in zip(prompts, completions, strict=True)]
        choices: list[int] = []
        with tqdm(desc="Judging", total=len(rollouts), disable=not pbar) as bar, no_grad():
            for start in range(0, len(rollouts), BATCH):
                choices += [verdict.winner or 0 for verdict in self.compare(rollouts[start : start + BATCH])]
                bar.update(len(choices) - start)
        return choices

    def run(
        self,
        prompts: Sequence[str],
        completions: Sequence[Sequence[str]],
        display: bool = False,
        pbar: bool = True,
    ) -> list[int]:
        """Calls `judge_all`. With `display`, it also prints each prompt, its candidates and the choice."""
        choices = self.judge_all(prompts, completions, pbar)
        if display and self.rank == 0:
            for prompt, candidates, choice in zip(prompts, completions, choices, strict=True):
                print(printable(f"Prompt: {prompt}"))
                for index, candidate in enumerate(candidates):
                    print(printable(f"  [{index}] {candidate}"))
                print(f"Choice: {choice}\n")
        return choices


class NoJudge:
    """Stands in for the judge of a run whose config names none."""

    ranks_many = True

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        return [Unjudged() for _ in rollouts]


class LengthPairwiseJudge(BaseJudge):
    """Prefers the "shorter" or the "longer" completion, in "characters" or in sampled "tokens".

    >>> LengthPairwiseJudge("shorter").judge("Capital of France?", ["It is Paris.", "Paris."])
    1
    """

    ranks_many = True
    reward_names = ()

    @check_arguments
    def __init__(
        self,
        objective: Literal["shorter", "longer"] = "shorter",
        rank: int = 0,
        unit: Literal["characters", "tokens"] = "characters",
    ) -> None:
        super().__init__(rank)
        self.objective = objective
        self.unit = unit

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        sign = 1 if self.objective == "longer" else -1
        return [Verdict.from_scores([sign * self._length(c) for c in r.completions]) for r in rollouts]

    def _length(self, completion: Completion) -> int:
        if self.unit == "characters":
            return completion.num_characters
        if completion.text and not completion.token_ids:
            raise InputError(
                'unit "tokens" counts sampled ids, which a plain text lacks. '
                'Use unit "characters", or pass completion_ids, a list per candidate.'
            )
        return len(completion.token_ids)
