import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from time import perf_counter
from typing import Annotated

import psutil
from msgspec import structs
from typer import Option

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Count, Model
from benchmarks.load import workloads
from benchmarks.load.client import Sample
from benchmarks.load.generator import play, send_new
from benchmarks.load.stats import percentile, steady_rate
from benchmarks.report.results import Cell, Report
from protocol import wire
from protocol.jobs import Choice, Job, Sampling

OURS, PEER = "kvrelay", "vllm-router"
NODES = 2


async def run(
    report: Report,
    model: Model = SMALL_MODEL,
    vllm_router: Annotated[Path | None, Option(help="The vllm-router program.")] = None,
    streams: Count = 2000,
    pace: Annotated[int, Option(min=1, help="Tokens a second in each of those streams.")] = 12,
    seconds: Annotated[int, Option(min=1, help="How long each of them lasts.")] = 10,
    requests: Annotated[int, Option(min=10, help="Quiet requests, and routing decisions.")] = 500,
    nodes: Annotated[int, Option(min=2, help="Nodes to decide among.")] = 1000,
) -> None:
    """The proxy's own cost on one core, in front of stand-in nodes, beside vllm-router's."""
    core = machine.cores(1)
    rest = machine.keep_off(core)
    async with _fronts(model, vllm_router, core, rest, 0) as (fronts, direct):
        clients = {name: front.client for name, front in fronts.items()}
        clients["none: straight to a stand-in"] = replace(clients[OURS], url=direct)
        firsts: dict[str, list[float]] = {name: [] for name in clients}
        for _ in range(requests + 20):
            for name, client in clients.items():
                firsts[name].append((await send_new(client, 32)).ttft * 1000)
        floor = percentile(firsts["none: straight to a stand-in"][20:], 50)
        rows = report.table("First token when quiet, ms", "router", "median", "p99", "added")
        for name, times in firsts.items():
            median = percentile(times[20:], 50)
            rows.append([name, median, percentile(times[20:], 99), median - floor])
        # The target is judged on the whole time. The direct figure includes the stand-in's HTTP
        # server, which our proxy does not use, so subtracting it would flatter us.
        report.at_most(
            "first token when quiet, in all", percentile(firsts[OURS][20:], 50), 2, " ms"
        )
        await _stream(
            report, "64 streams, unpaced", fronts, workloads.uniform(64, 32, 300 * seconds)
        )

    async with _fronts(model, vllm_router, core, rest, 1 / pace) as (fronts, _):
        sessions = workloads.uniform(streams, 32, pace * seconds)
        ramp = [structs.replace(s, at=i / streams * seconds / 3) for i, s in enumerate(sessions)]
        title = f"{streams:,} streams of {pace} tokens a second"
        peak, rate = await _stream(report, title, fronts, ramp)
        report.at_least("streams at once", peak, 2000)
        report.at_least("tokens a second to them", rate, 20_000)

    times = _decisions(nodes, requests)
    report.table(f"A routing decision among {nodes:,} nodes, ms", "median", "p99", "worst").append(
        [percentile(times, p) for p in (50, 99, 100)]
    )
    report.at_most("a routing decision, median", percentile(times, 50), 1, " ms")


@asynccontextmanager
async def _fronts(
    model: str, vllm_router: Path | None, core: list[int], rest: list[int], step: float
) -> AsyncIterator[tuple[dict[str, servers.Server], str]]:
    """The routers, in front of the same stand-ins, and the URL of one of those."""
    async with AsyncExitStack() as stack:
        launch = servers.proxy(model, core, "--disaggregate", "always")
        fronts = {OURS: await stack.enter_async_context(launch)}
        worker = servers.worker(
            rest, "benchmarks.stand_in", model, fronts[OURS].client.url, NODES, step
        )
        stand_ins = stack.enter_context(worker)
        urls = [await stand_ins.ask(None) for _ in range(NODES)]
        await servers.healthy(fronts[OURS])
        await fronts[OURS].settled(NODES)
        if vllm_router:
            argv = [vllm_router, "--worker-urls", *urls, "--policy", "round_robin"]
            argv += ["--prometheus-host", "127.0.0.1", "--prometheus-port", servers.free_port()]
            argv += ["--log-level", "warning", "--worker-startup-check-interval", 1]
            launch = servers.server(PEER, argv, core)
            fronts[PEER] = await stack.enter_async_context(launch)
        for front in fronts.values():
            front.client.vocabulary = None
        yield fronts, urls[0]


