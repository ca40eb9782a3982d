"""Prints the table of estimated memory in docs/gpus.md."""

import torch
from transformers import AutoConfig

from benchmarks.workloads import SHAPES, Shape
from torchtune_judges.config import Config, SamplingConfig
from torchtune_judges.errors import InputError
from torchtune_judges.models import Architecture
from torchtune_judges.processes import World
from torchtune_judges.training.memory import GIB, plan_memory

GPUS = (1, 2, 8, 32, 64)
# Each model's shape, and whether its embeddings are tied.
MODELS = {
    "Qwen2.5 0.5B": (SHAPES["qwen2.5-0.5b"], True),
    "Qwen2.5 1.5B": (SHAPES["qwen2.5-1.5b"], True),
    "Llama 3.2 3B": (SHAPES["llama3.2-3b"], True),
    "Llama 3.1 8B": (Shape("llama", 128256, 32, 4096, 14336, 32, 8), False),
    "Qwen2.5 14B": (Shape("qwen2", 152064, 48, 5120, 13824, 40, 8), False),
    "Mistral Small 24B": (Shape("mistral", 131072, 40, 5120, 32768, 40, 8), False),
    "Qwen2.5 32B": (Shape("qwen2", 152064, 64, 5120, 27648, 40, 8), False),
}


def cell(shape: Shape, tied: bool, gpus: int) -> str:
    arch = Architecture.from_config(AutoConfig.for_model(**vars(shape), tie_word_embeddings=tied))
    keys = {
        "batch_size": 8,
        "sampling": SamplingConfig(max_new_tokens=512),
        "enable_activation_checkpointing": True,
    }
    cfg = Config(output_dir="", dataset={}, judge={}, optimizer={"_component_": "torch.optim.AdamW"}, **keys)
    world = World(0, gpus, torch.device("cuda"), torch.bfloat16)
    try:
        return f"{plan_memory(arch, cfg, world, 512, capacity=79.6 * GIB).peak_bytes / GIB:.0f}"
    except InputError:
        return "-"


def table() -> str:
    rows = [["GPUs", *map(str, GPUS)], ["---"] * (len(GPUS) + 1)]
    rows += [[name, *(cell(*model, gpus) for gpus in GPUS)] for name, model in MODELS.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
