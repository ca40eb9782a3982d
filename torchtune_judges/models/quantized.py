"""Reads gpt-oss's MXFP4 weights as transformers dequantizes them, and refuses any other quantized model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from torchtune_judges.errors import InputError
from torchtune_judges.models.base import LazyWeights

BLOCKS, SCALES = "_blocks", "_scales"
OTHER_SCALES = (".weight_scale", ".weight_scale_inv", ".weight.absmax", ".qweight")


def check_quantization(stored: Mapping[str, Any]) -> None:
    """Takes a config.json. A multimodal one may declare the quantization for its language model alone."""
    for part in (stored, *(value for value in stored.values() if isinstance(value, dict))):
        if declared := part.get("quantization_config"):
            method = declared.get("quant_method", "an unnamed method")
            if (method, stored.get("model_type")) != ("mxfp4", "gpt_oss"):
                raise _refusal(f"Its weights are quantized with {method}")


def dequantized(weights: LazyWeights) -> LazyWeights:
    if scales := [name for name in weights if name.endswith(OTHER_SCALES)]:
        raise _refusal(f"The model's weights are quantized, as {min(scales)} shows")
    stems = {name.removesuffix(BLOCKS) for name in weights if name.endswith(BLOCKS)}
    packed = {stem: (stem + BLOCKS, stem + SCALES) for stem in stems if stem + SCALES in weights}
    parts = {name for both in packed.values() for name in both}
    plain = {name: read for name, read in weights.items() if name not in parts}
    return plain | {
        stem: partial(_unpack, *(weights[name] for name in both)) for stem, both in packed.items()
    }


def _unpack(blocks: Callable[[], Tensor], scales: Callable[[], Tensor]) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks(), scales())


def _refusal(cause: str) -> InputError:
    return InputError(f"{cause}, and only gpt-oss's MXFP4 can be finetuned. Use the unquantized weights.")
