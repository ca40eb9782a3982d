"""Reads runs' folders, finished or not, and fills in the page."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from torchtune_judges.errors import InputError
from torchtune_judges.reporting.report.charts import draw_charts
from torchtune_judges.reporting.report.symptoms import find_symptoms
from torchtune_judges.run_folder import Line, RunFolder, read_lines

MAX_PAIRS = 2000
MAX_EXAMPLES = 50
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
    examples: list[tuple[Line, Line]]  # before, after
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
                    f"{folder.path} is an evaluation, and no run. Its figures are in {folder.metrics}."
                )
            raise InputError(
                f"{folder.metrics} is damaged: the line of step {incomplete['step']} lacks keys."
            )
        evaluation = next((line for line in reversed(steps) if "eval/win_rate" in line), {})
        samples = [read_lines(folder.samples(step)) for step in (0, evaluation["step"])] if evaluation else []
        num_judged = sum(line["num_prompts"] for line in steps)
        return cls(
            name=name,
            finished=folder.result.exists() and not folder.unfinished.exists(),
            steps=steps,
            evaluation=evaluation,
            warnings=find_symptoms(steps),
            examples=list(zip(*samples, strict=False))[:MAX_EXAMPLES],
            pairs=list(read_lines(folder.pairs, every=max(1, math.ceil(num_judged / MAX_PAIRS)))),
            num_judged=num_judged,
            config=folder.config.read_text(encoding="utf-8") if folder.config.exists() else "",
        )


def write_report(paths: Sequence[Path], output: Path | None = None) -> Path:
    """Writes one run's report.html, or for several runs comparison.html, into the first one's folder."""
    names = [path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    runs = [RunView.read(RunFolder(path), name) for path, name in zip(paths, names, strict=True)]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "percent": lambda value: _number(value, ".0%")}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.render(runs=runs, charts=draw_charts({run.name: run.steps for run in runs}))
    output = output or (RunFolder(paths[0]).report if len(paths) == 1 else paths[0] / "comparison.html")
    output.write_text(page, encoding="utf-8", errors="replace")
    return output


def _number(value: object, form: str = ".4g") -> str:
    if value is None or isinstance(value, jinja2.Undefined):
        return "\N{EN DASH}"
    return format(value, form) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)
