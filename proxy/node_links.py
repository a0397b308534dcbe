"""The route that nodes dial: it checks a node's `Join`, and passes its frames to the dispatcher."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from protocol.link import CLOSED, LAST_WRITE_SECONDS, Accepted, Link, LinkError
from protocol.wire import PROTOCOL_VERSION, Frame, Join, Refused, ToProxy, Welcome
from proxy.dispatch.dispatcher import Dispatcher
from proxy.fleet.orders import Orders
from proxy.settings import ProxySettings

logger = logging.getLogger(__name__)

MAX_UNSENT = 65536
"""A node that is this many messages behind loses its link, and dials again if it can."""


class _Greeting(msgspec.Struct):
    """The part of `Join` that every version of the protocol can read."""

    protocol: int


class NodeLinks:
    def __init__(self, settings: ProxySettings, dispatcher: Dispatcher, orders: Orders) -> None:
        self._settings = settings
        self._dispatcher = dispatcher
        self._orders = orders

    async def serve(self, websocket: WebSocket) -> None:
        socket, timeout = Accepted(websocket), self._settings.peer_timeout
        link = Link(socket, ToProxy, timeout, MAX_UNSENT)
        # Starlette raises RuntimeError on a closed socket, and a TimeoutError is an OSError.
        with suppress(LinkError, WebSocketDisconnect, RuntimeError, OSError):
            await websocket.accept()
            join = self._check(await asyncio.wait_for(socket.receive(), 3 * timeout))
            if isinstance(join, Join):
                await self._run(socket, link, join)
            else:
                self._dispatcher.metrics.refused_joins.inc()
                logger.warning("Refused a node: %r", join.reason)
                await link.send_now(join)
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
        reason = self._dispatcher.fleet.objection(join.info)
        return Refused(reason) if reason else join

    async def _run(self, socket: Accepted, link: Link, join: Join) -> None:
        dispatcher = self._dispatcher
        link.send(Welcome(PROTOCOL_VERSION))
        member = dispatcher.join(join.info, join.status, link, monotonic())

        def received(frame: ToProxy) -> None:
            if not isinstance(frame, Frame):
                raise LinkError("a malformed message: a second Join")
            dispatcher.receive(member, frame, monotonic())
            if frame.probed:
                self._orders.receive(member, frame)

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
