"""Builds the policy and the reference, sharded with FSDP2, and gathers the policy for export."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchtune.training import set_activation_checkpointing

from torchtune_judges.config.schema import MachineKeys
from torchtune_judges.kernels import Kernels
from torchtune_judges.models import Decoder, ModelSource
from torchtune_judges.models.decoder import Layer
from torchtune_judges.models.lora import AdaptedDecoder
from torchtune_judges.models.weights import load_weights, to_hf, whole_weights
from torchtune_judges.processes import World
from torchtune_judges.training.adapters import adapt, check_lora, export_adapted, load_base
from torchtune_judges.training.kernel_choice import choose_kernels
from torchtune_judges.training.rounding import scatter_within_bf16


def load_policy(
    source: ModelSource, cfg: MachineKeys, world: World, kernels: Kernels | None = None
) -> Decoder:
    """Weights in fp32, which compute in `world.dtype`. In bf16, most of a small update would round away."""
    kernels = kernels or choose_kernels(source.arch, cfg, world)
    check_lora(source, cfg.lora)
    if cfg.lora is not None:
        return adapt(
            load_base(source, cfg.lora, cfg, world, kernels), source, cfg.lora, cfg, world, learns=True
        )
    model = Decoder(source.arch, world.device, kernels)
    if cfg.enable_activation_checkpointing:
        set_activation_checkpointing(model, {Layer})
    return _shard_and_load(model, source, cfg, world)


def load_reference(
    source: ModelSource,
    cfg: MachineKeys,
    world: World,
    kernels: Kernels | None = None,
    policy: Decoder | None = None,
) -> Decoder:
    """Frozen weights in `world.dtype`, or in fp32 if they are to follow the policy in small steps.

    With LoRA it is the `policy`'s own base, under adapters only if it starts with some or is to follow.
    """
    kernels = kernels or choose_kernels(source.arch, cfg, world)
    moves = cfg.reference.sync_every_n_steps is not None
    if cfg.lora is not None:
        base = getattr(policy, "base", None) or load_base(source, cfg.lora, cfg, world, kernels)
        return adapt(base, source, cfg.lora, cfg, world, learns=False) if moves or source.adapter else base
    model = Decoder(source.arch, world.device, kernels).to(torch.float32 if moves else world.dtype)
    return _shard_and_load(model.requires_grad_(False), source, cfg, world)


def load_for_sampling(source: ModelSource, cfg: MachineKeys, world: World) -> Decoder:
    """A model to hand to a sampler. It may be an adapter, whose update must not be merged into bf16."""
    kernels = choose_kernels(source.arch, cfg, world)
    if source.adapter is not None:
        lora = replace(source.adapter.lora, quantize_base=cfg.lora is not None and cfg.lora.quantize_base)
        return adapt(load_base(source, lora, cfg, world, kernels), source, lora, cfg, world, learns=False)
    model = Decoder(source.arch, world.device, kernels).to(world.dtype).to_empty(device=world.device)
    load_weights(model, source.weights())
    return model


def _shard_and_load(model: Decoder, source: ModelSource, cfg: MachineKeys, world: World) -> Decoder:
    if cfg.compile:
        model.compile_layers()
    is_rounded = model.embedding.weight.dtype != world.dtype
    # With nothing to shard and nothing to cast, FSDP would only add copies.
    if world.size > 1 or is_rounded:
        shard(model, world)
    model.to_empty(device=world.device)
    load_weights(model, source.weights())
    if is_rounded:
        scatter_within_bf16(model, cfg.seed)
    return model


def shard(model: Decoder, world: World) -> None:
    # A layer's inputs have the right types already, and RoPE's waves must stay in fp32.
    precision = MixedPrecisionPolicy(world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in model.layers:
        fully_shard(layer, mesh=world.mesh, mp_policy=precision, reshard_after_forward=True)
    # The policy's backward pass starts with the root's weights; the reference has none to wait for.
    frozen = not model.embedding.weight.requires_grad
    fully_shard(model, mesh=world.mesh, mp_policy=precision, reshard_after_forward=frozen)


def export_model(policy: Decoder, source: ModelSource, folder: Path, world: World) -> None:
    """Writes a Hugging Face folder, by default in the type that was sampled. Every process must call this."""
    if isinstance(policy, AdaptedDecoder):
        return export_adapted(policy, source, folder, world)
    weights: dict[str, torch.Tensor] = {}
    for name, weight in whole_weights(policy, source.export_dtype or world.dtype):
        if world.is_main:
            weights |= to_hf(name, weight, source.arch)
    if world.is_main:
        source.save(weights, folder)
