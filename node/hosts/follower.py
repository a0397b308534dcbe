"""The life of a host other than 0: it joins the leader, and passes its commands to its ranks."""

import asyncio
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable
from ipaddress import ip_address
from typing import NoReturn
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from api.http.https import https_context
from api.http.server import Server
from engine.errors import StartupError
from engine.ranks.group import send_setup, spawn_ranks
from engine.ranks.pipe import RankLost, RankProcess
from engine.ranks.rank import RankSetup
from engine.rendezvous import Rendezvous
from node import rank_main
from node.host_plan import HostPlan
from node.hosts.link import Attach, Beat, HostLink, Join, Refused, State, Welcome, require_secret
from node.hosts.terms import terms_of
from node.settings import NodeSettings
from protocol.tls import cluster_tls, explain

logger = logging.getLogger(__name__)

_DIAL_SECONDS = 10.0
_RETRY_SECONDS = 0.5


async def follow(
    plan: HostPlan, name: str, listener: socket.socket, started: Callable[[], object]
) -> NoReturn:
    """Run this host's ranks until the node ends, and then end the process."""
    settings = plan.settings
    ranks = await spawn_ranks(rank_main.__name__, plan.ranks, name)
    link, welcome = await join(settings, Join(settings.node_rank, terms_of(plan), plan.memory))
    send_setup(ranks, settings, _rank_setup(plan, link, welcome, listener))
    follower = Follower(settings, link)

    def end(status: int) -> NoReturn:
        for rank in ranks:
            rank.kill()
        logging.shutdown()
        os._exit(status)

    async def serve_health() -> None:
        await follower.serving.wait()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, end, 128 + signal.SIGINT)
        loop.add_signal_handler(signal.SIGTERM, follower.ask_to_drain)
        logger.info("Ready as host %d, with %d rank(s).", settings.node_rank, len(ranks))
        started()
        app = Starlette(routes=[Route("/health", follower.health)])
        await Server(app, listener, settings.cluster_secret, https_context(settings)).serve()

    try:
        await asyncio.gather(follower.listen(), serve_health(), *map(follower.carry, ranks))
    except RankLost as error:
        if follower.state == "draining":
            logger.info("The node was draining, and %s.", error)
            end(0)
        logger.critical("Ending this host: %s. Host 0's log may say more.", error)
    end(1)


async def join(settings: NodeSettings, offer: Join) -> tuple[HostLink, Welcome]:
    """Try until the leader is there and has all its hosts. Raises StartupError if it refuses."""
    last_cause = None
    while True:
        try:
            link = await _dial(settings)
            logger.info("Reached host 0, which starts the node once it has all hosts.")
            return link, await _await_welcome(link, offer)
        except RankLost as error:
            if str(error) != last_cause:
                logger.info("Waiting, since %s.", last_cause := str(error))
        await asyncio.sleep(_RETRY_SECONDS)


class Follower:
    """A host that has been welcomed. Its coroutines end only by raising RankLost."""

    def __init__(self, settings: NodeSettings, link: HostLink) -> None:
        self.state: State = "starting"
        """The node's, as the leader last told it."""
        self.serving = asyncio.Event()
        self._settings = settings
        self._link = link

    async def listen(self) -> None:
        while True:
            if isinstance(beat := await self._link.receive(), Beat):
                self.state = beat.state
            if self.state != "starting" and not self.serving.is_set():
                self._link.announce("serving")
                self.serving.set()

    async def carry(self, rank: RankProcess) -> None:
        link = await _dial(self._settings)
        link.send(Attach(rank.index))
        await rank.relay(link.reader, link.writer, link.peer)

    def ask_to_drain(self) -> None:
        logger.info("Asking host 0 to drain the node.")
        self._link.announce("draining")

    async def health(self, _: Request) -> JSONResponse:
        is_ok = self.state == "serving"
        body = {"status": "ok" if is_ok else self.state, "host": self._settings.node_rank}
        return JSONResponse(body, 200 if is_ok else 503)


async def _dial(settings: NodeSettings) -> HostLink:
    host, port = settings.master_addr, settings.master_port
    tls = cluster_tls(settings.cluster_secret)
    leader = f"host 0 at {host}, port {port},"
    try:
        async with asyncio.timeout(_DIAL_SECONDS):
            for *_, found in await asyncio.get_running_loop().getaddrinfo(host, port):
                require_secret(settings.cluster_secret, str(found[0]))
            streams = await asyncio.open_connection(host, port, **tls.dialling)
    except ssl.SSLCertVerificationError as error:
        raise StartupError(f"{leader} cannot be joined: {explain(error)}") from error
    except OSError as error:
        raise RankLost(f"{leader} cannot be reached: {explain(error)}") from error
    return HostLink(*streams, "host 0", settings.peer_timeout)


async def _await_welcome(link: HostLink, offer: Join) -> Welcome:
    link.send(offer)
    link.announce("starting")
    try:
        while not isinstance(answer := await link.receive(), Welcome):
            if isinstance(answer, Refused):
                raise StartupError(f"host 0 refuses this host: {answer.reason}")
    except Exception:
        link.close()
        raise
    return answer


def _rank_setup(
    plan: HostPlan, link: HostLink, welcome: Welcome, listener: socket.socket
) -> RankSetup:
    """The ranks talk to each other on the address from which this host has reached the leader."""
    private, leader = (link.writer.get_extra_info(end)[0] for end in ("sockname", "peername"))
    # Other nodes move KV to and from these ranks, which they could not do on loopback.
    given = ip_address(listener.getsockname()[0])
    address = private if given.is_loopback else str(given)
    advertised = urlsplit(plan.settings.advertise_url or "").hostname
    advertised = advertised or (private if given.is_unspecified else address)
    rendezvous = Rendezvous(leader, welcome.store_port, private)
    return plan.rank_setup(rendezvous, welcome.memory, address, advertised)
