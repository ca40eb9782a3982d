"""Estimates a rank's memory before any weights load, and sizes the micro-batch and the KV cache to fit."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.schema import DataKeys, MachineKeys, RunConfig
from torchtune_judges.data.stored_splits import ExampleSizes
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import Kernels
from torchtune_judges.models import ModelShape
from torchtune_judges.processes import World
from torchtune_judges.sampling.local.sampler import CacheLimits
from torchtune_judges.sampling.local.scheduler import SchedulerConfig
from torchtune_judges.training.costs import NF4_BYTES, MemoryCosts, judge_bytes
from torchtune_judges.training.optimizers import state_bytes

GIB = 2**30
USABLE = 0.92  # the rest is for the CUDA context, NCCL's buffers and fragmentation
# Past these sizes a device gets no faster.
MAX_MICRO_BATCH_TOKENS = {"cuda": 16384, "cpu": 1024}
MAX_LORA_TOKENS = {"cuda": 16384, "cpu": 512}  # with LoRA, a micro-batch has no full gradient to accumulate
MAX_SAMPLER_ROWS = {"cuda": 256, "cpu": 64}
ALL_PROMPTS = 2**20  # stands in for a validation file's size: enough to fill every slot
SLOT_BYTES = 48  # for each new token: its id, log-prob and noise, and the copies that check a CUDA graph


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    sampler_rows: int
    keep_cache: bool  # keep the KV cache during training, which also keeps the CUDA graphs
    peak_bytes: float
    padding_cost: float = 0.0  # see `split_examples`
    cache_tokens: int | None = None  # the KV cache's capacity, over all rows

    @property
    def cache_limits(self) -> CacheLimits:
        return CacheLimits(self.sampler_rows, self.cache_tokens, self.keep_cache)


def allowed_fraction(device: torch.device) -> float:
    """Returns the share of a GPU that torch may allocate. Without a limit, cudaMallocAsync says over 1."""
    return min(1.0, torch.cuda.get_per_process_memory_fraction(device))


def device_capacity(device: torch.device) -> float:
    """Returns all that a rank may use, not the free part, so that its plan and rounding are reproducible."""
    if device.type == "cuda":
        return allowed_fraction(device) * torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def plan_memory(
    arch: ModelShape,
    cfg: RunConfig,
    world: World,
    longest_prompt: int,
    has_reference: bool = True,
    capacity: float | None = None,
    kernels: Kernels | None = None,
    judges: Sequence[Any] = (),
    stored: ExampleSizes | None = None,
    teacher: ModelShape | None = None,
) -> MemoryPlan:
    """Fills in the sizes that the config leaves open, or refuses a run that cannot fit.

    `stored` describes the run's stored examples, if it has any. `teacher` is a further frozen model.
    """
    sampling, kind = cfg.sampling, world.device.type
    fewest_new_tokens = min(one.max_new_tokens for one in sampling.by_part)
    added = min(cfg.most_added_tokens, max(0, arch.max_length - longest_prompt - fewest_new_tokens))
    row_length = longest_prompt + sampling.most_new_tokens + added
    pair_tokens = 2 * row_length - (0 if cfg.has_factories else longest_prompt)
    prompt_share = longest_prompt / pair_tokens
    # A prompt's pairs go into one micro-batch.
    pair_tokens *= math.ceil(min(sampling.num_samples, 2 * sampling.pairs_per_prompt) / 2)
    if stored is not None and isinstance(cfg, OnlineConfig):
        pair_tokens, row_length = max(pair_tokens, stored.num_tokens), max(row_length, stored.longest)
    elif stored is not None:
        pair_tokens, row_length, prompt_share = stored.num_tokens, stored.longest, 0.5
    costs = MemoryCosts.estimate(arch, cfg, world, has_reference, kernels, prompt_share, row_length)
    if teacher is not None:  # it is sharded, and gathers its embeddings and two layers at a time
        gathered = (teacher.embedding_parameters + 2 * teacher.layer_parameters) * (world.size > 1)
        size = world.dtype.itemsize * (teacher.num_parameters / world.shards + gathered)
        costs = replace(costs, resident=costs.resident + size)
    capacity = capacity or device_capacity(world.device)
    judging = judge_bytes(judges, world.device, row_length)
    free = USABLE * capacity - costs.resident - judging

    sampler = _plan_sampler(cfg, world, costs, longest_prompt, added, free)

    most_tokens = (MAX_LORA_TOKENS if cfg.lora else MAX_MICRO_BATCH_TOKENS)[kind]
    if kind == "cpu" and world.dtype == torch.bfloat16:  # where each micro-batch casts all trainable weights
        most_tokens *= 2
    wanted = min(cfg.micro_batch_tokens or most_tokens, cfg.batch_size * pair_tokens)
    # Capturing the graphs again in each step costs more than a somewhat smaller micro-batch does.
    least = max(pair_tokens, wanted if cfg.micro_batch_tokens else wanted // 4)
    keep_cache = kind == "cuda" and sampler.held + costs.training(least) <= free
    kept_cache = sampler.held if keep_cache else 0
    room = costs.tokens_within(free - kept_cache)
    tokens = cfg.micro_batch_tokens or max(1, min(most_tokens, room))

    training = costs.training(max(pair_tokens, min(tokens, wanted)))
    peak = costs.resident + judging + max(sampler.peak, kept_cache + training)
    if cfg.check_memory and peak > USABLE * capacity:
        for_judges = f"{judging / GIB:.1f} for the judges' models, " if judging else ""
        remedies = _remedies(cfg, world) + (["a judge on a server or another device"] if judging else [])
        raise InputError(
            f"This run needs about {peak / GIB:.1f} GiB a process, of {USABLE * capacity / GIB:.1f} usable: "
            f"{costs.resident / GIB:.1f} for weights and optimizer state, {for_judges}then "
            f"{training / GIB:.1f} to train or {sampler.peak / GIB:.1f} to sample. "
            f"What would help: {', '.join(remedies)}. "
            "To try all the same, set check_memory=false."
        )
    return MemoryPlan(tokens, sampler.rows, keep_cache, peak, costs.padding_cost, sampler.cache_tokens)


@dataclass(frozen=True)
class _SamplerPlan:
    rows: int
    cache_tokens: int
    held: float  # bytes of the cache, the slots and the CUDA graphs' memory pool
    peak: float


def _plan_sampler(
    cfg: DataKeys, world: World, costs: MemoryCosts, longest_prompt: int, added: int, free: float
) -> _SamplerPlan:
    """Plans as many rows as a step or an evaluation needs, and as much cache as they fill or as fits."""
    if not cfg.samples_in_process:
        return _SamplerPlan(0, 0, 0, 0)
    sampling, evaluations = cfg.sampling, cfg.eval_samplings.values()
    scheduling = SchedulerConfig.for_device(world.device)
    step_prompts = cfg.batch_size * cfg.gradient_accumulation_steps
    sizes = [cfg.eval.num_prompts, *(suite.num_prompts for suite in cfg.eval.suites.values())]
    eval_prompts = math.ceil(max(ALL_PROMPTS if size is None else size for size in sizes) / world.size)
    eval_samples = max(one.num_samples for one in evaluations)
    new_tokens = max(one.most_new_tokens for one in (sampling, *evaluations))
    length = scheduling.span(longest_prompt + new_tokens + added)
    length += -length % scheduling.block_tokens

    graphs = int(world.device.type == "cuda" and sampling.cuda_graphs)
    per_row = costs.per_slot + SLOT_BYTES * new_tokens
    per_entry = costs.per_cache_entry * (1 + (1 + graphs) * costs.gathered_share)
    # A paged row takes only the cache that it uses, so a slot's other costs may have half of the memory.
    per_slot = per_row + (1 + graphs) * costs.per_decoded_row
    per_slot += per_slot if costs.is_paged else length * per_entry
    largest_prefill = (
        max(scheduling.prefill_tokens, length) * costs.per_prefill_token + costs.dequantize_bytes
    )
    room = 0.9 * (free - largest_prefill - graphs * costs.dequantize_bytes)
    most_rows = sampling.max_batch_size or min(MAX_SAMPLER_ROWS[world.device.type], int(room / per_slot))
    most_rows = max(most_rows, sampling.num_samples, eval_samples)
    wanted = max(step_prompts * sampling.num_samples, eval_prompts * eval_samples)
    rows = min(most_rows, scheduling.rows(wanted))

    tokens = most_rows * length  # for a fork that samples more than a step's prompts
    if costs.is_paged and per_entry:
        beside = rows * (per_row + (1 + graphs) * costs.per_decoded_row)
        tokens = max(length, min(tokens, sampling.cache_tokens or int((room - beside) / per_entry)))
    in_use = min(tokens, rows * length)
    cache = in_use * costs.per_cache_entry
    decode = rows * costs.per_decoded_row + costs.dequantize_bytes + cache * costs.gathered_share
    prefill = largest_prefill
    if in_use == rows * length and not added:  # no row is ever computed again, so only prompts are prefilled
        prompts = min(scheduling.prefill_tokens, max(step_prompts, eval_prompts) * longest_prompt)
        prefill = max(prompts, longest_prompt) * costs.per_prefill_token + costs.dequantize_bytes
    held = cache + rows * per_row + graphs * decode
    return _SamplerPlan(most_rows, tokens, held, held + max(prefill, decode))


def cache_tokens_without_training(arch: ModelShape, cfg: MachineKeys, world: World) -> int | None:
    """Returns how many cache tokens fill half of the memory that a lone sampler's weights leave."""
    width = world.dtype.itemsize
    per_entry = arch.cache_entry_bytes(width)
    per_weight = NF4_BYTES if cfg.lora and cfg.lora.quantize_base else width
    room = (USABLE * device_capacity(world.device) - per_weight * arch.num_parameters) / 2
    return max(1, int(room / per_entry)) if per_entry else None


