"""The requests of each dataset, and their times, chosen by vLLM's rules."""

import math
import random
from argparse import Namespace
from collections.abc import Iterable
from itertools import accumulate, islice
from typing import TypeVar

from api.model.chat_template import TemplateError
from api.model.files import ModelError, ModelFiles
from api.settings import ServiceSettings
from benchmarks.errors import BenchError
from benchmarks.load import traces, workloads
from benchmarks.load.generator import Writer
from benchmarks.load.workloads import Piece, Session, Turn
from benchmarks.options import Workload

T = TypeVar("T")

# vLLM leaves out the ShareGPT conversations that are shorter or longer than these.
_FEWEST_TOKENS, _LONGEST_PROMPT, _LONGEST_IN_ALL = 4, 1024, 2048


class SeededWriter(Writer):
    """As in vLLM, a second run with one seed sends the same prompts, and hits the cache."""

    def __init__(self, seed: int) -> None:
        super().__init__(None)
        self._nonce = seed

    def write(self, prompt: tuple[Piece, ...] | str) -> list[int] | str:
        return prompt if isinstance(prompt, str) else super().write(prompt)


def sessions_of(args: Namespace) -> list[Session]:
    make = {"sharegpt": _sharegpt, "custom": _custom, "burstgpt": _burstgpt}
    turns = make.get(args.dataset_name, _made_up)(args)
    times = _arrival_times(args, len(turns))
    return [Session((turn,), at) for turn, at in zip(turns, times, strict=True)]


def _made_up(args: Namespace) -> list[Turn]:
    is_random = args.dataset_name == "random"
    if is_random:
        prompt, output = args.input_len or args.random_input_len, args.random_output_len
        prefix, prefixes = args.random_prefix_len, 1
    else:
        prompt, output = args.prefix_repetition_suffix_len, args.prefix_repetition_output_len
        prefix, prefixes = args.prefix_repetition_prefix_len, args.prefix_repetition_num_prefixes
    workload = Workload(
        num_prompts=args.num_prompts,
        seed=args.seed,
        random_input_len=prompt,
        random_output_len=args.output_len or output,
        random_range_ratio=args.random_range_ratio if is_random else 0.0,
        random_prefix_len=prefix,
        prefix_repetition_num_prefixes=prefixes,
    )
    return [session.turns[0] for session in workloads.pattern(workload)]


def _sharegpt(args: Namespace) -> list[Turn]:
    """The first question of each conversation."""
    tokenizer, fixed = _model_files(args).tokenizer, args.output_len or args.sharegpt_output_len

    def fitting() -> Iterable[Turn]:
        for (question, answer), *_ in _shuffled(args, traces.sharegpt_texts(args.dataset_path)):
            prompt = len(tokenizer.encode(question))
            output = fixed or len(tokenizer.encode(answer))
            if (
                _FEWEST_TOKENS <= prompt <= _LONGEST_PROMPT
                and (fixed or output >= _FEWEST_TOKENS)
                and prompt + output <= _LONGEST_IN_ALL
            ):
                yield Turn(question, output)

    return _sample(args, fitting())


def _custom(args: Namespace) -> list[Turn]:
    fixed, turns = args.output_len or args.custom_output_len, []
    for text, own in _sample(args, _shuffled(args, traces.read_prompts(args.dataset_path))):
        if not (output := fixed if fixed > 0 else own):
            raise BenchError("With --custom-output-len -1, every prompt needs its output_tokens.")
        turns.append(Turn(text, output))
    if args.skip_chat_template or args.endpoint.endswith("chat/completions"):
        return turns
    if (template := _model_files(args).chat_template) is None:
        raise BenchError("The model has no chat template: add --skip-chat-template.")
    variables = args.chat_template_kwargs | {"add_generation_prompt": True}
    try:
        return [
            Turn(
                template.render([{"role": "user", "content": t.prompt}], **variables),
                t.output_tokens,
            )
            for t in turns
        ]
    except TemplateError as error:
        raise BenchError(f"The chat template refuses a prompt: {error}") from None


def _burstgpt(args: Namespace) -> list[Turn]:
    """Only the trace's lengths are used."""
    records = _sample(args, _shuffled(args, traces.read_burstgpt(args.dataset_path)))
    return [
        Turn((Piece(name, record.prompt_tokens),), record.output_tokens)
        for name, record in enumerate(records)
    ]


def _model_files(args: Namespace) -> ModelFiles:
    try:
        return ModelFiles.load(ServiceSettings.model_construct(model=args.tokenizer or args.model))
    except ModelError as error:
        raise BenchError(f"{args.dataset_name} needs the model's --tokenizer: {error}") from None


def _shuffled(args: Namespace, rows: list[T]) -> list[T]:
    if not args.disable_shuffle:
        random.Random(args.seed).shuffle(rows)
    return rows


def _sample(args: Namespace, rows: Iterable[T]) -> list[T]:
    """The first --num-prompts. If there are too few, some are drawn again."""
    if not (taken := list(islice(rows, args.num_prompts))):
        raise BenchError(f"{args.dataset_path} holds no request of a usable length.")
    missing = 0 if args.no_oversample else args.num_prompts - len(taken)
    return taken + random.Random(args.seed).choices(taken, k=missing)


def _arrival_times(args: Namespace, count: int) -> list[float]:
    """A gap comes before each request. At a fixed rate, the last comes after count / rate."""
    draw, shape = random.Random(args.seed), args.burstiness
    gaps = [1.0 if shape == math.inf else draw.gammavariate(shape, 1 / shape) for _ in range(count)]
    if not args.ramp_up_strategy:
        scale = count / args.request_rate / (sum(gaps) or 1)
        return [at * scale for at in accumulate(gaps)]
    low, high = args.ramp_up_start_rps, args.ramp_up_end_rps

    def rate(index: int) -> float:
        share = index / max(1, count - 1)
        if args.ramp_up_strategy == "linear":
            return float(low + (high - low) * share)
        return float(low * (high / low) ** share)

    return list(accumulate(gap / rate(index) for index, gap in enumerate(gaps)))
