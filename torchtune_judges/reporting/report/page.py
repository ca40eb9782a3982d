"""Reads runs' folders, finished or not, and fills in the page."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from torchtune_judges.errors import InputError
from torchtune_judges.ownership import BEST_RECORD, read_record
from torchtune_judges.reporting.changes import Example, Figure, read_examples, read_figures
from torchtune_judges.reporting.report.charts import draw_charts
from torchtune_judges.reporting.report.differences import config_differences
from torchtune_judges.reporting.report.symptoms import find_symptoms, part_names
from torchtune_judges.run_folder import Line, RunFolder, read_lines

MAX_PAIRS = 2000
MAX_EXAMPLES = 1000
STEP_KEYS = {
    "num_prompts",
    "completion_tokens",
    "tie_rate",
    "abstain_rate",
    "identical_rate",
    "truncated_rate",
}


@dataclass(frozen=True)
class RunView:
    name: str
    finished: bool
    steps: list[Line]
    evaluation: Line  # the last one, or empty
    warnings: list[str]
    figures: list[Figure]
    examples: list[Example]
    num_examples: int
    best: Line
    parts: list[str]
    pairs: list[Line]
    num_judged: int
    config: str

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "RunView":
        if not (folder.metrics.exists() or folder.config.exists()):
            raise InputError(f"{folder.path} is no run's folder: it has no metrics.jsonl.")
        steps = list(read_lines(folder.metrics))
        if incomplete := next((line for line in steps if not line.keys() >= STEP_KEYS), None):
            if "baseline" in incomplete:
                raise InputError(
                    f"{folder.path} is an evaluation, and no run. Its report is {folder.report}."
                )
            raise InputError(
                f"{folder.metrics} is damaged: the line of step {incomplete['step']} lacks keys."
            )
        evaluation = next((line for line in reversed(steps) if "eval/win_rate" in line), {})
        examples = read_examples(folder, evaluation["step"]) if evaluation else []
        num_judged = sum(line["num_prompts"] for line in steps)
        return cls(
            name=name,
            finished=folder.result.exists() and not folder.unfinished.exists(),
            steps=steps,
            evaluation=evaluation,
            warnings=find_symptoms(steps),
            figures=read_figures(evaluation),
            examples=_evenly_drawn(examples),
            num_examples=len(examples),
            best=read_record(folder.best / BEST_RECORD),
            parts=part_names(steps),
            pairs=list(read_lines(folder.pairs, every=max(1, math.ceil(num_judged / MAX_PAIRS)))),
            num_judged=num_judged,
            config=folder.config.read_text(encoding="utf-8") if folder.config.exists() else "",
        )


def write_report(paths: Sequence[Path], output: Path | None = None) -> Path:
    """Writes one run's report.html, or for several runs comparison.html, into the first one's folder."""
    names = [path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        parent = os.path.commonpath([path.resolve().parent for path in paths])
        names = [str(path.resolve().relative_to(parent)) for path in paths]
    runs = [RunView.read(RunFolder(path), name) for path, name in zip(paths, names, strict=True)]
    charts = draw_charts({run.name: run.steps for run in runs})
    output = output or (RunFolder(paths[0]).report if len(paths) == 1 else paths[0] / "comparison.html")
    differences = config_differences([run.config for run in runs]) if len(runs) > 1 else {}
    return _render("page.html", output, runs=runs, charts=charts, differences=differences)


def write_evaluation_report(folder: RunFolder) -> Path:
    """For a folder that the `evaluate` recipe has filled."""
    line = folder.last_metrics()
    examples, config = read_examples(folder, line["step"]), folder.config.read_text(encoding="utf-8")
    shown = {
        "figures": read_figures(line),
        "examples": _evenly_drawn(examples),
        "num_examples": len(examples),
    }
    return _render("evaluation.html", folder.report, line=line, config=config, **shown)


def _evenly_drawn(examples: list[Example]) -> list[Example]:
    return examples[:: max(1, math.ceil(len(examples) / MAX_EXAMPLES))]


def _render(template: str, output: Path, **values: Any) -> Path:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "percent": lambda value: _number(value, ".0%")}
    output.write_text(environment.get_template(template).render(values), encoding="utf-8", errors="replace")
    return output


def _number(value: object, form: str = ".4g") -> str:
    if value is None or isinstance(value, jinja2.Undefined):
        return "\N{EN DASH}"
    if type(value) is float or (type(value) is int and form.endswith("%")):
        return format(value, form)
    return json.dumps(value, ensure_ascii=False, default=str)
