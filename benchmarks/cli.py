"""`kvrelay bench`. Every service imports this, so the benchmarks load only when they are run."""

import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from benchmarks.command import refuse, with_subcommands
from benchmarks.errors import BenchError
from benchmarks.options import Goodput, Steps, Workload, parse_targets

if TYPE_CHECKING:
    from benchmarks.report.results import Report

SUITES = (
    *("compare", "goodput", "speed", "latency", "light", "handoff", "perplexity", "models"),
    *("formats", "tiers", "blocks", "pressure", "faults", "routing", "proxy", "features"),
    *("parallel", "speculation", "tenants", "gpu", "encryption", "rollout"),
)
SOAK = Path(__file__).parents[1] / "scripts" / "soak"


async def drive(
    report: "Report",
    workload: Workload,
    base_url: Annotated[str | None, Option(help="The server; or give --host and --port.")] = None,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: 8000.")] = None,
    endpoint: Annotated[str, Option(help="Or /v1/chat/completions.")] = "/v1/completions",
    model: Annotated[str | None, Option(help="Default: the server's first model.")] = None,
    api_key: Annotated[str | None, Option(envvar="KVRELAY_API_KEY")] = None,
    header: Annotated[list[str] | None, Option(metavar="NAME=VALUE")] = None,
    max_concurrency: Annotated[int | None, Option(min=1, help="Sessions in flight.")] = None,
    goodput: Goodput = None,
    search: Annotated[
        bool, Option("--search", help="Find the highest rate at which 90% meet --goodput.")
    ] = False,
    search_steps: Steps = 8,
    prompt_format: Annotated[
        Literal["auto", "ids", "text"],
        Option(help="Ids have exact lengths. `auto` sends text to chat routes and in chats."),
    ] = "auto",
    ignore_eos: Annotated[bool, Option(help="Ask for answers of the full length.")] = True,
    token_ids: Annotated[bool, Option(help="Ask for the token ids in each chunk.")] = True,
    temperature: Annotated[float, Option(min=0)] = 0.0,
    extra_body: Annotated[str, Option(help="A JSON object to add to every request.")] = "{}",
    num_warmups: Annotated[int, Option(min=0, help="Requests sent first, not measured.")] = 1,
    request_timeout: Annotated[float, Option(min=0.001, help="Seconds.")] = 600,
    disable_tqdm: Annotated[bool, Option("--disable-tqdm", help="Show no progress.")] = False,
) -> None:
    """Measure any OpenAI-compatible server, or run one of the benchmarks below."""
    from benchmarks.load import client, generator, stats, trial, workloads
    from benchmarks.load.search import Ladder, describe

    targets, sessions = parse_targets(goodput), workloads.build(workload)
    if search and (not targets or max_concurrency):
        raise BenchError("--search needs --goodput, and no --max-concurrency.")
    chat = endpoint.endswith("chat/completions")
    if chat and prompt_format == "ids":
        raise BenchError("A chat route takes no token ids: use --prompt-format text.")
    if base_url and (host or port):
        raise BenchError("Give either --base-url, or --host and --port.")
    url = base_url or client.url_of(host or "127.0.0.1", port or 8000)
    title = None if disable_tqdm else "requests"
    async with client.connect(url, _headers(header, api_key), request_timeout) as server:
        server.endpoint, server.model = "/" + endpoint.lstrip("/"), model or ""
        wordy = chat or workload.dataset_name == "multi_turn"
        if prompt_format == "text" or (prompt_format == "auto" and wordy):
            server.vocabulary = None
        extras = {"ignore_eos": ignore_eos, "return_token_ids": token_ids}
        server.body = {name: True for name, wanted in extras.items() if wanted}
        server.body |= {"temperature": temperature, **_json_object(extra_body)}
        if not model:
            await server.find_model()
        for _ in range(num_warmups):
            await generator.play(server, sessions[:1], title=None)
        if search:
            source, fewest = workloads.source(workload), trial.fewest(workload)
            ladder = Ladder(report, "The server", server, source, search_steps, fewest, title=title)
            rung = await ladder.goodput(targets)
            if rung is None:
                report.verdict = f"No rate down to {ladder.rate(min(ladder.trials)):.3g}/s"
                report.verdict += f" keeps 90% of requests within {describe(targets)}."
                return
            stats.summarize(report, ladder.trials[rung], targets)
            report.data["goodput"] = ladder.rate(rung)
            report.verdict = f"Goodput is {ladder.rate(rung):.3g} arrivals a second: the highest"
            report.verdict += f" rate that kept 90% of requests within {describe(targets)},"
            report.verdict += " with a steady queue."
            return
        run = await generator.play(server, sessions, concurrency=max_concurrency, title=title)
    if all(sample.error for sample in run.samples):
        raise BenchError(f"Every request failed: {run.samples[0].error}")
    stats.summarize(report, run, targets)


def _headers(given: list[str] | None, api_key: str | None) -> dict[str, str]:
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    for item in given or []:
        if not (match := re.fullmatch(r"([\w-]+)=(.*)", item)):
            raise BenchError("--header takes NAME=VALUE.")
        headers[match[1]] = match[2]
    return headers


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise BenchError(f"--extra-body is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BenchError("--extra-body must be a JSON object.")
    return value


app = with_subcommands("bench", "serve", drive, {s: f"benchmarks.suites.{s}" for s in SUITES})


_OWN_PARSER: dict[str, Any] = {
    "add_help_option": False,
    "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
}


@app.command(**_OWN_PARSER)
def serve(ctx: typer.Context) -> None:
    """Measure a server with the options, defaults and output of `vllm bench serve`."""
    from benchmarks.vllm_serve.command import run

    try:
        run(ctx.args)
    except (BenchError, OSError) as error:
        refuse("bench serve", str(error))


@app.command(**_OWN_PARSER)
def soak(ctx: typer.Context) -> None:
    """A long run under traffic and faults. It needs a clone of the repository."""
    if not SOAK.is_file():
        refuse("bench", "The soak needs a clone of kvrelay's repository: run scripts/soak there.")
    os.execve(SOAK, [str(SOAK), *ctx.args], os.environ | {"PYTHON": sys.executable})
