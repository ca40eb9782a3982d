"""Groups the runs of a comparison that differ only in `seed`, and sums each group up."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from torchtune_judges.evaluation.metrics import metric_names
from torchtune_judges.storage.run_folder import Line


@dataclass(frozen=True)
class SeedGroup:
    name: str
    steps: list[int]  # of each run's last evaluation
    spreads: dict[str, str]  # by metric

    @classmethod
    def of(cls, name: str, evaluations: Sequence[Line]) -> "SeedGroup":
        """Takes each run's last evaluation, or an empty line."""
        lines = evaluations if all(evaluations) else [{}]
        values = {name: [line.get(f"eval/{name}") for line in lines] for name in metric_names(lines[0])}
        spreads = {
            name: _spread(own, ".0%" if name.endswith("win_rate") else ".2f")
            for name, own in values.items()
            if None not in own and (any(own) or "abstain" not in name)
        }
        return cls(name, [line["step"] for line in lines if line], spreads)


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


def by_prompts(runs: Mapping[str, Mapping[str, Hashable]]) -> dict[str, list[list[str]]]:
    """Takes each run's prompts by suite, or "" if held out. Where they differ, it groups the runs by them."""
    groups: dict[str, dict[Hashable, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, sets in runs.items():
        for suite, prompts in sets.items():
            groups[suite][prompts].append(name)
    return {suite: list(own.values()) for suite, own in groups.items() if len(own) > 1}
