"""A decode node's links to prefill nodes, opened on first use and shared by all its requests."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from decode_node.lost_writers import after_last_write
from engine.errors import LoadFailure
from engine.speed import Rate
from node.core import NodeCore
from protocol.link import Dialled, Link, LinkError
from protocol.peers import PEER_PATH, Begin, Chunk, Closed, End, Failed, Hello, ToReceiver
from protocol.wire import Refused
from transfer.handoff import Phase, Receiver
from transfer.inbox import Inbox

logger = logging.getLogger(__name__)

_SECOND_CALL_SECONDS = 0.25
_MAX_UNANSWERED = 4096


@dataclass(eq=False)
class Incoming:
    """One hand-off, and the latest that its sender has said."""

    receiver: Receiver
    news: asyncio.Event = field(default_factory=asyncio.Event)
    last_chunk: Chunk | None = None
    write_seconds: float = 0.0
    failure: LoadFailure | None = None
    """Why nothing more will come."""

    def fail(self, cause: str, detail: str) -> None:
        self.failure = self.failure or LoadFailure(cause, detail)
        self.news.set()


class ReceivingLink:
    def __init__(self, node: NodeCore, url: str, link: Link, peer: Hello) -> None:
        self.peer = peer
        self.link = link
        self.open = True
        self.transports: set[str] = set()
        self._node = node
        self._url = url
        self._incoming: dict[str, Incoming] = {}
        self._retired = False
        self._task = asyncio.create_task(self._run())

    def begin(self, begin: Begin, receiver: Receiver) -> Incoming:
        incoming = self._incoming[begin.id] = Incoming(receiver)
        self.link.send(begin)
        return incoming

    def end(self, handoff: str, incoming: Incoming) -> None:
        incoming.receiver.end()
        self.link.send(End(id=handoff))

    def is_busy_with(self, handoff: str) -> bool:
        return handoff in self._incoming

    def retire(self) -> None:
        """End the link once the peer has confirmed that it writes no more."""
        self._retired = True
        if not self._incoming:
            self.link.abort()

    async def _run(self) -> None:
        name = self.peer.info.id
        try:
            with self._node.ranks_connected(self.peer) as self.transports:
                reason = await self.link.run(self._received, self._fell_silent)
        except Exception as error:  # An open link would keep every later request waiting.
            logger.exception("The link to %s failed.", name)
            reason = type(error).__name__
        logger.info("The link to %s ended: %s.", name, reason)
        self.open = False
        unconfirmed = []
        for incoming in self._incoming.values():
            if incoming.receiver.awaits_writes:
                unconfirmed.append(incoming.receiver)
            else:
                incoming.receiver.close()
            incoming.fail("peer_lost", f"the link to {name} ended: {reason}")
        self._incoming.clear()

        def close_all() -> None:
            for receiver in unconfirmed:
                receiver.close()

        if unconfirmed:
            after_last_write(self._node, self._url, self.peer, close_all)

    def _received(self, message: ToReceiver) -> None:
        if not isinstance(message, Chunk | Failed | Closed) or message.id not in self._incoming:
            return
        incoming = self._incoming[message.id]
        if isinstance(message, Failed):
            cause = "missing" if message.missing else "peer"
            incoming.fail(cause, f"{self.peer.info.id} stopped: {message.error}")
            return
        if isinstance(message, Closed):
            del self._incoming[message.id]
            incoming.receiver.close()
            cause = "full" if message.full else "peer"
            incoming.fail(cause, f"{self.peer.info.id} stopped: {message.error or 'too early'}")
            if self._retired:
                self.retire()
            return
        try:
            incoming.receiver.chunk(message)
        except LoadFailure as failure:
            incoming.fail(failure.cause, str(failure))
        if incoming.receiver.phase is Phase.OPEN:
            incoming.last_chunk = message
            incoming.write_seconds += message.write_seconds
            incoming.news.set()

    def _fell_silent(self) -> None:
        for incoming in self._incoming.values():
            incoming.fail("timeout", f"{self.peer.info.id} sends no heartbeat")


class Peers:
    """The links, and the inbox in which all their transfers land."""

    def __init__(self, node: NodeCore) -> None:
        self.node = node
        self.inbox = Inbox(node.endpoints[0].inbox.blocks)
        self.transfer_rate = Rate()
        self._links: dict[str, asyncio.Task[ReceivingLink]] = {}
        self._unanswered: set[str] = set()
        """Peers whose last call ran into its time-out."""

    async def link_to(self, url: str) -> ReceivingLink:
        """A link that is open and not silent, or LoadFailure."""
        self._forget_useless_links()
        if url not in self._links:
            self._links[url] = asyncio.create_task(self._dial(url))
        dialling = self._links[url]
        if url in self._unanswered:  # the call goes on, but no request waits long for it again
            await asyncio.wait([dialling], timeout=_SECOND_CALL_SECONDS)
            if not dialling.done():
                raise LoadFailure("unreachable", f"{url} still does not answer")
        peer = await asyncio.shield(dialling)
        if not peer.open:
            raise LoadFailure("peer_lost", f"the link to {peer.peer.info.id} ended")
        return peer

    def _forget_useless_links(self) -> None:
        """A silent link is replaced, since TCP can take long to notice that a path is back."""
        for url, dialling in list(self._links.items()):
            if not dialling.done():
                continue
            if dialling.exception() is not None or not (peer := dialling.result()).open:
                del self._links[url]
            elif peer.link.silent:
                del self._links[url]
                peer.retire()

    async def _dial(self, url: str) -> ReceivingLink:
        node = self.node
        secret, timeout = node.settings.cluster_secret, node.settings.peer_timeout
        link, started = None, time.monotonic()
        try:
            link = Link(await Dialled.open(url + PEER_PATH, secret, timeout), ToReceiver, timeout)
            await link.send_now(node.hello())
            peer = await link.greeting()
            if not isinstance(peer, Hello):
                reason = peer.reason if isinstance(peer, Refused) else "no greeting"
                raise LoadFailure("refused", reason)
            if objection := node.objection_to(peer):
                raise LoadFailure("refused", objection)
        except (LinkError, LoadFailure) as error:
            if link is not None:
                link.abort()
            if time.monotonic() - started > timeout / 2 and len(self._unanswered) < _MAX_UNANSWERED:
                self._unanswered.add(url)
            cause = error.cause if isinstance(error, LoadFailure) else "unreachable"
            raise LoadFailure(cause, f"{url}: {error}") from error
        self._unanswered.discard(url)
        return ReceivingLink(node, url, link, peer)
