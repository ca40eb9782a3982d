"""Estimates a rank's memory for weights, activations and KV cache. `benchmarks.traced_memory` checks it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.config.schema import RunConfig, TrainingKeys
from torchtune_judges.judges.state import all_parts
from torchtune_judges.kernels import Kernels
from torchtune_judges.kernels.attention import ATTENTION_DTYPES
from torchtune_judges.kernels.reference import suits_flash
from torchtune_judges.models import ModelShape
from torchtune_judges.models.base import Activations, PassSettings
from torchtune_judges.models.linear import product_dtype
from torchtune_judges.models.logprobs import CHUNK_ELEMENTS
from torchtune_judges.models.lora import count_parameters
from torchtune_judges.processes import World
from torchtune_judges.training.kernel_choice import wants_triton
from torchtune_judges.training.optimizers import state_bytes

SMALL_TENSORS = 2**26
NF4_BYTES = 0.52  # per weight, with its share of the scales
NF4_DEQUANTIZE_BYTES = 18  # per weight, while torchao dequantizes its matrix
CHOICE_BYTES = 24  # per logit, while the reference implementation samples a token


@dataclass(frozen=True)
class MemoryCosts:
    """Estimated memory costs on one rank, in bytes.

    A backward pass peaks at one of three moments: at the output layer, at the last layers, or at its end.
    """

    resident: float  # policy, optimizer state, reference and the sampler's copy
    backward: float  # at the last layers: gradients, gathered weights and a layer's unsharded gradients
    per_token: float  # the saved activations, and those of the layer being computed
    per_cache_entry: float
    output_layer: float = 0  # gradients, gathered weights and a chunk of logits
    per_output_token: float = 1  # the saved activations
    backward_end: float = 0  # gradients, plus the embeddings' unsharded ones before they are reduced
    per_prefill_token: float = 0
    dequantize_bytes: float = 0  # dequantizing one matrix
    per_slot: float = 0  # recurrent state
    per_decoded_row: float = 0  # a decode step's temporary tensors, mostly logits
    gathered_share: float = 0  # share of the cache that the reference attention copies for one layer
    is_paged: bool = True
    padding_cost: float = 0  # one token of attention padding, as a share of `per_token`

    def training(self, tokens: int) -> float:
        """Returns the peak bytes of a micro-batch with this many tokens, on top of `resident`."""
        at_output = self.output_layer + tokens * self.per_output_token
        return max(at_output, self.backward + tokens * self.per_token, self.backward_end)

    def tokens_within(self, room: float) -> int:
        at_output = (room - self.output_layer) / self.per_output_token
        return math.floor(min(at_output, (room - self.backward) / self.per_token))

    @classmethod
    def estimate(
        cls,
        arch: ModelShape,
        cfg: RunConfig,
        world: World,
        has_reference: bool = True,
        kernels: Kernels | None = None,
        prompt_share: float = 0.5,
        row_length: int = 0,
    ) -> "MemoryCosts":
        """`prompt_share` is the prompt's share of a pair's tokens. `kernels` default to the config's."""

        def is_fused(name: str) -> bool:
            return wants_triton(cfg, world) if kernels is None else not kernels.is_reference(name)

        width = world.dtype.itemsize
        has_flash = is_fused("packed_attention") and world.dtype != torch.float32
        has_flash &= all(suits_flash(layer.head_dim) for layer in arch.attention)  # or some layers are padded
        attention_width = ATTENTION_DTYPES.get(world.device.type, world.dtype).itemsize
        recomputes = cfg.enable_activation_checkpointing
        settings = PassSettings(width, recomputes, has_flash, is_fused("swiglu"), prompt_share, row_length)
        token = _activations(arch, settings, cfg.lora, attention_width)
        logits = CHUNK_ELEMENTS[world.device.type] * (
            2 * width + (0 if is_fused("logit_gradient") else 8) + token.per_logit
        )
        weights = (
            _with_lora(arch, cfg, cfg.lora, world, has_reference, is_fused("dequantize"))
            if cfg.lora
            else _full_finetune(arch, cfg, world, has_reference)
        )
        # A CUDA graph is checked against the step that it captures, on two more copies of the state.
        state_copies = 3 if world.device.type == "cuda" and arch.has_static_decode else 1
        logit = 2 * width + (0 if is_fused("choose_tokens") else CHOICE_BYTES) + token.per_logit
        gathers = bool(cfg.environments) or not is_fused("decode_attention")
        layers = [layer.kv_heads * layer.head_dim for layer in arch.attention]
        return cls(
            resident=weights.resident + SMALL_TENSORS,
            output_layer=weights.in_backward + logits,
            per_output_token=token.at_output,
            backward=weights.in_backward + weights.active_layer + token.scores,
            per_token=token.at_layers,
            backward_end=weights.backward_end,
            dequantize_bytes=weights.active_layer if cfg.lora else 0,
            per_cache_entry=token.cache_entry,
            per_prefill_token=token.in_prefill,
            per_slot=state_copies * token.slot_state,
            per_decoded_row=arch.vocab_size * logit + token.in_prefill,
            gathered_share=2 * max(layers) / sum(layers) if layers and gathers else 0,
            is_paged=token.is_paged,
            padding_cost=token.in_padding / token.at_layers,
        )


