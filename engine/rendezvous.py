"""Where a node's ranks find each other, and on which address each of them then listens.

torch's store, gloo and NCCL ask for no secret. So on one host the store is a file and the ranks
stay on loopback, and across hosts they all keep to the node's private network.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
from msgspec import Struct
from msgspec.structs import replace

from engine.errors import StartupError

_dist: Any = torch.distributed  # its stubs leave out the stores


class Rendezvous(Struct, frozen=True):
    store: str
    """A file that no earlier node has used or, with a `port`, the address of host 0."""
    port: int | None = None
    address: str = "127.0.0.1"
    """This host's own."""
    group: str = ""

    def of(self, group: str) -> "Rendezvous":
        """Each group of ranks meets under a name of its own."""
        return replace(self, group=group)

    def open(self, ranks: int, timeout: float) -> Any:
        """The group's store. NCCL goes on using it after the start, so it outlives its file."""
        if self.port is None:
            # torch opens the file anew for every call. The descriptor is kept until the end.
            descriptor = os.open(self.store + self.group, os.O_RDWR | os.O_CREAT, 0o600)
            store = _dist.FileStore(f"/proc/self/fd/{descriptor}", ranks)
        else:
            shared = _dist.TCPStore(self.store, self.port, timeout=timedelta(seconds=timeout))
            store = _dist.PrefixStore(self.group, shared)
        store.set_timeout(timedelta(seconds=timeout))
        return store

    def confine_nccl(self) -> None:
        """Machines that also run training jobs often set its variables to their public network."""
        # Without "=", the name would be a prefix.
        os.environ["NCCL_SOCKET_IFNAME"] = f"={_device_with(self.address)}"
        os.environ["NCCL_SOCKET_FAMILY"] = family_of(self.address).name
        for name in ("NCCL_COMM_ID", "NCCL_OOB_NET_ENABLE", "NCCL_RAS_ADDR"):
            os.environ.pop(name, None)


def serve_store(address: str) -> Any:
    """The store of a node with several hosts. It listens on its `port` for as long as it is kept.

    Unless torch is handed a socket, it listens on every address.
    """
    listener = socket.create_server((address, 0), family=family_of(address))
    port = listener.getsockname()[1]
    return _dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _device_with(address: str) -> str:
    """NCCL can be given only a device, and listens on that device's first address."""
    devices, family = psutil.net_if_addrs(), family_of(address)
    for label, entries in devices.items():
        if any(entry.address == address for entry in entries):
            device = label.partition(":")[0]  # NCCL would read the end of "eth0:1" as a port.
            own = (each.address for each in devices.get(device, ()) if each.family == family)
            if (first := next(own, None)) != address:
                raise StartupError(
                    f"NCCL would not listen on {address}, but on the first address of {device}, "
                    f"which is {first}. Give the node's private network a device of its own"
                )
            return device
    raise StartupError(f"NCCL cannot listen on {address}, since no network device has that address")