async def _stream(
    report: Report, title: str, fronts: dict[str, servers.Server], sessions: list[workloads.Session]
) -> tuple[int, float]:
    """Returns the most streams that kvrelay carried at once, and their tokens a second."""
    rows = report.table(
        title,
        *("router", "failed", "most at once", "tokens/s", "its core, % busy"),
        *("tokens per second of its CPU", "tokens a chunk"),
    )
    results, per_cpu = {}, {}
    for name, front in fronts.items():
        process = psutil.Process(front.process.handle.pid)
        before = _cpu_seconds(process)
        done = await play(front.client, sessions)
        cpu = max(_cpu_seconds(process) - before, 0.01)
        good = [sample for sample in done.samples if not sample.error]
        if not good:
            raise front.process.fault(f"failed every request ({done.samples[0].error})")
        tokens, peak = sum(sample.output_tokens for sample in good), _most_at_once(good)
        rate = steady_rate(good) if peak == len(good) else tokens / done.seconds
        chunks = sum(len(set(sample.times)) for sample in good)
        row: list[Cell] = [name, len(sessions) - len(good), peak, rate, 100 * cpu / done.seconds]
        rows.append([*row, tokens / cpu, tokens / chunks])
        if cpu < 0.8 * done.seconds and not sessions[-1].at:
            report.warn(f"Unpaced, {name} was not the bottleneck: compare tokens per CPU second.")
        results[name], per_cpu[name] = (peak, rate), tokens / cpu
    if sessions[-1].at and PEER in per_cpu:
        what = f"{title}: tokens per second of CPU, over {PEER}'s"
        report.at_least(what, per_cpu[OURS] / per_cpu[PEER], 1, "x")
    return results[OURS]


def _cpu_seconds(router: psutil.Process) -> float:
    """With its workers, of which those that have ended count with their parent."""
    total = 0.0
    for process in (router, *router.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _most_at_once(samples: list[Sample]) -> int:
    edges = sorted(edge for s in samples for edge in ((s.times[0], 1), (s.ended, -1)))
    return max(accumulate(change for _, change in edges))


def _decisions(nodes: int, count: int) -> list[float]:
    """Milliseconds to admit and route 1,024-token prompts, half of each a shared prefix."""
    from benchmarks.stand_in import node_info
    from proxy.dispatch.dispatcher import Dispatcher
    from proxy.dispatch.tracked_job import TrackedJob
    from proxy.fleet.member import NoConnection
    from proxy.routing.prefixes import marks_of
    from proxy.settings import ProxySettings

    dispatcher, draw = Dispatcher(ProxySettings(model="stand-in")), random.Random(0)
    for number in range(nodes):
        status = wire.NodeStatus(role="decode" if number % 2 else "prefill", kv_blocks_free=2**20)
        dispatcher.join(node_info(f"node-{number}"), status, NoConnection(), 0.0)
    prefixes = [draw.choices(range(50_000), k=512) for _ in range(50)]
    times = []
    for number in range(nodes + count):  # the first ones only put load on the nodes
        prompt = draw.choice(prefixes) + draw.choices(range(50_000), k=512)
        sampling = Sampling(seed=0, max_tokens=128)
        job = Job(id=str(number), prompt=prompt, sampling=sampling, choices=[Choice(0)])
        start = perf_counter()
        dispatcher.admit(TrackedJob(job, marks_of(prompt, None), 0.0, wake=lambda: None), 0.0)
        times.append((perf_counter() - start) * 1000)
    return times[nodes:]
