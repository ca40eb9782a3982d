"""The operations as Triton kernels. Importing this needs Triton, which torch's CUDA builds bring along.

Each kernel reads and writes the model's type, and computes in fp32. None tunes itself or sums with atomics,
so its results repeat. No kernel is specialized on a token count, so a new length compiles nothing.
"""

import torch

from torchtune_judges.kernels import PLAIN, Kernels
from torchtune_judges.kernels.fused.choice import choose_tokens
from torchtune_judges.kernels.fused.decode_attention import decode_attention
from torchtune_judges.kernels.fused.drafts import append_tokens
from torchtune_judges.kernels.fused.flash import packed_attention
from torchtune_judges.kernels.fused.nf4 import dequantize, nf4_linear
from torchtune_judges.kernels.fused.norm import add_norm
from torchtune_judges.kernels.fused.rope import rotate, rotate_into_cache
from torchtune_judges.kernels.fused.softmax import logit_gradient, pick_and_normalize
from torchtune_judges.kernels.fused.swiglu import swiglu


def fused_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    has_flash = device.type == "cuda" and dtype != torch.float32
    return Kernels(
        add_norm=add_norm,
        rotate=rotate,
        swiglu=swiglu,
        packed_attention=packed_attention if has_flash else PLAIN.packed_attention,
        pick_and_normalize=pick_and_normalize,
        logit_gradient=logit_gradient,
        rotate_into_cache=rotate_into_cache,
        decode_attention=decode_attention,
        choose_tokens=choose_tokens,
        append_tokens=append_tokens,
        dequantize=dequantize,
        nf4_linear=nf4_linear,
    )
