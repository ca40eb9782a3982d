"""A run's start, and an evaluation, as text for the terminal."""

import textwrap

import torch

from torchtune_judges.config import OnlineConfig
from torchtune_judges.data import PromptLoader
from torchtune_judges.kernels import Kernels
from torchtune_judges.models import ModelSource
from torchtune_judges.processes import World
from torchtune_judges.run_folder import Line, RunFolder, read_lines
from torchtune_judges.training.memory import GIB, MemoryPlan, device_capacity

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
    dtype = "bf16" if world.dtype == torch.bfloat16 else "fp32"
    kind = "torch" if kernels.is_plain("decode_attention") and kernels.is_plain("add_norm") else "triton"
    split, done = loader.split, loader.start.step
    capacity = device_capacity(world.device) / GIB
    size = f"{source.arch.num_parameters / 1e6:,.1f}M parameters"
    size += f", LoRA of rank {cfg.lora.rank}" if cfg.lora else ""
    rows = {
        "model": f"{cfg.pretrained or source.folder}, {size}",
        "device": f"{world.size} x {device}, {dtype}, {kind} kernels",
        "rows": f"{len(split.train_rows):,} to train on, {len(split.held_out):,} held out",
        "steps": f"{loader.last_step:,} of up to {loader.step_rows:,} prompts"
        + (f", {done:,} done" if done else ""),
        "memory": f"about {plan.peak_bytes / GIB:.1f} of {capacity:.1f} GiB a process",
    }
    return "\n".join(f"{name:>8}: {text}" for name, text in rows.items())


def describe_change(folder: RunFolder, metrics: Line) -> str:
    """The evaluation in one line of metrics beside the starting model's, with a few examples."""
    before, after = (list(read_lines(folder.samples(step))) for step in (0, metrics["step"]))
    text = [f"{f'On {len(after)} held-out prompts':<38}{'before':>9}{'after':>9}{'change':>9}"]
    for key, old in metrics.items():
        name = key.removeprefix("eval/start/")
        if name != key and old is not None and (new := metrics[f"eval/{name}"]) is not None:
            change = (
                f"{new / old - 1:+.0%}" if name.startswith("completion_") and old else f"{new - old:+.2f}"
            )
            text.append(f"  {name:<36}{old:>9.2f}{new:>9.2f}{change:>9}")
    for key, rate in metrics.items():
        if key.startswith("eval/") and key.endswith("win_rate") and rate is not None:
            interval = f"95% interval {metrics[f'{key}_low']:.0%} to {metrics[f'{key}_high']:.0%}"
            text.append(f"  {key.removeprefix('eval/'):<45}{rate:>9.0%}   {interval}")
    for old, new in list(zip(before, after, strict=True))[:NUM_EXAMPLES]:
        text.append("")
        for label, value in (("prompt", old["prompt"]), ("before", old["text"]), ("after", new["text"])):
            printable = "".join(character if character.isprintable() else " " for character in value)
            text.append(f"{label:>8}: {textwrap.shorten(printable, 300)}")
    return "\n".join(text)
