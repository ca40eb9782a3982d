"""A run's start, and an evaluation, as text for the terminal."""

import textwrap

import torch

from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptLoader
from torchtune_judges.errors import printable
from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.models import ModelSource
from torchtune_judges.processes import World
from torchtune_judges.reporting.changes import Example, read_examples, read_figures
from torchtune_judges.run_folder import Line, RunFolder
from torchtune_judges.training.memory import GIB, MemoryPlan, device_capacity
from torchtune_judges.training.precision import dtype_name

NUM_EXAMPLES = 3


def describe_start(
    cfg: OnlineConfig,
    world: World,
    source: ModelSource,
    loader: PromptLoader,
    plan: MemoryPlan,
    kernels: Kernels,
) -> str:
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU"
    kind = "torch" if kernels == PLAIN else "triton"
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
    """Each win rate, and the change in the length and in each reward."""
    parts = []
    for figure in read_figures(metrics):
        if figure.name.endswith("win_rate"):
            parts.append(f"{figure.name} {figure.after} ({figure.interval})")
        elif figure.name.startswith(("rewards/", "completion_tokens")):
            parts.append(f"{figure.name} {figure.after} ({figure.change})")
    return printable(f"Evaluation of step {step}: {', '.join(parts)}")


def describe_change(folder: RunFolder, metrics: Line) -> str:
    """The evaluation in one line of metrics beside the starting model's, with a few examples."""
    examples, figures = read_examples(folder, metrics["step"]), read_figures(metrics)
    title = f"On {len({example.after['row'] for example in examples})} held-out prompts"
    width = max(len(title), *(len(figure.name) + 2 for figure in figures))
    text = [f"{title:<{width}}{'before':>9}{'after':>9}  {'95% interval':<20}{'change':>8}  95% interval"]
    for one in figures:
        row = f"{one.before:>9}{one.after:>9}  {one.interval:<20}{one.change:>8}  {one.change_interval}"
        text.append(f"  {one.name:<{width - 2}}{row}".rstrip())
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
    """A win, a loss and a tie. Where there is no such thing, the next example takes its place."""
    firsts = [next((one for one in examples if one.verdict == word), None) for word in ("win", "loss", "tie")]
    chosen = [example for example in firsts if example is not None]
    return [*chosen, *(example for example in examples if example not in chosen)][:NUM_EXAMPLES]
