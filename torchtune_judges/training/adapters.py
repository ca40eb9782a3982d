"""Builds the policy and the reference of a LoRA run on one frozen model, and exports them.

Each process holds that model whole, as its sampler needs a whole one anyway. Only the adapters are sharded.
"""

from pathlib import Path

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchtune.training import set_activation_checkpointing

from torchtune_judges.config.schema import LoraConfig, MachineKeys
from torchtune_judges.files import discard, publishing
from torchtune_judges.kernels import Kernels
from torchtune_judges.models import Decoder, ModelSource
from torchtune_judges.models.adapter_folder import write_adapter_config, write_adapter_weights
from torchtune_judges.models.decoder import Layer
from torchtune_judges.models.frozen import FrozenDecoder, check_quantizable
from torchtune_judges.models.lora import AdaptedDecoder, fresh_adapters, merged_weights
from torchtune_judges.models.weights import load_weights, to_hf, whole_weights
from torchtune_judges.processes import World
from torchtune_judges.training.rounding import scatter_within_bf16


def check_lora(source: ModelSource, lora: LoraConfig | None) -> None:
    if source.adapter is not None:
        source.adapter.check_continued_by(lora)
    if lora is not None and lora.quantize_base:
        check_quantizable(source.arch)


def load_base(
    source: ModelSource, lora: LoraConfig, cfg: MachineKeys, world: World, kernels: Kernels
) -> Decoder:
    base = FrozenDecoder(
        source.arch, source.weights(), world.device, world.dtype, kernels, lora.quantize_base
    )
    if cfg.compile:
        base.compile_layers()
    return base


def adapt(
    base: Decoder, source: ModelSource, lora: LoraConfig, cfg: MachineKeys, world: World, learns: bool
) -> AdaptedDecoder:
    """With fp32 adapters that compute in `world.dtype`: the source's, or fresh ones."""
    model = AdaptedDecoder(base, lora).requires_grad_(learns)
    weights = {**fresh_adapters(model, cfg.seed), **(source.adapter.weights() if source.adapter else {})}
    if learns and cfg.enable_activation_checkpointing:
        set_activation_checkpointing(model, {Layer})
    if world.size > 1 or world.dtype != torch.float32:
        shard_adapters(model, world, learns)
    model.to_empty(device=world.device)
    load_weights(model, weights)
    if world.dtype != torch.float32:
        scatter_within_bf16(model, cfg.seed)
    return model


def shard_adapters(model: AdaptedDecoder, world: World, learns: bool) -> None:
    """They are small, so one collective gathers them all."""
    precision = MixedPrecisionPolicy(world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    fully_shard(model, mesh=world.mesh, mp_policy=precision, reshard_after_forward=not learns)


def export_adapted(policy: AdaptedDecoder, source: ModelSource, final: Path, world: World) -> None:
    """Writes `adapter/` beside `final`, and that too if the config asks for a merged model.

    The merged model is in fp32 by default, since most of an update would round away in bf16.
    """
    adapters = dict(whole_weights(policy, world.dtype))
    if not world.is_main:
        return
    with publishing(final.with_name("adapter")) as draft:
        write_adapter_config(draft, policy.lora, *source.origin)
        write_adapter_weights(draft, adapters, source.arch)
    if not policy.lora.merge:
        discard(final)  # an earlier part of this run may have written one
        return
    weights: dict[str, torch.Tensor] = {}
    for name, weight in merged_weights(policy, adapters):
        weights |= to_hf(name, weight.to(source.export_dtype or torch.float32), source.arch)
    source.save(weights, final)
