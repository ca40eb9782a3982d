"""The bytes that a token takes in a model: counted for our own decoder, and measured for any other."""

from dataclasses import dataclass, replace

from torchtune_judges.config import OnlineConfig
from torchtune_judges.kernels.plain import suits_flash
from torchtune_judges.kernels.scores import CHUNK_SCORES
from torchtune_judges.models import Architecture, ModelShape
from torchtune_judges.models.family import Attention
from torchtune_judges.models.stock import StockArchitecture

SCORE_BYTES = 24  # of a score that is spelled out, over all its copies in the backward pass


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
    if isinstance(arch, StockArchitecture):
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
    if isinstance(arch, StockArchitecture):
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
    arch: StockArchitecture,
    recomputes: bool,
    width: int,
    has_flash: bool,
    prompt_share: float,
    row_length: int,
) -> Activations:
    """The survey has measured one short row, which shares no prompt and has no padding."""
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
