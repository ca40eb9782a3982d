"""The report's curves."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchtune_judges.run_folder import Line

MAX_POINTS = 400
DASHES = ["-", "--", ":", "-."]


@dataclass(frozen=True)
class Chart:
    title: str
    image: str  # a data URI


def draw_charts(runs: Mapping[str, Sequence[Line]]) -> list[Chart]:
    """Each chart that some run has data for. With several runs, colour tells them apart."""
    keys = list(dict.fromkeys(key for steps in runs.values() for line in steps for key in line))

    def under(prefix: str, suffix: str = "") -> dict[str, str]:
        return {key: key.removeprefix(prefix) + suffix for key in keys if key.startswith(prefix)}

    curves = {
        "Win rate against the starting model": {
            "eval/win_rate": "held out",
            "eval/training_judge/win_rate": "by the training judge",
        },
        "Rewards": under("rewards/") | under("eval/rewards/", ", held out"),
        "Completion tokens": {"completion_tokens": "training", "eval/completion_tokens": "held out"},
        "KL to the reference": {"kl": "per completion"},
        "Loss": {"loss": "loss"},
        "Ties": {"tie_rate": "ties", "abstain_rate": "abstentions", "identical_rate": "identical samples"},
        "Seconds per phase": {
            key: name
            for key, name in under("seconds/").items()
            if len(runs) == 1 or name in ("sample", "judge", "train")
        },
    }
    charts = (_draw(title, labels, runs) for title, labels in curves.items())
    return [chart for chart in charts if chart is not None]


def _draw(title: str, labels: Mapping[str, str], runs: Mapping[str, Sequence[Line]]) -> Chart | None:
    figure = Figure(figsize=(4.6, 2.9), layout="constrained")
    axes = figure.subplots()
    for run_index, (run, steps) in enumerate(runs.items()):
        for index, (key, label) in enumerate(labels.items()):
            if not (lines := [line for line in steps if line.get(key) is not None]):
                continue
            colour, dashes = (
                (f"C{index}", "-") if len(runs) == 1 else (f"C{run_index}", DASHES[index % len(DASHES)])
            )
            # A name may hold dollar signs, which matplotlib would read as math.
            name = (label if len(runs) == 1 else f"{run}: {label}").replace("$", r"\$")
            marker = "o" if key.startswith("eval/") or len(lines) == 1 else None
            axes.plot(
                *_points(lines, key), dashes, color=colour, marker=marker, markersize=4, label=f" {name}"
            )
            if key.endswith("win_rate"):
                low, high = ([line[f"{key}_{side}"] for line in lines] for side in ("low", "high"))
                axes.vlines([line["step"] for line in lines], low, high, color=colour, alpha=0.4, linewidth=3)
                axes.axhline(0.5, color="grey", linewidth=0.8)
    if not axes.lines:
        return None
    if any(key.endswith("_rate") for key in labels):
        axes.set_ylim(-0.02, 1.02)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8, framealpha=0.7)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _points(lines: Sequence[Line], key: str) -> tuple[list[float], list[float]]:
    """Steps and values. A long run is averaged in windows. A held-out curve begins at step 0."""
    width = math.ceil(len(lines) / MAX_POINTS)
    windows = [lines[start : start + width] for start in range(0, len(lines), width)]
    points = [(window[-1]["step"], sum(line[key] for line in window) / len(window)) for window in windows]
    if key.startswith("eval/"):
        start = 0.5 if key.endswith("win_rate") else lines[0].get(key.replace("eval/", "eval/start/", 1))
        points = points if start is None else [(0, start), *points]
    return [step for step, _ in points], [value for _, value in points]
