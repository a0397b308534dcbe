"""The options of `kvrelay bench formats`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from benchmarks.command import SMALL_MODEL, Count, Length, Model, Rounds
from benchmarks.options import parse_names, parse_numbers
from benchmarks.peers import LlamaArgs, LlamaServer
from benchmarks.suites.perplexity import Windows
from benchmarks.suites.shapes import Shape

PARTS = ("memory", "perplexity", "speed", "kv")


@dataclass(frozen=True)
class FormatOptions:
    model: Model = SMALL_MODEL
    parts: Annotated[str, Option(help="What to measure.")] = ",".join(PARTS)
    formats: Annotated[str | None, Option(help="Such as fp8,int4. Default: all.")] = None
    timed: Annotated[str | None, Option(help="Those of them to time. Default: all.")] = None
    cache_dir: Annotated[
        Path | None, Option(help="Keep the quantized models here, for the next run.")
    ] = None
    rounds: Rounds = 3
    prefill_len: Length = 512
    streams: Annotated[str, Option(help="The numbers of decoding streams.")] = "1,16"
    context: Length = 128
    steps: Annotated[int, Option(min=4, help="Tokens that each stream decodes.")] = 16
    text: Annotated[Path | None, Option(help="A text file to score.")] = None
    window: Length = 512
    windows: Windows = 8
    kv_streams: Count = 16
    kv_context: Annotated[int, Option(min=16, help="In tokens.")] = 2048
    kv_steps: Count = 4
    llama_server: LlamaServer = None
    gguf_q4: Annotated[Path | None, Option(help="The model for it, as Q4_0.")] = None
    llama_args: LlamaArgs = None

    def wants(self, part: str) -> bool:
        return part in parse_names("--parts", self.parts, PARTS)

    @property
    def shapes(self) -> list[Shape]:
        # With one token beyond the cached context, a round computes no part of a prompt again.
        counts = parse_numbers("--streams", self.streams)
        return [Shape(self.prefill_len), *(Shape(self.context + 1, n, self.steps) for n in counts)]

    @property
    def longest(self) -> int:
        """The most tokens that the speed part puts in one sequence."""
        return max(shape.tokens + shape.steps for shape in self.shapes) + 16
