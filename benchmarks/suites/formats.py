import asyncio
from contextlib import AsyncExitStack, ExitStack, nullcontext
from functools import partial
from pathlib import Path

from benchmarks import machine, peers, servers
from benchmarks.errors import BenchError
from benchmarks.load.client import Client
from benchmarks.options import parse_names
from benchmarks.peers import Contender
from benchmarks.report.results import Report, stderr
from benchmarks.suites import perplexity, shapes
from benchmarks.suites.format_options import FormatOptions
from benchmarks.suites.format_setups import BF16, FP8_KV, WORKER, Setups, unquantized_folder
from benchmarks.suites.shapes import Rates, Shape
from benchmarks.suites.turns import take_turns

LLAMA = "llama.cpp Q4_0"
FOUR_BITS = ("mxfp4", "int4", "awq", "gptq")
DECODE_OVER_BF16 = {"fp8": 1.6, "fp8-channel": 1.6} | dict.fromkeys(FOUR_BITS, 2.5)
OVER_LLAMA = {0: 1.5, 1: 1.0, 16: 1.5}
"""By the number of streams, where 0 is prefill."""
WARM_UP = [Shape(17, 1, 3)]


async def run(report: Report, options: FormatOptions) -> None:
    """Each weight format and fp8 KV beside bf16: memory, perplexity and speed on one core."""
    from benchmarks.quantize import FORMATS

    formats = parse_names("--formats", options.formats, list(FORMATS))
    timed = (
        [BF16, *parse_names("--timed", options.timed, formats)] if options.wants("speed") else []
    )
    cores, scorer = machine.cores(), _scorer(options)
    rivals = _rivals(report, options, cores[:1])
    source = unquantized_folder(options.model)
    names = [BF16, *formats] if scorer or options.wants("memory") else timed
    async with AsyncExitStack() as stack:
        setups = Setups(report, options, source, scorer)
        running = await setups.examine([*names, FP8_KV] if scorer else names, timed, stack)
        if options.wants("memory"):
            _judge_memory(report, names)
        if scorer:
            _judge_perplexity(report, scorer, [*names, FP8_KV])
        machine.keep_off(cores[:1])
        if running:
            rates = await _race(report, options, running, rivals, cores[:1])
            _judge_speed(report, rates, timed[1:], options.shapes)
    if options.wants("kv"):
        await _race_kv(report, options, source, cores)


def _scorer(options: FormatOptions) -> perplexity.Scorer | None:
    if not options.wants("perplexity"):
        return None
    if not options.text:
        raise BenchError("Perplexity needs --text FILE. Give one, or leave it out of --parts.")
    return perplexity.Scorer(options.text, options.window, options.windows)


def _rivals(report: Report, options: FormatOptions, cores: list[int]) -> list[Contender]:
    if bool(options.llama_server) != bool(options.gguf_q4):
        raise BenchError("--llama-server and --gguf-q4 go together.")
    if not (options.llama_server and options.gguf_q4):
        return []
    streams = max(1, *(shape.streams for shape in options.shapes))
    program, files, tries = options.llama_server, {LLAMA: options.gguf_q4}, options.llama_args
    return peers.llama_cpp(report, program, files, tries, cores, streams, options.longest)


def _judge_memory(report: Report, names: list[str]) -> None:
    rows = report.table(
        "Weights, MB", "format", "the checkpoint", "resident", "the most while loading"
    )
    for name in names:
        sizes = report.data["memory"][name]
        rows.append([name, *(sizes[key] / 1e6 for key in ("stored", "resident", "peak"))])
        share = 100 * sizes["resident"] / sizes["stored"]
        report.at_most(f"{name}: resident weights, of the checkpoint's size", share, 110, "%")


def _judge_perplexity(report: Report, scorer: perplexity.Scorer, names: list[str]) -> None:
    losses = report.data["losses"]
    rises = {name: perplexity.rise(losses[BF16], losses[name]) for name in names if name != BF16}
    report.table(
        scorer.title(losses[BF16]), "format", "perplexity", "rise, %", "its standard error"
    ).extend([name, perplexity.shown(losses[name]), *rises.get(name, [None] * 2)] for name in names)
    report.at_most("fp8 KV: perplexity, above bf16's", rises[FP8_KV][0], 1, "%")


def _client_of(server: servers.Server) -> nullcontext[Client]:
    return nullcontext(server.client)


async def _race(
    report: Report,
    options: FormatOptions,
    running: dict[str, servers.Server],
    rivals: list[Contender],
    cores: list[int],
) -> Rates:
    for server in running.values():
        server.process.pin(cores)
    ours = [Contender(name, "", partial(_client_of, s)) for name, s in running.items()]
    title = f"{options.model.rstrip('/').rpartition('/')[2]} on 1 core"
    wanted, rounds = options.shapes, options.rounds
    return await shapes.measure(
        report, title, ours + rivals, options.model, [], cores, wanted, rounds, warm_up=WARM_UP
    )


def _judge_speed(report: Report, rates: Rates, formats: list[str], wanted: list[Shape]) -> None:
    has_rival = any(family == LLAMA for family, _ in rates)
    if not has_rival and set(formats) & set(FOUR_BITS):
        report.warn("llama.cpp was left out: give --llama-server and --gguf-q4.")
    for name in formats:
        for shape in wanted:
            if bound := {0: 0.9, 1: DECODE_OVER_BF16.get(name)}.get(shape.streams):
                ratio = rates[name, ""][shape].over(rates[BF16, ""][shape])
                report.at_least(f"{name}, {shape}: over bf16", ratio, bound, "x")
            if has_rival and name in FOUR_BITS and (bound := OVER_LLAMA.get(shape.streams)):
                ratio = shapes.best(rates, shape, name) / shapes.best(rates, shape, LLAMA)
                report.at_least(f"{name}, {shape}: over {LLAMA}", ratio, bound, "x")


async def _race_kv(report: Report, options: FormatOptions, model: Path, cores: list[int]) -> None:
    streams, context, steps = options.kv_streams, options.kv_context, options.kv_steps
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(servers.worker(cores, WORKER, model, dtype, context + steps))
            for name, dtype in (("bf16", "bfloat16"), ("fp8", "fp8"))
        }
        sizes = await asyncio.gather(*(each.ask(["fill", streams]) for each in workers.values()))
        for worker in workers.values():
            worker.pin(cores[:1])

        async def rate(name: str) -> float:
            measured: float = await workers[name].ask(["decode", context, steps])
            report.data.setdefault("kv_rates", {}).setdefault(name, []).append(measured)
            stderr.print(f"{name} KV: {measured:,.1f} tokens/s")
            return measured

        rates = await take_turns(options.rounds, workers, rate)
    what = f"decode, {streams} streams at {context:,} tokens"
    report.table(f"KV types on 1 core: {what}", "KV", "its size, MB", "tokens a second").extend(
        [name, size / 1e6, rates[name]] for name, size in zip(workers, sizes, strict=True)
    )
    report.at_least(f"fp8 KV, {what}: over bf16 KV", rates["fp8"].over(rates["bf16"]), 1.2, "x")
