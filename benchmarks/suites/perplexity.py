import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any

from typer import Option

from benchmarks import machine, servers
from benchmarks.command import SMALL_MODEL, Length, Model
from benchmarks.errors import BenchError
from benchmarks.load import tables
from benchmarks.load.client import Client
from benchmarks.report.results import Report

Windows = Annotated[int, Option(min=2, help="The most windows to score.")]


async def run(
    report: Report,
    text: Annotated[Path, Option(help="A text file to score.")],
    model: Model = SMALL_MODEL,
    window: Length = 512,
    windows: Windows = 24,
) -> None:
    """The perplexity of --quantization int8 beside bf16's."""
    scorer = Scorer(text, window, windows)
    sizes: dict[str, Any] = {"max_model_len": window + 1, "kv_cache_tokens": 2 * window + 32}
    losses: dict[str, list[float]] = {}
    for name, quantization in (("bf16", None), ("int8", "int8")):
        async with servers.kvrelay(
            model,
            machine.cores(),
            name=name,
            prefill=0,
            disaggregate="always",
            quantization=quantization,
            **sizes,
        ) as server:
            losses[name] = await scorer.losses(server.client)
    percent, error = rise(losses["bf16"], losses["int8"])
    report.table(
        scorer.title(losses["bf16"]), "bf16", "int8", "rise, %", "its standard error"
    ).append([*map(shown, losses.values()), percent, error])
    report.at_most("int8's perplexity, above bf16's", percent, 2, "%")
    report.data["losses"] = losses


class Scorer:
    """Scores the same windows of a text on each server, through its prompt logprobs."""

    def __init__(self, text: Path, window: int, windows: int) -> None:
        self._text, self._window, self._windows = text, window, windows
        self._content = tables.read_text(text)[: 16 * window * windows]

    async def losses(self, client: Client) -> list[float]:
        """Each window's mean loss."""
        window = self._window
        answer = await client.post("/tokenize", model=client.model, prompt=self._content)
        tokens, losses = answer["tokens"], []
        if (count := min(self._windows, len(tokens) // window)) < 2:
            message = f"{self._text} has {len(tokens)} tokens; two windows take {2 * window}."
            raise BenchError(message)
        for start in range(0, count * window, window):
            body = {"prompt": tokens[start : start + window], "echo": True, "logprobs": 0}
            answer = await client.post("/v1/completions", model=client.model, max_tokens=1, **body)
            losses.append(-fmean(answer["choices"][0]["logprobs"]["token_logprobs"][1:window]))
        return losses

    def title(self, losses: list[float]) -> str:
        return f"Perplexity on {len(losses)} windows of {self._window} tokens of {self._text.name}"


def shown(losses: list[float]) -> str:
    return f"{math.exp(fmean(losses)):.3f}"


def rise(before: list[float], after: list[float]) -> tuple[float, float]:
    """By what percentage the perplexity rose, and the standard error of that."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    return 100 * math.expm1(fmean(changes)), 100 * stdev(changes) / math.sqrt(len(changes))
