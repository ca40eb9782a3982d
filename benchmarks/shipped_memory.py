"""Plans each shipped GPU config for 24, 40 and 80 GB, and replays three steps of it in torch's allocator.

    python -m benchmarks.shipped_memory [CONFIG ...]

The second step's completions all have the full length. It exits with status 1 if a run that the plan accepts
runs out of memory.
"""

import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from omegaconf import OmegaConf

from benchmarks.allocator import replay
from benchmarks.imagined import ImaginedRun
from benchmarks.workloads import SHAPES
from torchtune_judges.config import Config, parse_config
from torchtune_judges.errors import InputError
from torchtune_judges.models import ModelShape
from torchtune_judges.models.hf import HFArchitecture, probe_model
from torchtune_judges.training.memory import GIB

CONFIGS = Path(__file__).parent.parent / "configs"
CARDS = {24: 23.6, 40: 39.4, 80: 79.2}  # the GiB that torch reports
CONTEXT_GIB = 0.6  # of CUDA and NCCL, which the allocator never gets
HF_SHAPES = ("gemma3-4b", "qwen3.5-4b")


@dataclass(frozen=True)
class Job:
    """As a config's header launches it."""

    shape: str
    processes: int
    judge_gib: float = 0


JOBS = {
    "gemma3_4b_length": Job("gemma3-4b", 4),
    "llama3_1_8b_length": Job("llama3.1-8b", 8),
    "llama3_1_8b_length_lora": Job("llama3.1-8b", 1),
    "llama3_1_8b_length_lora lora.quantize_base=true": Job("llama3.1-8b", 1),
    "llama3_1_8b_reward_model": Job("llama3.1-8b", 8, judge_gib=9.2),
    "llama3_2_1b_length": Job("llama3.2-1b", 2),
    "llama3_3_70b_length": Job("llama3.3-70b", 32),
    "qwen2_5_1_5b_gsm8k": Job("qwen2.5-1.5b", 2),
    "qwen2_5_1_5b_length": Job("qwen2.5-1.5b", 2),
    "qwen2_5_32b_length": Job("qwen2.5-32b", 16),
    "qwen3_1_7b_reasoning": Job("qwen3-1.7b", 2),
    "qwen3_5_4b_length": Job("qwen3.5-4b", 4),
}


@cache
def architecture(shape: str) -> ModelShape:
    if shape not in HF_SHAPES:
        return SHAPES[shape].arch
    arch = HFArchitecture.from_config(SHAPES[shape].config, {}, trust_remote_code=False)
    return probe_model(arch, torch.device("cpu"), torch.bfloat16)


def imagine(name: str, gigabytes: int, *overrides: str) -> ImaginedRun:
    (file, *own), job = name.split(), JOBS[name]
    raw = OmegaConf.merge(
        OmegaConf.load(CONFIGS / f"{file}.yaml"), OmegaConf.from_dotlist([*own, *overrides])
    )
    cfg, arch = parse_config(raw, Config), architecture(job.shape)
    prompt_tokens = raw.dataset.max_prompt_tokens
    return ImaginedRun(cfg, arch, job.processes, CARDS[gigabytes], prompt_tokens, judge_gib=job.judge_gib)


def outcome(run: ImaginedRun) -> str:
    try:
        plan = run.plan()
    except InputError:
        return "refused"
    trace = run.trace(uneven_steps=[True, False, True])
    try:
        reserved = replay(trace.events, (run.gib - CONTEXT_GIB) * GIB)
    except MemoryError as error:
        return str(error)
    return (
        f"survives: {plan.peak_bytes / GIB:.1f} GiB planned, {trace.peak_bytes / GIB:.1f} allocated, "
        f"{reserved / GIB:.1f} reserved; the cache is {'kept' if plan.keep_cache else 'released'}"
    )


if __name__ == "__main__":
    outcomes = []
    for name in sys.argv[1:] or JOBS:
        for gigabytes in CARDS:
            outcomes.append(outcome(imagine(name, gigabytes)))
            print(f"{name}, {JOBS[name].processes} x {gigabytes} GB: {outcomes[-1]}", flush=True)
    sys.exit(any(one.startswith("out of memory") for one in outcomes))
