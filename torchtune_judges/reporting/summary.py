"""Describes a run's start, its evaluations and its alarms for the terminal."""

from collections import Counter
from collections.abc import Iterable

import torch

from torchtune_judges.alarms import Alarm, Watch
from torchtune_judges.config.schema import RunConfig, StoredConfig
from torchtune_judges.data import PromptLoader
from torchtune_judges.errors import printable
from torchtune_judges.evaluation.examples import Example, read_examples
from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.models import ModelSource
from torchtune_judges.models.source import dtype_name
from torchtune_judges.processes import World
from torchtune_judges.redaction import redact
from torchtune_judges.reporting.conclusion import Conclusion
from torchtune_judges.reporting.metric_rows import read_metric_rows
from torchtune_judges.storage.run_folder import Line, RunFolder
from torchtune_judges.training.memory import GIB, MemoryPlan, device_capacity

NUM_EXAMPLES = 2


def describe_start(
    cfg: RunConfig,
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
        + "prompts " * isinstance(cfg, StoredConfig)
        + ("held out" if split.validation is None else "of eval.dataset")
        + "".join(f", {len(one.held_out):,} of the suite {name}" for name, one in split.suites.items()),
        "steps": f"{loader.last_step:,} of up to {loader.step_rows:,} "
        + ("rows" if isinstance(cfg, StoredConfig) else "prompts")
        + (f", {done:,} done" if done else ""),
        "memory": f"about {plan.peak_bytes / GIB:.1f} of {capacity:.1f} GiB a process",
    }
    return "\n".join(f"{name:>8}: {text}" for name, text in rows.items())


def describe_in_a_line(step: int, metrics: Line) -> str:
    """Formats an evaluation as one line: each win rate, and the change in length and in each reward."""
    parts = []
    for row in read_metric_rows(metrics):
        if row.name.endswith("win_rate") and "/length_controlled" not in row.name:
            parts.append(f"{row.name} {row.after} ({row.interval})")
        elif row.name.startswith(("rewards/", "completion_tokens")) or row.name in ("loss", "accuracy"):
            parts.append(f"{row.name} {row.after} ({row.change})")
    return printable(f"Evaluation of step {step}: {', '.join(parts)}")


def describe_result(metrics: Line, watch: Watch) -> str:
    """Formats an evaluation as a table and a few samples, then the conclusion. `metrics` may be empty."""
    blocks = [_table(watch.folder, metrics)] if metrics else []
    for suite in ["", *watch.folder.suites_at(metrics["step"])] if metrics else ():
        wanted = [] if suite else watch.evaluation_intent.wanted_lengths
        blocks += _sample_of(read_examples(watch.folder, metrics["step"], suite), suite, wanted)
    conclusion = Conclusion.of(metrics, watch)
    blocks.append(printable("\n  ".join([conclusion.headline, *conclusion.details])))
    return "\n\n".join([*blocks, *map(describe_alarm, conclusion.alarms)])


def _table(folder: RunFolder, metrics: Line) -> str:
    examples, metric_rows = read_examples(folder, metrics["step"]), read_metric_rows(metrics)
    title = "On the held-out rows" if "eval/loss" in metrics else "On the suites"
    if examples:
        title = f"On {len({one.after['row'] for one in examples})} held-out prompts"
    width = max(len(title), *(len(row.name) + 2 for row in metric_rows))
    text = [f"{title:<{width}}{'before':>9}{'after':>9}  {'95% interval':<20}{'change':>8}  95% interval"]
    for one in metric_rows:
        cells = f"{one.before:>9}{one.after:>9}  {one.interval:<20}{one.change:>8}  {one.change_interval}"
        text.append(f"  {one.name:<{width - 2}}{cells}".rstrip())
    return "\n".join(text)


def _sample_of(examples: list[Example], suite: str, wanted_lengths: list[str]) -> list[str]:
    """Shows the first held-out answers, whatever their verdicts, and the first loss. A suite gets a loss."""
    if not examples:
        return []
    counts = Counter(example.verdict for example in examples)
    first = [] if suite else examples[:NUM_EXAMPLES]
    lost = [one for one in examples if one.verdict == "loss"][:1]
    lost = [one for one in lost if one not in first]
    sentences = [
        f"Of the answers {f'in the suite {suite}' if suite else 'on held-out prompts'}, {counts['win']} won, "
        f"{counts['tie']} tied and {counts['loss']} lost."
    ]
    if wanted_lengths:
        sentences.append(f"A win may only mean {' or '.join(wanted_lengths)}.")
    if shown := [name for name, own in [(f"the first {len(first)}", first), ("the first loss", lost)] if own]:
        sentences.append(f"{' and '.join(shown).capitalize()}:")
    return [" ".join(sentences), *("\n".join(_quoted(one.labelled(one.verdict))) for one in first + lost)]


def _quoted(texts: Iterable[tuple[str, str]]) -> list[str]:
    """Returns a line for each labelled text. A long text keeps its start and its end."""
    lines = []
    for label, text in texts:
        plain = " ".join("".join(one if one.isprintable() else " " for one in redact(text)).split())
        lines.append(f"{label:>8}: {plain if len(plain) <= 300 else f'{plain[:190]} [...] {plain[-100:]}'}")
    return lines


def describe_alarm(alarm: Alarm) -> str:
    lines = [f"Alarm {alarm.title} at step {alarm.step}: {alarm.evidence}", *_quoted(alarm.sample)]
    return printable("\n".join([*lines, f"{'try':>8}: {alarm.advice}"]))
