"""Starts NIXL as a node does, in two processes, and moves blocks between them."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from engine.errors import StartupError
from kv_cache.memory import BlockMemory, Memory
from kv_cache.shares import Share
from kvrelay.doctor.findings import Finding
from kvrelay.doctor.host import gpus_in_use
from kvrelay.doctor.tiers import LAYOUT
from kvrelay.launcher import Launch
from kvrelay.listening import listen
from protocol.peers import RankEndpoint
from transfer import ucx_settings
from transfer.agent import opened_transports
from transfer.commands import Fill, Measure, Unpack
from transfer.mover import Mover
from transfer.probe import probe_refs

_BLOCKS = [0, 1]


def check(launch: Launch) -> Iterator[Finding]:
    if ucx_settings.is_off(launch.nixl_devices) and not launch.node.require_rdma:
        yield Finding("ok", "nixl", "--nixl-devices turns it off; all KV takes the encrypted link")
        return
    import torch  # noqa: F401  NIXL imports it, and once is enough for both processes

    os.environ["UCX_LOG_LEVEL"] = "debug"
    refs = probe_refs(LAYOUT, "", _BLOCKS)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        logging.disable()  # The parent logs the same warnings.
        with suppress(BaseException):
            ours.close()
            peer = _mover(launch, -1)
            sums = peer.handle(Fill(refs)).result().checksums
            theirs.send(msgspec.msgpack.encode((peer.endpoint, sums)))
            theirs.recv(1)
        os._exit(0)
    theirs.close()
    mover, offered = _mover(launch, 0), opened_transports()
    if not (greeting := ours.recv(2**20)):
        raise StartupError("NIXL starts in one process, but not in a second.")
    endpoint, sums = msgspec.msgpack.decode(greeting, type=tuple[RankEndpoint, list[list[int]]])
    for blocks, watch in ((_BLOCKS[:1], False), (_BLOCKS, True)):  # the first read connects
        read = mover.handle(Measure("read", blocks, [endpoint], blocks, watch)).result()
        if read.cause:
            raise StartupError(f"No block moves between two processes: {read.detail}")
    [route] = read.transports
    if mover.handle(Unpack(refs, _BLOCKS, sums)).result().count < len(refs):
        raise StartupError(f"Blocks that moved over {route} failed their checksums.")
    memory = "host" if endpoint.gpu is None else "GPU"
    detail = f"moved {memory} memory between processes over {route}; has {', '.join(offered)}"
    yield Finding("ok", "nixl", detail, data={"transport": route, "available": offered})


def _mover(launch: Launch, which_gpu: int) -> Mover:
    settings, heads = launch.node, range(LAYOUT.kv_heads)
    gpus = gpus_in_use(launch)

    def memory() -> Memory:
        if not gpus:
            return BlockMemory(Share(LAYOUT, heads), len(_BLOCKS))
        from engine.kernels.cuda import use_device
        from engine.kernels.cuda.memory import DeviceMemory

        return DeviceMemory(
            Share(LAYOUT, heads), len(_BLOCKS), use_device(f"cuda:{gpus[which_gpu]}")
        )

    cache, inbox = memory(), memory()
    address = ucx_settings.LOOPBACK
    if not launch.nixl_devices:  # with --require-rdma, the node's address decides
        with listen(settings.host, 0, has_secret=True) as listener:
            address = listener.getsockname()[0]
    ucx_settings.configure(address, launch.nixl_devices, settings.nixl_ports, settings.require_rdma)
    return Mover(cache, inbox, settings.peer_timeout)
