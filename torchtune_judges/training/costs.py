"""What a process's weights, activations and KV cache take. `benchmarks.traced_memory` checks the sums."""

import math
from dataclasses import dataclass

import torch

from torchtune_judges.config import OnlineConfig
from torchtune_judges.config.schema import LoraConfig
from torchtune_judges.kernels import Kernels
from torchtune_judges.models import Architecture
from torchtune_judges.models.linear import has_onednn
from torchtune_judges.models.logprobs import CHUNK_ELEMENTS
from torchtune_judges.models.lora import count_parameters
from torchtune_judges.processes import World
from torchtune_judges.training.kernel_choice import wants_triton
from torchtune_judges.training.optimizers import state_bytes

SMALL_TENSORS = 2**26
NF4_BYTES = 0.52  # a weight, with its share of the scales
NF4_UNPACKING_BYTES = 18  # a weight, while torchao dequantizes its matrix


@dataclass(frozen=True)
class Costs:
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
        arch: Architecture,
        cfg: OnlineConfig,
        world: World,
        has_reference: bool = True,
        kernels: Kernels | None = None,
        prompt_share: float = 0.5,
    ) -> "Costs":
        """`prompt_share` is the prompt's share of a pair's tokens. `kernels` default to the config's."""

        def is_fused(name: str) -> bool:
            return wants_triton(cfg, world) if kernels is None else not kernels.is_plain(name)

        width = world.dtype.itemsize
        q_dim, kv_dim = arch.num_heads * arch.head_dim, 2 * arch.num_kv_heads * arch.head_dim
        # Values a token that a layer saves: for the norms, the MLP, and attention, whose two rows for a pair
        # each hold the prompt.
        has_flash = is_fused("packed_attention") and world.dtype != torch.float32
        mlp = (3 if is_fused("swiglu") else 4) * arch.mlp_dim
        in_rows = kv_dim if has_flash else 2 * q_dim + kv_dim
        saved = 4 * arch.dim + mlp + (1 + prompt_share) * in_rows + (q_dim + kv_dim if arch.qk_norm else 0)
        saved += 2 * q_dim + kv_dim if has_flash else q_dim + 2 * arch.head_dim
        layers_saved = 1 if cfg.enable_activation_checkpointing else arch.num_layers
        checkpoints = arch.num_layers * arch.dim if cfg.enable_activation_checkpointing else 0
        at_output = (checkpoints or layers_saved * saved) + 6 * arch.dim
        at_layers = checkpoints + layers_saved * saved + 2 * arch.mlp_dim + 2 * arch.dim

        logits = CHUNK_ELEMENTS[world.device.type] * (2 * width + (0 if is_fused("logit_gradient") else 8))
        weights = (
            _with_lora(arch, cfg, cfg.lora, world, has_reference)
            if cfg.lora
            else _whole(arch, cfg, world, has_reference)
        )
        if cfg.lora:  # a layer's low-rank activations, and the update that joins the widest product
            at_output += 0 if checkpoints else arch.num_layers * 7 * cfg.lora.rank
            at_layers += layers_saved * 7 * cfg.lora.rank + arch.mlp_dim
        return cls(
            resident=weights.resident + SMALL_TENSORS,
            output_layer=weights.in_backward + logits,
            per_output_token=width * at_output,
            backward=weights.in_backward + weights.layer_at_work,
            per_token=width * at_layers,
            backward_end=weights.backward_end,
            unpacking=weights.layer_at_work if cfg.lora else 0,
            per_cache_entry=arch.num_layers * kv_dim * width,
            per_prefill_token=width * (mlp + 6 * arch.dim + (arch.mlp_dim if cfg.lora else 0)),
            padding_cost=0 if has_flash else (1 + prompt_share) * layers_saved * in_rows / at_layers,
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


def _whole(arch: Architecture, cfg: OnlineConfig, world: World, has_reference: bool) -> _WeightBytes:
    width, layer, embeddings = world.dtype.itemsize, arch.layer_parameters, arch.embedding_parameters
    head, shard = arch.vocab_size * arch.dim, arch.num_parameters / world.shards
    reference = (width if cfg.reference.sync_every_n_steps is None else 4) if has_reference else 0
    resident = shard * (4 + _bytes_beside_weight(cfg, world, reference)) + arch.num_parameters * width
    if world.size == 1 and width == 4:
        return _WeightBytes(resident, 4 * shard + width * head, width * layer, 4 * shard + 2 * width * head)
    # FSDP gathers weights, and reduces whole gradients in fp32.
    gathered = width * (embeddings + 2 * layer)
    end = (width + 4) * embeddings + 4 * embeddings / world.shards + 4 * layer
    return _WeightBytes(resident, 4 * shard + gathered + width * head, (width + 4) * layer, 4 * shard + end)


def _with_lora(
    arch: Architecture, cfg: OnlineConfig, lora: LoraConfig, world: World, has_reference: bool
) -> _WeightBytes:
    width, adapters = world.dtype.itemsize, count_parameters(arch, lora.rank)
    matrices = arch.num_layers * arch.layer_parameters * (NF4_BYTES if lora.quantize_base else width)
    base = matrices + width * arch.embedding_parameters
    copies = 2 if has_onednn(world.device, world.dtype) and not lora.quantize_base else 1
    shard = adapters / world.shards
    reference = 4 if has_reference and cfg.reference.sync_every_n_steps is not None else 0
    # The sampler holds the adapters whole, and their second factors once more with zeros between.
    resident = (
        copies * base + shard * (4 + _bytes_beside_weight(cfg, world, reference)) + 2.5 * width * adapters
    )
    in_backward = 4 * shard + 3.5 * width * adapters
    unpacking = NF4_UNPACKING_BYTES * 2 * arch.mlp_dim * arch.dim if lora.quantize_base else 0
    return _WeightBytes(resident, in_backward, unpacking, 8 * shard + (2 * width + 4) * adapters)
