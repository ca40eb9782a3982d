"""The least time that a step could take here: memory traffic for decoding, plus matrix products."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchtune_judges.models.linear import linear
from torchtune_judges.selfcheck.workloads import SHAPES, Workload


@dataclass(frozen=True)
class Floor:
    bytes_per_second: float
    flops_per_second: float
    seconds: float

    @property
    def rates(self) -> str:
        return f"{self.bytes_per_second / 1e9:,.1f} GB/s, {self.flops_per_second / 1e9:,.0f} GFLOP/s"


def _best_seconds(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work().flatten()[0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def measure_floor(work: Workload, device: str, dtype: torch.dtype) -> Floor:
    """For uneven work, it takes the expected lengths, and that some completion runs to the cap."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    rate = 2 * size**3 / _best_seconds(lambda: linear(matrix, matrix))
    # Far larger than any cache. In fp32, or a CPU would be bound by converting it.
    block = torch.ones(2**28 if device == "cuda" else 2**27, device=device, dtype=torch.float32)
    bandwidth = block.nbytes / _best_seconds(block.sum)

    shape = SHAPES[work.shape]
    dim, layers = shape.hidden_size, shape.num_hidden_layers
    kv_dim = 2 * shape.num_key_value_heads * dim // shape.num_attention_heads
    body = layers * dim * (2 * dim + kv_dim + 3 * shape.intermediate_size)
    head = shape.vocab_size * dim
    # A completion decodes at a position only if it has not stopped before.
    survival = [(1 - (work.stop_chance or 0)) ** position for position in range(work.new_tokens)]
    mean_prompt = (work.shortest_prompt + work.prompt_tokens) / 2
    prompt_tokens, new_tokens = work.prompts * mean_prompt, 2 * work.prompts * sum(survival)

    entries_read = 2 * work.prompts * sum(chance * (mean_prompt + i) for i, chance in enumerate(survival))
    traffic = (work.new_tokens * (body + head) + entries_read * layers * kv_dim) * dtype.itemsize
    # One prefill, then four forward passes' worth with each prompt run once: reference, policy, and backward.
    flops = 2 * body * prompt_tokens + 4 * 2 * (body * (prompt_tokens + new_tokens) + head * new_tokens)
    return Floor(bandwidth, rate, traffic / bandwidth + flops / rate)
