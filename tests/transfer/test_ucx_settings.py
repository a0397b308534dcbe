"""What UCX is told on machines with RDMA. The cards are folders, laid out as in /sys."""

import os

import pytest

from engine.errors import StartupError
from engine.rendezvous import Rendezvous
from transfer import ucx, ucx_settings
from transfer.ucx_settings import configure

ADDRESSES = {"lo": "127.0.0.1", "eth0": "10.0.0.1", "bond0": "10.1.0.1", "ib1": "10.2.0.1"}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    files = {
        "mlx5_bond_0/ports/1/gid_attrs/ndevs/0": "bond0\n",
        "mlx4_0/ports/1/state": "4: ACTIVE\n",
        "mlx4_0/ports/2/state": "4: ACTIVE\n",
        "mlx4_0/device/net/ib1/dev_port": "1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    addresses = {name: [ucx_settings.ip_address(each)] for name, each in ADDRESSES.items()}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(ucx, "RDMA_FOLDER", tmp_path)
    monkeypatch.setattr(ucx_settings, "_addresses", lambda: addresses)
    monkeypatch.setattr(ucx_settings.socket, "if_nameindex", lambda: [*enumerate(ADDRESSES)])


@pytest.mark.parametrize(
    ("address", "inherited", "used", "warning"),
    [
        ("127.0.0.1", None, "lo", None),
        ("::ffff:127.0.0.1", None, "lo", None),
        ("10.1.0.1", None, "lo,mlx5_bond_0:1", None),
        ("10.2.0.1", None, "lo,mlx4_0:2", None),
        ("10.0.0.1", None, "lo", "To use RDMA (mlx4_0, mlx5_bond_0)"),
        ("10.2.0.1", "ib1", "lo", "not UCX_NET_DEVICES=ib1"),
        ("10.2.0.1", "^mlx4_0", "lo", None),
        ("10.2.0.1", "mlx4_0:1,mlx4_0:2", "lo,mlx4_0:2", "name them in --nixl-devices"),
        ("127.0.0.1", "mlx4_0:1", "lo", "name them in --nixl-devices"),
        ("0.0.0.0", "mlx4_0:1", "lo,mlx4_0:1", None),
        ("0.0.0.0", "eth0", "lo", "name them in --nixl-devices"),
        ("0.0.0.0", None, "lo,mlx4_0:1,mlx4_0:2,mlx5_bond_0:1", None),
    ],
)
def test_only_rdma_ports_with_the_nodes_address_are_used_and_a_loss_is_logged(
    caplog, address, inherited, used, warning
):
    if inherited:
        os.environ["UCX_NET_DEVICES"] = inherited
    configure(address)
    assert os.environ.get("UCX_NET_DEVICES") == used
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("address", "devices", "require_rdma", "networks"),
    [
        ("10.0.0.1", None, False, ("loopback",)),
        ("10.2.0.1", None, False, ("loopback", "rdma")),
        ("0.0.0.0", None, True, ("rdma",)),
        ("10.0.0.1", "lo", False, ("loopback",)),
        ("10.0.0.1", "eth0", False, ("named",)),
        ("10.0.0.1", "mlx4_0:1, eth0", False, ("rdma", "named")),
        ("10.0.0.1", "all", False, ("loopback", "rdma", "named")),
    ],
)
def test_a_rank_offers_its_peers_only_what_nixl_may_use(address, devices, require_rdma, networks):
    configure(address, devices, require_rdma=require_rdma)
    assert ucx_settings.networks() == networks


def test_require_rdma_refuses_to_go_without_nixl():
    with pytest.raises(StartupError, match="which --nixl-devices none turns off"):
        configure("0.0.0.0", "None", require_rdma=True)


def test_require_rdma_needs_a_port_that_has_the_nodes_address_or_is_named(monkeypatch, tmp_path):
    for address in ("127.0.0.1", "10.0.0.1"):
        with pytest.raises(StartupError, match="such as --nixl-devices mlx4_0:1"):
            configure(address, require_rdma=True)
    configure("10.2.0.1", require_rdma=True)
    assert os.environ["UCX_NET_DEVICES"] == "mlx4_0:2"
    configure("127.0.0.1", "mlx4_0:1", require_rdma=True)
    assert os.environ["UCX_NET_DEVICES"] == "mlx4_0:1"
    monkeypatch.setattr(ucx, "RDMA_FOLDER", tmp_path / "none")
    with pytest.raises(StartupError, match="no RDMA device"):
        configure("0.0.0.0", require_rdma=True)


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("", "^sysv,tcp"),
        ("all", "^sysv,tcp"),
        ("rc_x,cuda_copy,self", "rc_x,cuda_copy,self"),
        ("srd, tcp, cuda", "srd,cuda"),
        (r"\rc_verbs,ud:aux,\tcp,tcp:aux", r"\rc_verbs,ud:aux"),
        ("^cuda_ipc", "^sysv,cuda_ipc,tcp"),
        ("^tcp,gdr_copy", "^sysv,gdr_copy,tcp"),
    ],
)
def test_require_rdma_takes_only_tcp_out_of_the_users_transports(given, used):
    os.environ["UCX_TLS"] = given
    for _ in range(2):
        configure("0.0.0.0", require_rdma=True)
        assert os.environ["UCX_TLS"] == used


@pytest.mark.parametrize("given", ["tcp", "tcp,sm,self,cuda"])
def test_require_rdma_refuses_transports_without_rdma(given):
    os.environ["UCX_TLS"] = given
    with pytest.raises(StartupError, match=f"UCX_TLS={given} allows no RDMA transport"):
        configure("0.0.0.0", require_rdma=True)


def test_nccl_does_not_inherit_the_network_of_a_training_job():
    os.environ |= {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_COMM_ID": "10.0.0.1:9", "NCCL_DEBUG": "WARN"}
    Rendezvous("a file").confine_nccl()
    left = {name: value for name, value in os.environ.items() if name.startswith("NCCL")}
    assert left == {
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_SOCKET_FAMILY": "AF_INET",
        "NCCL_DEBUG": "WARN",
    }
