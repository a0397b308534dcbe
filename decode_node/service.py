"""The decode role: it turns a router's choice of prefill node into a source of KV."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from decode_node.handoffs import PeerHandoff, StoreHandoff
from decode_node.leases import LeaseClaim
from decode_node.link_probe import probe_link
from decode_node.peers import Peers
from decode_node.ranges import RangesHandoff
from engine.live_request import Handoff
from kv_cache.states import snapshot_stride
from node import main
from node.core import NodeCore
from node.roles import MakePrefill, Roles
from node.settings import NodeSettings
from protocol import vouchers
from protocol.errors import ApiError
from protocol.jobs import Job
from protocol.peers import Begin
from protocol.wire import FromPeer, FromRanges, FromStore, NodeInfo, Probed


def run(
    settings: NodeSettings,
    listener: socket.socket,
    started: Callable[[], object],
    other: MakePrefill,
) -> int:
    """`kvrelay decode`. The node has the `other` role too, for switches and failovers."""
    return main.run(settings, "decode", listener, Roles(other, DecodeService), started)


class DecodeService:
    def __init__(self, node: NodeCore) -> None:
        self._node = node
        self._peers = Peers(node)
        self._claims: dict[LeaseClaim, None] = {}
        self.inbox = self._peers.inbox
        self.transfer_rate = self._peers.transfer_rate

    def handoff(self, job: Job, source: FromPeer | FromRanges | FromStore) -> Handoff:
        if isinstance(source, FromRanges):
            return RangesHandoff(
                self._peers, source.ranges, source.transfer == "push", job.cache_salt
            )
        if isinstance(source, FromStore):
            return StoreHandoff(source)
        layout = self._node.engine.layout
        if source.holds and layout.state_blocks:  # A stream can move only from its last snapshot.
            stride = snapshot_stride(layout.block_size)
            source = replace(source, holds=source.holds // stride * stride)
        claim = self._claim(source, job.request_id or job.id)
        return PeerHandoff(self._peers, source, job.cache_salt, claim)

    def export_source(self, peer: NodeInfo, begin: Begin) -> Handoff | None:
        if begin.earlier_ranges is not None:
            push = begin.slots is not None
            return RangesHandoff(self._peers, begin.earlier_ranges, push, begin.cache_salt)
        holds = begin.have if begin.state_at is None else begin.state_at
        if not holds or begin.cached_only:
            return None
        # What only the receiver has, such as a chat's last answer, is not computed again.
        source = FromPeer(id=peer.id, url=peer.url, transfer="push", holds=holds)
        return PeerHandoff(self._peers, source, begin.cache_salt)

    def redeem(self, params: dict[str, Any]) -> FromPeer | None:
        return vouchers.redeem(params, self._node.settings.cluster_secret)

    def decline(self, params: dict[str, Any]) -> None:
        with suppress(ApiError):
            if (source := self.redeem(params)) and (claim := self._claim(source, "")):
                claim.release()

    def give_back_leases(self) -> None:
        for claim in self._claims:
            claim.give_back()

    async def probe(self, url: str, report: Callable[[Probed], None]) -> None:
        await probe_link(self._node, self.inbox, url, report)

    def _claim(self, source: FromPeer, request_id: str) -> LeaseClaim | None:
        if source.lease is None:
            return None
        return LeaseClaim(self._peers, source.url, source.lease, request_id, self._claims)
