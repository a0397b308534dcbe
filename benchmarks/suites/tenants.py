import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, Literal

from typer import Option

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Count, Length, Model
from benchmarks.errors import BenchError
from benchmarks.load.client import Client, connect
from benchmarks.load.generator import Run, play, send_new
from benchmarks.load.stats import meets, percentile
from benchmarks.load.workloads import Session, at_rate, spread, uniform
from benchmarks.report.results import Report

SHARES = {"flooder": 1, "light": 1, "large": 3, "small": 1}
FLOOD = 10
WARM_UP = 0.25
"""The part of each run in which the queue fills. Its tokens are not counted."""


@dataclass(frozen=True)
class Load:
    seconds: Annotated[float, Option(min=0.1, help="Of the flood, and of the contest.")] = 60
    # With shorter requests, sending and refusing the flood takes much of the nodes' two cores.
    prompt_len: Length = 128
    output_len: Length = 32
    light_load: Annotated[
        float, Option(min=0.001, max=1, help="The light tenant's rate over the capacity.")
    ] = 0.2
    ttft_target: Annotated[float, Option(min=1, help="In ms.")] = 2000
    itl_target: Annotated[float, Option(min=1, help="In ms.")] = 100
    max_num_seqs: Count = 16

    def arrivals(self, rate: float, seed: int) -> list[Session]:
        sessions = uniform(ceil(rate * self.seconds) + 1, self.prompt_len, self.output_len)
        return at_rate(spread(sessions, seed), rate)


async def run(
    report: Report,
    load: Load,
    model: Model = SMALL_MODEL,
    disaggregate: Annotated[Literal["auto", "always"], Option()] = "auto",
) -> None:
    """A light tenant's latency beside a flood, and the shares of two tenants that both flood."""
    options = {name: getattr(load, name) for name in ("ttft_target", "itl_target", "max_num_seqs")}
    length = load.prompt_len + load.output_len + 16
    options |= {"max_model_len": length, "kv_cache_tokens": 4 * load.max_num_seqs * length}
    async with _cluster(model, options | {"disaggregate": disaggregate}) as clients:
        await measure(report, clients, load)


async def measure(report: Report, clients: Mapping[str, Client], load: Load) -> None:
    capacity = await _capacity(clients["flooder"], load)
    rows = report.table(
        f"Arrivals against a capacity of {capacity:.2f} requests a second",
        *("tenant", "share", "arrivals/s", "tokens/s", "of the capacity, %"),
    )

    def tabulate(rates: dict[str, float], runs: list[Run]) -> list[float]:
        served = [_tokens_per_second(each, load) for each in runs]
        for (name, rate), tokens in zip(rates.items(), served, strict=True):
            percent = 100 * tokens / (capacity * (load.prompt_len + load.output_len))
            rows.append([name, SHARES[name], rate, tokens, percent])
        return served

    rates = {"flooder": FLOOD * capacity, "light": load.light_load * capacity}
    # The flood goes on until the light tenant's last answer has ended.
    light = asyncio.ensure_future(play(clients["light"], load.arrivals(rates["light"], 1)))
    longer = replace(load, seconds=2 * load.seconds).arrivals(rates["flooder"], 2)
    flood = await play(clients["flooder"], longer, watch=lambda _: light.done(), title=None)
    tabulate(rates, [flood, await light])
    _judge_light(report, await light, load)

    rates = dict.fromkeys(("large", "small"), FLOOD * capacity / 2)
    runs = await asyncio.gather(
        *(
            _play_for(load.seconds, clients[name], load.arrivals(rate, seed))
            for seed, (name, rate) in enumerate(rates.items())
        )
    )
    large, small = tabulate(rates, runs)
    if not small:
        raise BenchError("The small tenant got no token: give more --seconds.")
    error = large / small / (SHARES["large"] / SHARES["small"]) - 1
    report.at_most("how far the tenants' tokens are from 3 to 1", 100 * abs(error), 10, "%")


def _judge_light(report: Report, light: Run, load: Load) -> None:
    samples, targets = light.samples, {"ttft": load.ttft_target, "itl": load.itl_target}
    rows = report.table(
        f"The light tenant's {len(samples)} requests in the flood, ms",
        *("what", "median", "p95", "worst"),
    )
    for what, values in (
        ("first token", [sample.ttft for sample in samples]),
        ("a request's longest gap", [max(sample.gaps, default=0) for sample in samples]),
    ):
        rows.append([what, *(1000 * percentile(values, p) for p in (50, 95, 100))])
    good = sum(meets(sample, targets) for sample in samples) / len(samples)
    report.at_least("the light tenant's requests within both targets", 100 * good, 95, "%")


async def _capacity(client: Client, load: Load) -> float:
    """Requests a second, for one tenant that keeps the nodes full."""
    await send_new(client, load.prompt_len, load.output_len)
    seconds, concurrency = load.seconds / 4, 2 * load.max_num_seqs
    sessions = uniform(ceil(1000 * seconds), load.prompt_len, load.output_len)
    run = await _play_for(seconds, client, sessions, concurrency)
    if not (tokens := _tokens_per_second(run.checked(), load)):
        raise BenchError("No token came while the capacity was measured: give more --seconds.")
    return tokens / (load.prompt_len + load.output_len)


async def _play_for(
    seconds: float, client: Client, sessions: list[Session], concurrency: int | None = None
) -> Run:
    def is_over(run: Run) -> bool:
        has_answer = any(sample.times for sample in run.samples)
        return has_answer and perf_counter() > run.start + seconds

    return await play(client, sessions, concurrency=concurrency, watch=is_over, title=None)


def _tokens_per_second(run: Run, load: Load) -> float:
    """Of prompts and answers. A prompt counts when its first token comes."""
    start, end = run.start + WARM_UP * (run.end - run.start), run.end
    tokens = sum(
        1 + load.prompt_len * (index == 0)
        for sample in run.started
        for index, at in enumerate(sample.times)
        if start <= at < end
    )
    return tokens / (end - start)


@asynccontextmanager
async def _cluster(model: str, options: dict[str, object]) -> AsyncIterator[dict[str, Client]]:
    """A prefill and a decode node on two cores, and a client for each tenant."""
    keys = {name: secrets.token_hex() for name in SHARES}
    tenants = {name: {"keys": [keys[name]], "share": share} for name, share in SHARES.items()}
    async with AsyncExitStack() as stack:
        file = Path(stack.enter_context(TemporaryDirectory())) / "tenants.yaml"
        file.write_text(json.dumps({"tenants": tenants}))
        argv = servers.python("kvrelay", "serve", model, *servers.flags(options), "--tenants", file)
        starting = servers.server("kvrelay", argv, machine.cores(2), wait=False)
        server, clients = await stack.enter_async_context(starting), {}
        for name, key in keys.items():
            connecting = connect(server.client.url, {"Authorization": f"Bearer {key}"})
            clients[name] = await stack.enter_async_context(connecting)
            await servers.healthy(replace(server, client=clients[name]))
        yield clients
