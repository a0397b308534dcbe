"""The sender's end of a probe between two nodes."""

import asyncio
from contextlib import ExitStack, suppress

from engine.errors import LoadFailure
from engine.ranks.block_io import require_all
from node.core import NodeCore
from node.probe_talk import ProbeTalk, probe_blocks
from prefill_node.write_permits import WritePermits
from protocol.link import LinkError, Socket
from protocol.peers import Hello
from transfer import ucx
from transfer.commands import Fill, Measure
from transfer.geometry import at_home
from transfer.probe import Sent, ToProbed, Want, probe_refs, whole_steps


async def answer_probe(node: NodeCore, permits: WritePermits, socket: Socket) -> None:
    """Only the receiver reports what goes wrong."""
    talk = ProbeTalk(node, socket, ToProbed)
    with suppress(LinkError, LoadFailure), ExitStack() as held:
        permit = held.enter_context(permits.grant())
        peer = await talk.greet(permit)
        held.callback(asyncio.create_task(talk.run()).cancel)
        held.enter_context(node.ranks_connected(peer))
        blocks = held.enter_context(node.engine.spare_blocks(probe_blocks(node)))
        while isinstance(want := await talk.hear(), Want):
            try:
                talk.link.send(await _send(node, permits, peer, permit, want, blocks[: want.count]))
            except LoadFailure as failure:
                talk.link.send(Sent(cause=failure.cause, detail=str(failure)))


async def _send(
    node: NodeCore, permits: WritePermits, peer: Hello, permit: str, want: Want, blocks: list[int]
) -> Sent:
    if not (blocks := whole_steps(node.engine.layout, blocks)):
        raise LoadFailure("busy", f"{node.info.id} has no blocks to spare")
    io, refs = node.engine.io, probe_refs(node.engine.layout, want.seed, blocks)
    sums = [head for reply in await io.ask(Fill(refs), refs) for head in reply.checksums]
    sent = Sent(blocks=blocks, checksums=sums, rdma_devices=ucx.rdma_devices())
    if want.slots is not None:
        if len(want.slots) < len(blocks):
            raise LoadFailure("protocol", f"{len(want.slots)} slots for {len(blocks)} blocks")
        ranks = at_home(peer.endpoints, 0)
        write = Measure("write", blocks, ranks, want.slots[: len(blocks)], want.watch)
        replies = require_all(await asyncio.shield(permits.write(permit, write, refs).results))
        sent.seconds = max(reply.seconds for reply in replies)
        sent.transports = [name for reply in replies for name in reply.transports]
    return sent
