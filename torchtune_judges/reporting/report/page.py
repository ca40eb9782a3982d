"""Reads the folders of runs, finished or not, or of an evaluation, and renders their HTML report."""

import html
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, TypeVar

import jinja2
import yaml

from torchtune_judges.alarms import Watch
from torchtune_judges.config.comparison import flattened
from torchtune_judges.config.schema import OutputKeys
from torchtune_judges.errors import InputError
from torchtune_judges.evaluation.best import describe_best
from torchtune_judges.evaluation.examples import Example, read_examples
from torchtune_judges.hosted.usage import describe_total
from torchtune_judges.reporting.conclusion import Conclusion
from torchtune_judges.reporting.health import ToolFailures, find_warnings, part_names
from torchtune_judges.reporting.metric_rows import MetricRow, read_metric_rows
from torchtune_judges.reporting.reasons import holds_reasons, reasons_in
from torchtune_judges.reporting.report.charts import draw_charts
from torchtune_judges.reporting.report.seeds import SeedGroup, by_prompts, group_by_seed
from torchtune_judges.storage.config_history import ConfigHistory, Stage, changed_hidden_keys
from torchtune_judges.storage.ownership import stored_fingerprint, write_page
from torchtune_judges.storage.run_folder import Line, RunFolder, is_episode, is_evaluated, read_lines

T = TypeVar("T")

PAIR_TEXTS = ("prompt", "chosen", "rejected")
MAX_PAIRS = 2000
MAX_EXAMPLES = 1000
MAX_TEXT_CHARACTERS = 4000
MAX_TABLE_CHARACTERS = 4_000_000  # of all runs' pairs together, and likewise of their examples
STEP_KEYS = {
    "num_prompts",
    "completion_tokens",
    "tie_rate",
    "abstain_rate",
    "identical_rate",
    "truncated_rate",
}


def _is_step(line: Line) -> bool:
    return line.keys() >= STEP_KEYS or line.keys() >= {"num_examples", "dropped_rows"}


@dataclass(frozen=True)
class ExampleTable:
    suite: str  # or "" for the held-out prompts
    shown: list[Example]
    total: int
    prompts: frozenset[str]


