"""Draws the report's charts."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchtune_judges.evaluation.metrics import is_criterion, metric_names
from torchtune_judges.reporting.health import part_names
from torchtune_judges.storage.run_folder import Line

MAX_POINTS = 400
LEGEND_CHARACTERS = 60  # that fit across a chart
# The shipped recipe's metrics that have no slash in their names. Any other comes from a forked recipe.
OWN_KEYS = {
    *[
        "step",
        "alarms",
        "loss",
        "kl",
        "margin",
        "accuracy",
        "sampler_gap",
        "grad_norm",
        "lr",
        "weights_moved",
    ],
    *["num_prompts", "num_pairs", "dropped_prompts", "tie_rate", "abstain_rate", "identical_rate"],
    *["completion_tokens", "truncated_rate", "entropy", "step_seconds", "peak_memory_gib"],
    *["num_examples", "dropped_rows"],
    *["lag", "trainer_idle_seconds", "sampler_idle_seconds", "sync_bytes"],
    *["turns", "tool_calls", "tool_errors", "out_of_turns_rate", "out_of_context_rate"],
}
DASHES = ["-", "--", ":", "-."]

Seeds = Sequence[Sequence[Line]]  # the steps of each run of one config


@dataclass(frozen=True)
class Chart:
    title: str
    image: str  # a data URI


def draw_charts(runs: Mapping[str, Seeds]) -> list[Chart]:
    """Draws each chart that some run has data for. With several runs, colour tells them apart."""
    every_line = [line for seeds in runs.values() for steps in seeds for line in steps]
    seen = dict.fromkeys(key for line in every_line for key in line)
    keys = [
        *(key for key in seen if not key.startswith("eval/")),
        *(f"eval/{name}" for name in metric_names(seen)),
    ]
    parts = part_names(every_line)
    wins = (key.split("/") for key in keys if key.endswith("/win_rate"))
    suites = [name[1] for name in wins if len(name) == 3 and name[1] not in (*parts, "training_judge")]

    def under(prefix: str, suffix: str = "") -> dict[str, str]:
        return {key: key.removeprefix(prefix) + suffix for key in keys if key.startswith(prefix)}

    def rewards(part: str) -> dict[str, str]:
        both = under(f"{part}rewards/") | under(f"eval/{part}rewards/", ", held out")
        return {key: label for key, label in both.items() if not is_criterion(key, both)}

    curves = {
        "Win rate against the starting model": {
            "eval/win_rate": "held out",
            "eval/length_controlled_win_rate": "at equal length",
            "eval/training_judge/win_rate": "by the training judge",
            **{f"eval/{part}/win_rate": part for part in parts},
        },
        "Win rate on the suites": {f"eval/{suite}/win_rate": suite for suite in suites},
        "Rewards": rewards(""),
        **{
            f"Criteria of {name}": under(f"{key}/") | under(f"eval/{key}/", ", held out")
            for key, name in rewards("").items()
            if not key.startswith("eval/")
        },
        "Completion tokens": {"completion_tokens": "training", "eval/completion_tokens": "held out"},
        "In an episode": {"turns": "turns", "tool_calls": "tool calls", "tool_errors": "tool errors"},
        "KL to the reference": {"kl": "per completion"},
        "Entropy": {"entropy": "nats a token"},
        "Loss": {"loss": "loss", "eval/loss": "held out", "replay/loss": "replayed"},
        "Pairs in the right order": {
            **({"accuracy": "training"} if "dropped_rows" in seen else {}),
            "eval/accuracy": "held out",
            "replay/accuracy": "replayed",
        },
        "The learned judge": {"judge/teacher_agreement": "agrees with its teacher"},
        "Ties": {"tie_rate": "ties", "abstain_rate": "abstentions", "identical_rate": "identical samples"},
        "Cost of a step": {"judge/cost": "hosted models"},
        "Idle seconds": {"trainer_idle_seconds": "trainer", "sampler_idle_seconds": "sampler and judge"},
        "Seconds per phase": {
            key: name
            for key, name in under("seconds/").items()
            if len(runs) == 1 or name in ("sample", "judge", "train")
        },
    }
    for part in [*parts, *suites]:
        curves[f"{part}: rewards"] = rewards(f"{part}/")
    for title, key in [("Completion tokens by part", "completion_tokens"), ("Ties by part", "tie_rate")]:
        curves[title] = {f"{part}/{key}": part for part in parts}
    curves["pass@k, held out"] = {
        key: key.removeprefix("eval/") for key in keys if key.startswith("eval/pass@")
    }
    ours = ("eval/", "rewards/", "judge/", "seconds/", "replay/", *(f"{part}/" for part in parts))
    curves |= {key: {key: key} for key in keys if key not in OWN_KEYS and not key.startswith(ours)}
    charts = (_draw(title, labels, runs) for title, labels in curves.items())
    return [chart for chart in charts if chart is not None]


def _draw(title: str, labels: Mapping[str, str], runs: Mapping[str, Seeds]) -> Chart | None:
    figure = Figure(figsize=(4.6, 2.9), layout="constrained")
    axes = figure.subplots()
    for run_index, (run, seeds) in enumerate(runs.items()):
        for index, (key, label) in enumerate(labels.items()):
            each = [[line for line in steps if isinstance(line.get(key), int | float)] for steps in seeds]
            shared = set.intersection(*({line["step"] for line in own} for own in each))
            if not shared:
                continue
            each = [[line for line in own if line["step"] in shared] for own in each]
            lines, points = each[0], np.array([_points(own, key) for own in each])
            steps, values = points[0, 0], points[:, 1]
            colour, dashes = (
                (f"C{index}", "-") if len(runs) == 1 else (f"C{run_index}", DASHES[index % len(DASHES)])
            )
            # A name may hold dollar signs, which matplotlib would read as math.
            name = _fitted(label if len(runs) == 1 else f"{run}: {label}").replace("$", r"\$")
            marker = "o" if key.startswith("eval/") or len(lines) == 1 else None
            axes.plot(
                steps, values.mean(0), dashes, color=colour, marker=marker, markersize=4, label=f" {name}"
            )
            if len(each) > 1:
                axes.fill_between(steps, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
            elif bounded := [line for line in lines if line.get(f"{key}_low") is not None]:
                low, high = ([line[f"{key}_{side}"] for line in bounded] for side in ("low", "high"))
                axes.vlines(
                    [line["step"] for line in bounded], low, high, color=colour, alpha=0.4, linewidth=3
                )
            if key.endswith("win_rate"):
                axes.axhline(0.5, color="grey", linewidth=0.8)
    if not axes.lines:
        return None
    if len(runs) == 1 and len(seeds) == 1:
        for step in (line["step"] for line in seeds[0] if line.get("alarms")):
            axes.axvline(step, color="#b3261e", linestyle=":", linewidth=1)
    if any(key.endswith("_rate") for key in labels):
        axes.set_ylim(-0.02, 1.02)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    _add_legend(figure, axes.get_legend_handles_labels()[1])
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())


def _fitted(name: str) -> str:
    half = LEGEND_CHARACTERS // 2 - 4
    return name if len(name) <= 2 * half + 1 else f"{name[:half]}\N{HORIZONTAL ELLIPSIS}{name[-half:]}"


def _add_legend(figure: Figure, names: Sequence[str]) -> None:
    """Adds the legend in extra space below the axes, so that it covers no curve."""
    columns = max(1, min(3, LEGEND_CHARACTERS // (max(map(len, names)) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(len(names) / columns))
    figure.legend(loc="outside lower center", ncols=columns, fontsize=9, frameon=False)


def _points(lines: Sequence[Line], key: str) -> tuple[list[float], list[float]]:
    """Returns steps and values. A long run is averaged in windows. A held-out curve begins at step 0."""
    width = math.ceil(len(lines) / MAX_POINTS)
    windows = [lines[start : start + width] for start in range(0, len(lines), width)]
    points = [(window[-1]["step"], sum(line[key] for line in window) / len(window)) for window in windows]
    if key.startswith("eval/"):
        start = 0.5 if key.endswith("win_rate") else lines[0].get(key.replace("eval/", "eval/start/", 1))
        points = points if start is None else [(0, start), *points]
    return [step for step, _ in points], [value for _, value in points]
