"""The receiving end of one hand-off: it takes what a peer pushes or offers into our own blocks."""

import asyncio
import logging
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from decode_node.peers import Incoming, Peers, ReceivingLink
from engine.errors import LoadFailure
from engine.live_request import PrefillReport
from engine.ranks.block_io import require_all
from engine.ranks.commands import Result
from kv_cache.keys import BlockRef
from protocol.peers import ENCRYPTED, Begin
from transfer.commands import Pull, Unpack, start_transfer
from transfer.geometry import has_stages
from transfer.handoff import BlockBatch, Receiver

logger = logging.getLogger(__name__)


class Reception:
    def __init__(self, peers: Peers, peer: ReceivingLink, incoming: Incoming) -> None:
        self.verified = 0
        """How many of the hand-off's blocks have arrived and passed their checksums."""
        self._node = peers.node
        self._inbox = peers.inbox
        self._peer = peer
        self._incoming = incoming
        self._busy = 0.0
        self._has_stages = has_stages(self._node.endpoints, peer.peer.endpoints)

    @property
    def seconds(self) -> float:
        """What both ends have spent on moving blocks."""
        return self._busy + self._incoming.write_seconds

    @property
    def report(self) -> PrefillReport | None:
        if (chunk := self._incoming.last_chunk) is None:
            return None
        return PrefillReport(
            self._peer.peer.info.id,
            ENCRYPTED if ENCRYPTED in self._peer.transports else "nixl",
            "pulled" if self._incoming.receiver.slots is None else "pushed",
            chunk.cached_tokens,
            chunk.queue_seconds,
            chunk.prefill_seconds,
        )

    async def fill(self, refs: list[BlockRef]) -> None:
        """Take the hand-off's next blocks. Raises LoadFailure if they do not all arrive."""
        receiver, done = self._incoming.receiver, 0
        while done < len(refs):
            batch = await self._next_batch(len(refs) - done)
            started, part = time.monotonic(), refs[done : done + len(batch.places)]
            cuts = self._cuts(part)
            if receiver.slots is None:
                await self._pull(part, batch, cuts)
            else:
                unpack = Unpack(part, batch.places, batch.checksums)
                self._accept(part, await self._node.engine.io.ask(unpack, part))
                receiver.unpacked(self.verified)
            self._busy += time.monotonic() - started
            done += len(part)

    async def _next_batch(self, most: int) -> BlockBatch:
        incoming = self._incoming
        while not incoming.receiver.batches:
            if incoming.failure is not None:
                raise incoming.failure
            incoming.news.clear()
            await incoming.news.wait()
        batch = incoming.receiver.batches.popleft()
        if len(batch.places) > most:
            raise LoadFailure("protocol", "the peer announced parcels of two layers at once")
        return batch

    def _cuts(self, refs: list[BlockRef]) -> Sequence[int]:
        """After how many of these blocks a command may end."""
        if not self._has_stages:
            return range(1, len(refs) + 1)
        try:
            runs = self._node.engine.layout.family_runs([ref.group for ref in refs])
        except ValueError as error:
            raise LoadFailure("protocol", f"in the peer's chunk, {error}") from error
        return [run.stop for run in runs]

    async def _pull(self, refs: list[BlockRef], batch: BlockBatch, cuts: Sequence[int]) -> None:
        """Blocks pass through the inbox, so that a read that ends late can hurt nothing else."""
        inbox, done = self._inbox, 0
        while done < len(refs):
            slots = await self._slots(len(refs) - done)
            # As many families as fit the slots, but at least one.
            fitting = max(bisect_right(cuts, done + len(slots)) - 1, bisect_right(cuts, done))
            part = slice(done, cuts[fitting])
            sums = [head[part] for head in batch.checksums]
            pull = Pull(refs[part], slots, self._peer.peer.endpoints, batch.places[part], sums)
            read = start_transfer(self._node.engine.io, pull, refs[part])
            try:
                self._accept(refs[part], require_all(await asyncio.shield(read.results)))
            finally:
                if read.settled.done():
                    inbox.release(slots)
                else:
                    inbox.set_aside(slots)
                    read.settled.add_done_callback(lambda _, late=slots: inbox.release(late))  # type: ignore[misc]
            done = part.stop

    async def _slots(self, count: int) -> list[int]:
        inbox, deadline = self._inbox, time.monotonic() + self._node.settings.peer_timeout
        while not (slots := inbox.reserve_for_pull(count, self._peer.peer.info.incarnation)):
            # A read in progress has a deadline, but a late one keeps its slots for any time.
            if time.monotonic() > deadline and inbox.has_late_reads:
                raise LoadFailure("timeout", "reads from a stalled peer hold the inbox")
            await asyncio.sleep(0.001)
        return slots

    def _accept(self, refs: list[BlockRef], replies: list[Result]) -> None:
        good = min(reply.count for reply in replies)
        self.verified += good
        self._node.metrics.bytes_received.inc(sum(reply.moved for reply in replies))
        if good < len(refs):
            bad, layout = refs[good], self._node.engine.layout
            past_kv = bad.group - len(layout.groups)
            what = "the recurrent state" if past_kv < layout.state_blocks else "a bundle"
            what = f"block {bad.depth}" if past_kv < 0 else what
            detail = f"{what} from {self._peer.peer.info.id} failed its checksum"
            raise LoadFailure("corrupt", detail)


@contextmanager
def receiving(
    peers: Peers, peer: ReceivingLink, begin: Begin, blocks: int, push: bool
) -> Iterator[Reception]:
    """Begin a hand-off of so many blocks, with slots if it is a push, and end it afterwards."""
    node = peers.node
    receiver = Receiver(peers.inbox, blocks, node.engine.layout.kv_heads, push)
    if push and receiver.slots is None:
        node.metrics.inbox_full.inc()
        logger.info("The inbox is full; pulling.", extra={"request_id": begin.request_id})
    incoming = peer.begin(replace(begin, slots=receiver.slots), receiver)
    reception = Reception(peers, peer, incoming)
    try:
        yield reception
    finally:
        peer.end(begin.id, incoming)
    node.metrics.transfer_seconds.inc(reception.seconds)
    layout = node.engine.layout
    state = layout.state_tokens
    peers.transfer_rate.add(len(begin.tokens) - begin.have + state, reception.seconds)
