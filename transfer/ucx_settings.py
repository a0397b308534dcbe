"""Tells UCX, NIXL's back end, where it may listen and which transports it may use.

UCX opens a TCP port on every network device that it is allowed, and asks for no secret there.
Whoever reaches that port can read and write all of the process's memory, registered or not.
So unless the operator names devices, it gets only loopback, and RDMA ports, where it opens none.
"""

import logging
import os
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import psutil

from engine.errors import StartupError
from protocol.link import GIVE_UP_SECONDS
from transfer import ucx

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"

# How the names of UCX's RDMA transports, and of their aliases, begin.
_RDMA_TRANSPORTS = ("ib", "rc", "dc", "ud", "srd", "gga", "ugni")


def configure(
    address: str, devices: str | None = None, ports: str | None = None, require_rdma: bool = False
) -> None:
    """Call it before the first agent is made. `address` is the one that the node listens on."""
    if is_off(devices):
        if require_rdma:
            raise StartupError("--require-rdma needs NIXL, which --nixl-devices none turns off.")
        return
    if require_rdma:
        bar_tcp()
    _bar_system_v()
    if devices:
        os.environ["UCX_NET_DEVICES"] = devices
        if not _read_list(devices)[0]:  # UCX passes over a bridge, even one that is named
            os.environ.setdefault("UCX_TCP_BRIDGE_ENABLE", "y")
    else:
        _confine(_parsed(address), require_rdma)
    if ports:
        os.environ["UCX_TCP_PORT_RANGE"] = ports
    # A transfer ends only when it lands or its connection fails. Left to itself, Linux takes a
    # quarter of an hour to fail a connection to a host that has vanished.
    os.environ.setdefault("UCX_TCP_USER_TIMEOUT", f"{GIVE_UP_SECONDS:g}s")


def is_off(devices: str | None) -> bool:
    """Whether --nixl-devices asks for no NIXL at all."""
    return (devices or "").strip().lower() == "none"


def networks() -> tuple[str, ...]:
    """The kinds of device that `configure` has left to UCX."""
    devices = {
        "loopback": ["lo"],
        "rdma": list(_rdma_ports()),
        "named": [device for _, device in socket.if_nameindex() if device != "lo"],
    }
    return tuple(kind for kind, names in devices.items() if _selected(names))


def bar_tcp() -> None:
    """Take TCP out of UCX_TLS, and keep the rest of what the user chose there."""
    if not ucx.rdma_devices():
        raise StartupError(
            "--require-rdma is set, but this machine has no RDMA device "
            "(/sys/class/infiniband is empty), so KV would move over TCP."
        )
    given = os.environ.get("UCX_TLS", "")
    barring, names = _read_list(given)
    # A backslash turns aliases off, and ":aux" allows a transport only for setting up others.
    others = [name for name in names if name.lstrip("\\").partition(":")[0] != "tcp"]
    if barring:
        os.environ["UCX_TLS"] = "^" + ",".join([*others, "tcp"])
        return
    if not any(name.lstrip("\\").startswith(_RDMA_TRANSPORTS) for name in others):
        raise StartupError(
            f"--require-rdma is set, but UCX_TLS={given} allows no RDMA transport. "
            "Add one, such as rc, or unset UCX_TLS."
        )
    if others != names:
        logger.warning("--require-rdma takes tcp out of UCX_TLS=%s.", given)
    os.environ["UCX_TLS"] = ",".join(others)


def _bar_system_v() -> None:
    """UCX opens its System V memory to the user's whole group. Its POSIX memory is private."""
    barring, names = _read_list(os.environ.get("UCX_TLS", ""))
    if barring and "sysv" not in names:
        os.environ["UCX_TLS"] = "^" + ",".join(["sysv", *names])


