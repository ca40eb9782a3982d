"""What a process's weights, activations and KV cache take. `benchmarks.traced_memory` checks the sums."""

import math
from dataclasses import dataclass, replace

import torch

from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.schema import LoraConfig
from torchtune_judges.kernels import Kernels
from torchtune_judges.kernels.attention import ATTENTION_DTYPES, CHUNK_SCORES
from torchtune_judges.kernels.reference import suits_flash
from torchtune_judges.models import Architecture, ModelShape
from torchtune_judges.models.base import Attention
from torchtune_judges.models.hf import HFArchitecture
from torchtune_judges.models.linear import product_dtype
from torchtune_judges.models.logprobs import CHUNK_ELEMENTS
from torchtune_judges.models.lora import count_parameters
from torchtune_judges.processes import World
from torchtune_judges.training.kernel_choice import wants_triton
from torchtune_judges.training.optimizers import state_bytes

SMALL_TENSORS = 2**26
NF4_BYTES = 0.52  # a weight, with its share of the scales
NF4_UNPACKING_BYTES = 18  # a weight, while torchao dequantizes its matrix
CHOICE_BYTES = 24  # a logit, while plain torch chooses a token


SCORE_BYTES = 24  # of a score that is spelled out, over all its copies in the backward pass


@dataclass(frozen=True)
class MemoryCosts:
    """Bytes on one process.

    A backward pass peaks at one of three moments: at the output layer, at the last layers, or at its end.
    """

    resident: float  # policy, optimizer state, reference and the sampler's copy
    backward: float  # at the last layers: gradients, gathered weights and a layer's whole gradients
    per_token: float  # the saved activations, and those of the layer at work
    per_cache_entry: float
    output_layer: float = 0  # gradients, gathered weights and a chunk of logits
    per_output_token: float = 1  # the saved activations
    backward_end: float = 0  # gradients, with the embeddings' whole ones on their way to the shards
    per_prefill_token: float = 0
    unpacking: float = 0  # of one quantized matrix
    per_slot: float = 0  # recurrent state
    per_decoded_row: float = 0  # what a decode step takes while it runs, its logits above all
    decode_unpacking: float = 0  # of one quantized matrix, unless the product reads NF4 itself
    gathered_share: float = 0  # of the cache, which plain attention copies for the layer at work
    is_paged: bool = True
    padding_cost: float = 0  # of a token's worth of padding in attention, as a share of `per_token`

    def training(self, tokens: int) -> float:
        """Beside `resident`, for a micro-batch of this size."""
        at_output = self.output_layer + tokens * self.per_output_token
        return max(at_output, self.backward + tokens * self.per_token, self.backward_end)

    def tokens_within(self, room: float) -> int:
        at_output = (room - self.output_layer) / self.per_output_token
        return math.floor(min(at_output, (room - self.backward) / self.per_token))

    @classmethod
    def estimate(
        cls,
        arch: ModelShape,
        cfg: OnlineConfig,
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
        attention_width = ATTENTION_DTYPES.get(world.device.type, world.dtype).itemsize
        token = count_activations(
            arch, cfg, width, has_flash, is_fused("swiglu"), prompt_share, row_length, attention_width
        )
        logits = CHUNK_ELEMENTS[world.device.type] * (
            2 * width + (0 if is_fused("logit_gradient") else 8) + token.per_logit
        )
        weights = (
            _with_lora(arch, cfg, cfg.lora, world, has_reference, is_fused("dequantize"))
            if cfg.lora
            else _whole(arch, cfg, world, has_reference)
        )
        # A CUDA graph is checked against the step that it captures, on two more copies of the state.
        state_copies = 3 if world.device.type == "cuda" and arch.has_static_decode else 1
        logit = 2 * width + (0 if is_fused("choose_tokens") else CHOICE_BYTES) + token.per_logit
        gathers = cfg.environment is not None or not is_fused("decode_attention")
        layers = [layer.kv_heads * layer.head_dim for layer in arch.attention]
        return cls(
            resident=weights.resident + SMALL_TENSORS,
            output_layer=weights.in_backward + logits,
            per_output_token=token.at_output,
            backward=weights.in_backward + weights.layer_at_work + token.scores,
            per_token=token.at_layers,
            backward_end=weights.backward_end,
            unpacking=weights.layer_at_work if cfg.lora else 0,
            per_cache_entry=token.cache_entry,
            per_prefill_token=token.in_prefill,
            per_slot=state_copies * token.slot_state,
            per_decoded_row=arch.vocab_size * logit + token.in_prefill,
            decode_unpacking=weights.layer_at_work if cfg.lora and not is_fused("nf4_linear") else 0,
            gathered_share=2 * max(layers) / sum(layers) if layers and gathers else 0,
            is_paged=token.is_paged,
            padding_cost=token.in_padding / token.at_layers,
        )


@dataclass(frozen=True)
class _WeightBytes:
    resident: float
    in_backward: float  # gradients and gathered weights
    layer_at_work: float
    backward_end: float


def _bytes_beside_weight(cfg: OnlineConfig, world: World, reference: int) -> int:
    """For each weight that learns: the optimizer's state, the reference's copy and a lagging sampler's."""
    lagging = 0 if cfg.sampling.sync_every_n_steps == 1 else world.dtype.itemsize
    return state_bytes(cfg.optimizer) + reference + lagging


def _whole(arch: ModelShape, cfg: OnlineConfig, world: World, has_reference: bool) -> _WeightBytes:
    width, layer, embeddings = world.dtype.itemsize, arch.layer_parameters, arch.embedding_parameters
    head, shard = arch.vocab_size * arch.dim, arch.num_parameters / world.shards
    reference = (width if cfg.reference.sync_every_n_steps is None else 4) if has_reference else 0
    resident = shard * (4 + _bytes_beside_weight(cfg, world, reference))
    if not cfg.sampling.server:
        resident += arch.num_parameters * product_dtype(world.device, world.dtype).itemsize
    if world.size == 1 and width == 4:
        return _WeightBytes(resident, 4 * shard + width * head, width * layer, 4 * shard + 2 * width * head)
    # FSDP gathers weights, and reduces whole gradients in fp32.
    gathered = width * (embeddings + 2 * layer)
    end = (width + 4) * embeddings + 4 * embeddings / world.shards + 4 * layer
    return _WeightBytes(resident, 4 * shard + gathered + width * head, (width + 4) * layer, 4 * shard + end)


def _with_lora(
    arch: ModelShape, cfg: OnlineConfig, lora: LoraConfig, world: World, has_reference: bool, is_fused: bool
) -> _WeightBytes:
    width, adapters = world.dtype.itemsize, count_parameters(arch, lora.rank)
    sizes = [matrix.inputs * matrix.outputs for matrix in arch.projections.values()]
    stored = NF4_BYTES if lora.quantize_base else product_dtype(world.device, world.dtype).itemsize
    base = width * arch.num_parameters + (stored - width) * sum(sizes)
    shard = adapters / world.shards
    reference = 4 if has_reference and cfg.reference.sync_every_n_steps is not None else 0
    # The sampler holds the adapters whole, and their second factors once more with zeros between.
    resident = base + shard * (4 + _bytes_beside_weight(cfg, world, reference)) + 2.5 * width * adapters
    in_backward = 4 * shard + 3.5 * width * adapters
    unpacking = (width if is_fused else NF4_UNPACKING_BYTES) * max(sizes) if lora.quantize_base else 0
    return _WeightBytes(resident, in_backward, unpacking, 8 * shard + (2 * width + 4) * adapters)


@dataclass(frozen=True)
class Activations:
    at_output: float  # saved by the time of the output layer's backward pass
    at_layers: float  # saved by the time of the last layers', with those of the layer at work
    in_padding: float  # what a token's worth of padding takes of that
    in_prefill: float
    cache_entry: float
    # These are not for a token, but for a sampler's slot, a micro-batch and a logit.
    slot_state: float = 0
    scores: float = 0
    per_logit: float = 0
    is_paged: bool = True  # or else each row of the cache is as long as the longest


def cache_entry_bytes(arch: ModelShape, width: int) -> float:
    """A token's keys and values in all layers."""
    if isinstance(arch, HFArchitecture):
        return arch.footprint.cache_entry
    return 2 * width * sum(layer.kv_heads * layer.head_dim for layer in arch.attention)


def count_activations(
    arch: ModelShape,
    cfg: OnlineConfig,
    width: int,
    has_flash: bool,
    has_fused_mlp: bool,
    prompt_share: float,
    row_length: int,
    attention_width: int,
) -> Activations:
    """A width is a value's bytes. Both rows of a pair hold its prompt, which is `prompt_share` of it."""
    recomputes = cfg.enable_activation_checkpointing
    has_flash &= all(suits_flash(layer.head_dim) for layer in arch.attention)  # or some layers are padded
    if isinstance(arch, HFArchitecture):
        token = _measured(arch, recomputes, width, has_flash, prompt_share, row_length)
    else:
        assert isinstance(arch, Architecture)
        token = _counted(arch, recomputes, width, has_flash, has_fused_mlp, prompt_share)
    if attention_width > width:  # then attention saves wider copies of what it has in rows
        wider = token.in_padding * (attention_width / width - 1)
        token = replace(
            token,
            at_output=token.at_output + (0 if recomputes else wider),
            at_layers=token.at_layers + wider,
            in_padding=token.in_padding + wider,
        )
    if cfg.lora is None:
        return token
    # The low-rank activations, and the update that joins the widest product.
    low_rank = width * cfg.lora.rank * sum(len(matrix.parts) for matrix in arch.projections.values())
    update = width * max(matrix.outputs for matrix in arch.projections.values()) / 2
    return replace(
        token,
        at_output=token.at_output + (0 if recomputes else low_rank),
        at_layers=token.at_layers + low_rank / (arch.num_layers if recomputes else 1) + update,
        in_prefill=token.in_prefill + update,
    )


def _counted(
    arch: Architecture,
    recomputes: bool,
    width: int,
    has_flash: bool,
    has_fused_mlp: bool,
    prompt_share: float,
) -> Activations:
    q_dim, kv_dim = arch.num_heads * arch.head_dim, 2 * arch.num_kv_heads * arch.head_dim
    # The values that a layer saves: for the norms, the MLP and attention.
    mlp = (3 if has_fused_mlp else 4) * arch.mlp_dim
    in_rows = (1 + prompt_share) * (kv_dim if has_flash else 2 * q_dim + kv_dim)
    saved = 4 * arch.dim + mlp + in_rows + (q_dim + kv_dim if arch.qk_norm else 0)
    saved += 2 * q_dim + kv_dim if has_flash else q_dim + 2 * arch.head_dim
    layers_saved = 1 if recomputes else arch.num_layers
    checkpoints = arch.num_layers * arch.dim if recomputes else 0
    return Activations(
        at_output=width * ((checkpoints or layers_saved * saved) + 6 * arch.dim),
        at_layers=width * (checkpoints + layers_saved * saved + 2 * arch.mlp_dim + 2 * arch.dim),
        in_padding=0 if has_flash else width * layers_saved * in_rows,
        in_prefill=width * (mlp + 6 * arch.dim),
        cache_entry=cache_entry_bytes(arch, width),
    )


def _kv_heads_in_rows(layer: Attention) -> int:
    """Attention without flash repeats them for each query head."""
    return layer.kv_heads if suits_flash(layer.head_dim) else layer.heads


def _measured(
    arch: HFArchitecture,
    recomputes: bool,
    width: int,
    has_flash: bool,
    prompt_share: float,
    row_length: int,
) -> Activations:
    """The probe_model has measured one short row, which shares no prompt and has no padding."""
    layer, whole, scores = arch.footprint.layer_token, arch.footprint.token, 0
    if not arch.is_packed:  # the model's own attention keeps its scores
        scores = (4 + width) * getattr(arch.config.get_text_config(), "num_attention_heads", 0) * row_length
        layer, whole = layer + scores, whole + arch.num_layers * scores
    is_spelled_out = any(one.softcap or one.has_sinks for one in arch.attention)
    heads = max((one.heads for one in arch.attention), default=0)

    # What is computed in rows holds each prompt twice, and padding.
    if arch.has_mixers or not arch.is_packed:
        in_rows = layer if recomputes else whole
    else:
        rows = [width * 2 * (one.heads + _kv_heads_in_rows(one)) * one.head_dim for one in arch.attention]
        in_rows = max(rows) if recomputes else sum(rows)
    checkpoints = width * arch.num_layers * arch.dim * (1 if arch.is_packed else 1 + prompt_share)
    saved = (checkpoints + layer if recomputes else whole) + prompt_share * in_rows
    is_padded = arch.has_mixers or is_spelled_out or not (arch.is_packed and has_flash)
    return Activations(
        at_output=(checkpoints if recomputes else saved) + 24 * arch.dim,
        at_layers=saved + layer / 2 + scores,  # the layer at work also holds its scores' gradients
        in_padding=(1 + prompt_share) * in_rows if is_padded else 0,
        in_prefill=layer,
        cache_entry=cache_entry_bytes(arch, width),
        slot_state=arch.footprint.slot_state,
        scores=SCORE_BYTES * max(CHUNK_SCORES, heads * row_length**2) if is_spelled_out else 0,
        per_logit=0 if arch.scaling.cap is None else 12,
        is_paged=arch.is_packed,
    )
