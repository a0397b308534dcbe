"""Puts together the engine's rank and its mover. Each rank but the first runs this module."""

import gc
import signal
import sys
import threading
from concurrent.futures import Future
from functools import partial
from typing import NoReturn

import msgspec

from engine.errors import StartupError
from engine.ranks.commands import Command, Handler, Result, Run, TierCommand
from engine.ranks.pipe import IMPORTED, STARTED, NodePipe
from engine.ranks.range_commands import Pack
from engine.ranks.rank import Rank, RankSetup
from node.settings import NodeSettings
from sandbox.parent import die_with_parent
from telemetry.logs import configure_logging
from transfer import ucx_settings
from transfer.carriers import TlsPort
from transfer.commands import TransferCommand
from transfer.mover import Mover


def start_rank(settings: NodeSettings, setup: RankSetup, index: int) -> tuple[Rank, Handler]:
    ucx_settings.configure(
        setup.address, settings.nixl_devices, settings.nixl_ports, settings.require_rdma
    )
    rank = Rank(settings, setup, index)
    if rank.inbox is None:
        return rank, rank.handle
    port = None if settings.require_rdma else _tls_port(settings, setup)
    mover = Mover(rank.cache, rank.inbox, settings.peer_timeout, port)

    def handle(command: Command) -> Future[Result]:
        if isinstance(command, TransferCommand):
            return mover.handle(command)
        return rank.handle(command)

    return rank, handle


def _tls_port(settings: NodeSettings, setup: RankSetup) -> TlsPort:
    return TlsPort(
        secret=settings.cluster_secret,
        address=setup.address,
        advertised_host=setup.advertised_host or setup.address,
        ports=settings.nixl_ports,
        without_nixl=ucx_settings.is_off(settings.nixl_devices),
    )


def main(descriptor: int, index: int, node_id: str) -> NoReturn:
    die_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):  # a node needs all of its ranks while it drains
        signal.signal(number, signal.SIG_IGN)
    configure_logging(f"{node_id}/rank-{index}")
    pipe = NodePipe(descriptor)
    pipe.send(IMPORTED)
    options, setup = msgspec.msgpack.decode(
        pipe.receive()[1], type=tuple[dict[str, object], RankSetup]
    )
    try:
        rank, handle = start_rank(NodeSettings.model_validate(options), setup, index)
    except StartupError as error:
        pipe.send(STARTED, Result("startup", str(error)))
        # Ending now would fail the other ranks too, and their errors could be reported first.
        while True:
            pipe.receive()
    gc.freeze()  # Otherwise a full collection would walk torch's modules, inside a step.
    pipe.send(STARTED, Result(count=rank.weight_bytes))
    threading.Thread(target=pipe.beat, name="beat", daemon=True).start()
    decoder: msgspec.msgpack.Decoder[Command]
    decoder = msgspec.msgpack.Decoder(Run | Pack | TierCommand | TransferCommand)
    while True:
        call, data = pipe.receive()
        command = decoder.decode(data)
        future = rank.run(command.plan, None) if isinstance(command, Run) else handle(command)
        future.add_done_callback(partial(pipe.answer, call))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
