"""KV between simulated nodes: hand-offs, cached blocks that a node borrows, and split prompts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from engine.request import Load, State
from kv_cache.keys import BlockRef
from planner.loop import Machine, Range, SimulatedLoop
from planner.requests import SimulatedRequest
from planner.unshared import CountingCache, KeysNeeded
from protocol.wire import FromPeer, FromRanges

PEER = "peer"

_Load = Load[SimulatedRequest]


@dataclass(eq=False, kw_only=True)
class _Export(SimulatedRequest):
    receiver: "Handoffs"
    fills: _Load
    sent: int
    feeds: Range | None = None
    """The next range of a split prompt. Then KV leaves by layers, and `sent` counts those."""


class Handoffs:
    """Both ends of one node's transfers. To its scheduler, it is the source of KV."""

    def __init__(
        self,
        machine: Machine,
        name: str,
        peers: Mapping[str, "Handoffs"],
        loop: Callable[[], SimulatedLoop],
        one_machine: bool,
    ) -> None:
        self._clock, self._profile = machine.clock, machine.profile
        self._layers = len(self._profile.windows)
        self._name = name
        self._peers = peers
        self._loop = loop
        self._one_machine = one_machine
        self._exports: dict[_Load, tuple[Handoffs, _Export]] = {}
        """What other nodes are computing for this one."""
        self._ranges: dict[_Load, Range] = {}
        self._link_free_at = 0.0

    def take_in(self, request: SimulatedRequest) -> None:
        loop, nodes = self._loop(), request.answer.nodes
        if self._name in nodes and isinstance(loop.scheduler.cache, CountingCache):
            raise KeysNeeded
        nodes.add(self._name)
        loop.hold_up(self._profile.intake_seconds)
        loop.scheduler.add(request)

    # The receiving side.

    def order(self, request: SimulatedRequest) -> list[str]:
        return [PEER] if request.handoff else []

    def look_up(self, load: _Load) -> None:
        self._loop().soon(self._promise, load)

    def start(self, load: _Load) -> None:
        source = load.request.handoff
        assert source is not None
        if isinstance(source, FromRanges):
            self._start_range(load, source)
        elif source.holds is not None:
            peer = self._peers[source.id]
            has_all = peer._has_cached(load)
            sent_at = peer._send(load.end - load.start if has_all else 0, self)
            self._at_arrival(sent_at, self._received, load, has_all)
        else:
            # What only this node has, such as a chat's last answer, is not computed again.
            lender = FromPeer(self._name, "", "push", holds=load.start) if load.start else None
            self._ask(source.id, load, load.end, lender)

    def cancel(self, load: _Load) -> None:
        if entry := self._exports.pop(load, None):
            loop = entry[0]._loop()
            loop.soon(loop.scheduler.end, entry[1])
        if own := self._ranges.pop(load, None):
            self._loop().ranges.remove(own)

    def store(self, request: SimulatedRequest, refs: list[BlockRef]) -> None:
        """There are no tiers."""

    def _promise(self, load: _Load) -> None:
        request, end = load.request, load.end
        if load.has_ended:
            return
        match request.handoff:
            case FromPeer(holds=int(holds)):
                end = min(end, holds)
            case FromRanges(ranges=[*_, last]) if not request.export and last.end <= load.start:
                end = load.start
        self._loop().scheduler.promised(load, end)

    def _ask(
        self,
        name: str,
        load: _Load,
        end: int,
        handoff: FromPeer | FromRanges | None,
        feeds: Range | None = None,
    ) -> None:
        peer, request, now = self._peers[name], load.request, self._clock.now
        cache = peer._loop().scheduler.cache
        sequence = cache.open(request.sequence.tokens[:end], None)
        sequence.keys = request.sequence.keys[: end // cache.block_size]  # hashed once
        export = _Export(
            request.id,
            sequence,
            export=True,
            targets=request.targets_for_peer(now),
            precedence=request.precedence,
            arrived=now,
            answer=request.answer,
            handoff=handoff,
            receiver=self,
            fills=load,
            sent=0 if feeds else load.start,
            feeds=feeds,
        )
        self._exports[load] = (peer, export)
        peer._loop().soon(peer.take_in, export)

    def _start_range(self, load: _Load, source: FromRanges) -> None:
        start = max(load.start, source.ranges[-1].end) if source.ranges else load.start
        ready, computed = 0 if start > load.start else self._layers, partial(self._computed, load)
        own = self._loop().open_range(start, load.end, ready, computed, load.request.deadline)
        self._ranges[load] = own
        if not ready:
            self._ask(source.ranges[-1].id, load, start, FromRanges(source.ranges[:-1]), own)

    def _computed(self, load: _Load, layers: int) -> None:
        if layers == self._layers:
            del self._ranges[load]
            self._received(load, True)
        elif isinstance(load.request, _Export):
            self._send_layers(load.request, layers)

    def _received(self, load: _Load, whole: bool) -> None:
        if not load.has_ended:
            self._exports.pop(load, None)
            load.request.handoff, load.verified = None, len(load.refs) if whole else 0
            self._loop().scheduler.loaded(load)

    def _at_arrival(self, sent_at: float, change: Callable[..., None], *given: object) -> None:
        self._clock.at(sent_at + self._profile.handoff_seconds, self._loop().apply, change, *given)

    # The sending side.

    def push(self, export: SimulatedRequest) -> None:
        """An export has more KV. Each chunk leaves while the next is computed."""
        assert isinstance(export, _Export)
        ready, receiver = export.sequence.computed_tokens, export.receiver
        is_whole, loop = ready == export.target, self._loop()
        if export.state is State.ENDED:
            return
        if export.feeds and is_whole:
            self._send_layers(export, self._layers)
        elif not export.feeds and ready > export.sent:
            sent_at = self._send(ready - export.sent, receiver)
            export.sent = ready
            if is_whole:
                receiver._at_arrival(sent_at, receiver._received, export.fills, True)
        if is_whole:
            self._clock.at(self._link_free_at, loop.apply, loop.scheduler.end, export)

    def _send_layers(self, export: _Export, layers: int) -> None:
        tokens = (export.target - export.fills.start) * (layers - export.sent) / self._layers
        export.sent, sent_at = layers, self._send(tokens, export.receiver)
        export.receiver._at_arrival(sent_at, setattr, export.feeds, "ready", layers)

    def _send(self, tokens: float, receiver: "Handoffs") -> float:
        """Returns when the KV has left. A node sends one chunk at a time."""
        seconds = tokens * self._profile.transfer_seconds_per_token
        self._link_free_at = max(self._link_free_at, self._clock.now) + seconds
        if self._one_machine:
            self._loop().hold_up(seconds / 2)
            receiver._loop().hold_up(seconds / 2)
        return self._link_free_at

    def _has_cached(self, load: _Load) -> bool:
        cache = self._loop().scheduler.cache
        if isinstance(cache, CountingCache):
            return True  # Only a stream that is moving asks, and its old node holds its blocks.
        keys, find = load.request.sequence.keys, cache.pool.find
        hit = cache.longest_hit(
            cache.open([], None), load.end, lambda group, at: find(keys[at], group) is not None
        )
        return hit == load.end