def _remedies(cfg: RunConfig, world: World) -> list[str]:
    is_online = isinstance(cfg, OnlineConfig)
    remedies = {
        "more GPUs (--nproc_per_node)": True,
        "sampling.server": is_online and cfg.lora is None and cfg.sampling.server is None,
        "lora.rank=16": cfg.lora is None,
        "lora.quantize_base=true": cfg.lora is not None and not cfg.lora.quantize_base,
        "enable_activation_checkpointing=true": not cfg.enable_activation_checkpointing,
        "hybrid_sharding=false": world.replicas > 1,
        "dtype=bf16": world.dtype == torch.float32,
        "optimizer=torchao.optim.AdamW8bit": state_bytes(cfg.optimizer) > 2,
        "micro_batch_tokens=null": cfg.micro_batch_tokens is not None,
        "sampling.max_batch_size=null": cfg.sampling.max_batch_size is not None,
        "sampling.cache_tokens=null": cfg.sampling.cache_tokens is not None,
        "a lower environment.max_added_tokens": is_online and bool(cfg.environments),
        "a lower sampling.max_new_tokens or dataset.max_prompt_tokens": is_online,
        "a lower dataset.max_tokens": not is_online,
        "a lower replay.dataset.max_tokens": getattr(cfg, "replay", None) is not None,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
