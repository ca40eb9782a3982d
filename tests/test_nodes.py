"""Traps that show only with several nodes."""

import os
import socket
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from torchtune_judges.errors import RunError
from torchtune_judges.processes import world

INTERFACES = {"lo": "127.0.0.1", "eth0": "192.0.2.7", "ib0": "198.51.100.7"}


@pytest.fixture
def connect(monkeypatch):
    """Connects on a node with those interfaces, whose route to the first node starts at `route`."""

    def connect(route, init=lambda *args, **keys: None, **variables):
        node = {"GROUP_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        monkeypatch.setattr(os, "environ", node | variables)
        addresses = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
        monkeypatch.setattr(world.psutil, "net_if_addrs", lambda: addresses)
        probe = MagicMock()
        probe.return_value.__enter__.return_value.getsockname.return_value = (INTERFACES[route], 0)
        monkeypatch.setattr(socket, "socket", probe)
        monkeypatch.setattr(world.dist, "init_process_group", init)
        world.connect("gloo", timedelta(seconds=1))
        return os.environ.get("GLOO_SOCKET_IFNAME")

    return connect


@pytest.mark.parametrize(
    ("route", "variables", "expected"),
    [
        ("eth0", {}, "eth0"),
        ("eth0", {"NCCL_SOCKET_IFNAME": "=ib0"}, "ib0"),
        ("eth0", {"NCCL_SOCKET_IFNAME": "^docker,lo"}, "eth0"),
        ("eth0", {"GLOO_SOCKET_IFNAME": "ib0"}, "ib0"),
        ("eth0", {"GROUP_WORLD_SIZE": "1"}, None),
        ("lo", {}, None),
    ],
)
def test_gloo_gets_the_interface_that_leads_to_the_other_nodes(connect, route, variables, expected):
    assert connect(route, **variables) == expected


def test_nodes_that_cannot_connect_are_told_what_to_set(connect):
    with pytest.raises(RunError, match=r"(?s)connectFullMesh.*GLOO_SOCKET_IFNAME.*lo, eth0, ib0"):
        connect("lo", MagicMock(side_effect=RuntimeError("Gloo connectFullMesh failed")))
