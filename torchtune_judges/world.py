"""The processes of a run. Without torchrun there is one, in a group of its own, so no code has two paths."""

import ctypes
import os
import platform
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtune_judges.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype  # for compute; the optimizer's weights are always fp32

    @classmethod
    def join(cls, device_type: str | None = None, dtype: str | None = None) -> "World":
        """Starts the process group. Device and dtype default to the best that the machine has."""
        device = _pick_device(device_type)
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        compute = torch.bfloat16 if dtype == "bf16" or (dtype is None and has_bf16) else torch.float32
        if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            _keep_freed_memory()
        # Python objects travel over gloo, which leaves the GPUs' streams alone.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        elif not dist.is_initialized():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return cls(dist.get_rank(), dist.get_world_size(), device, compute)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, in the order of their ranks. It is also a barrier."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_lists(self, values: list[T]) -> list[T]:
        return [value for part in self.gather(values) for value in part]


def _pick_device(device_type: str | None) -> torch.device:
    if device_type == "cpu" or (device_type is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    local_rank, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if local_rank >= count:
        raise InputError(
            f"device: each process needs a GPU, but this machine has {count}. "
            "Lower --nproc_per_node, or set device=cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the kernel, and the next one then faults in page by page."""
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_mmap_max, 0)
    libc.mallopt(m_trim_threshold, -1)
