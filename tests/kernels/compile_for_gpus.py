"""Compiles every launch of a decode step and a training pass, as Triton would on a GPU. It needs none.

It must run without TRITON_INTERPRET. It prints a JSON line for each distinct binary.
"""

import dataclasses
import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.launches import FILTERS, GPU_KERNELS, HOPPER_KERNELS, META, decode_step, instead_of_launching
from benchmarks.workloads import SHAPES
from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels.attention import CacheEntry, PagedRows
from torchtune_judges.kernels.fused import attention, overlap
from torchtune_judges.kernels.reference import Matrices
from torchtune_judges.models import Decoder
from torchtune_judges.models.logprobs import CHUNK_ELEMENTS
from torchtune_judges.models.lora import DECODING_ROWS, quantized
from torchtune_judges.models.native import FEW_ROWS

QWEN2 = dataclasses.replace(SHAPES["qwen2.5-1.5b"].arch, num_layers=2)
# With norms on its heads, and a vocabulary that is a multiple of nothing.
QWEN3 = dataclasses.replace(QWEN2, dim=5120, num_heads=40, num_kv_heads=8, qk_norm=True, vocab_size=50257)
binaries = {}


def compile_only(kernel, *args, **keywords):
    binary = kernel.warmup(*args, grid=(1,), **keywords)
    binaries[binary.hash] = binary
    if keywords.get("launch_pdl"):
        before, wait, _ = binary.asm["ptx"].partition("griddepcontrol.wait")
        assert wait and not re.search(r"(ld|st)\.global|cp\.async", before), f"{binary.name} does not wait"


def training_pass(arch, dtype, num_tokens):
    model, tokens = Decoder(arch, META, GPU_KERNELS).to(dtype), torch.zeros(num_tokens, device=META).long()
    hidden = model.hidden_states(tokens, tokens, lambda layer, q, kv: q + kv[:, :1])
    model.head.logprobs(hidden, tokens, 0.7, GPU_KERNELS).sum().backward()


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    attention.is_hopper = overlap.is_hopper = lambda: capability == 90
    CHUNK_ELEMENTS["meta"] = CHUNK_ELEMENTS["cuda"]
    with instead_of_launching(compile_only):
        for arch, dtype, samplings in [
            (QWEN2, torch.bfloat16, [*FILTERS, {"temperature": 0}]),
            (QWEN3, torch.float32, FILTERS[-1:]),
        ]:
            for keys in samplings:
                decode_step(arch, SamplingConfig(**keys), GPU_KERNELS, dtype)()
            training_pass(arch, dtype, 4096)
            count = len(binaries)
            training_pass(arch, dtype, 4999)
            assert len(binaries) == count, "a new length compiled a kernel"
        if capability == 90:
            decode_step(QWEN2, SamplingConfig(), HOPPER_KERNELS)()
            for rows in (1, FEW_ROWS):
                shapes = [(rows, 4096), (4096, 4096), (4096,), (256, 4096), (4096, 256)]
                x, *matrices = (torch.empty(shape, device=META).bfloat16() for shape in shapes)
                HOPPER_KERNELS.decode_linear(x, Matrices(*matrices), in_parts=True)
        indices = torch.empty(4, 64, device=META).long()
        for head_dim, dtype in [(256, torch.bfloat16), (512, torch.bfloat16), (256, torch.float32)]:
            shapes = [(4, 8, head_dim), (99, 8, 16, head_dim), (8,)]
            q, cache, sinks = (torch.empty(shape, device=META, dtype=dtype) for shape in shapes)
            entry = CacheEntry(cache, PagedRows(indices, indices[0, :4], 900, 16))
            GPU_KERNELS.decode_attention(q, entry, window=512, softcap=50.0, sinks=sinks)
        for dtype in (torch.bfloat16, torch.float32):
            weight = quantized(torch.empty(512, 1024, device=META, dtype=dtype))
            GPU_KERNELS.dequantize(weight)
            for rows in (1, 32, DECODING_ROWS):
                x, addend = (torch.empty(rows, width, device=META, dtype=dtype) for width in (1024, 512))
                GPU_KERNELS.nf4_linear(x, weight, addend)
    return binaries.values()


if __name__ == "__main__":
    for binary in main(int(sys.argv[1])):
        print(json.dumps([binary.name, len(binary.asm["cubin"]), binary.metadata.shared]))
