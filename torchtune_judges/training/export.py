"""Gathers the policy, one tensor at a time, and writes it as a Hugging Face folder or as an adapter."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.models import LanguageModel, ModelSource
from torchtune_judges.models.lora import dense, merged_weights, starting_adapters
from torchtune_judges.models.peft import write_adapter_weights
from torchtune_judges.models.source import dtype_name, dtype_note
from torchtune_judges.models.weights import full_weights, write_shards
from torchtune_judges.processes import World
from torchtune_judges.storage.atomic import discard, own_files, publishing


def export_model(policy: LanguageModel, source: ModelSource, folder: Path, world: World) -> None:
    """Writes a run's `final/`, and with LoRA its `adapter/` beside that. Every rank must call this."""
    if policy.lora is not None:
        adapters = dict(full_weights(policy, world.dtype))
        if world.is_main:
            with publishing(folder.with_name("adapter")) as draft:
                _fill_with_adapter(draft, adapters, policy.lora, source, world)
        world.barrier()  # a failed write is noticed here, before the next gather
    if policy.lora is None or policy.lora.merge:
        write_model(policy, source, folder, world, {})
    elif world.is_main:
        discard(folder)  # an earlier part of this run may have written one


def write_model(
    policy: LanguageModel,
    source: ModelSource,
    folder: Path,
    world: World,
    notes: Mapping[str, str],
    with_adapter: bool = False,
    starting_seed: int | None = None,
) -> None:
    """Writes a Hugging Face folder, or an unmerged adapter. `notes` maps extra files' names to their text.

    The dtype defaults to the one used for sampling. A LoRA merge is in fp32, since in bf16 most of the update
    would round away. If `with_adapter`, a merged model also gets its adapter in a subfolder. Given the run's
    `starting_seed`, it writes the model that the run began with, instead of the current policy.
    """
    lora = policy.lora
    dtype = source.export_dtype or (world.dtype if lora is None else torch.float32)
    wanted = dtype if lora is None else world.dtype
    tensors = full_weights(policy, wanted)
    if starting_seed is not None:
        tensors = _starting_weights(policy, source, starting_seed, wanted) if world.is_main else iter(())
    adapters = {} if lora is None else dict(tensors)
    try:
        if world.is_main:
            with publishing(folder, notes) as draft:
                if lora is None:
                    _fill_with_model(draft, tensors, policy, source, dtype, world.dtype)
                elif not lora.merge:
                    _fill_with_adapter(draft, adapters, lora, source, world)
                else:
                    merged = ((name, w.to(dtype)) for name, w in merged_weights(policy.base, adapters, lora))
                    _fill_with_model(draft, merged, policy, source, dtype, torch.float32)
                    if with_adapter:
                        _fill_with_adapter(draft / "adapter", adapters, lora, source, world)
    finally:
        for _ in tensors:  # every rank takes part in each gather, even after a write has failed
            pass
    world.barrier()  # a failed write is noticed here


def write_quantized_base(policy: LanguageModel, source: ModelSource, folder: Path, world: World) -> None:
    """Writes the frozen model as NF4 rounded it. On the original, the adapter would be a different model."""
    if world.is_main and "config.json" not in own_files(folder):
        tensors = ((name, dense(weight)) for name, weight in policy.base.frozen.items())
        with publishing(folder) as draft:
            _fill_with_model(draft, tensors, policy, source, world.dtype, world.dtype)
    world.barrier()


def _starting_weights(
    policy: LanguageModel, source: ModelSource, seed: int, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    if policy.lora is None:
        read = policy.reader(source.weights())
    else:
        stored = source.trained_under_lora()
        read = starting_adapters(source.arch, policy.lora.rank, seed, stored)
    for name, parameter in policy.state_dict().items():
        yield name, read(name, parameter.shape).to(policy.device, dtype)


def _fill_with_model(
    draft: Path,
    tensors: Iterator[tuple[str, Tensor]],
    policy: LanguageModel,
    source: ModelSource,
    dtype: torch.dtype,
    trained_in: torch.dtype,
) -> None:
    source.save_config_files(draft, dtype)
    write_shards(policy.as_stored(tensors, source.weights), draft)
    for name, text in dtype_note(trained_in).items():
        (draft / name).write_text(text, encoding="utf-8")


def _fill_with_adapter(
    draft: Path, adapters: Mapping[str, Tensor], lora: LoraConfig, source: ModelSource, world: World
) -> None:
    source.describe_adapter(draft, lora, dtype_name(world.dtype))
    source.save_tokenizer(draft)
    write_adapter_weights(draft, adapters, source.arch)
