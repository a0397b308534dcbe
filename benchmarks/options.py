"""Groups of options that several commands share. Names follow `vllm bench serve`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from benchmarks.errors import BenchError

Dataset = Literal[
    "random",
    "prefix_repetition",
    "multi_turn",
    "agent",
    "flip",
    "custom",
    "sharegpt",
    "azure",
    "burstgpt",
    "mooncake",
]


@dataclass(frozen=True)
class Workload:
    dataset_name: Annotated[Dataset, Option(help="`custom` is a file of prompts.")] = "random"
    dataset_path: Annotated[Path | None, Option(help="The trace, or the file of prompts.")] = None
    num_prompts: Annotated[
        int | None,
        Option(
            min=1,
            help="Requests, or chats. Default: 100, or the whole file. "
            "In a search, the fewest in a trial. Default: 40.",
        ),
    ] = None
    skip: Annotated[int, Option(min=0, help="Requests to skip at the start of the file.")] = 0
    request_rate: Annotated[
        float | None,
        Option(help="Arrivals a second. Default: a trace's own times, else all at once."),
    ] = None
    burstiness: Annotated[float, Option(help="1 is Poisson, less is burstier, inf is even.")] = 1.0
    random_input_len: Annotated[
        int,
        Option(
            "--random-input-len",
            "--input-len",
            "--prefix-repetition-suffix-len",
            min=1,
            help="Tokens of each prompt or turn, after any shared prefix.",
        ),
    ] = 256
    random_output_len: Annotated[
        int,
        Option(
            "--random-output-len",
            "--output-len",
            "--custom-output-len",
            "--prefix-repetition-output-len",
            min=1,
            help="Tokens of each answer.",
        ),
    ] = 64
    random_range_ratio: Annotated[
        float, Option(min=0, max=1, help="Lengths vary by this share either way.")
    ] = 0.0
    random_prefix_len: Annotated[
        int | None,
        Option(
            "--random-prefix-len",
            "--prefix-repetition-prefix-len",
            min=0,
            help="Tokens of shared prefix. Default: 256 for prefix_repetition, else 0.",
        ),
    ] = None
    prefix_repetition_num_prefixes: Annotated[
        int | None, Option(min=1, help="Default: 10 for prefix_repetition, else 1.")
    ] = None
    turns: Annotated[
        int, Option(min=1, help="Turns in a multi_turn chat, and the most in a sharegpt one.")
    ] = 4
    think_seconds: Annotated[float, Option(min=0, help="The pause between turns.")] = 0.0
    time_scale: Annotated[float, Option(help="Multiplies a trace's times.")] = 1.0
    length_scale: Annotated[
        float, Option(help="Multiplies the lengths of a trace, agent or flip.")
    ] = 1.0
    seed: Annotated[int, Option(help="Fixes lengths and times. The words are always new.")] = 0
    trace_time_unit: Annotated[
        Literal["s", "ms"] | None,
        Option(help="Of a trace's numeric timestamps. Default: what the trace shows."),
    ] = None
    trace_block_size: Annotated[
        int | None,
        Option(min=1, help="Tokens to each of a trace's hash_ids. Default: what the trace shows."),
    ] = None
    sharegpt_output_len: Annotated[
        int | None, Option(min=1, help="Tokens of each answer. Default: as long as the file's.")
    ] = None

    def __post_init__(self) -> None:
        for name in ("request_rate", "burstiness", "time_scale", "length_scale"):
            value = getattr(self, name)
            if value is not None and (not value > 0 or (math.isinf(value) and "scale" in name)):
                raise BenchError(
                    f"--{name.replace('_', '-')} must be a number above 0, not {value}."
                )
        from_file = self.traced or self.textual
        if from_file and not self.dataset_path:
            raise BenchError(f"--dataset-name {self.dataset_name} needs --dataset-path.")
        if self.dataset_path and not from_file:
            raise BenchError(
                "--dataset-path needs --dataset-name custom, sharegpt, azure, burstgpt or mooncake."
            )
        if self.time_scale != 1 and not self.traced:
            raise BenchError("--time-scale applies only to traces.")
        if self.length_scale != 1 and not (self.traced or self.dataset_name in ("agent", "flip")):
            raise BenchError("--length-scale applies only to traces, agent and flip.")
        if self.sharegpt_output_len and self.dataset_name != "sharegpt":
            raise BenchError("--sharegpt-output-len applies only to --dataset-name sharegpt.")
        if self.trace_time_unit and not self.traced:
            raise BenchError("--trace-time-unit applies only to traces.")
        if self.trace_block_size and self.dataset_name != "mooncake":
            raise BenchError("--trace-block-size applies only to --dataset-name mooncake.")

    @property
    def traced(self) -> bool:
        return self.dataset_name in ("azure", "burstgpt", "mooncake")

    @property
    def textual(self) -> bool:
        return self.dataset_name in ("custom", "sharegpt")

    @property
    def prefix_len(self) -> int:
        default = 256 if self.dataset_name == "prefix_repetition" else 0
        return default if self.random_prefix_len is None else self.random_prefix_len

    @property
    def num_prefixes(self) -> int:
        default = 10 if self.dataset_name == "prefix_repetition" else 1
        return self.prefix_repetition_num_prefixes or default


Goodput = Annotated[
    list[str] | None,
    Option(
        metavar="NAME:MS",
        help="Each request's targets: ttft (first token), tpot (mean time per token), "
        "itl (its p99 token gap) and e2el (whole answer), as in `ttft:2000 itl:100`.",
    ),
]
Steps = Annotated[int, Option(min=1, help="Rates that the search tells apart, per doubling.")]


def parse_targets(given: list[str] | None) -> dict[str, float]:
    """Milliseconds by name."""
    targets = {}
    for item in " ".join(given or []).replace(",", " ").split():
        match = re.fullmatch(r"(ttft|tpot|itl|e2el):(\d+\.?\d*)", item.lower())
        if not match or not float(match[2]):
            raise BenchError(
                f"--goodput takes ttft, tpot, itl or e2el with milliseconds, such as ttft:500, "
                f"not {item!r}."
            )
        targets[match[1]] = float(match[2])
    return targets


def parse_names(option: str, given: str | None, known: Sequence[str]) -> list[str]:
    """None stands for all that are known."""
    names = list(dict.fromkeys(known if given is None else given.replace(",", " ").split()))
    if not names or not set(names) <= set(known):
        raise BenchError(f"{option} takes some of {','.join(known)}, not {given!r}.")
    return names


def parse_numbers(option: str, given: str) -> list[int]:
    items = given.replace(",", " ").split()
    if not all(item.isdecimal() and int(item) for item in items):
        raise BenchError(f"{option} takes whole numbers above 0, such as 8,32, not {given!r}.")
    return [int(item) for item in items]
