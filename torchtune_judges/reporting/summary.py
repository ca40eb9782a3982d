"""Summarizes a run's start and its evaluations, for the terminal and the report."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass

import torch

from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptLoader
from torchtune_judges.errors import printable
from torchtune_judges.evaluation.metrics import is_criterion, is_in_unit_range, metric_names
from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.models import ModelSource
from torchtune_judges.models.source import dtype_name
from torchtune_judges.processes import World
from torchtune_judges.storage.run_folder import Line, RunFolder, read_lines
from torchtune_judges.training.memory import GIB, MemoryPlan, device_capacity

NUM_EXAMPLES = 3


@dataclass(frozen=True)
class MetricRow:
    """A row of the evaluation table, formatted as text. A win rate has no `before` and no `change`."""

    name: str
    before: str
    after: str
    interval: str  # of `after`
    change: str
    change_interval: str

    @classmethod
    def read(cls, name: str, metrics: Line) -> "MetricRow":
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


def read_metric_rows(metrics: Line) -> list[MetricRow]:
    """Returns the evaluation table's rows, without missing metrics or abstain rates of 0."""
    names = [name for name in metric_names(metrics) if metrics[f"eval/{name}"] is not None]
    return [
        MetricRow.read(name, metrics) for name in names if metrics[f"eval/{name}"] or "abstain" not in name
    ]


@dataclass(frozen=True)
class Example:
    """A held-out prompt's samples from the starting model and from a later one, with the same draws."""

    before: Line
    after: Line
    fails: bool  # `after` scores below 1 on a reward whose values lie from 0 to 1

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
    graded = {name for name, own in values.items() if is_in_unit_range(own)}
    return [
        Example(before[_place(line)], line, any(_rewards(line).get(name, 1) < 1 for name in graded))
        for line in after
    ]


def _place(line: Line) -> tuple[int, int]:
    return line["row"], line.get("sample", 0)


def _rewards(line: Line) -> dict[str, float]:
    """Leaves out a rubric's criteria, since meeting a penalty is no gain."""
    rewards = line.get("rewards", {})
    return {
        name: value
        for name, value in rewards.items()
        if value is not None and not is_criterion(name, rewards)
    }


def describe_start(
    cfg: OnlineConfig,
    world: World,
    source: ModelSource,
    loader: PromptLoader,
    plan: MemoryPlan,
    kernels: Kernels,
) -> str:
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    kind = "torch" if kernels == REFERENCE_KERNELS else "triton"
    split, done = loader.split, loader.start.step
    capacity = device_capacity(world.device) / GIB
    size = f"{source.arch.num_parameters / 1e6:,.1f}M parameters"
    size += f", LoRA of rank {cfg.lora.rank}" if cfg.lora else ""
    rows = {
        "model": f"{cfg.pretrained or source.folder}, {size}",
        "device": f"{world.size} x {device}, {dtype_name(world.dtype)}, {kind} kernels",
        "rows": f"{len(split.train_rows):,} to train on, {len(split.held_out):,} "
        + ("held out" if split.validation is None else "of eval.dataset"),
        "steps": f"{loader.last_step:,} of up to {loader.step_rows:,} prompts"
        + (f", {done:,} done" if done else ""),
        "memory": f"about {plan.peak_bytes / GIB:.1f} of {capacity:.1f} GiB a process",
    }
    return "\n".join(f"{name:>8}: {text}" for name, text in rows.items())


def describe_in_a_line(step: int, metrics: Line) -> str:
    """Formats an evaluation as one line: each win rate, and the change in length and in each reward."""
    parts = []
    for row in read_metric_rows(metrics):
        if row.name.endswith("win_rate"):
            parts.append(f"{row.name} {row.after} ({row.interval})")
        elif row.name.startswith(("rewards/", "completion_tokens")):
            parts.append(f"{row.name} {row.after} ({row.change})")
    return printable(f"Evaluation of step {step}: {', '.join(parts)}")


def describe_change(folder: RunFolder, metrics: Line) -> str:
    """Formats the evaluation in `metrics` as a before-and-after table, followed by a few examples."""
    examples, metric_rows = read_examples(folder, metrics["step"]), read_metric_rows(metrics)
    title = f"On {len({example.after['row'] for example in examples})} held-out prompts"
    width = max(len(title), *(len(row.name) + 2 for row in metric_rows))
    text = [f"{title:<{width}}{'before':>9}{'after':>9}  {'95% interval':<20}{'change':>8}  95% interval"]
    for one in metric_rows:
        cells = f"{one.before:>9}{one.after:>9}  {one.interval:<20}{one.change:>8}  {one.change_interval}"
        text.append(f"  {one.name:<{width - 2}}{cells}".rstrip())
    for example in _one_of_each_verdict(examples):
        before, after = example.before, example.after
        text.append("")
        shown = [
            (example.verdict or "prompt", before["prompt"]),
            ("before", before["text"]),
            ("after", after["text"]),
        ]
        for label, value in shown:
            plain = "".join(character if character.isprintable() else " " for character in value)
            text.append(f"{label:>8}: {textwrap.shorten(plain, 300)}")
    return "\n".join(text)


def _one_of_each_verdict(examples: list[Example]) -> list[Example]:
    """Picks a win, a loss and a tie. If one is missing, the next example takes its place."""
    firsts = [next((one for one in examples if one.verdict == word), None) for word in ("win", "loss", "tie")]
    chosen = [example for example in firsts if example is not None]
    return [*chosen, *(example for example in examples if example not in chosen)][:NUM_EXAMPLES]
