"""Groups the runs of a comparison that differ only in `seed`, and sums each group up."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from torchtune_judges.evaluation.metrics import metric_names
from torchtune_judges.storage.run_folder import Line


@dataclass(frozen=True)
class SeedGroup:
    name: str
    step: int | None  # the last that all its runs have evaluated
    spreads: dict[str, str]  # by metric, at that step

    @classmethod
    def of(cls, name: str, runs: Sequence[Sequence[Line]]) -> "SeedGroup":
        evaluations = [{line["step"]: line for line in steps if metric_names(line)} for steps in runs]
        step = max(set.intersection(*map(set, evaluations)), default=None)
        lines = [own[step] for own in evaluations] if step else [{}]
        values = {name: [line.get(f"eval/{name}") for line in lines] for name in metric_names(lines[0])}
        spreads = {
            name: _spread(own, ".0%" if name.endswith("win_rate") else ".2f")
            for name, own in values.items()
            if None not in own and (any(own) or "abstain" not in name)
        }
        return cls(name, step, spreads)


def _spread(values: Sequence[Any], form: str) -> str:
    numbers = (fmean(values), stdev(values), min(values), max(values))
    return "{} \N{PLUS-MINUS SIGN} {} ({} to {})".format(*(format(number, form) for number in numbers))


def group_by_seed(settings: Mapping[str, Mapping[str, Any]]) -> dict[str, list[str]]:
    """Takes each run's settings by its name, and returns the runs' names by their group's.

    A run without such fellows is a group of its own name. So is a repeat of a seed, which adds no spread.
    """
    groups: list[list[str]] = []
    for name, own in settings.items():
        for group in groups:
            others = [settings[member] for member in group]
            if all(
                own.get("seed") != one.get("seed") and {**own, "seed": 0} == {**one, "seed": 0}
                for one in others
            ):
                group.append(name)
                break
        else:
            groups.append([name])
    return {group[0] if len(group) == 1 else f"{group[0]} ({len(group)} seeds)": group for group in groups}


def by_prompts(runs: Iterable[tuple[str, Hashable]]) -> list[list[str]]:
    """Takes each run's name and its evaluated prompts, and returns the names that share the same ones."""
    groups: dict[Hashable, list[str]] = {}
    for name, prompts in runs:
        if prompts:
            groups.setdefault(prompts, []).append(name)
    return list(groups.values())