def _confine(address: IPv4Address | IPv6Address, require_rdma: bool) -> None:
    rdma = _rdma_ports_with(address)
    if require_rdma and not rdma:
        raise StartupError(
            f"--require-rdma is set, but no RDMA port has this node's address, {address}. Name "
            f"the devices that NIXL may use, such as --nixl-devices {ucx.rdma_devices()[0]}:1."
        )
    # An inherited list may narrow the choice of RDMA ports. Only --nixl-devices may widen it.
    chosen = _selected(rdma)
    used = (chosen or rdma) if require_rdma else [_loopback_device(), *chosen]
    inherited = os.environ.get("UCX_NET_DEVICES", "")
    os.environ["UCX_NET_DEVICES"] = ",".join(used)
    barring, names = _read_list(inherited)
    if not barring and not all(any(_names(name, each) for each in used) for name in names):
        logger.warning(
            "NIXL uses %s, not UCX_NET_DEVICES=%s, because it asks for no secret. "
            "To let it use other devices, name them in --nixl-devices.",
            *(",".join(used), inherited),
        )
    elif ucx.rdma_devices() and not rdma and not address.is_loopback:
        logger.warning(
            "KV moves between hosts over the encrypted link, because no RDMA port has this node's "
            "address, %s. To use RDMA (%s), name the devices in --nixl-devices.",
            *(address, ", ".join(ucx.rdma_devices())),
        )


def _loopback_device() -> str:
    """UCX takes no address. It listens on a device's first one, which may be any for lo too."""
    os.environ["UCX_TCP_AF_PRIO"] = "inet,inet6"  # It pairs only addresses of one family.
    first = min(_addresses().get("lo", []), key=lambda each: each.version, default=None)
    if first is None or not first.is_loopback:
        raise StartupError(
            f"NIXL listens on the first address of the device lo, which is {first or 'missing'}. "
            f"Make that {LOOPBACK}, or name a private network's device in --nixl-devices."
        )
    return "lo"


def _selected(devices: list[str]) -> list[str]:
    """Those that UCX_NET_DEVICES allows."""
    barring, names = _read_list(os.environ.get("UCX_NET_DEVICES", ""))
    return [each for each in devices if any(_names(name, each) for name in names) != barring]


def _names(name: str, device: str) -> bool:
    """An RDMA card's name stands for all of its ports."""
    return name in (device, device.partition(":")[0])


def _addresses() -> dict[str, list[IPv4Address | IPv6Address]]:
    """Each device's addresses, in the order in which UCX sees them."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        label: [_parsed(entry.address) for entry in entries if entry.family in families]
        for label, entries in psutil.net_if_addrs().items()
    }


def _rdma_ports() -> dict[str, Path]:
    """Each port's folder, by a name such as mlx5_0:1."""
    ports = sorted(ucx.RDMA_FOLDER.glob("*/ports/*"))
    return {f"{port.parents[1].name}:{port.name}": port for port in ports}


def _rdma_ports_with(address: IPv4Address | IPv6Address) -> list[str]:
    """The RDMA ports that carry this address's traffic. A wildcard has them all."""
    # A device's further address may have a label such as eth0:1.
    devices = [label.partition(":")[0] for label, own in _addresses().items() if address in own]
    return [
        name
        for name, port in _rdma_ports().items()
        if address.is_unspecified or any(_carries(port, device) for device in devices)
    ]


def _carries(port: Path, device: str) -> bool:
    # With RoCE, each of the port's addresses names its device, which may be a bond or a VLAN.
    for entry in port.glob("gid_attrs/ndevs/*"):
        with suppress(OSError):  # an unused entry cannot be read
            if entry.read_text().strip() == device:
                return True
    # With InfiniBand, the device belongs to the same card, and counts its ports from 0.
    number = port.parents[1] / "device" / "net" / device / "dev_port"
    return number.exists() and int(number.read_text()) + 1 == int(port.name)


def _parsed(address: str) -> IPv4Address | IPv6Address:
    parsed = ip_address(address.partition("%")[0])
    return (parsed.ipv4_mapped or parsed) if isinstance(parsed, IPv6Address) else parsed


def _read_list(text: str) -> tuple[bool, list[str]]:
    """One of UCX's lists: whether it bars its names instead of allowing them, and the names."""
    text = text.strip()
    names = [name.strip() for name in text.removeprefix("^").split(",") if name.strip()]
    return (True, []) if names in ([], ["all"]) else (text.startswith("^"), names)
