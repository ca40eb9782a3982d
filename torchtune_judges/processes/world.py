"""`World`, a run's ranks. Without torchrun, one rank has a group of its own, so the code has one path."""

import ipaddress
import os
import random
import socket
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtune_judges.errors import InputError, RunError
from torchtune_judges.processes.cpu import has_bf16_instructions, tune_for_cpu

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype  # for compute; the optimizer's weights are always fp32
    replicas: int = 1  # each holds one whole set of shards
    timeout_seconds: float = 3600

    @classmethod
    def join(
        cls,
        device_type: str | None = None,
        dtype: str | None = None,
        timeout_seconds: float = 3600,
        hybrid_sharding: bool = False,
    ) -> "World":
        """Starts the process group. Device and dtype default to the fastest that the machines have."""
        device = _pick_device(device_type)
        if device.type == "cpu":
            tune_for_cpu()
        # Python objects travel over gloo, which leaves the GPUs' streams alone.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if "RANK" in os.environ:
            connect(backend, timedelta(seconds=timeout_seconds))
        elif not dist.is_initialized():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        rank, size = dist.get_rank(), dist.get_world_size()
        world = cls(rank, size, device, torch.float32, timeout_seconds=timeout_seconds)
        # Nodes may differ, and all must compute in one type.
        if dtype == "bf16" or (dtype is None and all(world.gather(_has_bf16(device)))):
            world = replace(world, dtype=torch.bfloat16)
        if not hybrid_sharding:
            return world
        node_sizes = set(world.gather(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        if len(node_sizes) > 1:
            raise InputError(
                f"hybrid_sharding: all nodes need the same number of processes, not {node_sizes}."
            )
        return replace(world, replicas=size // node_sizes.pop())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def shards(self) -> int:
        return self.size // self.replicas

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The device mesh for FSDP. Every rank must first access it at the same point."""
        if self.replicas == 1:
            return init_device_mesh(self.device.type, (self.size,), mesh_dim_names=("shard",))
        # `init_device_mesh` would give its groups torch's default time-out.
        ranks = torch.arange(self.size).view(self.replicas, self.shards)
        timeout = timedelta(seconds=self.timeout_seconds)
        groups = [dist.new_subgroups_by_enumeration(grid.tolist(), timeout)[0] for grid in (ranks.T, ranks)]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=("replicate", "shard"))

    def barrier(self) -> None:
        self.gather(None)

    def seed_libraries(self, seed: int, step: int) -> None:
        """Seeds the global RNGs. The recipe does not use them, but a judge may, and must be reproducible."""
        number = self.library_seed(seed, step)
        random.seed(number)
        np.random.seed(number)
        torch.manual_seed(number)

    def library_seed(self, seed: int, step: int) -> int:
        return int(np.random.SeedSequence([seed, step, self.rank]).generate_state(1)[0])

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order. It is also a barrier.

        This is where the other ranks learn that one has failed: see `StopSignal.sharing_failures`.
        """
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        if failure := next((value for value in values if isinstance(value, Failure)), None):
            raise Failed(RunError(failure.description))
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """Works like `gather` on rank 0. The other ranks get an empty list."""
        if self.size == 1:
            return [value]
        self.barrier()  # notices any rank that has failed meanwhile
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values if self.is_main else None, dst=0)
        return values if self.is_main else []

    def from_main(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        return self.gather(value)[0]

    def total(self, count: int) -> int:
        return sum(self.gather(count))

    def gather_lists(self, values: list[T]) -> list[T]:
        return [value for part in self.gather(values) for value in part]


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_bf16_instructions()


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
    # cuDNN's attention builds a plan for each exact shape, and our shapes change with every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", local_rank)


class Stopped(BaseException):
    """Raised on every rank at once. A judge's `except Exception` does not catch it."""

    def __init__(self, number: int) -> None:
        self.signal = number


class Failed(Stopped):
    """A stop caused by an error on some rank. Once the run is saved, `error` is raised in its place."""

    def __init__(self, error: Exception) -> None:
        super().__init__(0)
        self.error = error

    def explain(self, place: str, outcome: str) -> None:
        if isinstance(self.error, InputError | RunError):
            self.error.args = (f"{place}: {self.error}\n{outcome}",)
        else:
            self.error.add_note(f"{place}: the error above ended the run. {outcome}")


@dataclass(frozen=True)
class Failure:
    """What a failed rank sends to `World.gather`, in place of the value that the others expect."""

    description: str


def connect(backend: str, timeout: timedelta) -> None:
    """Starts the process group. Unlike NCCL, gloo defaults to the host name's often unreachable address."""
    has_other_nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1
    if has_other_nodes and "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _outward_interface()):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        dist.init_process_group(backend, timeout=timeout)
    except RuntimeError as error:
        if not has_other_nodes:
            raise
        raise RunError(
            f"The nodes could not connect: {error}\nOn each, set GLOO_SOCKET_IFNAME to the network "
            f"interface that reaches the others. This one has {', '.join(psutil.net_if_addrs())}."
        ) from None


def _outward_interface() -> str | None:
    """Returns the interface that NCCL is told to use, or else the one that leads to the first node."""
    interfaces = psutil.net_if_addrs()
    if (for_nccl := os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")) in interfaces:
        return for_nccl
    family, kind, _, _, first_node = socket.getaddrinfo(
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(first_node)  # this only picks a route; it sends nothing
        own = probe.getsockname()[0]
    if ipaddress.ip_address(own).is_loopback:
        return None
    return next((name for name, known in interfaces.items() if own in [a.address for a in known]), None)