def _example_tables(folder: RunFolder, step: int, room: int) -> list[ExampleTable]:
    found = {suite: read_examples(folder, step, suite) for suite in ["", *folder.suites_at(step)]}
    return [
        ExampleTable(
            suite,
            _evenly_drawn(own, room // len(found)),
            len(own),
            frozenset(one.before["prompt"] for one in own),
        )
        for suite, own in found.items()
        if own
    ]


@dataclass(frozen=True)
class RunView:
    name: str
    finished: bool
    steps: list[Line]
    evaluation: Line  # the last one, or empty
    warnings: list[str]
    metric_rows: list[MetricRow]
    conclusion: Conclusion
    examples: list[ExampleTable]
    best: str | None
    stages: list[tuple[str, dict[str, list[Any]]]]  # each change of the config, and from when
    parts: list[str]
    pairs: list[Line]
    num_judged: int
    usage: str | None
    config: str

    @classmethod
    def read(cls, folder: RunFolder, name: str, num_runs: int = 1) -> "RunView":
        if not (folder.metrics.exists() or stored_fingerprint(folder.path)):
            raise InputError(f"{folder.path} is not a run's folder: it has no metrics.jsonl.")
        steps = list(read_lines(folder.metrics))
        if incomplete := next((line for line in steps if not _is_step(line)), None):
            if "baseline" in incomplete:
                raise InputError(f"{folder.path} is an evaluation, not a run. Its report is {folder.report}.")
            raise InputError(
                f"{folder.metrics} is damaged: the line of step {incomplete['step']} lacks keys."
            )
        evaluation = next((line for line in reversed(steps) if is_evaluated(line)), {})
        num_judged = sum(line.get("num_prompts", 0) for line in steps)
        pairs = list(read_lines(folder.pairs, every=max(1, math.ceil(num_judged / MAX_PAIRS))))
        tools, names = ToolFailures(), {name for line in steps for name in line}
        for _, lines in groupby(
            (line for line in pairs if is_episode(line, names)), lambda line: line["step"]
        ):
            tools.add(message for line in lines for side in line["messages"] for message in side)
        room = MAX_TABLE_CHARACTERS // num_runs
        return cls(
            name=name,
            finished=folder.result.exists() and not folder.unfinished.exists(),
            steps=steps,
            evaluation=evaluation,
            warnings=find_warnings(steps) + tools.active_warnings(),
            metric_rows=read_metric_rows(evaluation),
            conclusion=Conclusion.of(evaluation, Watch.replay(folder, steps)),
            examples=_example_tables(folder, evaluation["step"], room) if evaluation else [],
            best=describe_best(folder, steps),
            stages=config_changes(ConfigHistory(folder).stages),
            parts=part_names(steps),
            pairs=_thinned(pairs, map(_size, map(_texts_of, pairs)), room),
            num_judged=num_judged,
            usage=describe_total(steps),
            config=folder.config.read_text(encoding="utf-8") if folder.config.exists() else "",
        )


def write_report(paths: Sequence[Path], output: Path | None = None) -> Path:
    """Writes one run's report.html, or for several runs comparison.html, into the first one's folder."""
    names = [path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        parent = os.path.commonpath([path.resolve().parent for path in paths])
        names = [str(path.resolve().relative_to(parent)) for path in paths]
    runs = [RunView.read(RunFolder(path), name, len(paths)) for path, name in zip(paths, names, strict=True)]
    by_name = {run.name: run for run in runs}
    members = group_by_seed({run.name: _result_settings(run) for run in runs})
    groups = {group: [by_name[name] for name in names] for group, names in members.items()}
    output = output or (RunFolder(paths[0]).report if len(paths) == 1 else paths[0] / "comparison.html")
    differences = config_differences([run.config for run in runs]) if len(runs) > 1 else {}
    return _render(
        "page.html",
        output,
        runs=runs,
        charts=draw_charts({name: [run.steps for run in own] for name, own in groups.items()}),
        differences=differences,
        seed_groups=[
            (SeedGroup.of(name, [run.evaluation for run in own]), members[name])
            for name, own in groups.items()
            if len(own) > 1
        ],
        prompt_groups=by_prompts(
            {run.name: {one.suite: one.prompts for one in run.examples} for run in runs}
        ),
    )


def _result_settings(run: RunView) -> dict[str, Any]:
    """Returns the settings that shape a run's results. Where and how it is saved or logged does not."""
    config = yaml.safe_load(run.config) or {}
    kept = {
        key: value
        for key, value in config.items()
        if key == "output_dir" or key not in OutputKeys.model_fields
    }
    return {key: value for key, value in _settings(kept) if value is not None} | {"changes": run.stages}


def write_evaluation_report(folder: RunFolder) -> Path:
    """Writes the report for a folder that the `evaluate` recipe has filled."""
    line = folder.last_metrics()
    return _render(
        "evaluation.html",
        folder.report,
        line=line,
        config=folder.config.read_text(encoding="utf-8"),
        conclusion=Conclusion.of(line, Watch.of_evaluation(folder, line)),
        metric_rows=read_metric_rows(line),
        examples=_example_tables(folder, line["step"], MAX_TABLE_CHARACTERS),
    )


def _evenly_drawn(examples: list[Example], room: int) -> list[Example]:
    drawn = examples[:: max(1, math.ceil(len(examples) / MAX_EXAMPLES))]
    texts = ([one.before.get("prompt"), one.before["text"], one.after["text"]] for one in drawn)
    return _thinned(drawn, map(_size, texts), room)


def _reasons(pair: Line, side: int) -> list[tuple[str, str]]:
    return list(reasons_in({name: values[side] for name, values in pair.get("extra", {}).items()}))


def _texts_of(pair: Line) -> list[Any]:
    reasons = (text for side in (0, 1) for both in _reasons(pair, side) for text in both)
    return [*map(pair.get, PAIR_TEXTS), *reasons]


def _thinned(rows: list[T], sizes: Iterable[int], room: int) -> list[T]:
    return rows[:: max(1, math.ceil(sum(sizes) / room))]


def _size(texts: Iterable[Any]) -> int:
    return sum(len(html.escape(_shortened(text))) for text in texts)


def _shortened(value: Any) -> str:
    text, half = str(value), MAX_TEXT_CHARACTERS // 2
    if len(text) <= MAX_TEXT_CHARACTERS:
        return text
    note = f"[{len(text) - 2 * half:,} characters are left out. The logs have them.]"
    return f"{text[:half]}\n{note}\n{text[-half:]}"


def _render(template: str, output: Path, **values: Any) -> Path:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "percent": lambda value: _number(value, ".0%")}
    environment.filters["shortened"] = _shortened
    environment.globals |= {"reasons": _reasons, "holds_reasons": holds_reasons}
    write_page(output, environment.get_template(template).render(values))
    return output


def _number(value: object, form: str = ".4g") -> str:
    if value is None or isinstance(value, jinja2.Undefined):
        return "\N{EN DASH}"
    if type(value) is float or (type(value) is int and form.endswith("%")):
        return format(value, form)
    return json.dumps(value, ensure_ascii=False, default=str)


def config_differences(configs: Sequence[str]) -> dict[str, list[Any]]:
    """Maps each key that differs in these YAML texts to its values. Ignores the runs' own folder names."""
    flat = [dict(_settings(yaml.safe_load(text) or {})) for text in configs]
    table = {key: [values.get(key) for values in flat] for own in flat for key in own}
    return {key: values for key, values in table.items() if any(value != values[0] for value in values)}


def config_changes(stages: Sequence[Stage]) -> list[tuple[str, dict[str, list[Any]]]]:
    """Lists each config change within a run: when it took effect, and each key's old and new value."""
    changes = []
    for old, new in pairwise(stages):
        unseen = {key: ["a hidden value", "another"] for key in changed_hidden_keys(old, new)}
        keys = unseen | config_differences([old.config, new.config])
        if keys := {key: keys[key] for key in keys if key not in ("overwrite", "resume_from_checkpoint")}:
            changes.append((f"{'the evaluation of ' if new.is_evaluation else ''}step {new.step}", keys))
    return changes


def _settings(block: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    folder = str(block.get("output_dir"))
    for key, value in flattened(block):
        if key.startswith(("alarms.", "length_control")) and not value:  # off, as in runs that lack the key
            continue
        is_inside = isinstance(value, str) and f"{value}/".startswith(f"{folder}/")
        yield key, "${output_dir}" + value.removeprefix(folder) if is_inside else value
