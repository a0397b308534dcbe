"""The one network device that NCCL is given."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from engine.errors import StartupError
from engine.rendezvous import Rendezvous

DEVICES = {
    "eth0": ["192.0.2.1", "10.1.0.2"],
    "eth0:1": ["10.2.0.2"],
    "eth1": ["fd00::2", "10.0.0.2"],
}


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    def entry(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return SimpleNamespace(address=address, family=family)

    listed = {name: list(map(entry, addresses)) for name, addresses in DEVICES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_COMM_ID": "host:1"})


@pytest.mark.parametrize(("address", "family"), [("10.0.0.2", "AF_INET"), ("fd00::2", "AF_INET6")])
def test_nccl_gets_the_device_that_has_the_private_address(address, family):
    Rendezvous("store", address=address).confine_nccl()
    named = {name: value for name, value in os.environ.items() if name.startswith("NCCL")}
    assert named == {"NCCL_SOCKET_IFNAME": "=eth1", "NCCL_SOCKET_FAMILY": family}


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("10.1.0.2", "the first address of eth0, which is 192.0.2.1"),
        ("10.2.0.2", "the first address of eth0, which is 192.0.2.1"),
        ("10.3.0.2", "no network device has that address"),
    ],
)
def test_an_address_that_nccl_cannot_be_held_to_is_refused(address, cause):
    with pytest.raises(StartupError, match=cause):
        Rendezvous("store", address=address).confine_nccl()
