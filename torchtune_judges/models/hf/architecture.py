"""The `ModelShape` of a transformers model, read from its weightless skeleton and completed by the probe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from torchtune_judges.errors import InputError
from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.attention import CHUNK_SCORES
from torchtune_judges.kernels.reference import suits_flash
from torchtune_judges.models.base import PREFIX, Activations, Attention, PassSettings, Projection
from torchtune_judges.models.cache import Cache, CacheLayout, KVCache
from torchtune_judges.models.hf.caches import PaddedCache, RecurrentCache
from torchtune_judges.models.hf.decoder import HFDecoder
from torchtune_judges.models.hf.skeleton import (
    build_skeleton,
    count_parameters,
    find_layers,
    find_mixers,
    path_of,
)
from torchtune_judges.models.logprobs import Scaling

UNBOUNDED = 2**20  # the context length of a model whose config states none
SCORE_BYTES = 24  # per materialized attention score, over all its copies in the backward pass


@dataclass(frozen=True)
class Footprint:
    """Memory use in bytes, as the probe measured it."""

    layer_token: float = 0  # what the largest layer saves per token for the backward pass
    token: float = 0  # what the whole model saves per token
    cache_entry: float = 0  # the keys and values of a token
    slot_state: float = 0  # the recurrent state of a sequence


@dataclass(frozen=True, eq=False)
class HFArchitecture:
    config: Any
    trust_remote_code: bool
    fingerprint: Mapping[str, Any]
    vocab_size: int
    dim: int
    num_layers: int
    max_length: int
    tied_embeddings: bool
    num_parameters: int
    layer_parameters: int
    embedding_parameters: int
    has_mixers: bool
    projections: Mapping[str, Projection]
    # `probe_model` fills in the remaining fields.
    is_packed: bool = True  # if false, the model uses its own attention and cache, on padded rows
    attention: tuple[Attention, ...] = ()
    scaling: Scaling = field(default_factory=Scaling)
    has_static_decode: bool = False
    footprint: Footprint = Footprint()

    head_parameters = ()

    @property
    def operations(self) -> list[str]:
        attention = ["packed_attention", "decode_attention"] if self.attention else []
        return [*attention, "pick_and_normalize", "logit_gradient", "choose_tokens", "append_tokens"]

    def skeleton(self, dtype: torch.dtype = torch.float32, attention: str = "eager") -> Any:
        return build_skeleton(self.config, self.trust_remote_code, dtype, attention)

    def build_model(
        self, device: torch.device, dtype: torch.dtype, kernels: Kernels = REFERENCE_KERNELS
    ) -> HFDecoder:
        return HFDecoder(self, device, dtype, kernels)

    def build_cache(self, layout: CacheLayout, like: Tensor) -> Cache:
        if not self.is_packed:
            return PaddedCache(layout.slots, layout.length, like.device)
        return (RecurrentCache if self.has_mixers else KVCache)(self.attention, layout, like)

    def cache_entry_bytes(self, width: int) -> float:
        return self.footprint.cache_entry

    def activations(self, settings: PassSettings) -> Activations:
        """Scales up what the probe measured on one short row, which shares no prompt and has no padding."""
        width, recomputes, prompt_share = settings.width, settings.recomputes, settings.prompt_share
        layer, whole, scores = self.footprint.layer_token, self.footprint.token, 0
        if not self.is_packed:  # the model's own attention keeps its scores
            own_heads = getattr(self.config.get_text_config(), "num_attention_heads", 0)
            scores = (4 + width) * own_heads * settings.row_length
            layer, whole = layer + scores, whole + self.num_layers * scores
        is_materialized = any(one.softcap or one.has_sinks for one in self.attention)
        heads = max((one.heads for one in self.attention), default=0)

        # Whatever is computed on padded rows holds each prompt twice, and the padding.
        if self.has_mixers or not self.is_packed:
            in_rows = layer if recomputes else whole
        else:
            rows = [width * 2 * (one.heads + _kv_heads_in_rows(one)) * one.head_dim for one in self.attention]
            in_rows = max(rows) if recomputes else sum(rows)
        checkpoints = width * self.num_layers * self.dim * (1 if self.is_packed else 1 + prompt_share)
        saved = (checkpoints + layer if recomputes else whole) + prompt_share * in_rows
        is_padded = self.has_mixers or is_materialized or not (self.is_packed and settings.has_flash)
        return Activations(
            at_output=(checkpoints if recomputes else saved) + 24 * self.dim,
            at_layers=saved + layer / 2 + scores,  # the current layer also holds its scores' gradients
            in_padding=(1 + prompt_share) * in_rows if is_padded else 0,
            in_prefill=layer,
            cache_entry=self.cache_entry_bytes(width),
            slot_state=self.footprint.slot_state,
            scores=SCORE_BYTES * max(CHUNK_SCORES, heads * settings.row_length**2) if is_materialized else 0,
            per_logit=0 if self.scaling.cap is None else 12,
            is_paged=self.is_packed,
        )

    @classmethod
    def from_config(cls, config: Any, stored: Mapping[str, Any], trust_remote_code: bool) -> "HFArchitecture":
        """Reads the shape. The fingerprint uses `stored`, the raw config.json, which no upgrade changes."""
        model = build_skeleton(config, trust_remote_code)
        layers, head = find_layers(model), model.get_output_embeddings()
        if type(head) is not nn.Linear:
            raise InputError("its output layer is no plain linear layer")
        is_tied = head.weight is model.get_input_embeddings().weight
        if (
            len(list(model.named_parameters(remove_duplicate=False)))
            != len(list(model.parameters())) + is_tied
        ):
            raise InputError("its layers share weights, which cannot be sharded")
        if any(
            isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict)
            for module in layers.modules()
        ):
            raise InputError(
                "each expert is a module of its own, so ranks would differ in which get a gradient"
            )
        return cls(
            config=config,
            trust_remote_code=trust_remote_code,
            fingerprint={key: value for key, value in stored.items() if key != "transformers_version"},
            vocab_size=head.out_features,
            dim=head.in_features,
            num_layers=len(layers),
            max_length=_max_length(config.get_text_config()),
            tied_embeddings=is_tied,
            num_parameters=count_parameters(model),
            layer_parameters=max(map(count_parameters, layers)),
            embedding_parameters=count_parameters(model) - count_parameters(layers),
            has_mixers=bool(find_mixers(model)),
            projections=_projections(model),
        )


def _projections(model: Any) -> dict[str, Projection]:
    # PEFT refuses an adapter on a state-space layer's output, since its fused kernels would bypass it.
    unadapted = [getattr(mixer, "out_proj", None) for mixer in find_mixers(model) if hasattr(mixer, "D")]
    layers, projections = find_layers(model), {}
    for path, module in layers.named_modules(prefix=path_of(model, layers)):
        if type(module) in (nn.Linear, Conv1D) and module not in unadapted:
            outputs, inputs = module.weight.T.shape if type(module) is Conv1D else module.weight.shape
            projections[PREFIX + path] = Projection(inputs, {path: outputs})
    return projections


def _max_length(config: Any) -> int:
    """Returns the usable context. Past it, LongRoPE changes earlier keys, or a chunk stops being a window."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        getattr(config, key, None)
        for key in ("max_position_embeddings", "max_seq_len", "attention_chunk_size")
    ]
    for kind in (rope, *rope.values()):
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            limits.append(kind["original_max_position_embeddings"])
    return min((limit for limit in limits if limit and limit > 0), default=UNBOUNDED)


def _kv_heads_in_rows(layer: Attention) -> int:
    """Returns the KV heads in padded rows. Attention without flash repeats them for each query head."""
    return layer.kv_heads if suits_flash(layer.head_dim) else layer.heads
