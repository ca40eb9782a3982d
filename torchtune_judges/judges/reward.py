"""A judge that goes by a weighted sum of rewards."""

from collections.abc import Mapping, Sequence
from statistics import fmean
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
        self.named_parts = {reward.name: reward.fn for reward in self.rewards}
        self.margin = margin
        self.thread_safe = all(is_thread_safe(reward.fn) for reward in self.rewards)
        self.required_columns = {
            column: f'reward "{reward.name}"'
            for reward in self.rewards
            for column in reward.required
            if column not in KEYWORDS
        }

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        # An evaluation passes each completion twice, once in each order. It is scored once.
        distinct = {(id(r.prompt), id(c)): (r.prompt, c) for r in rollouts for c in r.completions}
        samples, places = list(distinct.values()), {key: index for index, key in enumerate(distinct)}
        if not samples:
            return []
        values: dict[str, list[float | None]] = {}
        extra: dict[str, list[Any]] = {}
        for reward in self.rewards:
            values[reward.name], logged = reward.score(samples)
            for name, column in logged.items():
                extra[name if extra.get(name, column) == column else f"{reward.name}/{name}"] = column

        verdicts = []
        for rollout in rollouts:
            own = [places[id(rollout.prompt), id(completion)] for completion in rollout.completions]
            rewards, columns = ({n: [v[i] for i in own] for n, v in each.items()} for each in (values, extra))
            verdicts.append(self._verdict(rollout, rewards, columns))
        return verdicts

    def _verdict(
        self, rollout: Rollout, values: Mapping[str, list[Any]], extra: Mapping[str, list[Any]]
    ) -> Verdict:
        counted = [reward for reward in self.rewards if reward.weight and None not in values[reward.name]]
        if not counted:
            return Verdict("abstain", rewards=values, extra=extra)
        sums = [sum(r.weight * values[r.name][i] for r in counted) for i in range(len(rollout.completions))]
        # A reward with state or chance may tell equal texts apart, which is no preference.
        reads_ids = any("completion_ids" in reward.required for reward in counted)
        keys = [(c.text, tuple(c.token_ids) if reads_ids else ()) for c in rollout.completions]
        scores = [
            fmean(total for total, other in zip(sums, keys, strict=True) if other == key) for key in keys
        ]
        return Verdict.from_scores(scores, self.margin, rewards=values, extra=extra)
