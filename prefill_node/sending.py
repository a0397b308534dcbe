"""The prefill end of a link: it computes what a decode node asks for, and sends it in chunks."""

import asyncio
import logging
import time
from functools import partial

from engine.errors import LoadFailure
from engine.live_request import RequestTimeline
from engine.parcels import PackingList
from engine.ranks.block_io import require_all
from kv_cache.keys import BlockRef
from kv_cache.shadows import Run
from node.roles import ExportSource
from prefill_node.exports import Export, Exports
from prefill_node.leases import Leases
from prefill_node.write_permits import WritePermits
from protocol.link import Link, LinkError
from protocol.peers import Begin, Chunk, Claim, Closed, End, Failed, Hello, ToSender
from transfer.commands import Seal, Transfer, Write
from transfer.geometry import at_home, has_stages
from transfer.handoff import Sender

logger = logging.getLogger(__name__)


class SendingLink:
    def __init__(
        self,
        all_exports: Exports,
        leases: Leases,
        permits: WritePermits,
        source_for: ExportSource,
        link: Link,
        peer: Hello,
        permit: str,
    ) -> None:
        self._node = all_exports.node
        self._all_exports = all_exports
        self._leases = leases
        self._permits = permits
        self._source_for = source_for
        self._link = link
        self._peer = peer
        self._permit = permit
        self._exports: dict[str, Export] = {}
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._writes: dict[str, Transfer] = {}

    async def run(self) -> None:
        try:
            reason = await self._link.run(self._received, partial(self._end_all, "it fell silent"))
            logger.info("The link from %s ended: %s.", self._peer.info.id, reason)
        finally:
            self._end_all("the link ended")

    def _received(self, message: ToSender) -> None:
        match message:
            case Claim(id=lease):
                self._claim(lease)
            case Begin():
                if message.id in self._sending:
                    raise LinkError("it began a hand-off twice")
                try:
                    export = self._exports[message.id] = self._export_for(message)
                except LoadFailure as failure:
                    self._end(message.id, str(failure))
                    self._link.send(Closed(id=message.id, error=str(failure)))
                else:
                    self._sending[message.id] = asyncio.create_task(self._send(message, export))
            case End(id=handoff):
                self._end(handoff, None)

    def _claim(self, lease: str) -> None:
        if export := self._leases.claim(lease):
            self._exports[lease] = export
            export.claimed = True

    def _export_for(self, begin: Begin) -> Export:
        node, tokens = self._node, begin.tokens
        if begin.leased:  # its Claim may have found no link
            self._claim(begin.id)
        if not begin.have < len(tokens) < node.info.max_model_len:
            raise LoadFailure("protocol", f"its context is {node.info.max_model_len} tokens")
        if max(max(tokens), begin.following or 0) >= node.vocab_size:
            raise LoadFailure("protocol", "a token id is out of range")
        if begin.earlier_ranges is not None and not node.info.computes_ranges:
            raise LoadFailure("protocol", "this model's prompts cannot be split")
        if begin.bundles_from is not None and not node.info.drafter:
            raise LoadFailure("protocol", "it has no drafter")
        if not begin.leased and begin.id not in self._exports:
            return self._new_export(begin)
        leased = self._exports.get(begin.id)
        if leased is None:
            raise LoadFailure("peer", "the lease has ended")
        if (leased.request.sequence.tokens, leased.cache_salt) != (tokens, begin.cache_salt):
            raise LoadFailure("peer", "the lease is for another prompt")
        leased.claimed = False
        return leased

    def _new_export(self, begin: Begin) -> Export:
        engine, source = self._node.engine, self._source_for(self._peer.info, begin)
        timeline = RequestTimeline(begin.request_id or begin.id, begin.trace)
        export = Export(
            self._all_exports,
            timeline,
            begin.tokens,
            begin.cache_salt,
            begin.targets,
            begin.precedence,
            source,
        )
        export.request.sequence.following = begin.following
        if not begin.cached_only:
            engine.add(export.request)
        elif not engine.hold_cached(export.request):
            export.release()
            raise LoadFailure("peer", "it no longer has those blocks")
        return export

    async def _send(self, begin: Begin, export: Export) -> None:
        refs = self._node.engine.blocks_between(export.request, begin.have, len(begin.tokens))
        try:
            if begin.earlier_ranges is None:
                await self._send_blocks(begin, export, refs)
            else:
                await self._send_parcels(begin, export, refs)
        except LoadFailure as failure:
            self._end(begin.id, f"{failure.cause}: {failure}", full=failure.cause == "full")
        except Exception as error:  # the receiver waits for as long as the link beats
            logger.exception("A hand-off failed.", extra={"request_id": export.timeline.request_id})
            self._end(begin.id, f"internal: {type(error).__name__}")
        else:
            if begin.slots is not None:  # pulled blocks stay until the receiver says End
                self._end(begin.id, None)

    async def _send_blocks(self, begin: Begin, export: Export, refs: list[BlockRef]) -> None:
        engine, request = self._node.engine, export.request
        size, end, drafts = engine.layout.block_size, len(begin.tokens), engine.draft_loads
        start = end if begin.bundles_from is None else begin.bundles_from
        runs = drafts.runs(request.sequence, start, end) if drafts else []
        _check_slots(begin, len(refs) + sum(len(run.refs) for run in runs))
        joined: set[int] = set()
        if has_stages(self._node.endpoints, self._peer.endpoints):
            joined = {
                at for at, ref in enumerate(refs) if not engine.layout.begins_family(ref.group)
            }
        sender = Sender([min(end, (ref.depth + 1) * size) for ref in refs], joined)
        while (needed := sender.waits_for) is not None:
            await export.reach(needed)
            batch = sender.next_batch(request.sequence.computed_tokens)
            slots = None if begin.slots is None else begin.slots[batch]
            await self._send_chunk(begin, export, engine.locate(request, refs[batch]), slots)
        if drafts and runs:
            async with drafts.packed(request.sequence, runs) as packed:
                await self._send_bundles(begin, export, packed, len(refs))
                if len(packed) < len(runs):
                    error = "it lacks the rest of the drafter's KV, or spare blocks for it"
                    self._link.send(Failed(id=begin.id, error=error, missing=True))
                if begin.slots is None:
                    await asyncio.Future()  # End cancels this task.

    async def _send_bundles(self, begin: Begin, export: Export, runs: list[Run], sent: int) -> None:
        for run in runs:
            slots = None if begin.slots is None else begin.slots[sent : sent + len(run.refs)]
            await self._send_chunk(begin, export, run.refs, slots)
            sent += len(run.refs)

    async def _send_parcels(self, begin: Begin, export: Export, refs: list[BlockRef]) -> None:
        """A push packs every layer into the same blocks. A pull needs all of them until its End."""
        engine, slots, sent = self._node.engine, begin.slots, 0
        packing = PackingList(engine.layout, refs)
        _check_slots(begin, sum(packing.counts))
        await export.leave_queue()  # Blocks that were borrowed earlier could keep it there.
        is_pull = slots is None
        count = sum(packing.counts) if is_pull else max(packing.counts)
        with engine.borrow(count, export.request.sequence.home) as spare:
            for layer in range(len(packing.counts)):
                tables = await export.reach_layer(layer)
                parcels = packing.parcels(layer, tables, spare[sent:] if is_pull else spare)
                await engine.pack(parcels)
                for first in range(0, len(parcels), Sender.MAX_BATCH):
                    batch = [parcel.ref for parcel in parcels[first : first + Sender.MAX_BATCH]]
                    theirs = None if slots is None else slots[sent : sent + len(batch)]
                    await self._send_chunk(begin, export, batch, theirs)
                    sent += len(batch)
            if is_pull:
                await asyncio.Future()  # End cancels this task.

    async def _send_chunk(
        self, begin: Begin, export: Export, refs: list[BlockRef], slots: list[int] | None
    ) -> None:
        node, started = self._node, time.monotonic()
        blocks, groups = [ref.block for ref in refs], [ref.group for ref in refs]
        by_block = {ref.block: sums for ref in refs if (sums := node.engine.checksums(ref))}
        unsealed = [ref for ref in refs if ref.block not in by_block]
        if slots is None:
            replies = require_all(await node.engine.io.ask(Seal(unsealed), refs))
        else:
            command = Write(
                unsealed, blocks, at_home(self._peer.endpoints, begin.home), slots, groups
            )
            write = self._writes[begin.id] = self._permits.write(self._permit, command, refs)
            replies = require_all(await asyncio.shield(write.results))
        by_head = (sums for reply in replies for sums in reply.checksums)
        for ref, *fresh in zip(unsealed, *by_head, strict=True):
            by_block[ref.block] = fresh
            # On stages, a checksum also covers bytes in the family's other blocks. The next
            # sequence may have other blocks there, whose KV was rounded differently.
            if node.engine.layout.is_alone(ref.group) or not has_stages(node.endpoints):
                node.engine.keep_checksums(ref, fresh)
        moved = node.bytes_of(len(refs))
        node.metrics.bytes_sent.inc(moved)
        export.timeline.stage("send", started).end(blocks=len(refs), bytes=moved)
        self._link.send(
            Chunk(
                id=begin.id,
                count=len(refs),
                checksums=[list(sums) for sums in zip(*(by_block[b] for b in blocks), strict=True)],
                blocks=blocks if slots is None else None,
                cached_tokens=export.cached_tokens,
                queue_seconds=export.timeline.queue_seconds,
                prefill_seconds=export.prefill_seconds,
                write_seconds=time.monotonic() - started,
            )
        )

    def _end(self, handoff: str, error: str | None, full: bool = False) -> None:
        """Release at once, but say Closed only when no write can land any more."""
        if export := self._exports.pop(handoff, None):
            export.release()
            if error is not None:
                logger.warning(
                    "Gave up a hand-off to %s: %s.",
                    self._peer.info.id,
                    error,
                    extra={"request_id": export.timeline.request_id},
                )
        if task := self._sending.pop(handoff, None):
            task.cancel()
            closed = Closed(id=handoff, error=error, full=full)
            write = self._writes.pop(handoff, None)
            if write is None or write.settled.done():
                self._link.send(closed)
                return
            if error is not None:  # the receiver should not wait for a write that may never end
                self._link.send(Failed(id=handoff, error=error))
            write.settled.add_done_callback(lambda _: self._link.send(closed))

    def _end_all(self, why: str) -> None:
        for handoff in list(self._exports):
            self._end(handoff, why)


def _check_slots(begin: Begin, blocks: int) -> None:
    if begin.slots is not None and len(begin.slots) != blocks:
        raise LoadFailure("protocol", f"{len(begin.slots)} slots for {blocks} blocks")
