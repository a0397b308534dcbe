"""The route that nodes dial: it checks a node's `Join`, and passes its frames to its dispatcher."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from api.model.chat_template import TemplateError
from protocol.errors import ApiError
from protocol.link import CLOSED, GIVE_UP_SECONDS, LAST_WRITE_SECONDS, Accepted, Link, LinkError
from protocol.wire import (
    BEAT_SECONDS,
    PROTOCOL_VERSION,
    Beat,
    Describe,
    Description,
    Frame,
    Join,
    Refused,
    Rules,
    ToProxy,
    Welcome,
)
from proxy.models.catalog import Catalog
from proxy.models.joining import Joining, Place, Refusal, RefusedNode
from proxy.models.preparations import Wanted
from proxy.settings import ProxySettings

logger = logging.getLogger(__name__)

MAX_UNSENT = 65536
"""A node that is this many messages behind loses its link, and dials again if it can."""


class _Greeting(msgspec.Struct):
    """The part of `Join` that every version of the protocol can read."""

    protocol: int


class NodeLinks:
    def __init__(self, settings: ProxySettings, catalog: Catalog, joining: Joining) -> None:
        self._settings = settings
        self._catalog = catalog
        self._joining = joining
        self._learning = asyncio.Lock()

    async def serve(self, websocket: WebSocket) -> None:
        socket, timeout = Accepted(websocket), self._settings.peer_timeout
        link = Link(socket, ToProxy, timeout, MAX_UNSENT)
        # Starlette raises RuntimeError on a closed socket, and a TimeoutError is an OSError.
        with suppress(LinkError, WebSocketDisconnect, RuntimeError, OSError):
            await websocket.accept()
            join = self._check(await asyncio.wait_for(socket.receive(), 3 * timeout))
            refused = await self._serve_node(socket, link, join) if isinstance(join, Join) else join
            if refused:
                self._catalog.metrics.refused_joins.inc()
                logger.warning("Refused a node: %r", refused.reason)
                await link.send_now(refused)
            async with asyncio.timeout(LAST_WRITE_SECONDS):
                await websocket.close()

    def _check(self, greeting: bytes) -> Join | Refused:
        try:
            version = msgspec.msgpack.decode(greeting, type=_Greeting).protocol
            if version != PROTOCOL_VERSION:
                return Refused(
                    f"protocol is {version} on the node but {PROTOCOL_VERSION} on the proxy"
                )
            join = msgspec.msgpack.decode(greeting, type=Join)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return Refused(f"the first message is not a valid Join: {error}")
        if self._settings.vllm_workers:
            return Refused("this proxy fronts vLLM servers, whose KV kvrelay's nodes cannot read")
        return join

    async def _serve_node(self, socket: Accepted, link: Link, join: Join) -> Refused | None:
        """Return when the node has left, or at once if it may not join."""
        self._catalog.hear(join.rules)
        while isinstance(placed := self._joining.place(join, monotonic()), Wanted):
            try:
                await self._learn(socket, link, placed)
            except (msgspec.DecodeError, TemplateError, ApiError) as error:
                return Refused(f"the proxy cannot use this node's tokenizer or template: {error}")
        if isinstance(placed, Refusal):
            self._joining.note_refused(
                RefusedNode(join.info, join.status.role, placed, monotonic())
            )
            return Refused(str(placed), self._catalog.rules)
        await self._run(socket, link, join, placed)
        return None

    async def _learn(self, socket: Accepted, link: Link, wanted: Wanted) -> None:
        preparations = self._catalog.preparations

        async def learn() -> None:
            answer = await asyncio.wait_for(socket.receive(), GIVE_UP_SECONDS)
            async with self._learning:  # A version's nodes often all dial at once.
                if not preparations.find(wanted):
                    description = msgspec.msgpack.decode(answer, type=Description)
                    await preparations.learn(wanted, description.data)

        await link.send_now(Describe())
        learning = asyncio.create_task(learn())
        try:
            while not (await asyncio.wait([learning], timeout=BEAT_SECONDS))[0]:
                await link.send_now(Beat())
        finally:
            learning.cancel()
        learning.result()

    async def _run(self, socket: Accepted, link: Link, join: Join, place: Place) -> None:
        link.send(Welcome(PROTOCOL_VERSION))
        if self._catalog.rules:
            link.send(Rules(self._catalog.rules))
        version, member = self._joining.enter(place, join, link, monotonic())
        dispatcher = version.dispatcher

        def received(frame: ToProxy) -> None:
            if isinstance(frame, Rules):
                self._catalog.hear(frame.rules)
                return
            if not isinstance(frame, Frame):
                raise LinkError(f"a malformed message: a late {type(frame).__name__}")
            dispatcher.receive(member, frame, monotonic())
            if frame.probed:
                version.backend.orders.receive(member, frame)

        try:
            # The proxy's own clock sends the heartbeats, and the dispatcher judges silence.
            if (reason := await link.run(received, beat=None)) != CLOSED:
                logger.error("The link to %s has ended: %s", member.id, reason)
            elif socket.server_shut_down:
                dispatcher.fleet.dismiss(member)
        except Exception:
            logger.exception("The link to %s failed", member.id)
        finally:
            dispatcher.leave(member, monotonic())
