"""The options of `vllm bench serve` that apply to text, with its defaults and its syntax."""

import json
import math
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from benchmarks.errors import BenchError

ENDPOINTS = {
    "openai": "/v1/completions",
    "vllm": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
}
DATASETS = ("random", "prefix_repetition", "sharegpt", "custom", "burstgpt")
LATENCIES = ("ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue")
SAMPLING: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "logprobs"), int),
}
_FLAG = re.compile(r"--[\w-]+")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BenchError(f"{message}.")


def parse(words: list[str]) -> Namespace:
    parser = _Parser(
        prog="kvrelay bench serve",
        description="Measure any OpenAI-compatible server as `vllm bench serve` does.",
    )
    for add in (_server, _dataset, _arrivals, _requests, _results):
        add(parser.add_argument_group(add.__name__.strip("_")).add_argument)
    args, rest = parser.parse_known_args(map(_with_dashes, words))
    if rest:
        flags = [match[0] for word in rest if (match := _FLAG.match(word))]
        raise BenchError(
            f"These options are not supported: {', '.join(flags) or 'words without an option'}. "
            "--help lists those that are."
        )
    args.endpoint = "/" + (args.endpoint or ENDPOINTS[args.backend]).lstrip("/")
    _check(args)
    return args


def _with_dashes(word: str) -> str:
    flag = _FLAG.match(word)
    return flag[0].replace("_", "-") + word[flag.end() :] if flag else word


def _check(args: Namespace) -> None:
    from_file = args.dataset_name not in ("random", "prefix_repetition")
    if from_file != bool(args.dataset_path):
        verb = "needs" if from_file else "takes no"
        raise BenchError(f"--dataset-name {args.dataset_name} {verb} --dataset-path.")
    if not args.endpoint.endswith("completions"):
        raise BenchError("--endpoint must end in completions or chat/completions.")
    if args.ramp_up_strategy:
        rates = (args.ramp_up_start_rps, args.ramp_up_end_rps)
        if None in rates or rates[0] > rates[1] or args.request_rate != math.inf:
            raise BenchError(
                "--ramp-up-strategy needs --ramp-up-start-rps, a --ramp-up-end-rps that is no "
                "lower, and no --request-rate."
            )


def _server(add: Callable[..., object]) -> None:
    add("--backend", choices=ENDPOINTS, default="openai")
    add("--base-url", help="In place of --host and --port. The key is read from OPENAI_API_KEY.")
    add("--host", default="127.0.0.1")
    add("--port", type=_count, default=8000)
    add("--endpoint", help="Default: the backend's.")
    add("--header", nargs="*", action="extend", type=_pair, default=[], metavar="KEY=VALUE")
    add("--model", help="Default: the server's first model.")
    add("--served-model-name", help="The name to send, if it is not --model.")
    add("--ready-check-timeout-sec", type=_natural, default=0, help="Wait for a first answer.")


def _dataset(add: Callable[..., object]) -> None:
    add("--dataset-name", choices=DATASETS, default="random")
    add("--dataset-path", type=Path)
    add("--num-prompts", type=_count, default=1000, help="Default: 1000.")
    add("--seed", type=_natural, default=0, help="The same seed gives the same prompts.")
    add("--no-oversample", action="store_true", help="Stop at the end of a short file.")
    add("--disable-shuffle", action="store_true", help="Keep the file's order.")
    add("--input-len", type=_count, help="Replaces --random-input-len.")
    add("--output-len", type=_count, help="Replaces each dataset's own.")
    for name, kind, default in (
        ("random-input-len", _count, 1024),
        ("random-output-len", _count, 128),
        ("random-range-ratio", _ratio, 0.0),
        ("random-prefix-len", _natural, 0),
        ("prefix-repetition-prefix-len", _natural, 256),
        ("prefix-repetition-suffix-len", _natural, 256),
        ("prefix-repetition-num-prefixes", _count, 10),
        ("prefix-repetition-output-len", _count, 128),
    ):
        add(f"--{name}", type=kind, default=default, metavar="N", help=f"Default: {default}.")
    add("--custom-output-len", type=int, default=256, help="Default: 256. -1 takes the file's.")
    add("--sharegpt-output-len", type=_count, help="Default: as long as the file's answers.")
    add(
        "--tokenizer", help="Counts sharegpt's tokens, and has custom's template. Default: --model."
    )
    add("--skip-chat-template", action="store_true", help="Send custom prompts as they are.")
    add("--chat-template-kwargs", type=_object, default={}, metavar="JSON")
    # No code of a model is ever run, and a tokenizer is loaded only where it is needed.
    add("--trust-remote-code", "--skip-tokenizer-init", action="store_true", help=SUPPRESS)
    add("--tokenizer-mode", help=SUPPRESS)


