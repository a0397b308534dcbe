"""Host 0's side: it gathers the other hosts, and takes over the pipes of their ranks."""

import asyncio
import errno
import logging
import socket
from ipaddress import ip_address
from typing import NamedTuple

from engine.errors import StartupError
from engine.ranks.pipe import RankLost, RankProcess
from engine.rendezvous import Rendezvous, serve_store
from engine.sizing import MemoryPlan
from engine.topology import Topology
from node.hosts.link import Attach, Beat, HostLink, Join, Refused, State, Welcome, require_secret
from node.hosts.terms import difference
from node.settings import NodeSettings
from protocol.tls import cluster_tls

logger = logging.getLogger(__name__)


class Gathered(NamedTuple):
    rendezvous: Rendezvous
    memory: MemoryPlan | None
    """What fits on every host."""
    ranks: list[RankProcess]
    """Those of the other hosts. They have their setup, and are starting."""


class Followers:
    """Until all have joined, a host may leave and come again. Later, its loss ends the node."""

    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings
        self._joined: dict[int, tuple[HostLink, Join]] = {}
        self._ranks: dict[int, RankProcess] = {}
        self._is_whole = False
        self._lost: RankLost | None = None
        self._changed = asyncio.Event()
        self._draining = asyncio.Event()

    async def gather(
        self, topology: Topology, terms: dict[str, str], memory: MemoryPlan | None
    ) -> Gathered:
        """Wait for all other hosts, however long they take. The arguments are this host's."""
        self._topology, self._terms = topology, terms
        address = await self._own_address()
        server = await self._listen(address)
        if ip_address(address).is_loopback:
            logger.warning(
                "--master-addr %s is loopback here, so no other machine can join.",
                self._settings.master_addr,
            )
        try:
            while missing := [n for n in range(1, topology.hosts) if n not in self._joined]:
                place = f"{address}, port {self._settings.master_port}"
                logger.info("Waiting at %s for host(s) %s.", place, ", ".join(map(str, missing)))
                await self._next_change()
            self._is_whole, self._store = True, serve_store(address)
            offered = [join.memory for _, join in self._joined.values() if join.memory]
            memory = memory and MemoryPlan.common([memory, *offered])
            for link, _ in self._joined.values():
                link.send(Welcome(self._store.port, memory))
            while len(self._ranks) < topology.ranks - len(topology.ranks_on(0)):
                await self._next_change()
        finally:
            server.close()
        ranks = [self._ranks[index] for index in sorted(self._ranks)]
        return Gathered(Rendezvous(address, self._store.port, address), memory, ranks)

    async def lead(self, draining: asyncio.Event) -> None:
        """Tell the hosts how the node is, and let any of them begin its drain. Raises RankLost."""
        self._draining = draining
        self._announce("serving")
        told = asyncio.create_task(draining.wait())
        told.add_done_callback(lambda _: self._announce("draining"))
        while True:
            await self._next_change()

    def _announce(self, state: State) -> None:
        for link, _ in self._joined.values():
            link.announce(state)

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if self._lost:
            raise self._lost

    async def _own_address(self) -> str:
        """A pod's name may resolve only some time after the pod has started."""
        name, loop, waited = self._settings.master_addr, asyncio.get_running_loop(), 0
        while True:
            try:
                found = await loop.getaddrinfo(name, None, type=socket.SOCK_STREAM)
                return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
            except OSError as error:
                if waited % 30 == 0:
                    logger.warning("Waiting for --master-addr %s to resolve: %s", name, error)
            await asyncio.sleep(1)
            waited += 1

    async def _listen(self, address: str) -> asyncio.Server:
        port, secret = self._settings.master_port, self._settings.cluster_secret
        if ip_address(address).is_unspecified:
            raise StartupError(
                f"--master-addr {address} would open the ranks' ports to every network. "
                "Give host 0's address on the node's private network"
            )
        require_secret(secret, address)
        try:
            return await asyncio.start_server(
                self._accept, address, port, ssl=cluster_tls(secret).server
            )
        except OSError as error:
            advice = "--master-port" if error.errno == errno.EADDRINUSE else "--master-addr"
            raise StartupError(
                f"host 0 cannot listen on {address}, port {port} ({error}). Check {advice}"
            ) from error

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        caller = writer.get_extra_info("peername")[0]
        link = HostLink(reader, writer, caller, self._settings.peer_timeout)
        try:
            match await link.receive():
                case Attach(rank) if self._is_whole:
                    host = self._topology.host_of(rank)
                    self._ranks[rank] = RankProcess(rank, reader, writer, host=host)
                    self._changed.set()
                    return
                case Join() as join if reason := self._objection_to(join):
                    logger.warning("Refused a host at %s: %s.", caller, reason)
                    link.send(Refused(reason))
                case Join() as join:
                    link.peer = f"host {join.host} at {caller}"
                    await self._keep(link, join)
        except RankLost as error:
            logger.warning("Dropped a host: %s.", error)
        link.close()

    def _objection_to(self, join: Join) -> str | None:
        if reason := difference(self._terms, join.terms, join.host):
            return reason
        if join.host in self._joined:
            return f"--node-rank {join.host} is taken, by {self._joined[join.host][0].peer}"
        return None

    async def _keep(self, link: HostLink, join: Join) -> None:
        self._joined[join.host] = link, join
        self._changed.set()
        link.announce("starting")
        try:
            while True:
                if await link.receive() == Beat("draining"):
                    self._draining.set()
        except RankLost as error:
            self._changed.set()
            if not self._is_whole:
                del self._joined[join.host]
                raise
            self._lost = error
            for rank in self._ranks.values():  # This also ends any wait for a rank's start.
                rank.kill()
