from statistics import median
from typing import Any

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.load.generator import send_new
from benchmarks.load.stats import percentile
from benchmarks.report.results import Report
from benchmarks.suites.latency import over_quiet, stream_gaps
from benchmarks.suites.turns import take_turns

DEFAULT, ONE_CORE, TWO_CORES = "the default, 1 + 1", "one node on one core", "one node on two cores"


async def run(
    report: Report,
    model: Model = SMALL_MODEL,
    long_len: Length = 4096,
    prompt_len: Length = 2048,
    rounds: Rounds = 3,
) -> None:
    """The default at light load: a long prompt's first token, and token gaps beside prompts."""
    cores = machine.cores(2)
    longest = max(4096, long_len, prompt_len) + 16
    sizes: dict[str, Any] = {"max_model_len": longest, "kv_cache_tokens": 2 * longest}
    alone = sizes | {"prefill": 0, "disaggregate": "always"}
    async with (
        servers.kvrelay(model, cores, name=DEFAULT, **sizes) as default,
        servers.kvrelay(model, cores[:1], name=ONE_CORE, **alone) as narrow,
        servers.kvrelay(model, cores, name=TWO_CORES, **alone) as wide,
    ):
        clients = {DEFAULT: default.client, ONE_CORE: narrow.client, TWO_CORES: wide.client}

        async def first_token(name: str) -> float:
            return (await send_new(clients[name], long_len)).ttft * 1000

        for client in clients.values():
            await send_new(client, -(-long_len // 4), 2)
        firsts = await take_turns(rounds, clients, first_token)
        report.table(
            f"First token of a {long_len:,}-token prompt", "set-up", "ms", "speed-up"
        ).extend([name, times, firsts[ONE_CORE].over(times)] for name, times in firsts.items())
        speed_up = firsts[ONE_CORE].over(firsts[DEFAULT])
        report.at_least("the default's first token, against one core's", speed_up, 1.5, "x")

        quiet, busy = await stream_gaps(default.client, prompt_len, rounds, longest)
        report.table(
            f"The default's token gaps while {prompt_len:,}-token prompts arrive, ms",
            *("quiet, median", "under prompts, median", "p99", "worst"),
        ).append([median(quiet), *(percentile(busy, p) for p in (50, 99, 100))])
        ratio = over_quiet(busy, quiet)
        report.at_most("p99 gap under prompts, over the quiet median", ratio, 2, "x")
