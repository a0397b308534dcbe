"""The receiver's end of a probe between two nodes."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal

from decode_node.lost_writers import after_last_write
from engine.errors import LoadFailure
from engine.ranks.block_io import require_all
from node.core import NodeCore
from node.probe_talk import ProbeTalk, probe_blocks
from protocol.link import GIVE_UP_SECONDS, Dialled, LinkError
from protocol.peers import Hello
from protocol.wire import Measurement, Probed
from transfer import ucx
from transfer.commands import Measure, Transfer, Unpack, start_transfer
from transfer.inbox import Inbox
from transfer.probe import (
    PROBE_PATH,
    Enough,
    Sent,
    ToProber,
    Want,
    probe_refs,
    probe_step,
    whole_steps,
)

_TIMED_ROUNDS = 3
_SLOW_SECONDS = 0.5
"""A transfer that takes this long is not repeated: once gives its speed well enough."""


async def probe_link(
    node: NodeCore, inbox: Inbox, url: str, report: Callable[[Probed], None]
) -> None:
    """It reports once: when the sender is done, or has fallen silent."""
    secret, timeout = node.settings.cluster_secret, node.settings.peer_timeout
    result = Probed(rdma_devices={node.info.id: ucx.rdma_devices()})
    with ExitStack() as held:
        try:
            talk = ProbeTalk(node, await Dialled.open(url + PROBE_PATH, secret, timeout), ToProber)
            held.callback(talk.link.abort)
            peer = await talk.greet()
        except LinkError as error:
            result.cause, result.detail = "unreachable", f"{url}: {error}"
            report(result)
            return
        running = asyncio.create_task(talk.run())
        held.callback(running.cancel)
        held.enter_context(node.ranks_connected(peer))
        most = min(probe_blocks(node), (inbox.free - inbox.pull_reserve) // 2)
        with node.engine.spare_blocks(most) as spare:
            blocks = whole_steps(node.engine.layout, spare)
            slots = (inbox.reserve_for_push(len(blocks)) if blocks else None) or []
            receiver = _Receiver(node, inbox, talk, peer, blocks, slots, result)
            try:
                await receiver.run()
            finally:
                receiver.release_slots(url)
        talk.link.send(Enough())
        # The sender closes the link when it has released its blocks.
        if stuck := talk.link.silent:
            report(result)
        await asyncio.wait([running], timeout=GIVE_UP_SECONDS)
    if not stuck:
        report(result)


class _Receiver:
    def __init__(
        self,
        node: NodeCore,
        inbox: Inbox,
        talk: ProbeTalk,
        peer: Hello,
        blocks: list[int],
        slots: list[int],
        result: Probed,
    ) -> None:
        self._node = node
        self._inbox = inbox
        self._talk = talk
        self._peer = peer
        self._blocks = blocks
        self._slots = slots
        self._result = result
        self._write_unconfirmed = False
        self._last_read: Transfer | None = None

    async def run(self) -> None:
        try:
            if not self._slots:
                raise LoadFailure("busy", f"{self._node.info.id} has no blocks or slots to spare")
            await self._measure("push")
            await self._measure("pull")
        except LoadFailure as failure:
            self._result.cause, self._result.detail = failure.cause, str(failure)

    def release_slots(self, url: str) -> None:
        """A probe stops at its first failure, so at most one transfer can still land."""
        inbox, slots = self._inbox, self._slots
        if self._write_unconfirmed:
            inbox.set_aside(slots)
            after_last_write(self._node, url, self._peer, lambda: inbox.release(slots))
        elif self._last_read is not None and not self._last_read.settled.done():
            inbox.set_aside(slots)
            self._last_read.settled.add_done_callback(lambda _: inbox.release(slots))
        else:
            inbox.release(slots)

    async def _measure(self, way: Literal["push", "pull"]) -> None:
        """A small round completes the connection. The watched one touches the rest's pages."""
        await self._round(way, probe_step(self._node.engine.layout))
        rounds = [await self._round(way, len(self._slots), watch=True)]
        while len(rounds) <= _TIMED_ROUNDS and rounds[-1].seconds < _SLOW_SECONDS:
            rounds.append(await self._round(way, len(self._slots)))
        seconds, watched = min(each.seconds for each in rounds), rounds[0]
        self._result.measurements.append(
            Measurement(
                way=way, bytes=watched.bytes, seconds=seconds, transports=watched.transports
            )
        )

    async def _round(
        self, way: Literal["push", "pull"], count: int, watch: bool = False
    ) -> Measurement:
        io, layout, seed = self._node.engine.io, self._node.engine.layout, uuid.uuid4().hex
        offered = self._slots[:count] if way == "push" else None
        self._write_unconfirmed = way == "push"
        sent = await self._ask(Want(seed=seed, count=count, slots=offered, watch=watch))
        self._write_unconfirmed = False
        count, seconds, transports = len(sent.blocks), sent.seconds, sent.transports
        slots, refs = self._slots[:count], probe_refs(layout, seed, self._blocks[:count])
        if way == "pull":
            read = Measure("read", slots, self._peer.endpoints, sent.blocks, watch, home=0)
            self._last_read = start_transfer(io, read)
            replies = require_all(await asyncio.shield(self._last_read.results))
            seconds = max(reply.seconds for reply in replies)
            transports = [name for reply in replies for name in reply.transports]
        good = min(reply.count for reply in await io.ask(Unpack(refs, slots, sent.checksums), refs))
        if good < count:
            raise LoadFailure("corrupt", f"block {good} of {count} in a {way} failed its checksum")
        size = self._node.bytes_of(count)
        return Measurement(way=way, bytes=size, seconds=seconds, transports=sorted(set(transports)))

    async def _ask(self, want: Want) -> Sent:
        self._talk.link.send(want)
        sent = await self._talk.hear()
        if not isinstance(sent, Sent):
            raise LoadFailure("protocol", "the peer greeted twice")
        if sent.cause:
            raise LoadFailure(sent.cause, sent.detail)
        count, shape = len(sent.blocks), list(map(len, sent.checksums))
        layout = self._node.engine.layout
        fits = 0 < count <= want.count and not count % probe_step(layout)
        if not fits or shape != [count] * layout.kv_heads:
            raise LoadFailure("protocol", "the peer's checksums do not fit its blocks")
        self._result.rdma_devices[self._peer.info.id] = sent.rdma_devices
        return sent
