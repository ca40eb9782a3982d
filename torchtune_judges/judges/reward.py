"""A judge that ranks completions by a weighted sum of rewards."""

import logging
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torchtune_judges.config.components import NonNegative, Options, check_arguments
from torchtune_judges.errors import InputError
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.judges.reward_function import KEYWORDS, Reward
from torchtune_judges.judges.state import all_parts
from torchtune_judges.records import Rollout

log = logging.getLogger(__name__)
NO_REWARDS = "rewards must map at least one name to {fn: ..., weight: ...}"


class RewardPairwiseJudge(BaseJudge):
    r"""Prefers the completion with the higher weighted sum of rewards. Sums within `margin` tie.

    A reward that gives None for either completion is left out for both. If none is left, the judge abstains.
    An environment's `get_reward` is one more, of weight 1, and `rewards` may then be left out.

    >>> judge = RewardPairwiseJudge({"correct": {"fn": "torchtune_judges.rewards.accuracy_reward"}})
    >>> judge.judge("What is 2 + 2?", [r"\boxed{5}", r"\boxed{4}"], solution=4)
    1
    """

    ranks_many = True

    @check_arguments
    def __init__(self, rewards: Options | None = None, margin: NonNegative = 0.0, rank: int = 0) -> None:
        super().__init__(rank)
        if rewards is None:
            rewards = {}
        elif not any(spec is not None for spec in rewards.values()):
            raise InputError(f"{NO_REWARDS}, got {rewards!r}.")
        self.rewards = [Reward.from_config(name, spec) for name, spec in rewards.items() if spec is not None]
        self.named_parts = {reward.name: reward.fn for reward in self.rewards}
        self.reward_names = list(self.named_parts)
        self.margin = margin
        self.thread_safe = all(getattr(reward.fn, "thread_safe", False) for reward in self.rewards)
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
        given = [completion.episode.rewards if completion.episode else {} for _, completion in samples]
        values = {name: [own.get(name) for own in given] for one in given for name in one}
        if not (values or self.rewards):
            raise InputError(f"{NO_REWARDS}, unless the environment has get_reward.")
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
        weights = dict.fromkeys(values, 1.0) | {reward.name: reward.weight for reward in self.rewards}
        counted = [name for name, weight in weights.items() if weight and None not in values[name]]
        if not counted:
            return Verdict("abstain", rewards=values, extra=extra)
        sums = [sum(weights[n] * values[n][i] for n in counted) for i in range(len(rollout.completions))]
        # A stateful or random reward may score equal texts differently, which is not a preference.
        reads_ids = any("completion_ids" in r.required for r in self.rewards if r.name in counted)
        keys = [(c.text, tuple(c.token_ids) if reads_ids else ()) for c in rollout.completions]
        scores = [
            fmean(total for total, other in zip(sums, keys, strict=True) if other == key) for key in keys
        ]
        return Verdict.from_scores(scores, self.margin, rewards=values, extra=extra)


def check_environment_rewards(judges: Sequence[Any], names: Sequence[str]) -> None:
    """Checks the judges against `names`, the environments that have `get_reward`."""
    summing = [part for judge in judges for part in all_parts(judge) if isinstance(part, RewardPairwiseJudge)]
    if not names and any(not judge.rewards for judge in summing):
        raise InputError(f"judge: {NO_REWARDS}, unless the environment has get_reward.")
    if taken := [name for judge in summing for name in judge.reward_names if name in names]:
        raise InputError(f"judge: rewards.{taken[0]} has the name of the environment's own reward.")
    if names and not summing:
        log.warning(f"Warning: only a RewardPairwiseJudge counts the get_reward of {', '.join(names)}.")
