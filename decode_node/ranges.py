"""A split prompt as a source of KV. This node computes the load's last tokens, layer by layer, and
gets each layer's KV for the earlier ones from the node before it, which may do the same."""

import time
import uuid
from contextlib import ExitStack
from itertools import pairwise

from decode_node.handoffs import PeerHandoff
from decode_node.peers import Peers
from decode_node.reception import Reception, receiving
from engine.errors import LoadFailure
from engine.live_request import PEER, LiveRequest, PrefillReport
from engine.own_range import OwnRange
from engine.parcels import PackingList
from engine.request import Load
from protocol.jobs import Salt
from protocol.peers import Begin
from protocol.wire import FromPeer, PromptRange

MAX_RANGES = 7
_LAYERS_AHEAD = 2
"""One layer's parcels arrive while the layer before it is computed."""


class RangesHandoff:
    """`earlier` are the other nodes' ranges before this node's own. The first node has none."""

    is_computed = False

    def __init__(
        self,
        peers: Peers,
        earlier: list[PromptRange],
        push: bool,
        cache_salt: Salt,
    ) -> None:
        self._peers = peers
        self._engine = peers.node.engine
        self._earlier = earlier
        self._push = push
        self._cache_salt = cache_salt
        self._reception: Reception | None = None
        self._seconds = 0.0
        self._due = True
        self._instead: PeerHandoff | None = None
        """An ordinary hand-off from the first node. It needs none of a split's spare blocks."""

    @property
    def report(self) -> PrefillReport | None:
        if self._instead:
            return self._instead.report
        if self._reception is None or (report := self._reception.report) is None:
            return None
        # The nodes compute at the same time, so all that was no wait or transfer counts once.
        computing = self._seconds - report.queue_seconds - self._reception.seconds
        report.prefill_seconds = max(0.0, computing)
        return report

    def order(self, tiers: list[str]) -> list[str]:
        """The second turn is for `_instead`."""
        return [*tiers, PEER, PEER] if self._due else list(tiers)

    async def look_up(self, load: Load[LiveRequest]) -> int:
        if not self._due:
            return load.end if self._instead else load.start
        load.request.loads.is_split = True
        if objection := self._objection(load):
            self.close()
            raise LoadFailure("protocol", objection)
        # A node that needs no other's KV, and that no other waits for, computes as it always does.
        if not load.request.export and self._own_start(load) == load.start:
            self.close()
            return load.start
        return load.end

    async def fetch(self, load: Load[LiveRequest]) -> None:
        """Blocks are whole only after the last layer, so a failure keeps none of them."""
        if self._instead:
            await self._instead.fetch(load)
            return
        started = time.monotonic()
        try:
            await self._compute(load)
        except LoadFailure as failure:
            self._reception = None
            if failure.cause == "full" and self._earlier and not load.request.export:
                first = self._earlier[0]
                source = FromPeer(first.id, first.url, "push" if self._push else "pull")
                self._instead = PeerHandoff(self._peers, source, self._cache_salt)
            self.close()
            raise
        self.close()
        self._seconds = time.monotonic() - started
        load.verified = len(load.refs)
        load.request.loads.computed_from = self._own_start(load)

    def close(self) -> None:
        self._due = False

    def _own_start(self, load: Load[LiveRequest]) -> int:
        return max(load.start, self._earlier[-1].end) if self._earlier else load.start

    def _objection(self, load: Load[LiveRequest]) -> str | None:
        ranges, size = self._earlier, self._engine.layout.block_size
        names, ends = [each.id for each in ranges], [each.end for each in ranges]
        if not self._peers.node.info.computes_ranges:
            return "this model's prompts cannot be split"
        if len(ranges) > MAX_RANGES:
            return f"the prompt is split into {len(ranges)} ranges, and {MAX_RANGES} is the most"
        if len({*names, self._peers.node.info.id}) <= len(names):
            return f"a node takes two ranges of the prompt: {names}"
        if any(start >= end for start, end in pairwise([0, *ends, load.end + 1])):
            return f"the ranges' ends {ends} do not rise within the prompt's {load.end} tokens"
        if any(end % size and end != load.end for end in ends):
            return f"the ranges' ends {ends} are not all at the end of a block of {size} tokens"
        return None

    async def _compute(self, load: Load[LiveRequest]) -> None:
        engine, request, start = self._engine, load.request, self._own_start(load)
        awaited = engine.blocks_between(request, load.start, start) if start > load.start else []
        packing = PackingList(engine.layout, awaited)
        with ExitStack() as stack:
            room = _LAYERS_AHEAD * max(packing.counts)
            own = stack.enter_context(engine.ranges.open(load, start, room))
            if request.first_computed is None:
                request.first_computed = start
            if awaited:
                peer = await self._peers.link_to(self._earlier[-1].url)
                begin = self._begin(load, start)
                self._reception = stack.enter_context(
                    receiving(self._peers, peer, begin, sum(packing.counts), self._push)
                )
            await self._run_layers(own, packing)

    def _begin(self, load: Load[LiveRequest], end: int) -> Begin:
        timeline = load.request.timeline
        return Begin(
            id=uuid.uuid4().hex,
            tokens=load.request.sequence.tokens[:end],
            have=load.start,
            cache_salt=self._cache_salt,
            home=load.request.sequence.home,
            earlier_ranges=self._earlier[:-1],
            targets=load.request.targets_for_peer(time.monotonic()),
            precedence=load.request.precedence,
            request_id=timeline.request_id,
            trace=timeline.trace,
        )

    async def _run_layers(self, own: OwnRange, packing: PackingList) -> None:
        for layer in range(own.layers):
            await own.reach(layer + 1 - _LAYERS_AHEAD)
            blocks = own.for_parcels[layer % _LAYERS_AHEAD :: _LAYERS_AHEAD]
            parcels = packing.parcels(layer, own.tables, blocks)
            if self._reception:
                await self._reception.fill([parcel.ref for parcel in parcels])
            self._engine.ranges.add_layer(own, parcels)
        await own.reach(own.layers)
