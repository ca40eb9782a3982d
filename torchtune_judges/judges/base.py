"""The methods that all shipped judges share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.judges.threads import check_candidates, judge_all
from torchtune_judges.records import Rollout


class BaseJudge(ABC):
    """Gives `judge`, `judge_all` and `run` to a class that implements `compare`. Only rank 0 prints."""

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank

    @abstractmethod
    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        """One verdict per rollout, in order."""

    def judge(self, prompt: str, candidates: list[str], **columns: Any) -> int:
        """The index of the better candidate, or 0 on a tie or an abstention."""
        check_candidates(candidates)
        [verdict] = self.compare([Rollout.from_texts(prompt, candidates, columns)])
        return verdict.winner or 0

    def judge_all(
        self, prompts: Sequence[str], completions: Sequence[Sequence[str]], pbar: bool = True
    ) -> list[int]:
        """`judge` for each prompt, in threads."""
        return judge_all(self.judge, prompts, completions, pbar and self.rank == 0)

    def run(
        self,
        prompts: Sequence[str],
        completions: Sequence[Sequence[str]],
        display: bool = False,
        pbar: bool = True,
    ) -> list[int]:
        """`judge_all`, and with `display` a print of each prompt, its candidates and the choice."""
        choices = self.judge_all(prompts, completions, pbar)
        if display and self.rank == 0:
            for prompt, candidates, choice in zip(prompts, completions, choices, strict=True):
                print(f"Prompt: {prompt}")
                for index, candidate in enumerate(candidates):
                    print(f"  [{index}] {candidate}")
                print(f"Choice: {choice}\n")
        return choices
