"""Reads traces and files of prompts: which fields each kind has, and in what units."""

import math
import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Literal, NamedTuple

from dateutil import parser as dates

from benchmarks.errors import BenchError
from benchmarks.load.tables import (
    Value,
    column,
    counts,
    csv_rows,
    json_rows,
    named,
    read_text,
    rising_numbers,
)

TimeUnit = Literal["s", "ms"]

AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
BURSTGPT_COLUMNS = ("Timestamp", "Request tokens", "Response tokens")
MOONCAKE_BLOCK = 512
BAILIAN_BLOCK = 16
_BLOCK_SIZES = (MOONCAKE_BLOCK, BAILIAN_BLOCK, 256, 128, 64, 32, 8, 4, 2, 1)
_SURROGATE = "[\ud800-\udfff]"
_SPEAKERS = {
    **dict.fromkeys(("human", "user", "system", "observation", "tool"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "function_call"), "model"),
}
BYTES_PER_TOKEN = 4
"""About what the usual tokenizers make of English."""


class Record(NamedTuple):
    at: float
    """Seconds since the first request."""
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Ids of the prompt's first blocks. Blocks with equal ids hold equal tokens."""
    block_size: int = MOONCAKE_BLOCK


def read_azure(path: Path, unit: TimeUnit | None = None) -> list[Record]:
    rows = list(csv_rows(path, read_text(path), AZURE_COLUMNS))
    times, prompts, outputs = (column(path, rows, name) for name in AZURE_COLUMNS)
    return _in_order(list(map(Record, _azure_times(times, unit), counts(prompts), counts(outputs))))


def read_burstgpt(path: Path, unit: TimeUnit | None = None) -> list[Record]:
    """Rows with a length of 0 are requests that failed, and are left out."""
    rows = list(csv_rows(path, read_text(path), BURSTGPT_COLUMNS))
    times, prompts, outputs = (column(path, rows, name) for name in BURSTGPT_COLUMNS)
    records = map(Record, _seconds(times, unit, "s"), counts(prompts), counts(outputs))
    if not (served := [one for one in records if one.prompt_tokens and one.output_tokens]):
        raise BenchError(f"{path} holds only requests that failed, with 0 tokens.")
    return _in_order(served)


def read_mooncake(
    path: Path, unit: TimeUnit | None = None, block_size: int | None = None
) -> list[Record]:
    """Mooncake's traces have milliseconds and blocks of 512. Qwen-Bailian's have the same fields,
    but seconds and blocks of 16, and they also name each request's chat."""
    rows = list(json_rows(path, read_text(path)))
    times = column(path, rows, "timestamp")
    prompts, outputs = (counts(column(path, rows, n)) for n in ("input_length", "output_length"))
    hash_ids = column(path, rows, "hash_ids")
    blocks = list(map(_block_ids, hash_ids))
    bailian = all("parentchatid" in row for row in rows)
    size = block_size or (BAILIAN_BLOCK if bailian else _block_size(prompts, hash_ids))
    usual: TimeUnit | None = "s" if bailian else "ms"
    if size == BAILIAN_BLOCK and not bailian:
        # Bailian writes its seconds with decimals. Whole numbers may be either kind's.
        usual = "s" if any("." in time.text for time in times) else None
    fields = zip(_seconds(times, unit, usual), prompts, outputs, blocks, strict=True)
    return _in_order([Record(*values, size) for values in fields])


def read_prompts(path: Path) -> list[tuple[str, int | None]]:
    """Prompts and any `output_tokens`: from JSON lines, a table, or one prompt to a line."""
    text = read_text(path)
    kinds = {suffix.lower() for suffix in path.suffixes}
    if kinds & {".json", ".jsonl", ".ndjson"} or re.match(r'\s*\[?\s*\{\s*"', text):
        rows = list(json_rows(path, text))
    elif kinds & {".csv", ".tsv"}:
        rows = list(csv_rows(path, text, ("prompt",), ("output_tokens",)))
    else:
        lines = [line.strip() for line in text.split("\n")]
        rows = [{"prompt": Value(line, "prompt", str(path))} for line in lines if line]
    prompts = []
    for row, prompt in zip(rows, column(path, rows, "prompt"), strict=True):
        if not isinstance(prompt.raw, str) or not prompt.text:
            raise prompt.fault("not a text")
        if re.search(_SURROGATE, prompt.raw):
            raise prompt.fault("which holds half of a surrogate pair")
        output = row.get("outputtokens")
        given = output and output.raw is not None and output.text
        prompts.append((prompt.raw, counts([output])[0] if output and given else None))
    return prompts


def read_sharegpt(path: Path) -> list[list[tuple[str, int]]]:
    """For each conversation, each question, and about how many tokens answered it."""
    return [
        [(asked, math.ceil(len(answer.encode()) / BYTES_PER_TOKEN)) for asked, answer in chat]
        for chat in sharegpt_texts(path)
    ]


