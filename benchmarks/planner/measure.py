"""Measures a real node's profile, from outside: a running stream's gaps are the node's steps."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

import psutil
from typer import Option

from benchmarks import machine, servers
from benchmarks.client import Client, Sample, until
from benchmarks.command import SMALL_MODEL, Count, Model, Rounds
from benchmarks.errors import BenchError
from benchmarks.load import Writer
from benchmarks.peers import split
from benchmarks.planner.fit import Timing, fit_steps, knots, non_negative_fit
from benchmarks.planner.options import ProfileOutput
from benchmarks.planner.profile import Attention, Profile, save
from benchmarks.report import Plot, Report, stderr
from benchmarks.workloads import Piece
from kv_cache.layout import group_layers

BLOCK_SIZE = 16
SHORT = 4
"""The prompt of a stream whose context is not to matter."""
STEPS = 12
"""Decode steps in one timing."""


class Probes:
    def __init__(self, client: Client, attention: Attention, context: int, rounds: int) -> None:
        self.timings: list[Timing] = []
        self._client = client
        self._attention = attention
        self._context = context
        self._rounds = range(rounds)

    def prompt(self, tokens: int) -> list[int]:
        return Writer(self._client.vocabulary).ids(Piece(0, tokens))

    async def hand_offs(self, sender: Client, chunk: int) -> list[float]:
        """The fixed and the per-token seconds. Also times steps that sample nothing."""

        async def stepped() -> float:
            page = await sender.get("/metrics")
            return float(re.findall(r"^kvrelay_step_seconds_sum (\S+)", page, re.MULTILINE)[0])

        sizes, waits = [chunk, chunk // 4, 4], []
        for tokens in sizes:
            steps, waited = [], []
            for _ in self._rounds:
                before = await stepped()
                account = (await self._client.must(self.prompt(tokens + 1), 1)).account
                if not account["prefill_node"] or account["load_failures"]:
                    raise BenchError("A prompt was not handed off, so a hand-off cannot be timed.")
                steps.append(await stepped() - before)
                waited.append(account["seconds"]["transfer"])
            self.timings.append((self._attention.shape([(0, tokens)], 0), median(steps)))
            waits.append(max(median(waited), 1e-6))
        return non_negative_fit([(1, tokens) for tokens in sizes], waits)

    async def crowding(self, neighbour: Client, chunk: int) -> float:
        ratios = []
        async with self._streams([SHORT] * 4) as (stream, *_):
            for _round in self._rounds:
                alone = await _next_gaps(stream)
                first = len(stream.times)
                while len(stream.times) < first + STEPS and not stream.ended:
                    await neighbour.must(self.prompt(chunk), 1)
                ratios.append(fmean(stream.gaps[first - 1 :] or [alone]) / alone)
        return max(0.0, median(ratios) - 1)

    async def overhead(self) -> float:
        samples = [await self._client.must(self.prompt(SHORT), 1) for _ in range(7)]
        return max(0.0, median(s.ttft - s.account["seconds"]["prefill"] for s in samples))

    async def front_cpu(self, pids: list[int]) -> tuple[float, float]:
        """The CPU seconds that these processes spend on a request, and on a further token."""

        def spent() -> float:
            # Linux's id for a process's CPU clock. /proc counts only in hundredths of a second.
            return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

        costs = []
        for length in (1, 1 + STEPS):
            before = spent()
            for _ in self._rounds:
                await asyncio.gather(*(self._client.must(self.prompt(n), length) for n in (3, 4)))
            costs.append((spent() - before) / (2 * len(self._rounds)))
        return costs[0], max(0.0, costs[1] - costs[0]) / STEPS

    async def decodes(self, streams: int, tokens: int) -> None:
        async with self._streams([tokens] * streams) as samples:
            seconds = median([await _next_gaps(samples[0]) for _ in self._rounds])
            back = STEPS * len(self._rounds) // 2
            rows = [(tokens + len(sample.times) - back, 1) for sample in samples]
        self.timings.append((self._attention.shape(rows, streams), seconds))

    async def chunks(self, sizes: list[int], prefix: list[int]) -> None:
        """Steps of one decode and one chunk, which follows a cached prefix."""
        if prefix:
            await self._client.must([*prefix, *self.prompt(1)], 1)
        for tokens in sizes:
            seconds = []
            async with self._streams([SHORT]) as (stream,):
                for _ in self._rounds:
                    probe = await self._client.must(prefix + self.prompt(tokens - 1), 1)
                    await _next_gaps(stream, 1)
                    seconds.append(_longest_gap(stream, probe.planned, probe.times[0]))
                rows = [(SHORT + len(stream.times) // 2, 1), (len(prefix), tokens - 1)]
            self.timings.append((self._attention.shape(rows, 2), max(median(seconds), 1e-6)))

    @asynccontextmanager
    async def _streams(self, prompts: list[int]) -> AsyncIterator[list[Sample]]:
        samples = [Sample() for _ in prompts]
        tasks = [
            asyncio.create_task(self._client.send(self.prompt(n), self._context - n, sample))
            for n, sample in zip(prompts, samples, strict=True)
        ]
        try:
            await until(lambda: all(len(s.times) > 1 or s.ended for s in samples), "streams", 900)
            yield samples
            if ended := next((sample for sample in samples if sample.ended), None):
                cause = ended.error or "it reached the end of its context; lower --rounds"
                raise BenchError(f"A stream ended while it was being timed: {cause}.")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.must(self.prompt(1), 2)  # by its end the node has dropped them


async def _next_gaps(stream: Sample, count: int = STEPS) -> float:
    first = len(stream.times)
    await until(lambda: len(stream.times) >= first + count or stream.ended, "tokens", 900)
    return fmean(stream.gaps[first - 1 :] or [1.0])


def _longest_gap(stream: Sample, start: float, end: float) -> float:
    spans = pairwise(stream.times)
    return max((b - a for a, b in spans if b > start and a < end), default=0.0)


def _pin(node: dict[str, Any], cores: list[int]) -> None:
    main = psutil.Process(node["pid"])
    for process in (main, *main.children(recursive=True)):
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


async def run(
    report: Report,
    model: Model = SMALL_MODEL,
    cores: Annotated[int, Option(min=1, help="Of one node.")] = 1,
    context: Annotated[int, Option(min=64, help="The longest context to time.")] = 1536,
    max_num_seqs: Count = 64,
    max_num_batched_tokens: Annotated[int, Option(min=16)] = 512,
    kv_cache_tokens: Annotated[int | None, Option(min=1, help="Default: from free memory.")] = None,
    rounds: Rounds = 3,
    serve_args: Annotated[str, Option(help="More options for `kvrelay serve`.")] = "",
    output: ProfileOutput = Path("profile.json"),
) -> None:
    """Measure a node's profile on this machine."""
    from benchmarks.planner.model import read_model

    own, every, chunk = machine.cores(cores), machine.cores(), max_num_batched_tokens
    if max_num_seqs < 4 or not output.parent.is_dir():
        raise BenchError("--max-num-seqs must be at least 4, and --output in a folder that exists.")
    name, config, longest = read_model(model)
    if context + chunk >= longest:
        raise BenchError(f"--context plus a chunk must be below the model's {longest:,} tokens.")
    # Room for the streams that serve as clocks to outlast what they time.
    limit = min(longest, context + chunk + 8192, kv_cache_tokens or longest)
    if limit < 2 * context + chunk and kv_cache_tokens == limit:
        raise BenchError("--kv-cache-tokens must hold twice --context, and a chunk.")
    attention = Attention(list(config.windows))
    async with servers.kvrelay(
        model,
        every,
        "--no-pin-cores",
        *split(serve_args),
        threads=cores,
        block_size=BLOCK_SIZE,
        max_model_len=limit,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=chunk,
        kv_cache_tokens=kv_cache_tokens,
    ) as server:
        client = replace(server.client, vocabulary=range(config.vocab_size))
        decode, prefill = sorted(await server.settled(2), key=lambda node: node["role"])
        _pin(decode, own)
        _pin(prefill, every[-cores:])
        probes, sender = (
            Probes(client, attention, limit, rounds),
            replace(client, url=prefill["url"]),
        )
        stderr.print("Timing hand-offs")
        await client.must(probes.prompt(chunk + 1), 2)
        handoff, per_token = await probes.hand_offs(sender, chunk)
        crowding = await probes.crowding(sender, chunk // 2) if 2 * cores <= len(every) else 0.0
        await client.post(f"/cluster/nodes/{prefill['id']}/drain")
        await until(lambda: not psutil.pid_exists(prefill["pid"]), "the prefill node to end")

        stderr.print("Timing steps")
        await client.must(probes.prompt(chunk), 2)
        overhead = await probes.overhead()
        children = psutil.Process(server.process.handle.pid).children()
        front = [os.getpid(), *(child.pid for child in children if child.pid != decode["pid"])]
        request_cpu, token_cpu = await probes.front_cpu(front)
        for streams in knots(min(max_num_seqs, chunk // 2)):
            await probes.decodes(streams, SHORT)
        await probes.decodes(1, context)
        await probes.decodes(min(8, max_num_seqs), context // 4)
        await probes.chunks(knots(chunk)[2:], [])
        await probes.chunks([chunk // 16 + 2, chunk // 4], probes.prompt(context // 16 * 16))

    step = fit_steps(probes.timings, chunk)
    room = decode["kv_blocks"] * BLOCK_SIZE // len(group_layers(list(config.windows)))
    profile = Profile(
        source="measured",
        model=name,
        hardware=f"{cores} core{'s' * (cores > 1)} of {report.machine['processor']} "
        f"({decode['kernels']} kernels)",
        cores=cores,
        windows=list(config.windows),
        block_size=BLOCK_SIZE,
        kv_blocks=decode["kv_blocks"],
        max_model_len=min(longest, max(room, limit)),
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=chunk,
        step=step,
        request_seconds=overhead,
        handoff_seconds=handoff,
        transfer_seconds_per_token=per_token,
        crowding=crowding,
        front_cpu_per_request=request_cpu,
        front_cpu_per_token=token_cpu,
    )
    save(profile, output)
    _tabulate(report, profile, probes.timings)
    report.verdict = f"Wrote {output.name}: {profile.origin}."


def _tabulate(report: Report, profile: Profile, timings: list[Timing]) -> None:
    columns = ("tokens", "rows sampled", "context read", "measured, ms", "fitted, ms")
    rows = report.table("Steps", *columns)
    points = [(1000 * seconds, 1000 * profile.step.seconds(shape)) for shape, seconds in timings]
    for (shape, _), point in zip(timings, points, strict=True):
        rows.append([shape.tokens, shape.sampled, round(shape.context), *point])
    report.plots.append(Plot("Steps", "measured, ms", "fitted, ms", {"": points}, lines=False))
    profile.tabulate(report)
    if (worst := max(abs(fitted / measured - 1) for measured, fitted in points)) > 0.2:
        report.warn(
            f"The fit misses a step by {worst:.0%}. Was the machine busy? Try more --rounds."
        )
