"""Judges that are made of other judges: by vote, by priority, or by a row's column."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchtune_judges.columns import PART_COLUMN, RequiredColumns, Route
from torchtune_judges.config.components import NonNegative, Options, check_arguments, check_value
from torchtune_judges.errors import InputError, suggest
from torchtune_judges.judges.adapter import Judge, as_judge, build_judge
from torchtune_judges.judges.base import BaseJudge
from torchtune_judges.judges.protocol import Verdict
from torchtune_judges.records import Rollout


class Combined(BaseJudge):
    def __init__(self, judges: Mapping[str, Any], rank: int = 0) -> None:
        super().__init__(rank)
        if not isinstance(judges, Mapping) or not judges:
            raise InputError(f"judges must map at least one name to a judge's block, got {judges!r}.")
        self.judges = {
            name: build_judge(spec, f"judges.{name}", rank) if isinstance(spec, Mapping) else as_judge(spec)
            for name, spec in judges.items()
        }
        self.named_parts = self.judges
        self.required_columns = RequiredColumns.of_all(one.required_columns for one in self.judges.values())
        self.reward_names = _reward_names((f"{name}/", judge) for name, judge in self.judges.items())
        self.thread_safe = all(judge.thread_safe for judge in self.judges.values())


def _reward_names(judges: Iterable[tuple[str, Judge]]) -> list[str] | None:
    """Returns the judges' reward names with their prefixes, or None if any judge does not declare its own."""
    known = [(prefix, judge.reward_names) for prefix, judge in judges]
    if any(names is None for _, names in known):
        return None
    return [prefix + name for prefix, names in known for name in names or ()]


def _with_details(verdict: Verdict, parts: Mapping[str, Verdict], size: int) -> Verdict:
    """Keeps each judge's rewards and columns under its name, and which completion it chose."""
    rewards = {
        f"{name}/{key}": values for name, part in parts.items() for key, values in part.rewards.items()
    }
    extra = {f"{name}/{key}": values for name, part in parts.items() for key, values in part.extra.items()}
    extra |= {
        f"{name}/chose": [index == part.winner for index in range(size)] for name, part in parts.items()
    }
    return replace(verdict, rewards=rewards, extra=extra)


class VotePairwiseJudge(Combined):
    """A weighted vote: each judge gives its weight, 1 by default, to its choice. Equal sums tie."""

    def __init__(
        self, judges: Mapping[str, Any], weights: Mapping[str, float] | None = None, rank: int = 0
    ) -> None:
        super().__init__(judges, rank)
        self.weights = dict.fromkeys(self.judges, 1.0) | dict(weights or {})
        for name, weight in self.weights.items():
            if name not in self.judges:
                raise InputError(f"weights.{name}: no such judge. {suggest(name, self.judges, 'Judges')}")
            check_value(f"weights.{name}", weight, NonNegative)

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        votes = {name: judge.compare(rollouts) for name, judge in self.judges.items()}
        return [
            self._count({name: verdicts[index] for name, verdicts in votes.items()}, len(rollout.completions))
            for index, rollout in enumerate(rollouts)
        ]

    def _count(self, parts: Mapping[str, Verdict], size: int) -> Verdict:
        if all(part.outcome == "abstain" for part in parts.values()):
            return _with_details(Verdict("abstain"), parts, size)
        sums = [
            sum(self.weights[name] for name, part in parts.items() if part.winner == i) for i in range(size)
        ]
        confidence = max(sums) / sum(sums) if any(sums) else 0.5
        return _with_details(Verdict.from_scores(sums, confidence=confidence), parts, size)


class PriorityPairwiseJudge(Combined):
    """Asks its judges in order. The next one sees only what those before it tied or abstained on."""

    def compare(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        asked: list[dict[str, Verdict]] = [{} for _ in rollouts]
        undecided = list(range(len(rollouts)))
        for name, judge in self.judges.items():
            verdicts = judge.compare([rollouts[index] for index in undecided])
            for index, verdict in zip(undecided, verdicts, strict=True):
                asked[index][name] = verdict
            undecided = [index for index in undecided if asked[index][name].winner is None]
        # A winner outranks a tie, and a tie an abstention.
        rank = ["pair", "tie", "abstain"].index
        return [
            _with_details(
                min(parts.values(), key=lambda part: rank(part.outcome)), parts, len(rollout.completions)
            )
            for parts, rollout in zip(asked, rollouts, strict=True)
        ]


class RoutedPairwiseJudge(Combined):
    """Routes each prompt to the judge named in its `column`. That verdict stands, even if it is a tie.

    >>> from torchtune_judges import LengthPairwiseJudge as Length
    >>> judge = RoutedPairwiseJudge({"chat": Length("shorter"), "story": Length("longer")})
    >>> judge.judge("Tell me.", ["Once.", "Once upon a time."], dataset="story")
    1
    """

    ranks_many = True

    @check_arguments
    def __init__(
        self, judges: Options, column: str = PART_COLUMN, default: str | None = None, rank: int = 0
    ) -> None:
        super().__init__(judges, rank)
        self.judges = {str(name): judge for name, judge in self.judges.items()}  # YAML reads 1: as a number
        if default is not None and default not in self.judges:
            raise InputError(f"default: no such judge. {suggest(str(default), self.judges, 'Judges')}")
        self.route = Route(column, {name: one.required_columns for name, one in self.judges.items()}, default)
        self.required_columns = RequiredColumns({column: "RoutedPairwiseJudge"}, [self.route])
        self.reward_names = _reward_names(("", judge) for judge in self.judges.values())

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
            verdicts |= zip(own, self.judges[name].compare([rollouts[index] for index in own]), strict=True)
        return [verdicts[index] for index in range(len(rollouts))]


def with_comparisons_per_prompt(judge: Judge, count: int | None) -> Judge:
    """Sets how many comparisons may rank a group: in this judge, or in each of its routes."""
    if isinstance(source := judge.source, RoutedPairwiseJudge):
        source.judges = {name: with_comparisons_per_prompt(one, count) for name, one in source.judges.items()}
    return replace(judge, comparisons_per_prompt=count)
