"""Keeps a local cluster's processes running, and ends them in order."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
from pydantic import SecretStr

from engine.errors import StartupError
from kvrelay.child import Child
from kvrelay.liveness import until_hung
from kvrelay.options import variable
from protocol.tls import cluster_tls, tls_url

log = logging.getLogger(__name__)

FIRST_DELAY = 0.5
LONGEST_DELAY = 30.0
STABLE_SECONDS = 60.0
"""A service that has run for this long is restarted after the first delay again."""
END_SECONDS = 5.0
"""How long a process with no clients left may take to end before it is killed."""


def next_delay(last: float, lived: float) -> float:
    return (
        FIRST_DELAY if lived >= STABLE_SECONDS else min(max(2 * last, FIRST_DELAY), LONGEST_DELAY)
    )


class Supervisor:
    def __init__(
        self,
        proxy: Child,
        nodes: list[Child],
        url: str,
        key: SecretStr,
        drain_seconds: float,
        restart_seconds: float,
    ) -> None:
        self._proxy = proxy
        self._nodes = nodes
        self._url = tls_url(url)
        self._tls = cluster_tls(key)
        self._drain_seconds = drain_seconds
        self._restart_seconds = restart_seconds
        self._started = False
        self._ending = asyncio.Event()
        self._hurry = asyncio.Event()
        self._failure: str | None = None

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until told to end. A service that fails to start ends the whole cluster."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._end, False)
        loop.add_signal_handler(signal.SIGINT, self._end, True)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            loop.add_signal_handler(signal.SIGHUP, self._end, True)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._keep(child)) for child in (self._proxy, *self._nodes)]
            tasks.append(group.create_task(self._await_ready(on_ready)))
            await self._ending.wait()
            if not self._hurry.is_set():
                drain = group.create_task(self._drain())
                await self._hurry.wait()
                drain.cancel()
            for child in (self._proxy, *self._nodes):
                child.signal_all(signal.SIGSTOP)  # Now none can report another's end as a fault.
            for task in tasks:
                task.cancel()  # This kills its child, if that still runs.
        if self._failure:
            raise StartupError(self._failure)

    def _end(self, at_once: bool) -> None:
        if at_once or self._ending.is_set():
            self._hurry.set()
        self._ending.set()

    async def _drain(self) -> None:
        log.info("Finishing the requests in flight; a second signal ends at once")
        if self._proxy.listener:
            self._proxy.listener.close()  # New clients would wait on our copy of it for ever.
        await self._proxy.drain(self._drain_seconds + END_SECONDS)
        await asyncio.gather(*(node.drain(END_SECONDS) for node in self._nodes))
        self._hurry.set()

    async def _keep(self, child: Child) -> None:
        delay, patience = 0.0, self._restart_seconds
        watch = partial(until_hung, is_node=child is not self._proxy, patience=patience)
        while not self._ending.is_set():
            born = time.monotonic()
            end = await child.run(watch if patience else None)
            if self._ending.is_set():
                return
            # Clients may see a healthy cluster before we do, so a service that says it has started
            # is restarted as well.
            if not (self._started or end.served):
                self._failure = self._failure or f"{child.name} {end}"
                self._end(at_once=True)
            elif end.status != 0:
                delay = next_delay(delay, time.monotonic() - born)
                log.warning("%s %s; starting it again in %g s", child.name, end, delay)
                if child is not self._proxy:  # The node may have switched its role.
                    child.kind = (await self._listed()).get(child.name, {}).get("role", child.kind)
                await asyncio.sleep(delay)
            elif child is self._proxy:
                log.info("The proxy was stopped, so the cluster ends")
                self._end(at_once=False)
            else:
                log.info("%s was drained, and stays gone", child.name)
                return

    async def _await_ready(self, on_ready: Callable[[], None]) -> None:
        waiting = {node.name for node in self._nodes}
        reminder = time.monotonic() + 10
        while not self._ending.is_set() and not await self._ask_proxy("/health"):
            if time.monotonic() > reminder:
                listed = await self._listed()
                waiting -= {name for name, node in listed.items() if node["state"] == "ready"}
                log.info("Still waiting for %s", ", ".join(sorted(waiting)) or "the proxy")
                reminder += 10
            await asyncio.sleep(0.1)
        if not self._ending.is_set():
            self._started = True
            # A restarted proxy must not wait for a node that has been drained since.
            del self._proxy.environment[variable("expect_nodes")]
            on_ready()

    async def _listed(self) -> dict[str, dict[str, Any]]:
        """By id, the nodes that the proxy knows, alive or lately dead."""
        return {node["id"]: node for node in (await self._ask_proxy("/cluster")).get("nodes", [])}

    async def _ask_proxy(self, path: str) -> dict[str, Any]:
        """The result is empty if the proxy gives an error, or no answer."""
        request = aiohttp.request("GET", self._url + path, **self._tls.dialling)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(2), request as answer:
                return dict(await answer.json()) if answer.ok else {}
        return {}
