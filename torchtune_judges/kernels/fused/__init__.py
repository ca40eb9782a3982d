"""The operations as Triton kernels. Importing this needs Triton, which torch's CUDA builds include.

Each kernel reads and writes the model's dtype, and computes in fp32. None autotunes or sums with atomics, so
results are deterministic. None is specialized on a token count, so a new length compiles nothing.
"""

import torch

from torchtune_judges.kernels import REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.fused.activations import logit_gradient, pick_and_normalize, swiglu
from torchtune_judges.kernels.fused.attention import decode_attention, packed_attention
from torchtune_judges.kernels.fused.linear import decode_linear
from torchtune_judges.kernels.fused.nf4 import dequantize, nf4_linear
from torchtune_judges.kernels.fused.norm import add_norm
from torchtune_judges.kernels.fused.overlap import is_hopper
from torchtune_judges.kernels.fused.rope import rotate, rotate_into_cache
from torchtune_judges.kernels.fused.sampling import append_tokens, choose_tokens


def fused_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    has_flash = device.type == "cuda" and dtype != torch.float32
    # Other GPUs keep cuBLAS, since `decode_linear` is sized for Hopper's shared memory.
    has_products = device.type == "cpu" or (has_flash and is_hopper())
    return Kernels(
        add_norm=add_norm,
        rotate=rotate,
        swiglu=swiglu,
        packed_attention=packed_attention if has_flash else REFERENCE_KERNELS.packed_attention,
        pick_and_normalize=pick_and_normalize,
        logit_gradient=logit_gradient,
        decode_linear=decode_linear if has_products else REFERENCE_KERNELS.decode_linear,
        rotate_into_cache=rotate_into_cache,
        decode_attention=decode_attention,
        choose_tokens=choose_tokens,
        append_tokens=append_tokens,
        dequantize=dequantize,
        nf4_linear=nf4_linear,
    )
