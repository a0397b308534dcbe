import asyncio
import json
import shlex
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Option

from benchmarks import machine
from benchmarks.command import SMALL_MODEL, Length, Model, Rounds
from benchmarks.errors import BenchError
from benchmarks.load.client import Client, Sample
from benchmarks.load.questions import CHAT, QUOTING
from benchmarks.options import parse_names, parse_numbers
from benchmarks.peers import Contender, LlamaArgs, LlamaServer, llama_cpp, ours, split
from benchmarks.report.results import Cell, Report, stderr
from benchmarks.suites.turns import take_turns

PARTS = ("quoting", "chat", "draft")
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PLAIN, SPECULATING, LLAMA_CPP = "kvrelay without speculation", "kvrelay", "llama.cpp"
WARM = 0.7
LONGEST_PROMPT = 512
# Its `ngram-mod` is left out. That remembers earlier requests, and so the last round's answers.
LOOK_UPS = [
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 12",
]
WITH_DRAFT = "--spec-type draft-simple --spec-draft-n-max 3"
BODY = {"return_token_ids": True, "top_k": 0, "top_p": 1, "min_p": 0}


class Case(NamedTuple):
    name: str
    prompts: list[str]
    answers: int
    """In each round. A round takes the prompts after the last round's."""
    streams: int
    tokens: int
    temperature: float
    target: float
    """The least speed-up."""


@dataclass(frozen=True)
class LlamaCpp:
    llama_server: LlamaServer = None
    gguf: Annotated[Path | None, Option(help="--model for it, as BF16.")] = None
    large_gguf: Annotated[Path | None, Option(help="--large-model for it, as BF16.")] = None
    llama_args: LlamaArgs = None
    llama_draft_args: Annotated[
        list[str] | None, Option(help="As --llama-args, with a draft model.")
    ] = None

    def __post_init__(self) -> None:
        if bool(self.llama_server) != bool(self.gguf) or (self.large_gguf and not self.gguf):
            raise BenchError("--llama-server and --gguf go together, and --large-gguf needs both.")

    def contenders(self, report: Report, cores: list[int], drafts: bool) -> list[Contender]:
        file = self.large_gguf if drafts else self.gguf
        if not (self.llama_server and file):
            return []
        tries = self.llama_args or LOOK_UPS
        if drafts:
            draft = f"--model-draft {shlex.quote(str(self.gguf))}"
            tries = [f"{draft} {args}" for args in self.llama_draft_args or [WITH_DRAFT]]
        return llama_cpp(report, self.llama_server, {LLAMA_CPP: file}, tries, cores, 1, 2048)


