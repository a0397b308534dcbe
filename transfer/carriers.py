"""Chooses, for each rank of a peer, whether NIXL or the encrypted link carries its KV.

NIXL neither encrypts nor asks for a secret, so it gets only the pairs that share one of its
networks (`ucx_settings.networks`). Both ends apply the same rule, and so make the same choice.
"""

import logging
import socket
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from pydantic import SecretStr

from engine.errors import LoadFailure
from kv_cache.memory import Memory
from protocol.peers import ENCRYPTED, RankEndpoint
from protocol.tls import cluster_tls
from transfer import ucx_settings
from transfer.agent import Agent
from transfer.spans import Direction, Span
from transfer.tls.dialler import Dialler, OwnEnd
from transfer.tls.listener import Listener, listen

logger = logging.getLogger(__name__)

Handle = int | Future[None]


@dataclass(frozen=True)
class TlsPort:
    """Where a rank listens for the encrypted link."""

    secret: SecretStr | None
    address: str
    advertised_host: str
    ports: str | None = None
    without_nixl: bool = False
    """NIXL is not started, so the link carries all KV, within a host too."""


class Carriers:
    """It has the interface of `Agent`, and like that is for one thread."""

    def __init__(
        self,
        cache: Memory,
        inbox: Memory,
        timeout: float,
        port: TlsPort | None,
        wake: Callable[[], object],
    ) -> None:
        """Without `port`, only NIXL is used. `wake` says that a transfer may have finished."""
        self._agent = None if port and port.without_nixl else Agent([cache, inbox], cache.gpu)
        self.name = self._agent.name if self._agent else uuid.uuid4().hex
        self.metadata = self._agent.metadata if self._agent else b""
        self.networks = ucx_settings.networks() if self._agent else ()
        self._beacon = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._beacon.bind(_beacon_of(self.name))
        self._chosen: dict[str, Dialler | None] = {}
        """By the peer's agent. None stands for NIXL."""
        self._routes: list[str] | None = None
        self._own: OwnEnd | None = None
        self.tls_address: tuple[str, int] | None = None
        if port:
            tls, listening = cluster_tls(port.secret), listen(port.address, port.ports)
            Listener(cache, inbox, tls, self.name, timeout).start(listening)
            self._own = OwnEnd(self.name, cache, inbox, tls, timeout, wake)
            self.tls_address = port.advertised_host, listening.getsockname()[1]

    def transport(self, peer: RankEndpoint) -> str:
        return ENCRYPTED if self._dialler(peer) else self._nixl.transport(peer)

    @contextmanager
    def watching(self) -> Iterator[list[str]]:
        with self._agent.watching() if self._agent else nullcontext(list[str]()) as routes:
            self._routes = routes
            try:
                yield routes
            finally:
                self._routes = None

    def disconnect(self, agent: str) -> None:
        if dialler := self._chosen.pop(agent, None):
            dialler.close()
        elif self._agent:
            self._agent.disconnect(agent)

    def start(self, direction: Direction, peer: RankEndpoint, spans: list[Span]) -> Handle:
        if not (dialler := self._dialler(peer)):
            return self._nixl.start(direction, peer, spans)
        if self._routes is not None:
            self._routes.append(ENCRYPTED)
        return dialler.start(direction, spans)

    def prepare(self, direction: Direction, peer: RankEndpoint, spans: list[Span]) -> int:
        """Only transfers within a host are prepared before they are posted."""
        assert not self._dialler(peer)
        return self._nixl.prepare(direction, peer, spans)

    def post(self, handle: int) -> None:
        self._nixl.post(handle)

    def finished(self, handle: Handle) -> bool:
        if isinstance(handle, int):
            return self._nixl.finished(handle)
        if done := handle.done():
            handle.result()
        return done

    def release(self, handle: Handle) -> None:
        if isinstance(handle, int):
            self._nixl.release(handle)

    @property
    def _nixl(self) -> Agent:
        assert self._agent, "only a rank with NIXL shares a network with a peer"
        return self._agent

    def _dialler(self, peer: RankEndpoint) -> Dialler | None:
        if peer.agent not in self._chosen:
            self._chosen[peer.agent] = self._choose(peer)
        return self._chosen[peer.agent]

    def _choose(self, peer: RankEndpoint) -> Dialler | None:
        shared = set(self.networks) & set(peer.networks)
        if self._own is None or peer.tls_address is None:
            if not shared:
                raise LoadFailure(
                    "refused", "one node has --require-rdma, and the other's NIXL has no RDMA port"
                )
            return None
        if "named" in shared:
            return None
        if "rdma" in shared or ("loopback" in shared and _shares_our_loopback(peer)):
            try:
                self._nixl.transport(peer)
                return None
            except LoadFailure as failure:  # such as for a card that UCX cannot drive
                logger.warning(
                    "NIXL does not reach %s (%s), so KV takes the encrypted link.",
                    *(peer.tls_address[0], failure),
                )
        return Dialler(self._own, peer.agent, peer.tls_address)


def _beacon_of(agent: str) -> str:
    """Like loopback, an abstract socket is reached only from its own network namespace."""
    return f"\0kvrelay-{agent}"


def _shares_our_loopback(peer: RankEndpoint) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect(_beacon_of(peer.agent))
        return True
    return False
