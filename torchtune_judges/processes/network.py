"""Connects the processes of a run that torchrun started."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch.distributed as dist

from torchtune_judges.errors import RunError


def connect(backend: str, timeout: timedelta) -> None:
    """gloo listens at the address of the host's name, which other nodes often cannot reach. NCCL does not."""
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
    """The interface that NCCL is told to use, or else the one that leads to the first node."""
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
