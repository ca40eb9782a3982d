"""Builds the policy and the reference, sharded with FSDP2.

With LoRA, each rank holds the frozen model unsharded, since its sampler needs all of it anyway. Only the
adapters are sharded.
"""

from typing import cast

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torchtune_judges.config.blocks import LoraConfig, ReferenceConfig
from torchtune_judges.config.schema import MachineKeys, RunConfig
from torchtune_judges.errors import InputError
from torchtune_judges.kernels import Kernels
from torchtune_judges.models import LanguageModel, ModelSource, open_pretrained
from torchtune_judges.models.lora import check_quantizable, freeze, starting_adapters, with_adapters
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer
from torchtune_judges.models.weights import load_parameters, load_weights
from torchtune_judges.processes import World
from torchtune_judges.training.rounding import dither_within_bf16


def check_lora(source: ModelSource, lora: LoraConfig | None) -> None:
    if source.adapter is not None:
        source.adapter.check_continued_by(lora)
    if lora is not None and not source.arch.projections:
        raise InputError(f"lora: {source.config.model_type} has no plain linear layer to adapt.")
    if lora is not None and lora.quantize_base:
        check_quantizable(source.arch)


def load_policy(source: ModelSource, cfg: MachineKeys, world: World, kernels: Kernels) -> LanguageModel:
    """Loads fp32 weights that compute in `world.dtype`. In bf16, most of a small update would round away."""
    model = _build(source, cfg, world, kernels)
    if cfg.lora is not None:
        model = with_adapters(freeze(model, source.weights(), world.dtype, cfg.lora.quantize_base), cfg.lora)
    if cfg.enable_activation_checkpointing:
        model.checkpoint_layers()
    return _shard_and_load(model, source, cfg, world)


def load_reference(
    source: ModelSource,
    cfg: MachineKeys,
    world: World,
    kernels: Kernels,
    policy: LanguageModel | None = None,
) -> LanguageModel:
    """Loads frozen weights in `world.dtype`, or in fp32 if they follow the policy in small steps.

    With LoRA it shares the `policy`'s base. It has adapters only if the run starts from some, or if it moves.
    """
    moves = cfg.reference.sync_every_n_steps is not None
    if cfg.lora is None:
        model = _build(source, cfg, world, kernels).to(torch.float32 if moves else world.dtype)
    else:
        base = getattr(policy, "base", None) or freeze(
            _build(source, cfg, world, kernels), source.weights(), world.dtype, cfg.lora.quantize_base
        )
        if not (moves or source.adapter):
            return base
        model = with_adapters(base, cfg.lora)
    return _shard_and_load(model.requires_grad_(False), source, cfg, world)


def open_teacher(name: str, policy: ModelSource, cfg: RunConfig, world: World) -> ModelSource:
    """Opens a model that will score the policy's tokens, and refuses one that reads them as other text."""
    source = open_pretrained(name, "teacher", world=world, trust_remote_code=cfg.trust_remote_code)
    if not isinstance(policy.tokenizer, HuggingFaceTokenizer):
        raise InputError(
            "teacher: its tokens cannot be compared with a `tokenizer` block's. Remove that block."
        )
    own, theirs = (cast(HuggingFaceTokenizer, one.tokenizer).inner.get_vocab() for one in (policy, source))
    if not own.items() <= theirs.items() or source.arch.vocab_size < policy.arch.vocab_size:
        raise InputError(f'teacher: "{name}" must have all the tokens of `pretrained`, under the same ids.')
    return source


def load_teacher(source: ModelSource, cfg: MachineKeys, world: World, kernels: Kernels) -> LanguageModel:
    """Loads another model's frozen weights, whatever the policy's LoRA and reference settings are."""
    lora = source.adapter and source.adapter.lora
    plain = cfg.model_copy(update={"lora": lora, "reference": ReferenceConfig()})
    return load_reference(source, plain, world, kernels)


def load_for_sampling(
    source: ModelSource, cfg: MachineKeys, world: World, kernels: Kernels, as_base: bool = False
) -> LanguageModel:
    """Loads a model for a sampler. An adapter stays unmerged, since bf16 would round its update away.

    If `as_base`, it loads the model as a run starts with it: with LoRA, frozen and perhaps quantized.
    """
    quantize = cfg.lora is not None and cfg.lora.quantize_base
    if source.adapter is not None:
        lora = source.adapter.lora
        if source.adapter.base_digest is None:  # it does not say whether its base was quantized
            lora = lora.model_copy(update={"quantize_base": quantize})
        elif as_base and quantize:
            lora = lora.model_copy(update={"quantize_base": True})
        return load_reference(source, cfg.model_copy(update={"lora": lora}), world, kernels)
    if as_base and cfg.lora is not None:
        return load_policy(source, cfg, world, kernels)
    model = _build(source, cfg, world, kernels).to(world.dtype).to_empty(device=world.device)
    load_weights(model, source.weights())
    return model


def _build(source: ModelSource, cfg: MachineKeys, world: World, kernels: Kernels) -> LanguageModel:
    model = source.arch.build_model(world.device, world.dtype, kernels)
    if cfg.compile:
        model.compile_layers()
    return model


def _shard_and_load(
    model: LanguageModel, source: ModelSource, cfg: MachineKeys, world: World
) -> LanguageModel:
    is_rounded = next(model.parameters()).dtype != world.dtype
    # With nothing to shard and nothing to cast, FSDP would only add copies.
    if world.size > 1 or is_rounded:
        shard(model, world)
    model.to_empty(device=world.device)
    if model.lora is None:
        load_weights(model, source.weights())
    else:
        stored = source.trained_under_lora()
        load_parameters(model, starting_adapters(source.arch, model.lora.rank, cfg.seed, stored))
    if is_rounded:
        dither_within_bf16(model, cfg.seed)
    return model


def shard(model: LanguageModel, world: World) -> None:
    # A layer's inputs have the right dtypes already, and RoPE's sines and cosines must stay in fp32.
    precision = MixedPrecisionPolicy(world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    if model.lora is None:  # adapters are small, so one collective gathers them all
        for layer in model.layers:
            fully_shard(layer, mesh=world.mesh, mp_policy=precision, reshard_after_forward=True)
    # The policy's backward pass starts with the root's weights. The reference has no backward pass.
    frozen = not next(model.parameters()).requires_grad
    fully_shard(model, mesh=world.mesh, mp_policy=precision, reshard_after_forward=frozen)
