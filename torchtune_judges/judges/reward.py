"""A judge that goes by a weighted sum of rewards."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchtune_judges.errors import InputError
from torchtune_judges.judges.adapter import is_thread_safe
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.judges.reward_function import KEYWORDS, Reward
from torchtune_judges.records import Rollout
from torchtune_judges.rewards.arguments import check_number


class RewardPairwiseJudge(BaseJudge):
    r"""The higher sum wins, and sums within `margin` tie.

    A reward that gives None for either completion is left out for both. If none is left, the judge abstains.

    >>> judge = RewardPairwiseJudge({"correct": {"fn": "torchtune_judges.rewards.accuracy_reward"}})
    >>> judge.judge("What is 2 + 2?", [r"\boxed{5}", r"\boxed{4}"], solution=4)
    1
    """

    ranks_many = True

    def __init__(self, rewards: Mapping[str, Any], margin: float = 0.0, rank: int = 0) -> None:
        super().__init__(rank)
        if not isinstance(rewards, Mapping) or not any(spec is not None for spec in rewards.values()):
            raise InputError(
                f"rewards must map at least one name to {{fn: ..., weight: ...}}, got {rewards!r}."
            )
        check_number("margin", margin)
        if margin < 0:
            raise InputError(f"margin must be at least 0, got {margin}.")
        self.rewards = [Reward.from_config(name, spec) for name, spec in rewards.items() if spec is not None]
        self.margin = margin
        self.thread_safe = all(is_thread_safe(reward.fn) for reward in self.rewards)
        self.required_columns = {
            column: f'reward "{reward.name}"'
            for reward in self.rewards
            for column in reward.required
            if column not in KEYWORDS
        }

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        samples = [(rollout.prompt, completion) for rollout in rollouts for completion in rollout.completions]
        if not samples:
            return []
        values: dict[str, list[float | None]] = {}
        extra: dict[str, list[Any]] = {}
        for reward in self.rewards:
            values[reward.name], logged = reward.score(samples)
            for name, column in logged.items():
                extra[name if extra.get(name, column) == column else f"{reward.name}/{name}"] = column

        verdicts, start = [], 0
        for rollout in rollouts:
            own = slice(start, start := start + len(rollout.completions))
            verdicts.append(
                self._verdict({n: v[own] for n, v in values.items()}, {n: v[own] for n, v in extra.items()})
            )
        return verdicts

    def _verdict(self, values: Mapping[str, list[Any]], extra: Mapping[str, list[Any]]) -> Verdict:
        terms = [
            [r.weight * value for value in values[r.name]] for r in self.rewards if None not in values[r.name]
        ]
        if not terms:
            return Verdict("abstain", rewards=values, extra=extra)
        scores = [sum(column) for column in zip(*terms, strict=True)]
        return Verdict.from_scores(scores, self.margin, rewards=values, extra=extra)
