"""One model on one GPU, through HTTP. Servers that take turns have under half of the card each."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import machine, servers
from benchmarks.errors import BenchError
from benchmarks.gpu.shapes import CONTEXT
from benchmarks.load import workloads
from benchmarks.load.client import Client
from benchmarks.load.generator import send_new
from benchmarks.load.search import Ladder
from benchmarks.load.stats import Targets, percentile
from benchmarks.options import Workload
from benchmarks.report.results import Cell, Repeats, Report
from benchmarks.suites.latency import stream_gaps
from benchmarks.suites.shapes import Engine, OverHttp, Shape
from benchmarks.suites.turns import take_turns

HALF, WHOLE = 0.45, 0.9
"""Shares of the card's memory."""

_SPARE_TOKENS = 32
"""For each stream: a last block that is partly filled, and a step that runs ahead."""

Starting = AbstractAsyncContextManager[Client]


class Sizes(NamedTuple):
    long_prompt: int
    streams: int
    prompt: int
    steps: int
    probe: int
    """These five are those of `benchmarks.gpu.measure.Sizes`."""
    arriving: int
    """The length of the prompts that arrive beside a stream, and in a goodput trial."""
    answer: int
    """The tokens of each answer in a goodput trial."""
    targets: Targets
    vocabulary: range

    @property
    def shapes(self) -> list[Shape]:
        decode = partial(Shape, self.prompt, steps=self.steps)
        return [decode(1), Shape(self.long_prompt), decode(self.streams)]


class BareRunner(NamedTuple):
    worker: servers.Process

    async def rate(self, shape: Shape) -> float:
        return float(await self.worker.ask(["rate", *shape]))

    async def limit(self, shape: Shape) -> float:
        return float(await self.worker.ask(["limit", *shape]))


@dataclass
class Case:
    """Each method measures one part, and adds its figures to the report as they come."""

    report: Report
    name: str
    model: Path
    device: str
    sizes: Sizes
    rounds: int
    options: dict[str, object]
    """For kvrelay's servers."""

    def node(self, *words: str) -> Starting:
        """All its streams must fit into its cache, or their rate would be that of preemption."""
        sizes = self.sizes
        cache = max(2 * CONTEXT, sizes.streams * (sizes.prompt + sizes.steps + _SPARE_TOKENS))
        memory = {"gpu_memory_share": HALF, "kv_cache_tokens": cache}
        return self._ours("one node", *words, prefill=0, **memory)

    def cluster(self) -> Starting:
        """By default, an idle decode node might compute the prompt whose hand-off is timed."""
        return self._ours("1 + 1 nodes", gpu_memory_share=WHOLE, disaggregate="always")

    def vllm(self, program: Path, share: float) -> Starting:
        options = self._limits | {"gpu_memory_utilization": share}
        argv = [program, "serve", self.model, *servers.flags(options)]
        environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        return self._client(servers.server("vLLM", argv, machine.cores(), environment))

    async def against_limits(self, node: Client, bare: BareRunner) -> None:
        one, prefill, many = self.sizes.shapes
        rates = await self._race(node, "the bare runner", bare)
        for shape, limit in ((one, "the memory limit"), (prefill, "the matmul peak")):
            share = 100 * rates[shape][0].median / await bare.limit(shape)
            self.report.at_least(f"{self.name}, {shape}: of {limit}", share, 80, "%")
        share = 100 * Repeats.over(*rates[many])
        self.report.at_least(f"{self.name}, {many}: of the bare runner", share, 90, "%")

    async def against_invariant(self, node: Client, invariant: Client) -> None:
        rates = await self._race(node, "--batch-invariant", OverHttp(invariant))
        for shape, (usual, slower) in rates.items():
            cost = 100 * (1 - slower.over(usual))
            self.report.at_most(f"{self.name}, {shape}: cost of identical tokens", cost, 10, "%")

    async def against_vllm(self, node: Client, vllm: Client) -> None:
        for shape, (ours, theirs) in (await self._race(node, "vLLM", OverHttp(vllm))).items():
            self.report.at_least(f"{self.name}, {shape}: over vLLM", ours.over(theirs), 1, "x")

    async def hand_off(self, cluster: Client) -> None:
        """All that a first token takes beyond the prefill node's own steps counts against it."""
        await send_new(cluster, self.sizes.long_prompt, 2)
        shares = []
        for _ in range(self.rounds):
            sample = await send_new(cluster, self.sizes.long_prompt)
            if sample.account["prompt_tokens"]["computed"] != 1:
                raise BenchError(f"The KV was not handed off: {sample.account}")
            shares.append(100 * (1 - sample.account["seconds"]["prefill"] / sample.ttft))
        self.report.at_most(f"{self.name}: hand-off, of the first token", median(shares), 5, "%")

    async def under_load(self, server: str, client: Client, with_goodput: bool) -> None:
        sizes = self.sizes
        row: list[Cell] = [server, firsts := Repeats(), None, None, None]
        self.report.table(
            f"{self.name}: {server}, with prompts of {sizes.arriving:,} tokens",
            *("server", "first token, ms", "quiet gap, ms", "p99 gap under prompts, ms"),
            "goodput, arrivals a second",
        ).append(row)
        await send_new(client, sizes.arriving, 2)
        for _ in range(self.rounds):
            firsts.values.append(1000 * (await send_new(client, sizes.arriving)).ttft)
        quiet, busy = await stream_gaps(client, sizes.arriving, 4 * self.rounds, CONTEXT)
        row[2:4] = median(quiet), percentile(busy, 99)
        if with_goodput:
            lengths = Workload(random_input_len=sizes.arriving, random_output_len=sizes.answer)
            source = workloads.source(lengths)
            ladder = Ladder(self.report, server, client, source, 4, workload=self.name, title=None)
            row[4] = ladder.rate(await ladder.goodput(sizes.targets))

    async def _race(self, node: Client, name: str, rival: Engine) -> dict[Shape, Sequence[Repeats]]:
        """For each shape, the node's rates and the rival's."""
        engines = {"kvrelay": OverHttp(node), name: rival}
        rows = self.report.table(f"{self.name}: tokens a second", "", *engines)
        rates: dict[Shape, Sequence[Repeats]] = {}
        for shape in self.sizes.shapes:

            async def rate(engine: str, shape: Shape = shape) -> float:
                return await engines[engine].rate(shape)

            await take_turns(1, engines, rate)  # compiles and tunes
            rates[shape] = list((await take_turns(self.rounds, engines, rate)).values())
            rows.append([str(shape), *rates[shape]])
        return rates

    @property
    def _limits(self) -> dict[str, object]:
        return {"max_model_len": CONTEXT, "max_num_seqs": max(16, self.sizes.streams)}

    def _ours(self, name: str, *words: str, **options: object) -> Starting:
        options |= self._limits | self.options | {"device": self.device}
        if self.device == "cuda":  # Half of a card would get half the step size of a whole one.
            options["max_num_batched_tokens"] = self.sizes.long_prompt
        starting = servers.kvrelay(self.model, machine.cores(), *words, name=name, **options)
        return self._client(starting)

    @asynccontextmanager
    async def _client(
        self, starting: AbstractAsyncContextManager[servers.Server]
    ) -> AsyncIterator[Client]:
        async with starting as server:
            server.client.vocabulary = self.sizes.vocabulary
            yield server.client
