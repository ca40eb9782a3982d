"""The work that every trainer is timed on."""

from dataclasses import replace

from torchtune_judges.cli.selfcheck.workloads import SHAPES, Shape, Workload, write_model, write_prompts

__all__ = [
    "BETA",
    "LEARNING_RATE",
    "SHAPES",
    "WORKLOADS",
    "Shape",
    "Workload",
    "write_model",
    "write_prompts",
]

WORKLOADS = {
    "tiny": Workload("tiny", 2, 16, 8),
    "cpu": Workload("smollm2-135m", 8, 128, 48),
    "granite": Workload("granite-4.0-350m", 8, 128, 48),
    "0.5b": Workload("qwen2.5-0.5b", 16, 256, 256),
    "1.5b": Workload("qwen2.5-1.5b", 16, 256, 256),
    "1.5b-long": Workload("qwen2.5-1.5b", 64, 512, 1024),
    "3b": Workload("llama3.2-3b", 8, 256, 256),
}
WORKLOADS |= {f"{name}-uneven": replace(work, uneven=True) for name, work in WORKLOADS.items()}
LEARNING_RATE, BETA = 1e-6, 0.1