def _arrivals(add: Callable[..., object]) -> None:
    add("--request-rate", type=_rate, default=math.inf, help="Default: inf, which is all at once.")
    add("--burstiness", type=_rate, default=1.0, help="1 is Poisson, and less is burstier.")
    add("--max-concurrency", type=_count)
    add("--ramp-up-strategy", choices=("linear", "exponential"))
    add("--ramp-up-start-rps", type=_count)
    add("--ramp-up-end-rps", type=_count)
    add("--num-warmups", type=_natural, default=0)


def _requests(add: Callable[..., object]) -> None:
    add("--ignore-eos", action="store_true", help="Always on for the random dataset.")
    for name, kind in SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X")
    add("--extra-body", type=_object, default={}, metavar="JSON")


def _results(add: Callable[..., object]) -> None:
    text = f"Some of {','.join(LATENCIES)}. Default: the first three."
    add("--percentile-metrics", type=_latencies, default="ttft,tpot,itl", help=text)
    add("--metric-percentiles", type=_percentiles, default="99", help="Such as 50,90,99.")
    add("--goodput", nargs="+", metavar="NAME:MS", help="Targets for ttft, tpot and e2el.")
    add("--disable-tqdm", action="store_true", help="Show no progress.")
    add("--save-result", action="store_true", help="Write the figures as JSON.")
    add("--save-detailed", action="store_true", help="Put each request in that file, too.")
    add("--append-result", action="store_true", help="Add a line to that file.")
    add("--result-dir", type=Path, default=Path())
    add("--result-filename")
    add("--label", help="What the file's name starts with. Default: the backend.")
    add("--metadata", nargs="*", action="extend", type=_pair, default=[], metavar="KEY=VALUE")


def _checked(read: Callable[[str], Any], fits: Callable[[Any], bool], what: str) -> Any:
    """A type for argparse. Its error does not repeat the value, which may be a header's secret."""

    def convert(text: str) -> Any:
        try:
            if fits(value := read(text)):
                return value
        except (ValueError, RecursionError):
            pass
        raise ArgumentTypeError(f"expected {what}")

    return convert


_count = _checked(int, lambda number: number > 0, "a whole number above 0")
_natural = _checked(int, lambda number: number >= 0, "a whole number of 0 or more")
_rate = _checked(float, lambda number: number > 0, "a number above 0")
_ratio = _checked(float, lambda number: 0 <= number < 1, "a number from 0 to under 1")
_object = _checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")
_pair = _checked(
    lambda text: [part.strip() for part in text.split("=", 1)],
    lambda parts: len(parts) == 2 and parts[0],
    "KEY=VALUE",
)
_latencies = _checked(
    lambda text: text.replace(",", " ").split(),
    lambda names: set(names) <= set(LATENCIES),
    f"some of {','.join(LATENCIES)}",
)
_percentiles = _checked(
    lambda text: [float(part) for part in text.split(",")],
    lambda numbers: all(0 <= number <= 100 for number in numbers),
    "numbers from 0 to 100, such as 50,99",
)
