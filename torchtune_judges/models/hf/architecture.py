"""The shape of a transformers model: what its skeleton shows, and what probing it has found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from torchtune_judges.errors import InputError
from torchtune_judges.models.base import Attention, Projection
from torchtune_judges.models.hf.skeleton import (
    build_skeleton,
    count_parameters,
    find_layers,
    find_mixers,
    path_of,
)
from torchtune_judges.models.logprobs import Scaling

PREFIX = "lm."  # of a transformers name, within a `HFDecoder`
UNBOUNDED = 2**20  # the context of a model that states none


@dataclass(frozen=True)
class Footprint:
    """Measured bytes."""

    layer_token: float = 0  # what the largest layer saves of a token, for the backward pass
    token: float = 0  # what the whole model saves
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
    # The rest is the probe_model's.
    is_packed: bool = True  # or else it keeps its own attention and cache, on padded rows
    attention: tuple[Attention, ...] = ()
    scaling: Scaling = field(default_factory=Scaling)
    has_static_decode: bool = False
    footprint: Footprint = Footprint()

    @property
    def operations(self) -> list[str]:
        attention = ["packed_attention", "decode_attention"] if self.attention else []
        return [*attention, "pick_and_normalize", "logit_gradient", "choose_tokens", "append_tokens"]

    def skeleton(self, dtype: torch.dtype = torch.float32, attention: str = "eager") -> Any:
        return build_skeleton(self.config, self.trust_remote_code, dtype, attention)

    @classmethod
    def from_config(cls, config: Any, stored: Mapping[str, Any], trust_remote_code: bool) -> "HFArchitecture":
        """`stored` is config.json as it is on disk, which no upgrade of transformers changes."""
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
                "each expert is a module of its own, so processes would differ in which get a gradient"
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
    # PEFT refuses an adapter on a state-space layer's output, since its fused kernels would pass it by.
    unadapted = [getattr(mixer, "out_proj", None) for mixer in find_mixers(model) if hasattr(mixer, "D")]
    layers, projections = find_layers(model), {}
    for path, module in layers.named_modules(prefix=path_of(model, layers)):
        if type(module) in (nn.Linear, Conv1D) and module not in unadapted:
            outputs, inputs = module.weight.T.shape if type(module) is Conv1D else module.weight.shape
            projections[PREFIX + path] = Projection(inputs, {path: outputs})
    return projections


def _max_length(config: Any) -> int:
    """Past LongRoPE's original length all earlier keys change. A chunk is a window only until it ends."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        getattr(config, key, None)
        for key in ("max_position_embeddings", "max_seq_len", "attention_chunk_size")
    ]
    for kind in (rope, *rope.values()):
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            limits.append(kind["original_max_position_embeddings"])
    return min((limit for limit in limits if limit and limit > 0), default=UNBOUNDED)
