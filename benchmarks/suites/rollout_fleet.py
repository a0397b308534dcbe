"""Proxies and nodes that are started and stopped one by one, behind a load balancer."""

import asyncio
import json
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

from benchmarks import machine, servers
from benchmarks.load.client import Sample, until
from benchmarks.servers import Server

NAME = "model"
"""The served name of every version."""


def have_arrived(requests: list[Sample]) -> bool:
    return all(each.times or each.ended for each in requests)


@dataclass(eq=False)
class Proxy:
    server: Server
    port: int
    requests: list[Sample] = field(default_factory=list)

    async def cluster(self) -> dict[str, Any]:
        return dict(json.loads(await self.server.client.get("/cluster")))

    async def wait(self, what: str, holds: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        """Until its /cluster is as wanted."""
        deadline = perf_counter() + servers.START_SECONDS
        while not holds(cluster := await self.cluster()):
            if perf_counter() > deadline:
                raise self.server.process.fault(f"never showed {what}")
            await asyncio.sleep(0.1)
        return cluster


class Fleet(AsyncExitStack):
    def __init__(self, proxies: int, roles: list[str], options: Mapping[str, object]) -> None:
        super().__init__()
        self._roles = roles
        self._options = {"served_model_name": NAME, **options}
        self._numbers = count()
        # Nodes dial one port more than there are proxies, on which each replacement starts.
        self._ports = [self._hold_port() for _ in range(proxies + 1)]
        self.proxies: list[Proxy] = []
        """Those to which the load balancer sends requests."""

    async def start_nodes(self, model: str) -> dict[str, Server]:
        """One for each role, by id. They are healthy, but may not have joined yet."""
        urls = ",".join(f"http://127.0.0.1:{port}" for port in self._ports)
        options = {"proxy": urls, "nixl_devices": "lo", "threads": 1, "kv_cache_tokens": 8192}
        nodes = {}
        for role in self._roles:
            name = f"{role}-{next(self._numbers)}"
            nodes[name] = await self._start(name, role, model, options | {"node_id": name})
        await asyncio.gather(*map(servers.healthy, nodes.values()))
        return nodes

    async def start_proxy(self, model: str, rollout: str) -> None:
        """The balancer takes it in once it is healthy, as a readiness probe would."""
        port = next(p for p in self._ports if all(p != proxy.port for proxy in self.proxies))
        options = {"rollout": rollout, "disaggregate": "always"}
        server = await self._start("a proxy", "proxy", model, options, port)
        await servers.healthy(server)
        self.proxies.append(Proxy(server, port))

    async def replace_proxies(self, model: str, rollout: str) -> None:
        for old in list(self.proxies):
            await self.start_proxy(model, rollout)
            self.proxies.remove(old)
            # In the chart, --drain-delay does this: it lets requests that are on their way arrive.
            await until(partial(have_arrived, old.requests), "requests", servers.START_SECONDS)
            await self.stop(old.server)

    async def stop(self, *running: Server) -> None:
        """SIGTERM to all at once, as Kubernetes sends it to the pods of different Deployments."""
        for server in running:
            server.process.handle.send_signal(signal.SIGTERM)
        await asyncio.gather(*(server.process.finish() for server in running))

    async def _start(
        self, name: str, command: str, model: str, options: Mapping[str, object], port: int = 0
    ) -> Server:
        argv = servers.python(
            "kvrelay", command, model, *servers.flags({**self._options, **options})
        )
        running = servers.server(name, argv, machine.cores(), wait=False, port=port)
        return await self.enter_async_context(running)

    def _hold_port(self) -> int:
        """A socket that is bound but does not listen keeps a port from being handed out."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return int(holder.getsockname()[1])
