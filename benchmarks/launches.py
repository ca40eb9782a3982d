"""Counts the launches of one decode step, and its bytes, with no GPU: the tensors have shapes but no data.

python -m benchmarks.launches
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from benchmarks.workloads import SHAPES
from torchtune_judges.config import SamplingConfig
from torchtune_judges.config.blocks import LoraConfig
from torchtune_judges.kernels import NF4_OPERATIONS, REFERENCE_KERNELS, Kernels
from torchtune_judges.kernels.fused import decode_linear, fused_kernels
from torchtune_judges.models import Architecture, Decoder
from torchtune_judges.models.cache import CacheLayout
from torchtune_judges.models.lora import freeze, with_adapters
from torchtune_judges.sampling.local.engine import BatchState, Engine
from torchtune_judges.sampling.local.scheduler import GPU_SCHEDULING

META = torch.device("meta")
GPU_KERNELS = replace(  # with cuBLAS's products, as on any GPU but a Hopper
    fused_kernels(torch.device("cuda"), torch.bfloat16), decode_linear=REFERENCE_KERNELS.decode_linear
)
HOPPER_KERNELS = replace(GPU_KERNELS, decode_linear=decode_linear)
FILTERS = [{}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.9, "min_p": 0.01}]


@contextmanager
def instead_of_launching(action: Callable[..., Any]) -> Iterator[None]:
    """Calls `action(kernel, *args, **keywords)` for each launch of a Triton kernel."""

    def launcher(kernel: Any, grid: Any) -> Callable[..., Any]:
        return lambda *args, **keywords: action(kernel, *args, **keywords)

    with patch.object(KernelInterface, "__getitem__", launcher):
        yield


class Launches(TorchDispatchMode):
    """Under inference mode, `linear`, `rms_norm` and attention arrive whole, and count as one launch each.

    A host sync raises: a tensor without data has no value to read, and none may be on the host.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.bytes = 0  # of each launch's inputs and outputs, as if it read or wrote each once

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = (self.on_the_device(values) for values in ((args, kwargs), result))
        storages = [tensor.untyped_storage() for tensor in inputs]
        makes_data = any(all(t.untyped_storage() is not old for old in storages) for t in outputs)
        name = operator.overloadpacket.__name__
        if operator._schema.is_mutable or (makes_data and "empty" not in name):
            self.counts[name] += 1
            self.bytes += _bytes(outputs if name == "embedding" else inputs + outputs)
        return result

    def note_triton(self, kernel: Any, *args: Any, **keywords: Any) -> None:
        self.bytes += _bytes(self.on_the_device((args, keywords)))
        self.counts[kernel.fn.__name__] += 1

    def on_the_device(self, values: Any) -> list[torch.Tensor]:
        tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
        if not all(tensor.is_meta for tensor in tensors):
            raise RuntimeError("A tensor is on the host.")
        return tensors


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def decode_step(
    arch: Architecture, cfg: SamplingConfig, kernels: Kernels, dtype: torch.dtype = torch.bfloat16
) -> Callable[[], None]:
    engine = Engine(arch, cfg, META, dtype, compile=False)
    engine.model.kernels = kernels
    return _step_of(engine)


def _step_of(engine: Engine) -> Callable[[], None]:
    arch = engine.model.arch
    slots = BatchState(
        arch, CacheLayout(32, 512, GPU_SCHEDULING.block_tokens), 256, [0], engine.model.embedding.weight
    )
    return lambda: engine.decode(slots, slots.size, slots.length)


def count_launches(step: Callable[[], Any]) -> Counter[str]:
    return _trace(step).counts


def decoding_bytes(arch: Architecture, quantize_base: bool, kernels: Kernels) -> int:
    """Of a step of 32 rows under LoRA. Each launch that is given the cache counts as reading all of it."""
    with patch.object(Decoder, "reader", lambda *_: lambda name, shape: torch.empty(shape, device=META)):
        base = freeze(Decoder(arch, META, kernels), {}, torch.bfloat16, quantize_base)
    engine = Engine(arch, SamplingConfig(), META, torch.bfloat16, compile=False)
    engine.load(with_adapters(base, LoraConfig()))
    return _trace(_step_of(engine)).bytes


def _trace(step: Callable[[], Any]) -> Launches:
    launches = Launches()
    with launches, instead_of_launching(launches.note_triton):
        step()
    return launches


if __name__ == "__main__":
    for keys in FILTERS:
        for name, kernels in [
            ("torch", REFERENCE_KERNELS),
            ("triton", GPU_KERNELS),
            ("Hopper", HOPPER_KERNELS),
        ]:
            counts = count_launches(decode_step(SHAPES["qwen2.5-1.5b"].arch, SamplingConfig(**keys), kernels))
            print(f"{name:<8}{counts.total():>5} launches with {keys or 'no filter'}")
    unpacking = replace(GPU_KERNELS, **{name: getattr(REFERENCE_KERNELS, name) for name in NF4_OPERATIONS})
    for name, quantize, kernels in [
        ("LoRA", False, GPU_KERNELS),
        ("QLoRA", True, GPU_KERNELS),
        ("QLoRA through torchao", True, unpacking),
    ]:
        print(f"{decoding_bytes(SHAPES['llama3.1-8b'].arch, quantize, kernels) / 1e9:6.1f} GB a step: {name}")
