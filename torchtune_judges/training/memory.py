"""Estimates a process's memory before any weights load, and sizes the micro-batch and the KV cache to fit."""

import os
from dataclasses import dataclass

import psutil
import torch

from torchtune_judges.config import Config
from torchtune_judges.errors import InputError
from torchtune_judges.models import Architecture
from torchtune_judges.models.logprobs import CHUNK_ELEMENTS
from torchtune_judges.processes import World
from torchtune_judges.sampling.pace import Pace
from torchtune_judges.training.optimizers import state_bytes

GIB = 2**30
USABLE = 0.92  # the rest is for the CUDA context, NCCL's buffers and fragmentation
# Past these sizes a device gets no faster.
MAX_MICRO_BATCH_TOKENS = {"cuda": 16384, "cpu": 1024}
MAX_SAMPLER_ROWS = {"cuda": 256, "cpu": 64}


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    sampler_rows: int
    keep_cache: bool  # through training, which also keeps the CUDA graphs
    peak_bytes: float


@dataclass(frozen=True)
class Costs:
    """Bytes on one process."""

    resident: float  # policy, optimizer state, reference and the sampler's copy
    backward: float  # gradients, gathered weights and a chunk of logits
    per_token: float  # activations
    per_cache_entry: float

    @classmethod
    def estimate(cls, arch: Architecture, cfg: Config, world: World, has_reference: bool = True) -> "Costs":
        width = world.dtype.itemsize
        q_dim, kv_dim = arch.num_heads * arch.head_dim, 2 * arch.num_kv_heads * arch.head_dim
        layer = arch.dim * (2 * q_dim + kv_dim + 3 * arch.mlp_dim)
        embeddings = arch.vocab_size * arch.dim * (1 if arch.tied_embeddings else 2)
        parameters = arch.num_layers * layer + embeddings
        shard = parameters / world.shards

        gathered = embeddings + 2 * layer
        whole_gradients = (embeddings + layer) * (width + 4)
        logits = 16 * CHUNK_ELEMENTS[world.device.type]
        # Saved per layer: both norms' inputs and outputs, attention's rows, and four tensors of the MLP.
        saved = width * (6 * arch.dim + 4 * q_dim + 2 * kv_dim + 4 * arch.mlp_dim)
        kept = width * arch.dim if cfg.enable_activation_checkpointing else saved
        reference = has_reference * (width if cfg.reference.sync_every_n_steps is None else 4)
        lagging = width * (cfg.sampling.sync_every_n_steps != 1)
        return cls(
            resident=shard * (4 + state_bytes(cfg.optimizer) + reference + lagging) + parameters * width,
            backward=4 * shard + width * gathered + whole_gradients + logits,
            per_token=arch.num_layers * kept + 2 * saved,
            per_cache_entry=arch.num_layers * kv_dim * width,
        )


def device_capacity(device: torch.device) -> float:
    """The whole memory, not the free part, so that a run's plan and its rounding repeat."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def plan_memory(
    arch: Architecture,
    cfg: Config,
    world: World,
    longest_prompt: int,
    has_reference: bool = True,
    capacity: float | None = None,
) -> MemoryPlan:
    """Fills in the sizes that the config leaves open, or refuses a run that cannot fit."""
    costs, sampling, kind = Costs.estimate(arch, cfg, world, has_reference), cfg.sampling, world.device.type
    capacity = capacity or device_capacity(world.device)
    free = USABLE * capacity - costs.resident

    pace = Pace.for_device(world.device)
    row_bytes = pace.span(longest_prompt + sampling.max_new_tokens) * costs.per_cache_entry
    rows = sampling.max_batch_size or min(MAX_SAMPLER_ROWS[kind], int(0.8 * free / row_bytes))
    rows = max(rows, sampling.num_samples)
    step_rows = cfg.batch_size * cfg.gradient_accumulation_steps * sampling.num_samples
    cache = min(rows, pace.rows(max(step_rows, -(-cfg.eval.num_prompts // world.size)))) * row_bytes

    pair_tokens = longest_prompt + 2 * sampling.max_new_tokens
    wanted = min(cfg.micro_batch_tokens or MAX_MICRO_BATCH_TOKENS[kind], cfg.batch_size * pair_tokens)
    # Capturing the graphs anew in each step costs more than a somewhat smaller micro-batch does.
    least = max(pair_tokens, wanted if cfg.micro_batch_tokens else wanted // 4)
    keep_cache = kind == "cuda" and cache + costs.backward + least * costs.per_token <= free
    room = int((free - costs.backward - keep_cache * cache) / costs.per_token)
    tokens = cfg.micro_batch_tokens or max(1, min(MAX_MICRO_BATCH_TOKENS[kind], room))

    training = costs.backward + max(pair_tokens, min(tokens, wanted)) * costs.per_token
    peak = costs.resident + (cache + training if keep_cache else max(cache, training))
    if cfg.check_memory and peak > USABLE * capacity:
        raise InputError(
            f"This run needs about {peak / GIB:.1f} GiB a process, of {USABLE * capacity / GIB:.1f} usable: "
            f"{costs.resident / GIB:.1f} for weights and optimizer state, then {training / GIB:.1f} to train "
            f"or {cache / GIB:.1f} for the KV cache. What would help: {', '.join(_remedies(cfg, world))}. "
            "To try all the same, set check_memory=false."
        )
    return MemoryPlan(tokens, rows, keep_cache, peak)


def _remedies(cfg: Config, world: World) -> list[str]:
    remedies = {
        "more GPUs (--nproc_per_node)": True,
        "enable_activation_checkpointing=true": not cfg.enable_activation_checkpointing,
        "hybrid_sharding=false": world.replicas > 1,
        "dtype=bf16": world.dtype == torch.float32,
        "optimizer=torchao.optim.AdamW8bit": state_bytes(cfg.optimizer) > 2,
        "micro_batch_tokens=null": cfg.micro_batch_tokens is not None,
        "sampling.max_batch_size=null": cfg.sampling.max_batch_size is not None,
        "a lower sampling.max_new_tokens or dataset.max_prompt_tokens": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