@dataclass(frozen=True)
class _WeightBytes:
    resident: float
    in_backward: float  # gradients and gathered weights
    active_layer: float
    backward_end: float


def _bytes_beside_weight(cfg: TrainingKeys, world: World, reference: int) -> int:
    """Returns the extra bytes per trainable weight: optimizer state, reference and lagging sampler."""
    lagging = 0 if cfg.sampling.sync_every_n_steps == 1 else world.dtype.itemsize
    return state_bytes(cfg.optimizer) + reference + lagging


def _full_finetune(arch: ModelShape, cfg: TrainingKeys, world: World, has_reference: bool) -> _WeightBytes:
    width, layer, embeddings = world.dtype.itemsize, arch.layer_parameters, arch.embedding_parameters
    head, shard = arch.vocab_size * arch.dim, arch.num_parameters / world.shards
    reference = (width if cfg.reference.sync_every_n_steps is None else 4) if has_reference else 0
    resident = shard * (4 + _bytes_beside_weight(cfg, world, reference))
    if cfg.samples_in_process:
        resident += arch.num_parameters * product_dtype(world.device, world.dtype).itemsize
    if world.size == 1 and width == 4:
        return _WeightBytes(resident, 4 * shard + width * head, width * layer, 4 * shard + 2 * width * head)
    # FSDP gathers weights, and reduces unsharded gradients in fp32.
    gathered = width * (embeddings + 2 * layer)
    end = (width + 4) * embeddings + 4 * embeddings / world.shards + 4 * layer
    return _WeightBytes(resident, 4 * shard + gathered + width * head, (width + 4) * layer, 4 * shard + end)


def _with_lora(
    arch: ModelShape, cfg: TrainingKeys, lora: LoraConfig, world: World, has_reference: bool, is_fused: bool
) -> _WeightBytes:
    width, adapters = world.dtype.itemsize, count_parameters(arch, lora.rank)
    sizes = [matrix.inputs * matrix.outputs for matrix in arch.projections.values()]
    stored = NF4_BYTES if lora.quantize_base else product_dtype(world.device, world.dtype).itemsize
    base = width * arch.num_parameters + (stored - width) * sum(sizes)
    shard = adapters / world.shards
    reference = 4 if has_reference and cfg.reference.sync_every_n_steps is not None else 0
    # The sampler holds the unsharded adapters, plus a zero-padded copy of their B matrices.
    resident = base + shard * (4 + _bytes_beside_weight(cfg, world, reference)) + 2.5 * width * adapters
    in_backward = 4 * shard + 3.5 * width * adapters
    dequantize_bytes = (width if is_fused else NF4_DEQUANTIZE_BYTES) * max(sizes) if lora.quantize_base else 0
    return _WeightBytes(resident, in_backward, dequantize_bytes, 8 * shard + (2 * width + 4) * adapters)


def _activations(
    arch: ModelShape, settings: PassSettings, lora: LoraConfig | None, attention_width: int
) -> Activations:
    """Returns the back end's activation sizes, plus the cost of LoRA and of attention in a wider dtype."""
    token, width, recomputes = arch.activations(settings), settings.width, settings.recomputes
    if attention_width > width:  # attention then saves wider copies of its padded rows
        wider = token.in_padding * (attention_width / width - 1)
        token = replace(
            token,
            at_output=token.at_output + (0 if recomputes else wider),
            at_layers=token.at_layers + wider,
            in_padding=token.in_padding + wider,
        )
    if lora is None:
        return token
    # The low-rank activations, and the LoRA update that is added to the widest projection's output.
    low_rank = width * lora.rank * sum(len(matrix.parts) for matrix in arch.projections.values())
    update = width * max(matrix.outputs for matrix in arch.projections.values()) / 2
    return replace(
        token,
        at_output=token.at_output + (0 if recomputes else low_rank),
        at_layers=token.at_layers + low_rank / (arch.num_layers if recomputes else 1) + update,
        in_prefill=token.in_prefill + update,
    )


def judge_bytes(judges: Sequence[Any], device: torch.device, row_tokens: int) -> float:
    """Returns the bytes of the judges' own models. `row_tokens` is the longest prompt plus completion.

    A judge or reward that loads its model lazily reports its size with `memory_bytes(device, row_tokens)`.
    For any other, the torch modules that it already holds are measured.
    """
    parts = {id(part): part for judge in judges for part in all_parts(judge)}.values()
    planned = [part for part in parts if hasattr(part, "memory_bytes")]
    holders = [part for part in parts if not hasattr(part, "memory_bytes")]
    held = (one for part in holders for one in (part, *getattr(part, "__dict__", {}).values()))
    weights = {id(w): w for one in held if isinstance(one, torch.nn.Module) for w in one.parameters()}
    loaded = sum(weight.nbytes for weight in weights.values() if weight.device == device)
    return loaded + sum(part.memory_bytes(device, row_tokens) for part in planned)
