import asyncio
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from typer import Option

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.errors import BenchError
from benchmarks.load.client import Client
from benchmarks.load.generator import send_new
from benchmarks.load.stats import steady_rate
from benchmarks.report.results import Report
from benchmarks.suites import endpoints
from benchmarks.suites.turns import take_turns

Part = Literal["choices", "schemas", "endpoints"]

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "doctor"]},
        "bio": {"type": "string", "maxLength": 80},
    },
    "required": ["name", "age", "role", "bio"],
    "additionalProperties": False,
}
# The array cannot end before an answer does, so the grammar constrains every token.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}
FORMAT = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}


async def run(
    report: Report,
    model: Model = SMALL_MODEL,
    prompt_len: Length = 2048,
    output_len: Length = 96,
    rounds: Rounds = 11,
    only: Annotated[Part | None, Option(help="Run this part alone.")] = None,
) -> None:
    """What n=8, JSON-schema decoding and each endpoint cost, on a prefill and a decode node."""
    longest = max(prompt_len + output_len + 128, endpoints.CONTEXT)
    async with servers.kvrelay(
        model,
        machine.cores(2),
        disaggregate="always",
        block_size=endpoints.BLOCK_SIZE,
        max_model_len=longest,
        kv_cache_tokens=max(8 * (prompt_len + output_len + 128), 2 * longest),
    ) as server:
        if only in (None, "choices"):
            await _compare_choices(report, server.client, prompt_len, rounds)
        if only in (None, "schemas"):
            await _compare_schemas(report, server.client, output_len, rounds)
        if only in (None, "endpoints"):
            await endpoints.compare_costs(report, server.client, rounds)
            await endpoints.last_turns(report, server.client)


async def _compare_choices(report: Report, client: Client, prompt_len: int, rounds: int) -> None:
    await send_new(client, prompt_len, 2)
    firsts = await take_turns(rounds, (1, 8), partial(_first_tokens, client, prompt_len))
    report.table(
        f"Until every choice has its first token, {prompt_len:,}-token prompt", "n", "ms"
    ).extend([*row] for row in firsts.items())
    report.at_most("n=8, above n=1", 100 * (firsts[8].over(firsts[1]) - 1), 10, "%")


async def _compare_schemas(report: Report, client: Client, output_len: int, rounds: int) -> None:
    chat = replace(client, endpoint="/v1/chat/completions")
    await _decode(chat, 1, output_len, constrained=True)  # compiles the grammar
    rows = report.table("Decoding, tokens a second", "streams", "free", "JSON schema")
    for streams in (1, 8):
        decode = partial(_decode, chat, streams, output_len)
        free, constrained = (await take_turns(rounds, (False, True), decode)).values()
        rows.append([streams, free, constrained])
        loss = 100 * (1 - constrained.over(free))
        report.at_most(f"speed lost to a JSON schema, {streams} at once", loss, 10, "%")


async def _first_tokens(client: Client, prompt_len: int, n: int) -> float:
    """Milliseconds until each of `n` choices has its first token."""
    sample = await send_new(client, prompt_len, 2, n=n, temperature=1)
    if len(sample.first_by_choice) != n:
        raise BenchError(f"n={n} gave {len(sample.first_by_choice)} choices.")
    return (max(sample.first_by_choice.values()) - sample.planned) * 1000


async def _decode(client: Client, streams: int, tokens: int, constrained: bool) -> float:
    extra: dict[str, Any] = {"response_format": FORMAT} if constrained else {}
    messages = [{"role": "user", "content": "List a hundred made-up people as JSON."}]
    samples = await asyncio.gather(
        *(client.must(messages, tokens, temperature=0.7, seed=s, **extra) for s in range(streams))
    )
    if constrained and not all(sample.text.lstrip().startswith("[") for sample in samples):
        raise BenchError("An answer does not follow its schema.")
    return steady_rate(samples)
