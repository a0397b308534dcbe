import asyncio
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.errors import BenchError
from benchmarks.load.client import Client, Sample, until
from benchmarks.load.generator import new_prompt, send_new
from benchmarks.load.stats import percentile, percentile_curve
from benchmarks.report.results import Plot, Repeats, Report
from benchmarks.suites.turns import take_turns

QUIET_TOKENS = 100


async def run(
    report: Report, model: Model = SMALL_MODEL, prompt_len: Length = 2048, rounds: Rounds = 9
) -> None:
    """What a hand-off costs and buys: first token, token gaps, memory and start-up."""
    cores = machine.cores(2)
    longest = max(4096, prompt_len + 16)
    options: dict[str, Any] = {"max_model_len": longest, "kv_cache_tokens": 2 * longest}
    options["disaggregate"] = "always"
    async with (
        servers.kvrelay(model, cores, **options) as split,
        servers.kvrelay(model, cores[:1], name="colocated", prefill=0, **options) as single,
    ):
        setups = {"disaggregated": split.client, "colocated, on one core": single.client}
        over_prefill = Repeats()

        async def first_token(name: str) -> float:
            sample = await send_new(setups[name], prompt_len)
            if setups[name] is split.client:
                if sample.account["prompt_tokens"]["computed"] != 1:
                    raise BenchError(f"The KV was not handed off: {sample.account}")
                over_prefill.values.append(sample.ttft / sample.account["seconds"]["prefill"] - 1)
            return sample.ttft * 1000

        for client in setups.values():
            await send_new(client, prompt_len, 2)
        firsts = await take_turns(rounds, setups, first_token)
        rows = report.table(
            f"{prompt_len:,}-token prompts and a running stream, ms",
            *("set-up", "first token", "quiet gap, median"),
            *("gap under prompts, median", "p99", "worst"),
        )
        series = {}
        for name, client in setups.items():
            quiet, busy = await stream_gaps(client, prompt_len, min(rounds, 5), longest)
            rows.append(
                [name, firsts[name], median(quiet), *(percentile(busy, p) for p in (50, 99, 100))]
            )
            series[name] = percentile_curve(busy)
            if client is split.client:
                ratio = over_quiet(busy, quiet)
                report.at_most("p99 gap under prompts, over the quiet median", ratio, 2, "x")
        report.plots.append(Plot("Token gaps while prompts arrive", "percentile", "ms", series))
        handed, alone = firsts.values()
        above = handed.over(alone) - 1
        report.at_most("first token, above the colocated node's", 100 * above, 5, "%")
        report.at_most("first token, above its own prefill time", 100 * over_prefill.median, 5, "%")
        await _memory(report, split)
        report.at_most("start to healthy", split.start_seconds, 20, " s")


async def stream_gaps(
    client: Client, prompt_len: int, prompts: int, longest: int
) -> tuple[list[float], list[float]]:
    """One stream's gaps in ms: alone, and then while long prompts arrive one after another."""
    stream = Sample()
    task = asyncio.create_task(client.send(new_prompt(client, 128), longest - 128, stream))
    try:
        await until(lambda: len(stream.times) > QUIET_TOKENS or task.done(), "a stream")
        quiet, start = len(stream.times), perf_counter()
        for _ in range(prompts):
            await send_new(client, prompt_len)
        seen = len(stream.times)
        await until(lambda: len(stream.times) > seen or task.done(), "a token")
        if task.done():
            cause = stream.error or f"it outran {perf_counter() - start:.0f} s: lower --rounds"
            raise BenchError(f"The stream ended before the prompts did: {cause}.")
    finally:
        task.cancel()
    gaps = [gap * 1000 for gap in stream.gaps]
    return gaps[: quiet - 1], gaps[quiet - 1 : seen]


def over_quiet(busy: list[float], quiet: list[float]) -> float:
    """The p99 gap under prompts, over the quiet median."""
    if not (usual := median(quiet)):
        raise BenchError("Most tokens came several to a chunk, so their gaps cannot be timed.")
    return percentile(busy, 99) / usual


async def _memory(report: Report, cluster: servers.Server) -> None:
    rows = report.table("Peak resident memory, MB", "process", "in all", "weights", "KV", "rest")
    for node in await cluster.nodes():
        metrics, total = await cluster.metrics(node["role"]), servers.peak_megabytes(node["pid"])
        weights = metrics("kvrelay_weight_bytes") / 1e6
        buffers = metrics("kvrelay_kv_buffer_bytes") / 1e6
        rows.append([node["id"], total, weights, buffers, total - weights - buffers])
        report.at_most(
            f"{node['id']}: memory beyond weights and KV", total - weights - buffers, 500, " MB"
        )
    total = servers.peak_megabytes(cluster.proxy_process.pid)
    rows.append(["proxy", total, None, None, None])
    report.at_most("the proxy's memory", total, 250, " MB")
