"""Prints the table of estimated memory in docs/scaling.md."""

import torch

from benchmarks.workloads import SHAPES, Shape
from torchtune_judges.config import Config, SamplingConfig
from torchtune_judges.config.blocks import ServerConfig
from torchtune_judges.errors import InputError
from torchtune_judges.processes import World
from torchtune_judges.training.memory import GIB, plan_memory

GPUS = (1, 2, 8, 16, 32, 64)
MODELS = {
    "Qwen2.5 0.5B": "qwen2.5-0.5b",
    "Qwen2.5 1.5B": "qwen2.5-1.5b",
    "Llama 3.2 3B": "llama3.2-3b",
    "Llama 3.1 8B": "llama3.1-8b",
    "Qwen2.5 14B": "qwen2.5-14b",
    "Mistral Small 24B": "mistral-small-24b",
    "Qwen2.5 32B": "qwen2.5-32b",
    "Llama 3.3 70B": "llama3.3-70b",
}


def cell(shape: Shape, gpus: int, server: ServerConfig | None) -> str:
    keys = {
        "batch_size": 8,
        "sampling": SamplingConfig(max_new_tokens=512, server=server),
        "enable_activation_checkpointing": True,
    }
    cfg = Config(output_dir="", dataset={}, judge={}, optimizer={"_component_": "torch.optim.AdamW"}, **keys)
    world = World(0, gpus, torch.device("cuda"), torch.bfloat16)
    try:
        return f"{plan_memory(shape.arch, cfg, world, 512, capacity=79.6 * GIB).peak_bytes / GIB:.0f}"
    except InputError:
        return "-"


def table() -> str:
    """Each cell has the built-in sampler's figure, then that with servers."""
    servers = (None, ServerConfig(urls=["http://server"]))
    rows = [["GPUs", *map(str, GPUS)], ["---"] * (len(GPUS) + 1)]
    for name, shape in MODELS.items():
        rows.append([name, *(" / ".join(cell(SHAPES[shape], gpus, one) for one in servers) for gpus in GPUS)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
