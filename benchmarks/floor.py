"""The least time that a step could take here: memory traffic for decoding, plus matrix products."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.workloads import SHAPES, Workload
from torchtune_judges.models.linear import linear


@dataclass(frozen=True)
class Floor:
    bytes_per_second: float
    flops_per_second: float
    seconds: float


def _best_seconds(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work().flatten()[0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def measure_floor(work: Workload, device: str, dtype: torch.dtype) -> Floor:
    size = 16384 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    rate = 2 * size**3 / _best_seconds(lambda: linear(matrix, matrix))
    block = torch.ones(2**31 if device == "cuda" else 2**27, device=device, dtype=dtype)
    bandwidth = block.nbytes / _best_seconds(block.sum)

    shape = SHAPES[work.shape]
    dim, layers = shape.hidden_size, shape.num_hidden_layers
    kv_dim = 2 * shape.num_key_value_heads * dim // shape.num_attention_heads
    body = layers * dim * (2 * dim + kv_dim + 3 * shape.intermediate_size)
    head = shape.vocab_size * dim
    prompt_tokens, new_tokens = work.prompts * work.prompt_tokens, 2 * work.prompts * work.new_tokens

    mean_cache = 2 * work.prompts * (work.prompt_tokens + work.new_tokens / 2) * layers * kv_dim
    traffic = work.new_tokens * (body + head + mean_cache) * dtype.itemsize
    # One prefill, then four forward passes' worth with each prompt run once: reference, policy, and backward.
    flops = 2 * body * prompt_tokens + 4 * 2 * (body * (prompt_tokens + new_tokens) + head * new_tokens)
    return Floor(bandwidth, rate, traffic / bandwidth + flops / rate)
