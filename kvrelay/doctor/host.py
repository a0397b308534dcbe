"""What the operating system gives a node: RDMA devices, and its limits."""

import logging
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.errors import StartupError
from kvrelay.doctor.findings import Finding, Status, size
from kvrelay.launcher import Launch
from node.devices import usable_gpus
from transfer import ucx, ucx_settings

SHARED_MEMORY = Path("/dev/shm")
VERBS = Path("/dev/infiniband")

_SHARED_BYTES_PER_RANK = 64 * 2**20
"""An allowance for UCX's queues and, among GPUs, NCCL's buffers."""
_SPARE_FILES = 256


@contextmanager
def unlogged() -> Iterator[None]:
    """Silence warnings that another check reports: those of the GPUs, and of the model's files."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def gpus_in_use(launch: Launch) -> list[int]:
    """The list is empty if they are unusable, so that other checks can go on with the CPU."""
    try:
        with unlogged():
            return usable_gpus(launch.node, max(launch.ranks))
    except StartupError:
        return []


def rdma(launch: Launch) -> Iterator[Finding]:
    if launch.node.require_rdma:
        ucx_settings.bar_tcp()
    if not ucx.rdma_devices():
        yield Finding("ok", "rdma", "no device; between hosts, KV moves over TCP")
        return
    ports = {
        f"{device}:{port.name}": (port / "state").read_text().split()[-1]
        for device in ucx.rdma_devices()
        for port in sorted((ucx.RDMA_FOLDER / device).glob("ports/*"))
    }
    detail = ", ".join(f"{port} is {state.lower()}" for port, state in ports.items())
    advice = None
    if "ACTIVE" not in ports.values():
        advice = "Check the cable and the subnet manager: `ibstat` must show an active port."
    elif not any(os.access(file, os.R_OK | os.W_OK) for file in VERBS.glob("uverbs*")):
        detail += f", but no {VERBS}/uverbs* can be opened"
        advice = f"Give this user or container {VERBS} (with Helm: the `rdma` value)."
    if advice is None:
        yield Finding("ok", "rdma", detail, data={"ports": ports})
    else:
        status: Status = "fail" if launch.node.require_rdma else "warn"
        yield Finding(status, "rdma", detail or "no device has a port", advice, {"ports": ports})


def locked_memory() -> Iterator[Finding]:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        yield Finding("ok", "locked-memory", "unlimited")
    elif not ucx.rdma_devices():
        yield Finding("ok", "locked-memory", f"{size(limit)}; only RDMA needs more")
    else:
        yield Finding(
            "warn",
            "locked-memory",
            f"{size(limit)}, and RDMA locks a node's whole KV cache",
            "Set `ulimit -l unlimited`; in a container, `memlock: -1`.",
        )


def shared_memory(launch: Launch) -> Iterator[Finding]:
    free, wanted = shutil.disk_usage(SHARED_MEMORY).free, sum(launch.ranks) * _SHARED_BYTES_PER_RANK
    detail = f"{size(free)} free in {SHARED_MEMORY}"
    if free >= wanted:
        yield Finding("ok", "shared-memory", detail)
    else:
        advice = (
            f"Allow {size(wanted)} or more: `shm_size` in Compose, `--shm-size` for Docker, "
            "`sharedMemory` with Helm."
        )
        yield Finding("warn", "shared-memory", f"only {detail}", advice)


def open_files(launch: Launch) -> Iterator[Finding]:
    """The proxy raises its limit to the hard one, and has a socket for each request."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    requests = launch.proxy.max_queued_requests
    requests += 2 * launch.node.max_num_seqs * launch.cluster.decode
    if limit == resource.RLIM_INFINITY or limit >= requests + _SPARE_FILES:
        yield Finding("ok", "open-files", f"{limit}, for up to {requests} requests")
    else:
        yield Finding(
            "warn",
            "open-files",
            f"{limit}, but the proxy admits {requests} requests, each with a socket",
            f"Raise the hard limit to {requests + _SPARE_FILES} (`ulimit -Hn`, or `nofile` for a "
            "container), or lower --max-queued-requests.",
        )
