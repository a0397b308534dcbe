"""Runs the benchmark, prints its table, and saves its file."""

import asyncio
import json
import os
from argparse import Namespace
from datetime import datetime
from time import monotonic

import uvloop

from benchmarks.command import allow_many_sockets
from benchmarks.errors import BenchError
from benchmarks.load import generator, stats
from benchmarks.load.client import Client, connect, url_of
from benchmarks.load.workloads import Session
from benchmarks.options import parse_targets
from benchmarks.report.results import Report, show, stderr
from benchmarks.vllm_serve.figures import Figures, figures_of, table_of
from benchmarks.vllm_serve.options import SAMPLING, parse
from benchmarks.vllm_serve.requests import SeededWriter, sessions_of

_REQUEST_SECONDS = 6 * 3600
_RETRY_SECONDS = 1.0


def run(words: list[str]) -> None:
    args = parse(words)
    saves = args.save_result or args.append_result
    if saves:
        args.result_dir.mkdir(parents=True, exist_ok=True)  # Fail before the run, not after it.
    allow_many_sockets()
    measured = uvloop.run(_measure(args))
    result = _settings(args) | measured
    print("\n".join(table_of(args, result)), flush=True)
    if saves:
        path = args.result_dir / (args.result_filename or _file_name(args, result["date"]))
        with path.open("a" if args.append_result else "w", encoding="utf-8") as file:
            file.write(("\n" if file.tell() else "") + json.dumps(result))
        stderr.print(f"Saved {path}")


async def _measure(args: Namespace) -> Figures:
    targets = parse_targets(args.goodput)
    key = os.environ.get("OPENAI_API_KEY") or os.environ.get("KVRELAY_API_KEY")
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | dict(args.header)
    url = args.base_url or url_of(args.host, args.port)
    async with connect(url, headers, _REQUEST_SECONDS) as server:
        deadline = monotonic() + args.ready_check_timeout_sec
        await _configure(server, args, deadline)
        sessions, writer = sessions_of(args), SeededWriter(args.seed)

        async def play(played: list[Session], title: str | None = None) -> generator.Run:
            limit = args.max_concurrency
            return await generator.play(
                server, played, concurrency=limit, writer=writer, title=title
            )

        first = Session(sessions[0].turns)
        while args.ready_check_timeout_sec and (error := (await play([first])).samples[0].error):
            await _wait_or_give_up(deadline, BenchError(f"The server is not ready: {error}"))
        if args.num_warmups:
            await play([first] * args.num_warmups)
        played = await play(sessions, None if args.disable_tqdm else "requests")
    if all(sample.error for sample in played.samples):
        raise BenchError(f"Every request failed: {show(played.samples[0].error)}")
    stats.warn_of(report := Report(benchmark="serve"), played)
    for warning in report.warnings:
        stderr.print(f"Warning: {show(warning)}")
    return figures_of(args, played, [session.at for session in sessions], targets)


async def _configure(server: Client, args: Namespace, deadline: float) -> None:
    server.endpoint, server.vocabulary = args.endpoint, None
    server.body = {name: value for name in SAMPLING if (value := getattr(args, name)) is not None}
    if args.endpoint.endswith("chat/completions") and "logprobs" in server.body:
        server.body |= {"logprobs": True, "top_logprobs": args.logprobs}
    if args.ignore_eos or args.dataset_name == "random":
        server.body["ignore_eos"] = True
    server.body |= args.extra_body
    while not args.model:
        try:
            args.model = await server.find_model()
        except BenchError as error:
            await _wait_or_give_up(deadline, error)
    server.model = args.served_model_name or server.model or args.model


async def _wait_or_give_up(deadline: float, error: BenchError) -> None:
    if monotonic() >= deadline:
        raise error
    await asyncio.sleep(_RETRY_SECONDS)


def _settings(args: Namespace) -> Figures:
    settings = {
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        "endpoint_type": args.backend,
        "backend": args.backend,
        "label": args.label,
        "model_id": args.model,
        "tokenizer_id": args.tokenizer or args.model,
        "num_prompts": args.num_prompts,
        **dict(args.metadata),
        "request_rate": _finite(args.request_rate),
        "burstiness": _finite(args.burstiness),
        "max_concurrency": args.max_concurrency,
    }
    if args.ramp_up_strategy:
        settings |= {key: value for key, value in vars(args).items() if key.startswith("ramp_up")}
    return settings


def _finite(number: float) -> float | str:
    """JSON has no infinity."""
    return "inf" if number == float("inf") else number


def _file_name(args: Namespace, date: str) -> str:
    rate = f"{args.request_rate}qps"
    if args.ramp_up_strategy:
        rate = f"ramp-up-{args.ramp_up_strategy}-{args.ramp_up_start_rps}qps"
        rate += f"-{args.ramp_up_end_rps}qps"
    limit = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    model = show(args.model).rstrip("/").rpartition("/")[2]  # The server may have named it.
    return f"{args.label or args.backend}-{rate}{limit}-{model}-{date}.json"