async def run(
    report: Report,
    llama: LlamaCpp,
    model: Model = SMALL_MODEL,
    large_model: Annotated[str, Option(help="--model drafts for it.")] = LARGE_MODEL,
    parts: Annotated[str | None, Option(help=f"Some of {','.join(PARTS)}. Default: all.")] = None,
    cores: Annotated[int, Option(min=1, help="Every set-up gets the same ones.")] = 1,
    rounds: Rounds = 3,
    streams: Annotated[str, Option(help="The numbers of chats at once.")] = "1,4,16,64",
    output_len: Length = 56,
    serve_args: Annotated[str, Option(help="More options for `kvrelay serve`.")] = "",
) -> None:
    """Decode speed with and without speculation, on real text."""
    wanted, pinned = parse_names("--parts", parts, PARTS), machine.cores(cores)
    machine.keep_off(pinned)
    of_text = []
    if "quoting" in wanted:
        of_text.append(Case("quotes and edits", QUOTING, len(QUOTING), 1, 2 * output_len, 0, 2))
    if "chat" in wanted:  # A small model's greedy answers often loop, so these are sampled.
        of_text += [
            Case(f"chat, {n} at once", CHAT, n * -(-4 // n), n, output_len, WARM, 0.97)
            for n in parse_numbers("--streams", streams)
        ]
    of_model = [
        Case("chat with a draft model, greedy", CHAT, 2, 1, output_len, 0, 1.5),
        Case(f"chat with a draft model, at {WARM}", CHAT, 2, 1, output_len, WARM, 1.3),
    ]
    races = [(model, of_text, None), (large_model, of_model * ("draft" in wanted), model)]
    for served, cases, draft in races:
        if cases:
            contenders = _ours(served, draft, cases, pinned, split(serve_args))
            contenders += llama.contenders(report, pinned, bool(draft))
            title = f"{served.rstrip('/').rpartition('/')[2]} on {cores} core{'s' * (cores > 1)}"
            await _race(report, title, contenders, cases, rounds)


def _ours(
    model: str, draft: str | None, cases: list[Case], cores: list[int], words: list[str]
) -> list[Contender]:
    longest = LONGEST_PROMPT + max(case.tokens for case in cases)
    most = max(case.streams for case in cases)
    options = {"prefill": 0, "max_model_len": longest, "max_num_seqs": max(64, most)}
    options["kv_cache_tokens"] = 2 * longest + most * (longest - LONGEST_PROMPT // 2)
    if draft:  # Drafts take only the time that the target leaves, and a large model's step is long.
        options["itl_target"] = 1000
    config = ["--speculative-config", json.dumps({"model": draft})] if draft else []
    return [
        ours(PLAIN, "", model, cores, *words, "--no-speculation", **options),
        ours(SPECULATING, "", model, cores, "--speculation", *config, *words, **options),
    ]


async def _race(
    report: Report, title: str, contenders: list[Contender], cases: list[Case], rounds: int
) -> None:
    async with AsyncExitStack() as stack:
        clients = {}
        for contender in contenders:
            client = await stack.enter_async_context(contender.start())
            clients[contender.name] = replace(client, endpoint="/v1/chat/completions", body=BODY)
            await clients[contender.name].must(_chat("Count from one to ten."), 12, temperature=0)
        peers = [name for name in clients if name not in (PLAIN, SPECULATING)]
        rows = report.table(
            f"{title}: tokens a second",
            *("answers", "without speculation", "with it", "speed-up", "drafts accepted, %"),
            *peers,
        )
        differing = 0
        for case in cases:
            racing = [name for name in clients if case.streams == 1 or name not in peers]
            turns = {name: _Turns(name, clients[name], case) for name in racing}
            results = await take_turns(rounds, turns.values(), _Turns.rate)
            rates = {each.name: repeats for each, repeats in results.items()}
            plain, fast = turns[PLAIN].samples, turns[SPECULATING].samples
            differing += sum(a.token_ids != b.token_ids for a, b in zip(plain, fast, strict=True))
            speed_up = rates[SPECULATING].over(rates[PLAIN])
            row: list[Cell] = [case.name, rates[PLAIN], rates[SPECULATING], speed_up]
            rows.append([*row, _acceptance(fast), *map(rates.get, peers)])
            report.at_least(f"{case.name}: speed-up", speed_up, case.target, "x")
            if peers and case.target > 1:
                ratio = min(rates[SPECULATING].over(rates[name]) for name in peers)
                report.at_least(f"{case.name}: over {LLAMA_CPP}'s speculation", ratio, 1, "x")
        report.at_most(f"{title}: answers that speculation changed", differing, 0)


@dataclass(eq=False)
class _Turns:
    """One set-up's rounds of one case. All set-ups get the same prompts and seeds."""

    name: str
    client: Client
    case: Case
    samples: list[Sample] = field(default_factory=list)

    async def rate(self) -> float:
        """Tokens a second, from each batch's first token to its last."""
        case, tokens, seconds = self.case, 0, 0.0
        for _ in range(case.answers // case.streams):
            seeds = range(len(self.samples), len(self.samples) + case.streams)
            prompts = [_chat(case.prompts[seed % len(case.prompts)]) for seed in seeds]
            if case.streams > 1:  # With their prompts cached, the streams all start together.
                await asyncio.gather(*(self.client.must(p, 1) for p in prompts[: len(CHAT)]))
            batch = await asyncio.gather(
                *(
                    self.client.must(prompt, case.tokens, temperature=case.temperature, seed=seed)
                    for seed, prompt in zip(seeds, prompts, strict=True)
                )
            )
            self.samples += batch
            if times := [time for sample in batch for time in sample.times]:
                tokens += sum(max(0, sample.output_tokens - 1) for sample in batch)
                seconds += max(times) - min(times)
        if not seconds:
            raise BenchError(f"The answers are too short to have a speed ({case.name}).")
        stderr.print(f"{case.name}: {self.name}: {tokens / seconds:,.1f} tokens/s")
        return tokens / seconds


def _chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _acceptance(samples: list[Sample]) -> float | None:
    counts = [sample.account["speculation"] for sample in samples]
    drafted, accepted = (sum(each[key] for each in counts) for key in ("drafted", "accepted"))
    return 100 * accepted / drafted if drafted else None
