"""Makes a model, or a sampler's cache, of the family that a shape belongs to."""

import torch
from torch import Tensor

from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.models.base import LanguageModel, ModelShape
from torchtune_judges.models.cache import Cache, CacheLayout, KVCache
from torchtune_judges.models.hf import HFArchitecture, HFDecoder, hf_cache
from torchtune_judges.models.native import Decoder


def build_model(
    arch: ModelShape, device: torch.device, dtype: torch.dtype, kernels: Kernels = REFERENCE_KERNELS
) -> LanguageModel:
    """One that is to compute in `dtype`. Its parameters are in fp32, on the meta device."""
    if isinstance(arch, HFArchitecture):
        return HFDecoder(arch, device, dtype, kernels)
    return Decoder(arch, device, kernels)  # type: ignore[arg-type]


def build_cache(arch: ModelShape, layout: CacheLayout, like: Tensor) -> Cache:
    if isinstance(arch, HFArchitecture):
        return hf_cache(arch, layout, like)
    return KVCache(arch.attention, layout, like)
