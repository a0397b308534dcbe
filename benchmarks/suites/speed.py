import os
from typing import Annotated, Any

from typer import Option

from benchmarks import machine, servers, shapes
from benchmarks.command import SMALL_MODEL, Count, Length, Model, Rounds
from benchmarks.options import parse_numbers
from benchmarks.peers import Peers, ours, split
from benchmarks.report import Report
from benchmarks.shapes import Rates, Shape

BF16, INT8 = "kvrelay", "kvrelay int8"


async def run(
    report: Report,
    peers: Peers,
    model: Model = SMALL_MODEL,
    cores: Annotated[int, Option(min=1, help="Every engine gets the same ones.")] = 1,
    rounds: Rounds = 3,
    prefill_lens: Annotated[str, Option(help="The prompt lengths.")] = "512,2048",
    streams: Annotated[str, Option(help="The numbers of decoding streams.")] = "1,16",
    context: Length = 512,
    steps: Count = 32,
    int8: Annotated[bool, Option(help="Also run kvrelay with --quantization int8.")] = True,
    transformers: Annotated[
        str, Option(help="The dtypes to run transformers in; empty for none.")
    ] = "bfloat16,float32",
    limits: Annotated[bool, Option(help="Measure what the machine could do at best.")] = True,
    serve_args: Annotated[str, Option(help="More options for `kvrelay serve`.")] = "",
) -> None:
    """Prefill and decode speed, beside peers and the machine's limits."""
    pinned = machine.cores(cores)
    if spare := machine.cores()[cores:]:
        os.sched_setaffinity(0, spare)
    wanted = [Shape(tokens) for tokens in parse_numbers("--prefill-lens", prefill_lens)]
    wanted += [Shape(context, count, steps) for count in parse_numbers("--streams", streams)]
    longest = max(shape.tokens + shape.steps for shape in wanted) + 16
    most = max(1, *(shape.streams for shape in wanted))
    room = longest + sum(shape.streams * (shape.tokens + shape.steps + 32) for shape in wanted)
    options = {"prefill": 0, "max_model_len": longest, "kv_cache_tokens": room + 256}
    contenders = [ours(BF16, "", model, pinned, *split(serve_args), **options)]
    if int8:
        words = ["--quantization", "int8", *split(serve_args)]
        contenders.append(ours(INT8, "", model, pinned, *words, **options))
    contenders += peers.contenders(report, model, pinned, most, longest)
    dtypes = transformers.replace(",", " ").split()
    rates = await shapes.measure(contenders, model, dtypes, pinned, wanted, rounds)
    title = f"{model.rstrip('/').rpartition('/')[2]} on {cores} core{'s' * (cores > 1)}"
    shapes.tabulate(report, title, rates, wanted)
    _judge_peers(report, rates, wanted)
    if limits:
        with servers.worker("benchmarks.limits", pinned, model, cores) as probe:
            _judge_limits(report, rates, wanted, await probe.ask(wanted))


def _judge_peers(report: Report, rates: Rates, wanted: list[Shape]) -> None:
    families = {family for family, _ in rates}
    rivals = families - {BF16, INT8, "llama.cpp Q8_0"}  # like with like: Q8_0 meets int8
    for shape in wanted:
        contests = [
            (BF16, {"llama.cpp BF16"}, "llama.cpp BF16", 1.0 if shape.streams else 1.5),
            (BF16, {"transformers"}, "transformers", 1.0),
            (BF16, rivals, "the best unquantized peer", {0: 1.25, 1: 1.0}.get(shape.streams, 2.0)),
            (INT8, {"llama.cpp Q8_0"}, "llama.cpp Q8_0", 1.0),
        ]
        for mine, theirs, name, bound in contests:
            if mine in families and theirs & families:
                ratio = shapes.best(rates, shape, mine) / shapes.best(rates, shape, *theirs)
                report.at_least(f"{shape}: {mine} over {name}", ratio, bound, "x")


def _judge_limits(
    report: Report, rates: Rates, wanted: list[Shape], limits: dict[str, Any]
) -> None:
    flops, bandwidth = limits["flops"], limits["bandwidth"]
    report.machine["kernels"] = limits["kernels"]
    rows = report.table(
        f"The machine's limits: {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.1f} GB/s",
        *("shape", "GFLOP", "MB read", "limit, tokens/s", "kvrelay, % of it"),
    )
    for shape, (work, read) in zip(wanted, limits["needs"], strict=True):
        limit = (shape.streams or shape.tokens) / max(work / flops, read / bandwidth)
        share = 100 * shapes.best(rates, shape, BF16) / limit
        rows.append([str(shape), work / 1e9, read / 1e6, limit, share])
        if shape.streams < 2:
            kind, bound = ("memory", 85) if shape.streams else ("arithmetic", 70)
            report.at_least(f"{shape}: share of the {kind} limit", share, bound, "%")
