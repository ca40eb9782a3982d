"""Synthetic workloads, on random weights of real shapes, and a roofline estimate of their step time."""

import json
import math
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase as LETTERS
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from torchtune_judges.models import Architecture
from torchtune_judges.models.linear import linear


@dataclass(frozen=True)
class Shape:
    model_type: str
    vocab_size: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool = True
    initializer_range: float = 0.02
    other_keys: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def config(self) -> Any:
        ids = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0}
        sizes = {key: value for key, value in vars(self).items() if key != "other_keys"}
        return AutoConfig.for_model(**sizes, **self.other_keys, **ids, max_position_embeddings=8192)

    @property
    def arch(self) -> Architecture:
        return Architecture.from_config(self.config)


GRANITE = {
    "layer_types": 28 * ["attention"],
    "position_embedding_type": "rope",
    "shared_intermediate_size": 2048,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "logits_scaling": 4.0,
}
SHAPES = {
    # With the usual small weights, attention is almost uniform, and a fault in it would not show.
    "tiny": Shape("llama", 512, 2, 64, 128, 4, 2, initializer_range=0.1),
    "small": Shape("llama", 8192, 4, 256, 768, 4, 2, initializer_range=0.05),
    "smollm2-135m": Shape("llama", 49152, 30, 576, 1536, 9, 3),
    "granite-4.0-350m": Shape("granitemoehybrid", 100352, 28, 1024, 2048, 16, 4, other_keys=GRANITE),
    "qwen2.5-0.5b": Shape("qwen2", 151936, 24, 896, 4864, 14, 2),
    "qwen2.5-1.5b": Shape("qwen2", 151936, 28, 1536, 8960, 12, 2),
    "llama3.2-1b": Shape("llama", 128256, 16, 2048, 8192, 32, 8),
    "qwen3-1.7b": Shape("qwen3", 151936, 28, 2048, 6144, 16, 8, other_keys={"head_dim": 128}),
    "gemma3-4b": Shape("gemma3_text", 262208, 34, 2560, 10240, 8, 4, other_keys={"sliding_window": 1024}),
    "qwen3.5-4b": Shape("qwen3_5_text", 248320, 32, 2560, 9216, 16, 4),
    "llama3.2-3b": Shape("llama", 128256, 28, 3072, 8192, 24, 8),
    "llama3.1-8b": Shape("llama", 128256, 32, 4096, 14336, 32, 8, False),
    "qwen2.5-14b": Shape("qwen2", 152064, 48, 5120, 13824, 40, 8, False),
    "mistral-small-24b": Shape("mistral", 131072, 40, 5120, 32768, 40, 8, False),
    "qwen2.5-32b": Shape("qwen2", 152064, 64, 5120, 27648, 40, 8, False),
    "llama3.3-70b": Shape("llama", 128256, 80, 8192, 28672, 64, 8, False),
}


@dataclass(frozen=True)
class Workload:
    shape: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    uneven: bool = False  # prompts and completions are then at most that long, and about half on average

    @property
    def shortest_prompt(self) -> int:
        return max(1, self.prompt_tokens // 8) if self.uneven else self.prompt_tokens

    @property
    def stop_chance(self) -> float | None:
        """Returns the stop probability per token. With None, a random model almost never stops early."""
        return 1.5 / self.new_tokens if self.uneven else None


def write_model(shape: Shape, folder: Path, stop_chance: float | None = None, device: str = "cpu") -> None:
    """Writes a random model and a tokenizer as a Hugging Face folder. A GPU `device` is faster."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(shape.config)
        if stop_chance is not None:
            _favour_stopping(model, stop_chance)
    model.bfloat16().save_pretrained(folder)
    # Each token is a space and a word. A byte-level BPE is the one kind that every family loads as is.
    vocabulary, merges = {"<eos>": 0}, []
    for token in ["Ġ", *LETTERS, *(f"Ġ{word}" for word in _words(shape.vocab_size - len(LETTERS) - 2))]:
        vocabulary[token] = len(vocabulary)
        merges += [(token[:-1], token[-1])] if len(token) > 1 else []
    bpe = Tokenizer(models.BPE(vocabulary, merges))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokens = dict.fromkeys(["eos_token", "pad_token", "unk_token"], "<eos>")
    PreTrainedTokenizerFast(tokenizer_object=bpe, **tokens).save_pretrained(folder)


@torch.no_grad()
def _favour_stopping(model: Any, chance: float) -> None:
    """Keeps the residual stream's first entry constant, and has the stop token's logit read that alone."""
    model.model.embed_tokens.weight[:, 0] = 1
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    hidden = model.model(torch.randint(1, model.config.vocab_size, (2, 128))).last_hidden_state[:, 32:]
    wanted = model.lm_head(hidden).logsumexp(dim=2).mean() + math.log(chance)
    model.lm_head.weight[0] = 0
    model.lm_head.weight[0, 0] = wanted / hidden[..., 0].mean()


def _words(count: int) -> list[str]:
    """Returns a, b, ..., z, aa, ab, ..., so that each word's prefixes come before it."""
    spellings = (product(LETTERS, repeat=length) for length in range(1, 6))
    return ["".join(letters) for letters in islice(chain.from_iterable(spellings), count)]


def write_prompts(work: Workload, rows: int, path: Path) -> None:
    """Writes prompts of random words. They share no prefix, which would favour only our trainer."""
    rng, words = random.Random(0), _words(SHAPES[work.shape].vocab_size - len(LETTERS) - 2)
    with path.open("w") as file:
        for _ in range(rows):
            length = rng.randint(work.shortest_prompt, work.prompt_tokens)
            prompt = "".join(f" {word}" for word in rng.choices(words, k=length))
            print(json.dumps({"prompt": prompt}), file=file)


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
    """Estimates a step's least time. Uneven work uses expected lengths, with one completion at the limit."""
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
