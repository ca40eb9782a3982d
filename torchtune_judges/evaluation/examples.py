"""Reads an evaluation's samples back from a run's folder, each beside the starting model's."""

from collections import defaultdict
from dataclasses import dataclass

from torchtune_judges.evaluation.metrics import is_criterion, is_in_unit_range
from torchtune_judges.storage.run_folder import Line, RunFolder, read_lines

START = "starting_model"  # the key of a sample's counterpart


@dataclass(frozen=True)
class Example:
    """A held-out prompt's samples from the starting model and from a later one, with the same draws."""

    before: Line
    after: Line
    fails: bool  # `after` scores below 1 on a reward whose values lie from 0 to 1

    @property
    def verdict(self) -> str:
        return self.after.get("verdict") or ""

    def labelled(self, prompt_label: str = "") -> list[tuple[str, str]]:
        """Returns the prompt and the two answers, each with a label."""
        texts = self.before["prompt"], self.before["text"], self.after["text"]
        return list(zip((prompt_label or "prompt", "before", "after"), texts, strict=True))

    @property
    def is_worse(self) -> bool:
        old = _rewards(self.before)
        return self.verdict == "loss" or any(
            value < old.get(name, value) for name, value in _rewards(self.after).items()
        )


def read_examples(folder: RunFolder, step: int, suite: str = "") -> list[Example]:
    lines = list(read_lines(folder.samples(step, suite)))
    if all(START in line for line in lines):
        before = {_place(line): {"prompt": line["prompt"], **line[START]} for line in lines}
    else:  # earlier versions kept the starting model's answers only in a file of their own
        before = {_place(line): line for line in read_lines(folder.samples(0, suite))}
    after = [line for line in lines if _place(line) in before]
    values = defaultdict(set)
    for line in [*before.values(), *after]:
        for name, value in _rewards(line).items():
            values[name].add(value)
    graded = {name for name, own in values.items() if is_in_unit_range(own)}
    return [
        Example(before[_place(line)], line, any(_rewards(line).get(name, 1) < 1 for name in graded))
        for line in after
    ]


def _place(line: Line) -> tuple[int, int, str]:
    return line["row"], line.get("sample", 0), line["prompt"]


def _rewards(line: Line) -> dict[str, float]:
    """Leaves out a rubric's criteria, since meeting a penalty is no gain."""
    rewards = line.get("rewards", {})
    return {
        name: value
        for name, value in rewards.items()
        if value is not None and not is_criterion(name, rewards)
    }
