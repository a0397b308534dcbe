"""What both roles of a node work with: its identity, its engine, and its links to other nodes."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from engine.engine import Engine
from engine.ranks.commands import Result
from kv_cache.holdings import Holdings
from node.metrics import NodeMetrics
from node.settings import NodeSettings
from protocol.peers import Hello, RankEndpoint, check_endpoints
from protocol.wire import PROTOCOL_VERSION, NodeInfo, disagreement
from transfer.commands import Connect, Disconnect
from transfer.geometry import share_of

logger = logging.getLogger(__name__)


@dataclass
class NodeCore:
    settings: NodeSettings
    info: NodeInfo
    vocab_size: int
    endpoints: list[RankEndpoint]
    engine: Engine
    metrics: NodeMetrics
    holdings: Holdings | None = None
    """Set if `info.reports_holdings` is."""
    description: bytes = b""
    """Its `ModelDescription`, for a proxy that lacks the tokenizer or the template."""
    peer_links: list[str] = field(default_factory=list)
    """The peer at the other end of each open link."""
    transports: dict[str, str] = field(default_factory=dict)
    """By peer, what carries KV: the encrypted link, or the transport that UCX chose."""
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        """Run something that outlives its caller. The event loop keeps no task alive."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def hello(self, permit: str = "") -> Hello:
        return Hello(
            protocol=PROTOCOL_VERSION, info=self.info, endpoints=self.endpoints, permit=permit
        )

    def objection_to(self, peer: Hello) -> str | None:
        """Why this node cannot exchange KV with a peer, if it cannot."""
        if peer.protocol != PROTOCOL_VERSION:
            return (
                f"the protocol version is {peer.protocol} on {peer.info.id} "
                f"but {PROTOCOL_VERSION} on {self.info.id}"
            )
        if reason := disagreement(self.info, peer.info):
            return reason
        try:
            check_endpoints(peer.endpoints, self.engine.layout.kv_heads)
            share_of(peer.endpoints[0], self.engine.layout).pieces(0)  # It checks the layers.
        except ValueError as error:
            return f"{peer.info.id} describes itself wrongly: {error}"
        return None

    @contextmanager
    def ranks_connected(self, peer: Hello) -> Iterator[set[str]]:
        """Gives the transports, which are filled in before any transfer's result comes.

        Nothing waits for the connection: a rank does its commands in order.
        """
        name, names = peer.info.id, set[str]()

        def connected(results: asyncio.Future[list[Result]]) -> None:
            if trouble := next((each.detail for each in results.result() if each.cause), None):
                logger.warning("KV cannot move to or from %s: %s", name, trouble)
                return
            names.update(transport for each in results.result() for transport in each.transports)
            self.transports[name] = ", ".join(sorted(names))
            logger.info("Linked to %s over %s.", name, self.transports[name])

        def disconnected(_: object) -> None:
            if name not in self.peer_links:
                self.transports.pop(name, None)

        self.peer_links.append(name)
        self.engine.io.start(Connect(peer.endpoints)).add_done_callback(connected)
        try:
            yield names
        finally:
            self.peer_links.remove(name)
            self.engine.io.start(Disconnect(peer.endpoints)).add_done_callback(disconnected)

    def bytes_of(self, blocks: int) -> int:
        return blocks * self.engine.layout.kv_heads * self.engine.layout.unit_bytes
