"""What both ends of a probe between two nodes share. `transfer.probe` has its messages."""

import asyncio

from engine.errors import LoadFailure
from node.core import NodeCore
from protocol.link import GIVE_UP_SECONDS, Link, LinkError, Socket
from protocol.peers import Hello
from protocol.wire import Message
from transfer.probe import probe_step

PROBE_BYTES = 32 * 2**20


def probe_blocks(node: NodeCore) -> int:
    return max(probe_step(node.engine.layout), PROBE_BYTES // node.bytes_of(1))


class ProbeTalk:
    """A link whose messages are awaited one by one."""

    def __init__(self, node: NodeCore, socket: Socket, incoming: object) -> None:
        self.link = Link(socket, incoming, node.settings.peer_timeout)
        self._node = node
        self._news: asyncio.Queue[Message | LoadFailure] = asyncio.Queue()

    async def greet(self, permit: str = "") -> Hello:
        await self.link.send_now(self._node.hello(permit))
        peer = await self.link.greeting()
        if not isinstance(peer, Hello):
            raise LinkError("it did not begin with a greeting")
        if objection := self._node.objection_to(peer):
            raise LinkError(objection)
        return peer

    async def run(self) -> None:
        silent = LoadFailure("timeout", "the peer sends no heartbeat")
        reason = await self.link.run(self._heard, lambda: self._news.put_nowait(silent))
        self._news.put_nowait(LoadFailure("peer_lost", f"the link ended: {reason}"))

    async def hear(self) -> Message:
        try:
            news = await asyncio.wait_for(self._news.get(), GIVE_UP_SECONDS)
        except TimeoutError:
            news = LoadFailure("timeout", f"the peer gave no answer in {GIVE_UP_SECONDS:g} s")
        if isinstance(news, LoadFailure):
            raise news
        return news

    def _heard(self, message: Message) -> None:
        if self._news.qsize() > 2:
            raise LinkError("it does not wait for answers")
        self._news.put_nowait(message)
