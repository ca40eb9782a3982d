"""What an evaluation found, as rows and examples for the terminal and the report."""

from collections import defaultdict
from dataclasses import dataclass

from torchtune_judges.reporting.figures import figure_names, is_graded
from torchtune_judges.run_folder import Line, RunFolder, read_lines


@dataclass(frozen=True)
class Figure:
    """As text. A win rate has no `before` and no `change`."""

    name: str
    before: str
    after: str
    interval: str  # of `after`
    change: str
    change_interval: str

    @classmethod
    def read(cls, name: str, metrics: Line) -> "Figure":
        is_share = name.endswith(("win_rate", "abstain_rate"))

        def number(key: str, sign: str = "") -> str:
            value = metrics.get(key)
            return "" if value is None else format(value, sign + (".0%" if is_share else ".2f"))

        def interval(key: str, sign: str = "") -> str:
            low, high = (number(f"{key}_{side}", sign) for side in ("low", "high"))
            return f"{low} to {high}" if low else ""

        now, start, change = (f"eval/{kind}{name}" for kind in ("", "start/", "change/"))
        return cls(
            name, number(start), number(now), interval(now), number(change, "+"), interval(change, "+")
        )


def read_figures(metrics: Line) -> list[Figure]:
    """Without those that have nothing to say."""
    names = [name for name in figure_names(metrics) if metrics[f"eval/{name}"] is not None]
    return [Figure.read(name, metrics) for name in names if metrics[f"eval/{name}"] or "abstain" not in name]


@dataclass(frozen=True)
class Example:
    """A held-out prompt's sample from the starting model, and the one from the same draws later."""

    before: Line
    after: Line
    fails: bool  # the later one lacks full marks from a reward that gives marks from 0 to 1

    @property
    def verdict(self) -> str:
        return self.after.get("verdict") or ""

    @property
    def is_worse(self) -> bool:
        old = _rewards(self.before)
        return self.verdict == "loss" or any(
            value < old.get(name, value) for name, value in _rewards(self.after).items()
        )


def read_examples(folder: RunFolder, step: int) -> list[Example]:
    before = {_place(line): line for line in read_lines(folder.samples(0))}
    after = [line for line in read_lines(folder.samples(step)) if _place(line) in before]
    values = defaultdict(set)
    for line in [*before.values(), *after]:
        for name, value in _rewards(line).items():
            values[name].add(value)
    graded = {name for name, own in values.items() if is_graded(own)}
    return [
        Example(before[_place(line)], line, any(_rewards(line).get(name, 1) < 1 for name in graded))
        for line in after
    ]


def _place(line: Line) -> tuple[int, int]:
    return line["row"], line.get("sample", 0)


def _rewards(line: Line) -> dict[str, float]:
    return {name: value for name, value in line.get("rewards", {}).items() if value is not None}
