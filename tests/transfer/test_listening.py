"""Where real processes listen, on a host that has more networks than the node was given."""

import json
import multiprocessing
import os
import subprocess
import sys

import psutil
import pytest

from kv_cache.shares import Share
from tests.support.checkpoints import tiny_model
from tests.support.cluster import service
from tests.support.namespaces import run_isolated, sh
from tests.support.transports import ONLY_TCP
from transfer.commands import Connect, Measure

NETWORKS = """
ip link add eth0 type veth peer name eth1
ip link add br0 type bridge
ip link add port0 master br0 type veth peer name port1
ip address add 10.78.0.1/24 dev eth0
ip address add 10.78.0.2/24 dev eth0
ip address add 10.78.0.3/24 dev eth0 label eth0:1
ip address add fd78::1/64 dev eth0 nodad
ip address add 10.79.0.1/24 dev eth1
ip address add 10.80.0.1/24 dev br0
ip address add 10.81.0.1/32 dev lo
for device in eth0 eth1 port0 port1 br0; do ip link set $device up; done
"""

# The node's address, --nixl-devices and the inherited variables; then where NIXL listens.
LISTENS = {
    "loopback": (("127.0.0.1", None, {}), ["127.0.0.1"]),
    "IPv6 loopback": (("::1", None, {"UCX_TCP_AF_PRIO": "inet6"}), ["127.0.0.1"]),
    "one address": (("10.79.0.1", None, {}), ["127.0.0.1"]),
    "the second of several": (("10.78.0.2", None, {}), ["127.0.0.1"]),
    "all are inherited": (("127.0.0.1", None, {"UCX_NET_DEVICES": "all"}), ["127.0.0.1"]),
    "its own is inherited": (("10.79.0.1", None, {"UCX_NET_DEVICES": "eth1"}), ["127.0.0.1"]),
    "a wildcard": (("0.0.0.0", None, {}), ["127.0.0.1"]),
    "one is inherited by a wildcard": (("::", None, {"UCX_NET_DEVICES": "eth1"}), ["127.0.0.1"]),
    "the option": (("127.0.0.1", "eth1", {"UCX_NET_DEVICES": "eth0"}), ["10.79.0.1"]),
    "a named bridge": (("10.80.0.1", "br0", {}), ["10.80.0.1"]),
}
PAIRED = [("fd78::1", None), ("10.78.0.1", "eth0"), ("10.80.0.1", "br0")]


@pytest.fixture(scope="module")
def seen():
    return run_isolated(__name__, tiny_model())


@pytest.mark.parametrize("case", LISTENS)
def test_nixl_listens_only_on_loopback_or_where_the_option_says(seen, case):
    assert seen[case] == LISTENS[case][1]


def test_a_loopback_device_whose_first_address_is_public_is_refused_with_the_way_out(seen):
    assert "lo, which is 10.81.0.1. Make that 127.0.0.1, or name" in seen["public lo"]


def test_nixl_connects_two_nodes_on_one_host_and_on_named_devices(seen):
    assert seen["paired"] == ["tcp/lo", "tcp/eth0", "tcp/br0"]


def test_a_node_its_ranks_the_doctor_and_the_benchmark_stay_on_loopback(seen):
    assert [addresses for addresses in seen["node"] if addresses] == [["127.0.0.1"]] * 2
    assert seen["doctor"] == seen["benchmark"] == ["127.0.0.1"]


def listening(pid=None):
    connections = psutil.Process(pid).net_connections("inet")
    return sorted({each.laddr.ip for each in connections if not each.raddr})


def in_a_fork(function, *arguments):
    """UCX takes its settings once for each process."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(120)


def mover_at(address, devices=None):
    from kv_cache.memory import BlockMemory
    from tests.support.scheduling import layout_of
    from transfer import ucx_settings
    from transfer.mover import Mover

    ucx_settings.configure(address, devices)
    layout = layout_of([None], block_size=16, width=64)
    return Mover(*(BlockMemory(Share(layout, range(2)), 1) for _ in range(2)), timeout=30)


def open_agent(address, devices=None, inherited=()):
    from engine.errors import StartupError

    os.environ.update(inherited)
    try:
        _kept_open = mover_at(address, devices)
    except StartupError as error:
        return str(error)
    return listening()


def pair_up(address, devices):
    os.environ["UCX_TLS"] = ONLY_TCP
    ours, theirs = mover_at(address, devices), mover_at(address, devices)
    assert not ours.handle(Measure("read", [0], [theirs.endpoint], [0], False)).result().cause
    return ours.handle(Connect([theirs.endpoint])).result().transports[0]


def open_doctor():
    from kvrelay.doctor import nixl
    from tests.doctor.test_machine import launch_of

    _kept_open = nixl._mover(launch_of(), 0)
    return listening()


def look(model):
    sh(NETWORKS)
    careless = {"UCX_NET_DEVICES": "all", "GLOO_SOCKET_IFNAME": "eth0"}
    options = {"nixl_devices": None, "tensor_parallel_size": 2, "wait": False}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    worker = [sys.executable, "-m", "benchmarks.workers.raw_nixl", "1", "4096"]
    with (
        service("prefill", model, env=careless, **options) as node,
        subprocess.Popen(worker, **pipes) as benchmark,
    ):
        import torch  # noqa: F401  NIXL imports it, and once is enough for all forks

        import tests.support.scheduling  # noqa: F401

        node.wait_healthy()  # by now, the kernel has long marked the devices as running
        seen = {"node": [listening(each.pid) for each in (node, *node.descendants())]}
        print("null", file=benchmark.stdin, flush=True)
        benchmark.stdout.readline()
        seen["benchmark"] = listening(benchmark.pid)
    seen |= {case: in_a_fork(open_agent, *given) for case, (given, _) in LISTENS.items()}
    seen["paired"] = [in_a_fork(pair_up, *given) for given in PAIRED]
    seen["doctor"] = in_a_fork(open_doctor)
    sh("ip address delete 127.0.0.1/8 dev lo")
    seen["public lo"] = in_a_fork(open_agent, "10.79.0.1")
    print(json.dumps(seen))


if __name__ == "__main__":
    look(sys.argv[1])
