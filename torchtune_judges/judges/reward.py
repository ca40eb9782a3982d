"""A judge that ranks completions by a weighted sum of rewards."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from torchtune_judges.columns import PART_COLUMN, RequiredColumns
from torchtune_judges.config.components import NonNegative, Options, check_arguments
from torchtune_judges.config.parts import ByPart
from torchtune_judges.errors import InputError
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.combined import RoutedPairwiseJudge
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.judges.reward_function import Reward
from torchtune_judges.records import Rollout
from torchtune_judges.rewards.rubric import RubricReward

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
        self.reward_names = [name for reward in self.rewards for name in reward.metric_names]
        self.margin = margin
        self.thread_safe = all(getattr(reward.fn, "thread_safe", False) for reward in self.rewards)
        self.required_columns = RequiredColumns.of_all(reward.required_columns for reward in self.rewards)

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
        criteria: dict[str, list[Any]] = {}
        for reward in self.rewards:
            values[reward.name], own_criteria, logged = reward.score(samples)
            criteria |= {f"{reward.name}/{name}": column for name, column in own_criteria.items()}
            for name, column in logged.items():
                needs_prefix = _is_rubric(reward) or extra.get(name, column) != column
                extra[f"{reward.name}/{name}" if needs_prefix else name] = column

        verdicts = []
        for rollout in rollouts:
            own = [places[id(rollout.prompt), id(completion)] for completion in rollout.completions]
            rewards, met, columns = (
                {name: [column[index] for index in own] for name, column in each.items()}
                for each in (values, criteria, extra)
            )
            scores = self._scores(rollout, rewards)
            details: dict[str, Any] = {"rewards": rewards | met, "extra": columns}
            verdicts.append(
                Verdict.from_scores(scores, self.margin, **details)
                if scores
                else Verdict("abstain", **details)
            )
        return verdicts

    def _scores(self, rollout: Rollout, values: Mapping[str, list[Any]]) -> list[float | None] | None:
        """Returns each completion's weighted sum, or None to abstain.

        One that a rubric could not grade gets no sum. The other rewards alone would spare it the penalties.
        """
        weights = dict.fromkeys(values, 1.0) | {reward.name: reward.weight for reward in self.rewards}
        rubrics = [r.name for r in self.rewards if r.weight and _is_rubric(r)]
        everyone = range(len(rollout.completions))
        ranked = [index for index in everyone if all(values[name][index] is not None for name in rubrics)]
        counted = [
            n for n, weight in weights.items() if weight and all(values[n][i] is not None for i in ranked)
        ]
        if not counted or len(ranked) < 2:
            return None
        sums = {i: sum(weights[name] * values[name][i] for name in counted) for i in ranked}
        # A stateful or random reward may score equal texts differently, which is not a preference.
        reads_ids = any("completion_ids" in r.required for r in self.rewards if r.name in counted)
        keys = [(c.text, tuple(c.token_ids) if reads_ids else ()) for c in rollout.completions]
        return [fmean(sums[j] for j in ranked if keys[j] == keys[i]) if i in sums else None for i in everyone]


def _is_rubric(reward: Reward) -> bool:
    return isinstance(reward.fn, RubricReward)


def check_environment_rewards(judges: Sequence[tuple[Any, str]], names: ByPart[list[str]]) -> None:
    """Checks each judge, for a part of a mixture or "", against the environments that have `get_reward`."""
    counted = set()
    for judge, part in judges:
        own, summing = names.of(part) or [], list(_summing_judges(judge, part))
        if not own and any(not one.rewards for one in summing):
            whose = f"the environment of dataset.parts.{part}" if names.own and part else "the environment"
            raise InputError(f"judge: {NO_REWARDS}, unless {whose} has get_reward.")
        if taken := [name for one in summing for name in one.reward_names if name in own]:
            raise InputError(f"judge: rewards.{taken[0]} has the name of the environment's own reward.")
        counted |= set(own if summing else ())
    if ignored := [name for own in names for name in own if name not in counted]:
        log.warning(f"Warning: only a RewardPairwiseJudge counts the get_reward of {', '.join(ignored)}.")


def _summing_judges(judge: Any, part: str) -> Iterator[RewardPairwiseJudge]:
    """Yields each `RewardPairwiseJudge` within this judge that may be asked about that part's prompts."""
    members = getattr(judge, "named_parts", {}).values()
    if isinstance(judge, RewardPairwiseJudge):
        yield judge
    elif isinstance(judge, RoutedPairwiseJudge) and part and judge.route.column == PART_COLUMN:
        members = [judge.judges.get(part) or judge.judges.get(judge.route.default or "")]
    for member in members:
        yield from _summing_judges(member, part)
