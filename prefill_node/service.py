"""The prefill role, and its three ways to give KV away: over a link, a store or a lease."""

import logging
import socket
import time
from collections.abc import Callable

from engine.errors import LoadFailure
from engine.live_request import RequestTimeline
from engine.ranks.block_io import require_all
from engine.ranks.commands import Store
from engine.request import State
from engine.running_job import LeasedPrompt
from node import main
from node.core import NodeCore
from node.roles import ExportSource, MakeDecode, Roles
from node.settings import NodeSettings
from prefill_node.exports import Export, Exports
from prefill_node.leases import Leases
from prefill_node.link_probe import answer_probe
from prefill_node.sending import SendingLink
from prefill_node.write_permits import WritePermits
from protocol import vouchers
from protocol.errors import ApiError, Failure
from protocol.jobs import Job
from protocol.link import Link, LinkError, Socket
from protocol.peers import Hello, Revoke, Revoked, ToSender
from protocol.wire import FromPeer, FromStore, Refused, handoff_tokens

logger = logging.getLogger(__name__)


def run(
    settings: NodeSettings,
    listener: socket.socket,
    started: Callable[[], object],
    other: MakeDecode,
) -> int:
    """`kvrelay prefill`. The node has the `other` role too, for switches and failovers."""
    return main.run(settings, "prefill", listener, Roles(PrefillService, other), started)


class PrefillService:
    def __init__(self, node: NodeCore, source_for: ExportSource) -> None:
        self._node = node
        self._source_for = source_for
        self._exports = Exports(node)
        self._leases = Leases(node.settings.lease_seconds)
        self._permits = WritePermits(node.engine.io)

    @property
    def busy(self) -> bool:
        return bool(self._exports.live) or self._permits.writing

    @property
    def held_exports(self) -> int:
        return len(self._exports.in_state(State.HELD))

    def give_up_stalled(self) -> bool:
        return self._exports.give_up_stalled()

    async def serve_peer(self, socket: Socket) -> None:
        node = self._node
        link = Link(socket, ToSender, node.settings.peer_timeout)
        with self._permits.grant() as permit:
            try:
                peer = await link.greeting()
                if isinstance(peer, Revoke):
                    await link.send_now(Revoked(writing=not self._permits.revoke(peer.permit)))
                    return
                if not isinstance(peer, Hello):
                    raise LinkError("it did not begin with a greeting")
                if objection := node.objection_to(peer):
                    await link.send_now(Refused(reason=objection))
                    raise LinkError(objection)
                await link.send_now(node.hello(permit))
            except LinkError as error:
                logger.warning("Refused a peer: %s.", error)
                link.abort()
                return
            with node.ranks_connected(peer):
                shared = (self._exports, self._leases, self._permits, self._source_for)
                await SendingLink(*shared, link, peer, permit).run()

    async def serve_probe(self, socket: Socket) -> None:
        await answer_probe(self._node, self._permits, socket)

    async def store(self, job: Job) -> FromStore:
        node, engine, export = self._node, self._node.engine, self._export(job)
        request, timeline = export.request, export.timeline
        engine.add(request)
        try:
            await export.reach(request.prompt_len)
            refs = engine.locate(request, engine.blocks_between(request, 0, request.prompt_len))
            sending = timeline.stage("send", time.monotonic())
            require_all(await engine.io.ask(Store(refs, timeline.stamp, confirmed=True), refs))
            if engine.draft_loads:
                await engine.draft_loads.store_confirmed(request)
            sending.end(blocks=len(refs))
            seconds = time.monotonic() - timeline.arrived_at
            return FromStore(id=node.info.id, cached_tokens=request.cached_tokens, seconds=seconds)
        except LoadFailure as failure:
            final = node.settings.kv_load_failure_policy == "fail"
            tiers = " or ".join(node.settings.shared_tier_names) or "shared"
            message = f"The {tiers} tier did not confirm the prompt's KV ({failure})."
            own = Failure(500, message, "kv_load_failed" if final else "kv_store_failed")
            raise ApiError(export.failure or own) from failure
        finally:
            export.release()

    def lease(self, job: Job) -> LeasedPrompt | None:
        # The node that answers must compute the prompt to score it, so no KV is held for it.
        scored = job.sampling.prompt_logprobs is not None
        if scored or not vouchers.asks_for_lease(job.kv_transfer_params or {}):
            return None
        info, export = self._node.info, self._export(job)
        lease = FromPeer(
            id=info.id, url=info.url, transfer="pull", lease=self._leases.grant(export)
        )
        secret = self._node.settings.cluster_secret
        return LeasedPrompt(
            export.request, vouchers.issue(lease, info.tensor_parallel_size, secret)
        )

    def _export(self, job: Job) -> Export:
        timeline = RequestTimeline(job.request_id or job.id, job.trace)
        tokens = handoff_tokens(job)
        export = Export(
            self._exports, timeline, tokens, job.cache_salt, job.targets, job.precedence
        )
        export.request.sequence.following = (job.prompt + job.choices[0].output)[len(tokens)]
        return export
