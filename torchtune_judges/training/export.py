"""Gathers the policy, one tensor at a time, and writes it as a Hugging Face folder or as an adapter."""

from collections.abc import Mapping
from pathlib import Path

import torch

from torchtune_judges.config.schema import LoraConfig
from torchtune_judges.files import discard, publishing
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.models.adapter_folder import write_adapter_config, write_adapter_weights
from torchtune_judges.models.lora import merged_weights
from torchtune_judges.models.weights import whole_weights
from torchtune_judges.processes import World
from torchtune_judges.training.precision import dtype_note


def export_model(policy: LanguageModel, source: ModelSource, folder: Path, world: World) -> None:
    """Writes a run's `final/`, and with LoRA its `adapter/` beside that. Every process must call this."""
    if policy.lora is not None:
        _write_adapter(policy, policy.lora, source, folder.with_name("adapter"), world, {})
    if policy.lora is None or policy.lora.merge:
        write_model(policy, source, folder, world, {})
    elif world.is_main:
        discard(folder)  # an earlier part of this run may have written one


def write_model(
    policy: LanguageModel, source: ModelSource, folder: Path, world: World, notes: Mapping[str, str]
) -> None:
    """A Hugging Face folder, or an adapter if none is to be merged. `notes` are further files, by name.

    The type is by default the one that was sampled. A merge is in fp32, since in bf16 most of the update
    would round away.
    """
    if policy.lora is None:
        dtype = source.export_dtype or world.dtype
        tensors, notes = whole_weights(policy, dtype), {**notes, **dtype_note(world.dtype)}
    elif policy.lora.merge:
        dtype, adapters = source.export_dtype or torch.float32, dict(whole_weights(policy, world.dtype))
        merged = merged_weights(policy.base, adapters, policy.lora) if world.is_main else iter(())
        tensors = ((name, weight.to(dtype)) for name, weight in merged)
        notes = {**notes, **dtype_note(torch.float32)}
    else:
        return _write_adapter(policy, policy.lora, source, folder, world, notes)
    try:
        if world.is_main:
            source.save_tensors(policy.as_stored(tensors, source.weights), dtype, folder, notes)
    finally:
        for _ in tensors:  # every process takes part in each gather, even after a write has failed
            pass


def _write_adapter(
    policy: LanguageModel,
    lora: LoraConfig,
    source: ModelSource,
    folder: Path,
    world: World,
    notes: Mapping[str, str],
) -> None:
    adapters = dict(whole_weights(policy, world.dtype))
    if world.is_main:
        with publishing(folder, {**notes, **dtype_note(world.dtype)}) as draft:
            write_adapter_config(draft, source.arch, lora, *source.origin)
            write_adapter_weights(draft, adapters, source.arch)
    world.barrier()  # where a failed write is noticed, before the next gather
