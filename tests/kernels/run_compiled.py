"""Runs what Triton's compiler makes of each kernel, in bf16 and with a GPU's launch constants, on a CPU.

ttsem executes the compiled form, and checks each access for its bounds and for races. This must run without
TRITON_INTERPRET. It prints each operation's error, and what ttsem says of two planted faults.
"""

import dataclasses
import importlib
import json
from types import SimpleNamespace

import torch
from ttsem.sanitize import KernelFault, session

from benchmarks.workloads import SHAPES
from torchtune_judges.config import SamplingConfig
from torchtune_judges.kernels import REFERENCE_KERNELS
from torchtune_judges.kernels.fused import fused_kernels, overlap, sampling
from torchtune_judges.models.base import Attention, Projection
from torchtune_judges.training.kernel_choice import KernelCases, largest_error

PLACE = torch.device("cpu"), torch.bfloat16
FUSED = fused_kernels(*PLACE)
SAMPLING = SamplingConfig(temperature=0.9, top_k=50, top_p=0.9, min_p=0.01)
ARCH = dataclasses.replace(SHAPES["qwen2.5-0.5b"].arch, qk_norm=True)
LAYERS = [Attention(8, 1, 64, window=128, has_sinks=True), Attention(2, 1, 512, softcap=50.0)]
MATRICES = SimpleNamespace(projections={width: Projection(width, {}) for width in (ARCH.dim, 75)})
SHAPES_OF = {
    "decode_attention": SimpleNamespace(attention=[ARCH.attention[0], *LAYERS]),
    "dequantize": MATRICES,
    "nf4_linear": MATRICES,
}


def error_of(name):
    trials = (
        (KernelCases(SHAPES_OF.get(name, ARCH), SAMPLING, *PLACE), version)
        for version in (FUSED, REFERENCE_KERNELS)
    )
    return largest_error(*(getattr(trial, name)(getattr(version, name)) for trial, version in trials))


def with_a_block_past_the_end(name):
    def faulty(*arguments):
        entry = next(argument for argument in arguments if hasattr(argument, "cache"))
        entry.rows.table[-1, -1] = len(entry.cache)
        return getattr(FUSED, name)(*arguments)

    try:
        getattr(KernelCases(ARCH, SAMPLING, *PLACE), name)(faulty)
    except KernelFault as fault:
        return str(fault)
    return "unnoticed"


if __name__ == "__main__":
    attention = importlib.import_module("torchtune_judges.kernels.fused.attention")
    for constant in (sampling.PARTS, sampling.BLOCK, attention.PROGRAMS):
        constant["cpu"] = constant["cuda"]
    attention.is_hopper = lambda: True
    overlap.is_hopper = lambda: False  # ttsem cannot run the instructions that overlap two kernels
    with session(cuda_is_cpu=False):
        names = [field.name for field in dataclasses.fields(FUSED) if not FUSED.is_reference(field.name)]
        errors = {name: error_of(name) for name in names}
        faults = [with_a_block_past_the_end(name) for name in ("rotate_into_cache", "decode_attention")]
    print(json.dumps([errors, faults]))
