from contextlib import ExitStack
from typing import Annotated, Any

from typer import Option

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Count, Length, Model, Rounds
from benchmarks.options import parse_numbers
from benchmarks.peers import Contender, Peers, ours, split
from benchmarks.report.results import Repeats, Report
from benchmarks.suites import shapes
from benchmarks.suites.openvino import OpenVino
from benchmarks.suites.shapes import LIMIT, Rates, Shape

BF16, INT8, Q8 = "kvrelay", "kvrelay int8", "llama.cpp Q8_0"
PROBE = "benchmarks.workers.limits"


async def run(
    report: Report,
    peers: Peers,
    openvino: OpenVino,
    model: Model = SMALL_MODEL,
    cores: Annotated[int, Option(min=1, help="Every engine gets the same ones.")] = 1,
    rounds: Rounds = 3,
    prefill_lens: Annotated[str, Option(help="The prompt lengths.")] = "512,2048",
    streams: Annotated[str, Option(help="The numbers of decoding streams.")] = "1,16",
    context: Length = 512,
    long_context: Annotated[
        int, Option(min=0, help="Also decode one stream this long, without peers. 0 skips that.")
    ] = 0,
    steps: Count = 32,
    int8: Annotated[bool, Option(help="Also run kvrelay with --quantization int8.")] = True,
    transformers: Annotated[
        str, Option(help="The dtypes to run transformers in; empty for none.")
    ] = "bfloat16,float32",
    limits: Annotated[bool, Option(help="Measure what the machine could do at best.")] = True,
    serve_args: Annotated[str, Option(help="More options for `kvrelay serve`.")] = "",
) -> None:
    """Prefill and decode speed without speculation, beside peers and the machine's limits."""
    pinned = machine.cores(cores)
    machine.keep_off(pinned)
    wanted = [Shape(tokens) for tokens in parse_numbers("--prefill-lens", prefill_lens)]
    wanted += [Shape(context, count, steps) for count in parse_numbers("--streams", streams)]
    most = max(1, *(shape.streams for shape in wanted))

    def kvrelay(family: str, shapes: list[Shape], *words: str) -> Contender:
        options = {"prefill": 0, "disaggregate": "always", "max_model_len": _longest(shapes)}
        options["kv_cache_tokens"] = _cache_tokens(shapes)
        return ours(family, "", model, pinned, *words, *split(serve_args), **options)

    contenders = [kvrelay(BF16, wanted)]
    if int8:
        contenders.append(kvrelay(INT8, wanted, "--quantization", "int8"))
    contenders += peers.contenders(report, model, pinned, most, _longest(wanted))
    dtypes = transformers.replace(",", " ").split()
    title = f"{model.rstrip('/').rpartition('/')[2]} on {cores} core{'s' * (cores > 1)}"
    with ExitStack() as stack:
        others = await openvino.engines(report, stack, pinned, _cache_tokens(wanted))
        limit = None
        if limits:
            limit = Limit(stack.enter_context(servers.worker(pinned, PROBE, model, cores)))
            await limit.rate(wanted[0])  # refuses an unsupported model before any server starts
            limit.readings.clear()
        rates = await shapes.measure(
            report, title, contenders, model, dtypes, pinned, wanted, rounds, limit, others=others
        )
        if long_context:
            long = [Shape(long_context, 1, steps)]
            title += f", at a context of {long_context:,}"
            more = await shapes.measure(
                report, title, [kvrelay(BF16, long)], model, [], pinned, long, rounds, limit
            )
            for key, row in more.items():
                rates[key] |= row
    _judge_peers(report, rates, wanted)
    if limit:
        limit.judge(report, rates, wanted)


def _longest(wanted: list[Shape]) -> int:
    return max(shape.tokens + shape.steps for shape in wanted) + 16


def _cache_tokens(wanted: list[Shape]) -> int:
    streams = sum(shape.streams * (shape.tokens + shape.steps + 32) for shape in wanted)
    return _longest(wanted) + streams + 256


def _judge_peers(report: Report, rates: Rates, wanted: list[Shape]) -> None:
    families = {family for family, _ in rates}
    rivals = families - {LIMIT, BF16, INT8, Q8}
    for shape in wanted:
        contests = [
            (BF16, rivals, "the best unquantized peer", {0: 1.2, 1: 1.0}.get(shape.streams, 1.75)),
            (INT8, {Q8}, Q8, 1.0),
        ]
        for mine, theirs, name, bound in contests:
            if mine in families and theirs & families:
                ratio = shapes.best(rates, shape, mine) / shapes.best(rates, shape, *theirs)
                report.at_least(f"{shape}: {mine} over {name}", ratio, bound, "x")


class Limit:
    """An engine that does only what a shape cannot avoid, at the machine's present peak rates."""

    def __init__(self, probe: servers.Process) -> None:
        self._probe = probe
        self.readings: dict[Shape, list[dict[str, Any]]] = {}

    async def rate(self, shape: Shape) -> float:
        self.readings.setdefault(shape, []).append(now := await self._probe.ask(shape))
        seconds: float = max(now["operations"] / now["flops"], now["read"] / now["bandwidth"])
        return (shape.streams or shape.tokens) / seconds

    def judge(self, report: Report, rates: Rates, usual: list[Shape]) -> None:
        rows = report.table(
            "The machine's limits",
            *("shape", "GFLOP", "GFLOP/s", "MB read", "GB/s", "kvrelay, % of the limit"),
        )
        for shape, readings in self.readings.items():
            first = readings[0]
            report.machine["kernels"] = first["kernels"]
            flops, bandwidth = (
                Repeats([reading[key] / 1e9 for reading in readings])
                for key in ("flops", "bandwidth")
            )
            share = 100 * rates[BF16, ""][shape].over(rates[LIMIT, ""][shape])
            operations, read = first["operations"] / 1e9, first["read"] / 1e6
            name = str(shape) if shape in usual else f"{shape}, context {shape.tokens:,}"
            rows.append([name, operations, flops, read, bandwidth, share])
            if shape.streams < 2:
                kind = "memory" if shape.streams else "arithmetic"
                bound = 90 if shape in usual else 80
                report.at_least(f"{name}: share of the {kind} limit", share, bound, "%")