def sharegpt_texts(path: Path) -> list[list[tuple[str, str]]]:
    """For each conversation, its questions with their answers.

    The published files cut long conversations into parts, which may begin with an answer, end with
    a question or be empty. Only questions that have an answer are kept.
    """
    chats = []
    for row in json_rows(path, read_text(path)):
        [messages] = column(path, [row], "conversations")
        if not isinstance(messages.raw, list):
            raise messages.fault("not a list")
        said = [_message(messages._replace(raw=raw, name="a message")) for raw in messages.raw]
        spoken = groupby((each for each in said if each[1].strip()), key=itemgetter(0))
        runs = [(speaker, "\n".join(text for _, text in run)) for speaker, run in spoken]
        turns = [
            (question, answer)
            for (speaker, question), (_, answer) in pairwise(runs)
            if speaker == "user"
        ]
        if turns:
            chats.append(turns)
    if not chats:
        raise BenchError(f"{path} holds no conversation with a question and its answer.")
    return chats


def _message(message: Value) -> tuple[str, str]:
    """Its speaker, "user" or "model", and its text."""
    fields = named(message.raw, message.place) if isinstance(message.raw, dict) else {}
    if not {"from", "value"} <= fields.keys():
        raise message.fault("not an object with `from` and `value`")
    speaker, text = fields["from"], fields["value"]
    if speaker.text.lower() not in _SPEAKERS:
        raise speaker.fault(f"not one of {', '.join(_SPEAKERS)}")
    if not isinstance(text.raw, str):
        raise text.fault("not a text")
    # A scraped text may be cut in the middle of a surrogate pair.
    return _SPEAKERS[speaker.text.lower()], re.sub(_SURROGATE, "\ufffd", text.raw)


def _block_ids(ids: Value) -> tuple[int, ...]:
    if not isinstance(ids.raw, list):
        raise ids.fault("not a list")
    if all(type(item) is int and item >= 0 for item in ids.raw):  # a trace has millions of them
        return tuple(ids.raw)
    return tuple(counts([ids._replace(raw=item) for item in ids.raw], math.inf))


def _block_size(prompts: list[int], hash_ids: list[Value]) -> int:
    """The size at which every prompt has an id for each block, or else for each whole block."""
    rows = [(tokens, ids) for tokens, ids in zip(prompts, hash_ids, strict=True) if ids.raw]
    misfits = [
        (size, [(tokens, ids) for tokens, ids in rows if len(ids.raw) != blocks(tokens / size)])
        for blocks in (math.ceil, math.floor)
        for size in _BLOCK_SIZES
    ]
    size, wrong = min(misfits, key=lambda reading: len(reading[1]))
    if wrong:
        tokens, ids = wrong[0]
        raise BenchError(
            f"{ids.place}: {len(ids.raw)} hash_ids for {tokens} tokens do not fit blocks of "
            f"{size}, and no other size fits every line. Give --trace-block-size."
        )
    return size


def _seconds(values: list[Value], given: TimeUnit | None, usual: TimeUnit | None) -> list[float]:
    """`usual` is the unit that this kind of trace has, if that is known."""
    numbers = rising_numbers(values)
    if given is None:
        # A Unix time shows its unit, from seconds to nanoseconds: only one puts it in our era.
        for per_second in (1, 10**3, 10**6, 10**9):
            if 1e9 < min(numbers) / per_second <= max(numbers) / per_second < 4e9:
                return [number / per_second for number in numbers]
    unit = given or usual
    if unit is None and min(numbers) < max(numbers):
        raise values[numbers.index(max(numbers))].fault(
            "which may be seconds or milliseconds: give --trace-time-unit s or ms"
        )
    return [number / 1000 if unit == "ms" else number for number in numbers]


def _azure_times(values: list[Value], unit: TimeUnit | None) -> list[float]:
    if re.fullmatch(r"\d[\d.,]*", values[0].text):
        seconds = _seconds(values, unit, "s")
        if unit is None and 36_526 < min(seconds) <= max(seconds) < 73_050:
            raise values[0].fault(
                "which looks like a spreadsheet's day number: save it as a date, "
                "or give --trace-time-unit"
            )
        return seconds
    readings, faults = [], []
    for day_first in (False, True):
        try:
            moments = [_moment(value, day_first) for value in values]
            readings.append([(moment - moments[0]).total_seconds() for moment in moments])
        except BenchError as fault:
            faults.append(fault)
    if not readings:
        raise faults[0]
    for value, one, other in zip(values, readings[0], readings[-1], strict=True):
        if one != other:
            raise value.fault("which may be day first or month first: write it as 2023-11-16")
    return readings[0]


def _moment(value: Value, day_first: bool) -> datetime:
    """dateutil reads the text. We refuse what it would silently complete or reorder."""
    text = value.text
    if not re.search(r"\d:\d\d:\d\d|T\d{6}", text):
        raise value.fault("not a time with hours, minutes and seconds")
    with suppress(ValueError):  # many times faster than dateutil, and traces are long
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    numeric = re.search(r"(?<![\d./-])(\d\d?)[./-](\d\d?)[./-]\d\d", text)
    if numeric and int(numeric[2 if day_first else 1]) > 12:
        raise value.fault("whose day and month are not in the order of other lines")
    try:
        with warnings.catch_warnings(action="error"):  # an unknown zone is only a warning
            moment = dates.parse(text, dayfirst=day_first and bool(numeric))
        moment.utcoffset()  # an offset of a day or more is refused only when it is used
    except (ValueError, ArithmeticError, Warning):
        raise value.fault("not a date and time") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _in_order(records: list[Record]) -> list[Record]:
    records.sort(key=lambda record: record.at)
    return [record._replace(at=record.at - records[0].at) for record in records]
