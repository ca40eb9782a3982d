"""Sends each prompt to one of several judges."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torchtune_judges.errors import InputError, suggest
from torchtune_judges.judges.adapter import judge_rollouts, required_columns, reward_names
from torchtune_judges.judges.combined import Combined
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.needs import PART_COLUMN, Needs, Route
from torchtune_judges.records import Rollout


class RoutedPairwiseJudge(Combined):
    """A prompt's value in `column` names its judge, whose verdict stands, even if it is a tie.

    >>> from torchtune_judges import LengthPairwiseJudge as Length
    >>> judge = RoutedPairwiseJudge({"chat": Length("shorter"), "story": Length("longer")})
    >>> judge.judge("Tell me.", ["Once.", "Once upon a time."], dataset="story")
    1
    """

    ranks_many = True

    def __init__(
        self, judges: Mapping[str, Any], column: str = PART_COLUMN, default: str | None = None, rank: int = 0
    ) -> None:
        super().__init__(judges, rank)
        if not isinstance(column, str):
            raise InputError(f"column must be a column's name, got {column!r}.")
        self.judges = {str(name): judge for name, judge in self.judges.items()}  # YAML reads 1: as a number
        if default is not None and default not in self.judges:
            raise InputError(f"default: no such judge. {suggest(str(default), self.judges, 'Judges')}")
        self.route = Route(
            column, {name: required_columns(one) for name, one in self.judges.items()}, default
        )
        self.required_columns = Needs({column: "RoutedPairwiseJudge"}, [self.route])
        self.reward_names = reward_names(("", judge) for judge in self.judges.values())

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        indices: dict[str, list[int]] = defaultdict(list)
        for index, rollout in enumerate(rollouts):
            try:
                self.required_columns.check(rollout.prompt.columns)
            except InputError as error:
                raise InputError(f"{rollout.prompt.origin}: {error}") from None
            indices[self.route.choose(rollout.prompt.columns[self.route.column])].append(index)
        verdicts: dict[int, Verdict] = {}
        for name, own in indices.items():
            judgements = judge_rollouts(self.judges[name], [rollouts[index] for index in own])
            verdicts |= {index: judgement.verdict for index, judgement in zip(own, judgements, strict=True)}
        return [verdicts[index] for index in range(len(rollouts))]
