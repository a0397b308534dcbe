"""The soak's faults. Each one returns how often the cluster was seen to run into it."""

import asyncio
import os
import random
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

from benchmarks import machine, servers
from benchmarks.report.results import stderr
from benchmarks.servers import Metrics, Server
from benchmarks.suites import damage
from benchmarks.suites.faults import FROZEN_SECONDS, inflict
from tests.soak.traffic import Traffic

NODES = 4
SPARED = ("prefill-0", "decode-0")
"""They meet every fault of their peers and tiers, but are never harmed themselves."""
DAMAGED_SHARE = 0.05
"""Of a tier's entries. A block has several, and a prompt has many blocks."""


class Fault(NamedTuple):
    name: str
    evidence: str
    inflict: Callable[[], Awaitable[float]]


class Valkey:
    """A server that comes back on its port, empty."""

    def __init__(self, program: Path) -> None:
        import valkey

        self._program, self._port = program, servers.free_port()
        self._running = AsyncExitStack()
        self.client: Any = valkey.Valkey("127.0.0.1", self._port, socket_timeout=30)

    async def start(self) -> None:
        server = servers.valkey(self._program, machine.cores(), self._port)
        self.url = await self._running.enter_async_context(server)
        self.pid = int(self.client.info("server")["process_id"])

    async def stop(self) -> None:
        self.client.connection_pool.disconnect()
        await self._running.aclose()


