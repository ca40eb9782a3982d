"""Plans each shipped GPU config for the GPUs that it names, and replays three steps in torch's allocator.

    python -m benchmarks.shipped_memory [CONFIG ...]

The second step's completions all have the full length. It exits with status 1 if a run is refused or runs out
of memory.
"""

import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from omegaconf import OmegaConf

from benchmarks.allocator import replay
from benchmarks.imagined import ImaginedRun
from benchmarks.workloads import SHAPES
from torchtune_judges.config import Config, OfflineConfig, RewardModelConfig, parse_config
from torchtune_judges.data.stored_splits import ExampleSizes
from torchtune_judges.errors import InputError
from torchtune_judges.models import ModelShape
from torchtune_judges.models.hf import HFArchitecture, probe_model
from torchtune_judges.training.memory import GIB

CONFIGS = Path(__file__).parent.parent / "configs"
CARDS = {24: 23.6, 40: 39.4, 80: 79.2}  # the GiB that torch reports
CONTEXT_GIB = 0.6  # of CUDA and NCCL, which the allocator never gets
HF_SHAPES = ("gemma3-4b", "qwen3.5-4b")


# The shape of each model that a GPU config names
MODELS = {
    "google/gemma-3-4b-it": "gemma3-4b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama3.1-8b",
    "meta-llama/Llama-3.2-1B-Instruct": "llama3.2-1b",
    "meta-llama/Llama-3.3-70B-Instruct": "llama3.3-70b",
    "Qwen/Qwen2.5-1.5B-Instruct": "qwen2.5-1.5b",
    "Qwen/Qwen2.5-32B-Instruct": "qwen2.5-32b",
    "Qwen/Qwen3-1.7B": "qwen3-1.7b",
    "Qwen/Qwen3.5-4B": "qwen3.5-4b",
    "Skywork/Skywork-Reward-V2-Qwen3-1.7B": "qwen3-1.7b",
    "Skywork/Skywork-Reward-V2-Llama-3.2-3B": "llama3.2-3b",
}
SCHEMAS = {"offline": OfflineConfig, "reward_model": RewardModelConfig}
GPU_CONFIGS = sorted(
    path.stem for path in CONFIGS.glob("*.yaml") if not path.stem.startswith(("smollm2", "granite"))
)


@dataclass(frozen=True)
class Job:
    """What a config's header says about its launch."""

    processes: int
    gigabytes: int
    recipe: str

    @classmethod
    def of(cls, name: str) -> "Job":
        text = (CONFIGS / f"{name.split()[0]}.yaml").read_text()
        count, gigabytes = re.findall(r"(one|\d+) GPUs? of (\d+) GB", text.splitlines()[0])[0]
        recipe = re.search(r"recipes/(\w+)", text)
        return cls(1 if count == "one" else int(count), int(gigabytes), recipe[1] if recipe else "")


@dataclass(frozen=True)
class ImaginedRewardModel:
    """Takes the memory that `get_model_reward` plans for a model of this shape."""

    shape: str

    def memory_bytes(self, device: torch.device, row_tokens: int) -> float:
        shape = SHAPES[self.shape]
        per_token = 4 * shape.config.intermediate_size + 12 * shape.config.hidden_size
        return 2 * (shape.arch.num_parameters + 16 * row_tokens * per_token)


@cache
def architecture(shape: str) -> ModelShape:
    if shape not in HF_SHAPES:
        return SHAPES[shape].arch
    arch = HFArchitecture.from_config(SHAPES[shape].config, {}, trust_remote_code=False)
    return probe_model(arch, torch.device("cpu"), torch.bfloat16)


def imagine(name: str, gigabytes: int) -> ImaginedRun:
    """`name` is a config's, with any overrides after it."""
    (file, *overrides), job = name.split(), Job.of(name)
    raw = OmegaConf.merge(OmegaConf.load(CONFIGS / f"{file}.yaml"), OmegaConf.from_dotlist(overrides))
    cfg, arch = parse_config(raw, SCHEMAS.get(job.recipe, Config)), architecture(MODELS[raw.pretrained])
    if job.recipe in SCHEMAS:  # a reward model is planned with the output layer that it lacks
        longest = raw.dataset.max_tokens
        sizes = ExampleSizes(longest * (2 if "pair" in raw.dataset._component_ else 1), longest)
        return ImaginedRun(cfg, arch, job.processes, CARDS[gigabytes], 0, stored=sizes)
    shapes = [shape for model, shape in MODELS.items() if f"model: {model}" in OmegaConf.to_yaml(raw)]
    return ImaginedRun(
        cfg,
        arch,
        job.processes,
        CARDS[gigabytes],
        raw.dataset.max_prompt_tokens,
        judge_gib=sum(2 * SHAPES[shape].arch.num_parameters for shape in shapes) / GIB,
        judges=list(map(ImaginedRewardModel, shapes)),
    )


def outcome(run: ImaginedRun) -> str:
    try:
        plan = run.plan()
    except InputError:
        return "refused"
    if run.stored is not None:
        return f"not replayed: {plan.peak_bytes / GIB:.1f} GiB planned"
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
    for name in sys.argv[1:] or GPU_CONFIGS:
        job = Job.of(name)
        outcomes.append(outcome(imagine(name, job.gigabytes)))
        print(f"{name}, {job.processes} x {job.gigabytes} GB: {outcomes[-1]}", flush=True)
    sys.exit(any(one.startswith(("refused", "out of memory")) for one in outcomes))
