"""A model's operations that can be fused, and the table that picks an implementation of each.

`reference` implements them in torch, and `fused` as Triton kernels.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchtune_judges.kernels import reference

ELEMENTWISE = ("add_norm", "rotate", "swiglu", "choose_tokens")
NF4_OPERATIONS = ("dequantize", "nf4_linear")


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operation. The defaults, from `reference`, define what each must compute."""

    add_norm: Callable[..., tuple[Tensor, Tensor]] = reference.add_norm
    rotate: Callable[..., tuple[Tensor, Tensor]] = reference.rotate
    swiglu: Callable[[Tensor], Tensor] = reference.swiglu
    # In training and prefill
    packed_attention: Callable[..., Tensor] = reference.packed_attention
    pick_and_normalize: Callable[..., tuple[Tensor, Tensor]] = reference.pick_and_normalize
    logit_gradient: Callable[..., Tensor] = reference.logit_gradient
    # In decoding
    decode_linear: Callable[..., Tensor] = reference.decode_linear
    rotate_into_cache: Callable[..., tuple[Tensor, Tensor]] = reference.rotate_into_cache
    decode_attention: Callable[..., Tensor] = reference.decode_attention
    choose_tokens: Callable[..., tuple[Tensor, Tensor]] = reference.choose_tokens
    append_tokens: Callable[..., None] = reference.append_tokens
    # With `lora.quantize_base`
    dequantize: Callable[[Any], Tensor] = reference.dequantize
    nf4_linear: Callable[..., Tensor] = reference.nf4_linear

    def is_reference(self, name: str) -> bool:
        return getattr(self, name) is getattr(REFERENCE_KERNELS, name)

    def with_compiler(self) -> "Kernels":
        """Returns a copy with the elementwise reference operations compiled. New lengths do not recompile."""
        names = filter(self.is_reference, ELEMENTWISE)
        return replace(self, **{name: compiled(getattr(self, name)) for name in names})


REFERENCE_KERNELS = Kernels()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies torch.compile. As in torchtune, TORCH_COMPILE_BACKEND names the backend."""
    return torch.compile(function, dynamic=True, backend=os.environ.get("TORCH_COMPILE_BACKEND", "inductor"))