class Storm:
    """Faults of nodes and faults of tiers run side by side, in cycles of different lengths."""

    def __init__(
        self,
        cluster: Server,
        traffic: Traffic,
        disk: Path,
        remote: Valkey,
        draw: random.Random,
        interval: float,
    ) -> None:
        self._cluster, self._traffic, self._draw = cluster, traffic, draw
        self._disk, self._remote, self._interval = disk, remote, interval

        def harm(how: str, role: str) -> Fault:
            evidence = "failovers" if role == "decode" else "hand-offs failed"
            return Fault(f"{how} a {role} node", evidence, partial(self._harm, how, role))

        refused, errors = "loads refused", "operations failed"
        self._of_nodes = [
            harm("kill", "decode"),
            harm("freeze", "prefill"),
            harm("hang", "decode"),
            Fault("switch a node and back", "answers in its new role", self._switch),
            Fault("slow a decode node", "streams left it", self._slow_down),
            harm("kill", "prefill"),
            Fault("kill a node beside long prompts", "prompts split", self._kill_in_a_split),
            harm("freeze", "decode"),
            harm("hang", "prefill"),
        ]
        # Valkey is damaged last before it is killed, when it holds the most that the disk lacks.
        self._of_tiers = [
            Fault("flip bits on disk", refused, partial(self._spoil_files, cut=False)),
            Fault("freeze Valkey", errors, partial(self._outage, signal.SIGSTOP)),
            Fault("cut files on disk", refused, partial(self._spoil_files, cut=True)),
            Fault("delete files on disk", "entries stored again", self._delete_files),
            Fault("damage Valkey's entries", refused, self._spoil_values),
            Fault("kill Valkey", errors, partial(self._outage, signal.SIGKILL)),
        ]
        self.bites: dict[tuple[str, str], list[int]] = {
            fault[:2]: [] for fault in (*self._of_nodes, *self._of_tiers)
        }
        """By name and evidence, a count for each time that the fault was inflicted."""

    async def rage(self, ended: asyncio.Event) -> None:
        async def take_turns(faults: list[Fault]) -> None:
            await asyncio.sleep(self._interval)
            for fault in cycle(faults):
                if ended.is_set():
                    return
                due = perf_counter() + self._interval
                self.bites[fault[:2]].append(bites := int(await fault.inflict()))
                stderr.print(f"{fault.name}: {bites} {fault.evidence}")
                await asyncio.sleep(due - perf_counter())

        async with asyncio.TaskGroup() as group:
            group.create_task(take_turns(self._of_nodes))
            group.create_task(take_turns(self._of_tiers))

    async def spared_metrics(self) -> Metrics:
        """Only these nodes' counters never start again."""
        urls = [node["url"] for node in await self._cluster.nodes() if node["id"] in SPARED]
        return Metrics([await self._page(url) for url in urls])

    async def _page(self, url: str) -> str:
        return await replace(self._cluster.client, url=url).get("/metrics")

    async def _victim(self, role: str) -> dict[str, Any]:
        return next(n for n in await self._cluster.settled(NODES) if n["id"] == f"{role}-1")

    async def _harm(self, how: str, role: str) -> float:
        async def count() -> float:
            if role == "decode":
                return await self._at_the_proxy("kvrelay_failovers_total")
            metrics = await self._cluster.metrics("decode")
            return metrics("kvrelay_load_failures_total", source="peer")

        node, before = await self._victim(role), await count()
        kind = "long answer" if role == "decode" else "long prompt"
        async with asyncio.TaskGroup() as group:
            burst = group.create_task(self._traffic.burst(kind, 8))
            while not burst.done():
                if Metrics([await self._page(node["url"])])("kvrelay_running"):
                    break
                await asyncio.sleep(0.005)
            await asyncio.sleep(self._draw.uniform(0, 0.03))
            if how == "hang":  # the node stays frozen until the launcher replaces it
                os.kill(node["pid"], signal.SIGSTOP)
                await asyncio.sleep(FROZEN_SECONDS)
            else:
                await inflict(self._cluster, how, node)
        await asyncio.sleep(1)  # until the proxy has noticed
        await self._cluster.settled(NODES)
        return await count() - before

    async def _at_the_proxy(self, name: str, **labels: str) -> float:
        return Metrics([await self._page(self._cluster.client.url)])(name, **labels)

    async def _slow_down(self) -> float:
        """The node runs for only a few percent of the time, but is never silent for long."""
        node, moves = (
            await self._victim("decode"),
            partial(self._at_the_proxy, "kvrelay_moves_total"),
        )
        before = await moves(outcome="moved")
        async with asyncio.TaskGroup() as group:
            burst = group.create_task(self._traffic.burst("long answer", 8))
            until = perf_counter() + FROZEN_SECONDS
            await asyncio.to_thread(
                _throttle, node["pid"], lambda: not burst.done() and perf_counter() < until
            )
        return await moves(outcome="moved") - before

    async def _kill_in_a_split(self) -> float:
        """Long prompts come one at a time, so that each finds idle nodes."""
        node, splits = (
            await self._victim("prefill"),
            partial(self._at_the_proxy, "kvrelay_routes_total"),
        )
        before = await splits(kind="split")
        for _ in range(8):
            await self._traffic.burst("long prompt", 1)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._traffic.burst("long prompt", 1))
            await asyncio.sleep(self._draw.uniform(0.01, 0.05))
            await inflict(self._cluster, "kill", node)
        await asyncio.sleep(1)  # until the proxy has noticed
        await self._cluster.settled(NODES)
        return await splits(kind="split") - before

    async def _switch(self) -> float:
        node, decoded = await self._victim("prefill"), self._traffic.tally.decoded_on
        before = decoded[node["id"]]
        for role in ("prefill", "decode"):
            await inflict(self._cluster, "switch", node | {"role": role})
            await self._traffic.burst("long answer", 8)
        return decoded[node["id"]] - before

    async def _rise(self, during: Awaitable[None], name: str, **labels: str) -> float:
        before = (await self.spared_metrics())(name, **labels)
        await during
        return (await self.spared_metrics())(name, **labels) - before

    async def _refused(self, tier: str) -> float:
        wait = asyncio.sleep(self._interval)
        return await self._rise(wait, "kvrelay_load_failures_total", source=tier, cause="corrupt")

    def _some(self, entries: list[Any]) -> list[Any]:
        return self._draw.sample(entries, int(len(entries) * DAMAGED_SHARE))

    async def _spoil_files(self, cut: bool) -> float:
        spoilt = {}
        for file in self._some(disk_entries(self._disk)):
            if data := _read(file):
                at = self._draw.randrange(len(data))
                flipped = bytes([data[at] ^ 1 << self._draw.randrange(8)])
                damage.overwrite(file, at, b"" if cut else flipped, cut)
                spoilt[file] = _read(file)
        refused = await self._refused("disk")
        for file, data in spoilt.items():  # what is left must not count for the next fault
            if _read(file) == data:
                file.unlink(missing_ok=True)
        return refused

    async def _delete_files(self) -> float:
        files = self._some(disk_entries(self._disk))
        for file in (*files, *self._disk.glob("*/ledger")):
            file.unlink(missing_ok=True)
        await asyncio.sleep(self._interval)
        return sum(file.exists() for file in files)

    async def _spoil_values(self) -> float:
        client = self._remote.client
        with client.pipeline(transaction=False) as batch:
            for number, key in enumerate(self._some(client.keys("*-*"))):
                if number % 2:
                    batch.setrange(key, self._draw.randrange(512), b"damaged!")
                else:
                    batch.set(key, b"KVRE", xx=True)
            batch.execute()
        return await self._refused("remote")

    async def _outage(self, how: signal.Signals) -> float:
        async def outage() -> None:
            os.kill(self._remote.pid, how)
            try:
                await asyncio.sleep(max(5, self._interval / 2))  # past --cache-timeout
            finally:
                os.kill(self._remote.pid, signal.SIGCONT)
            if how == signal.SIGKILL:
                await self._remote.stop()
                await self._remote.start()

        return await self._rise(outage(), "kvrelay_tier_errors_total", tier="remote")


def _throttle(pid: int, goes_on: Callable[[], bool]) -> None:
    """It runs for less than a step at a time. A node takes a lone slow step for a hiccup."""
    while goes_on():
        os.kill(pid, signal.SIGSTOP)
        sleep(0.02)
        os.kill(pid, signal.SIGCONT)
        sleep(0.0003)


def disk_entries(disk: Path) -> list[Path]:
    return list(disk.glob("*/*.kv"))


def _read(file: Path) -> bytes:
    with suppress(FileNotFoundError):
        return file.read_bytes()
    return b""
