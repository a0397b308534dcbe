"""A request's prefill node as a source of KV: directly, or through a shared tier."""

import time
import uuid

from decode_node.leases import LeaseClaim
from decode_node.peers import Peers, ReceivingLink
from decode_node.reception import receiving
from engine.errors import LoadFailure
from engine.live_request import PEER, LiveRequest, PrefillReport
from engine.request import Load
from protocol.jobs import Salt
from protocol.peers import Begin
from protocol.wire import FromPeer, FromStore


class StoreHandoff:
    """The tiers do the loading. This source is asked after them, so only if they lacked blocks."""

    is_computed = True

    def __init__(self, source: FromStore) -> None:
        self.report = PrefillReport(
            source.id, "store", cached_tokens=source.cached_tokens, prefill_seconds=source.seconds
        )
        self._due = True

    def order(self, tiers: list[str]) -> list[str]:
        return [*tiers, PEER] if self._due else list(tiers)

    async def look_up(self, load: Load[LiveRequest]) -> int:
        self._due = False
        if load.request.loads.failures:  # a tier has reported the loss already
            return load.start
        raise LoadFailure("missing", f"no disk or remote tier has what {self.report.node} stored")

    async def fetch(self, load: Load[LiveRequest]) -> None:
        raise AssertionError("it never promises anything")

    def close(self) -> None:
        self._due = False


class PeerHandoff:
    def __init__(
        self,
        peers: Peers,
        source: FromPeer,
        cache_salt: Salt,
        claim: LeaseClaim | None = None,
    ) -> None:
        self.report: PrefillReport | None = None
        self.is_computed = source.lease is not None or source.holds is not None
        self._peers = peers
        self._cache_salt = cache_salt
        self._holds = source.holds
        self._source = source
        self._claim = claim
        self._due = True

    def order(self, tiers: list[str]) -> list[str]:
        if not self._due or (self._claim and self._claim.in_use):
            return list(tiers)
        # The peer looks in its own tiers before it computes, and then sends what it found.
        after_peer = tiers if self.is_computed else self._source.tiers
        first = [tier for tier in tiers if tier == "host" or tier not in after_peer]
        return [*first, PEER, *(tier for tier in tiers if tier not in first)]

    async def look_up(self, load: Load[LiveRequest]) -> int:
        return load.end if self._holds is None else min(load.end, self._holds)

    async def fetch(self, load: Load[LiveRequest]) -> None:
        """After a preemption the peer is asked again, but not for a lease, which ends with it."""
        try:
            await self._receive(await self._peers.link_to(self._source.url), load)
        except LoadFailure:
            self.close()
            raise
        self.close()

    def close(self) -> None:
        self._due = False
        if self._claim:
            self._claim.release()

    async def _receive(self, peer: ReceivingLink, load: Load[LiveRequest]) -> None:
        source, label = self._source, load.request.timeline.request_id
        handoff, push = source.lease or uuid.uuid4().hex, source.transfer == "push"
        if peer.is_busy_with(handoff):
            raise LoadFailure("peer", "another request is using the lease")
        sequence, node = load.request.sequence, self._peers.node
        drafts = node.engine.draft_loads if peer.peer.info.drafter == node.info.drafter else None
        following = sequence.token_at(load.end)
        runs = drafts.lacking(load) if drafts and following is not None else []
        begin = Begin(
            id=handoff,
            tokens=sequence.tokens[: load.end],
            have=sequence.tokens_with_kv,
            state_at=load.start if sequence.state else None,
            cache_salt=self._cache_salt,
            home=sequence.home,
            leased=source.lease is not None,
            cached_only=self._holds is not None,
            targets=load.request.targets_for_peer(time.monotonic()),
            precedence=load.request.precedence,
            bundles_from=runs[0].start if runs else None,
            following=following if runs else None,
            request_id=label,
            trace=load.request.timeline.trace,
        )
        if self._claim:
            self._claim.in_use = True
        blocks = len(load.refs) + sum(len(run.refs) for run in runs)
        with receiving(self._peers, peer, begin, blocks, push) as reception:
            try:
                await reception.fill(load.refs)
            finally:
                load.verified, self.report = reception.verified, reception.report
                if self.report and source.lease:  # Its prompt was computed before this request.
                    self.report.queue_seconds = self.report.prefill_seconds = 0.0
            if drafts and runs:
                await drafts.receive(
                    load, runs, reception.fill, lambda: reception.verified - len(load.refs)
                )
