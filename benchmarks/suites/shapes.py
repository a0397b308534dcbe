"""Prefill and decode speed of several engines, which take turns on the same cores."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import NamedTuple, Protocol

from benchmarks import machine, servers
from benchmarks.errors import BenchError
from benchmarks.load.client import Client
from benchmarks.load.generator import new_prompt, send_new
from benchmarks.load.stats import steady_rate
from benchmarks.peers import Contender
from benchmarks.report.results import Repeats, Report, stderr

LIMIT = "the machine's limit"
PEER = "benchmarks.workers.transformers_peer"


class Shape(NamedTuple):
    tokens: int
    streams: int = 0
    """Decoding streams, each with a context of `tokens`. 0 means a prefill of `tokens`."""
    steps: int = 0

    def __str__(self) -> str:
        if not self.streams:
            return f"prefill {self.tokens:,}"
        return f"decode, {self.streams} stream{'s' * (self.streams > 1)}"


class Engine(Protocol):
    async def rate(self, shape: Shape) -> float: ...


class OverHttp:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._prompts: dict[Shape, list[list[int] | str]] = {}

    async def rate(self, shape: Shape) -> float:
        client = self._client
        if not shape.streams:
            sample = await send_new(client, shape.tokens)
            if (sample.cached_tokens or 0) > 2 or sample.prompt_tokens < shape.tokens:
                raise BenchError(f"A server did not compute all of a {shape.tokens}-token prompt.")
            return shape.tokens / sample.ttft
        if shape not in self._prompts:
            # Each prompt is computed once beforehand, so that the streams all start together.
            self._prompts[shape] = [new_prompt(client, shape.tokens) for _ in range(shape.streams)]
            await asyncio.gather(*(client.must(prompt, 1) for prompt in self._prompts[shape]))
        streams = (client.must(prompt, shape.steps + 1) for prompt in self._prompts[shape])
        return steady_rate(await asyncio.gather(*streams))


class InWorker(NamedTuple):
    """A library without a server, which a worker process times."""

    worker: servers.Process
    setting: str | int

    async def rate(self, shape: Shape) -> float:
        decode = ["decode", shape.streams, shape.tokens, shape.steps]
        question = decode if shape.streams else ["prefill", shape.tokens]
        return float(await self.worker.ask([self.setting, *question]))


Engines = dict[tuple[str, str], Engine]
Rates = dict[tuple[str, str], dict[Shape, Repeats]]
"""Both are by family and setting."""


async def measure(
    report: Report,
    title: str,
    contenders: Sequence[Contender],
    model: str,
    dtypes: Sequence[str],
    cores: Sequence[int],
    shapes: Sequence[Shape],
    rounds: int,
    limit: Engine | None = None,
    warm_up: Sequence[Shape] | None = None,
    others: Engines | None = None,
) -> Rates:
    """Fills a table as it goes. `dtypes` are those to run transformers in.

    `limit` takes its turns next to the first contender, so that drift affects both alike.
    """
    if dtypes and not find_spec("transformers"):
        raise BenchError("transformers is not installed: install kvrelay's `bench` extra.")
    async with AsyncExitStack() as stack:
        engines: Engines = {}
        if dtypes:  # Its imports are slow, so they may use any core while the servers start.
            anywhere = sorted({*cores, *machine.cores()})
            worker = stack.enter_context(servers.worker(anywhere, PEER, model, len(cores)))
        for contender in contenders:
            client = await stack.enter_async_context(contender.start())
            engines[contender.family, contender.setting] = OverHttp(client)
        if dtypes:
            worker.pin(cores)
            engines |= {("transformers", dtype): InWorker(worker, dtype) for dtype in dtypes}
        engines |= others or {}
        for engine in engines.values():
            for shape in warm_up or [Shape(min(128, shapes[0].tokens)), Shape(16, 1, 8)]:
                await engine.rate(shape)
        if limit:
            engines = {(LIMIT, ""): limit} | engines
        rates: Rates = {key: {shape: Repeats() for shape in shapes} for key in engines}
        rows = report.table(f"{title}: tokens a second", "engine", *map(str, shapes))
        for (family, setting), row in rates.items():
            rows.append([f"{family} ({setting})" if setting else family, *row.values()])
        for shape in shapes:
            racing = list(engines)
            for _ in range(rounds):
                for key in racing:
                    rates[key][shape].values.append(rate := await engines[key].rate(shape))
                    stderr.print(f"{shape}: {' '.join(key).strip()}: {rate:,.1f} tokens/s")
                # A setting far behind the best of its family is not worth more rounds.
                racing = [
                    key
                    for key in reversed(racing)
                    if rates[key][shape].median > 0.7 * best(rates, shape, key[0])
                ]
    return rates


def best(rates: Rates, shape: Shape, *families: str) -> float:
    return max(row[shape].median for (family, _), row in rates.items() if family in families)
