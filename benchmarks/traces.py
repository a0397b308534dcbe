"""Reads traces and files of prompts, however they were saved, or names the line at fault."""

import codecs
import csv
import gzip
import io
import json
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from dateutil import parser as dates

from benchmarks.errors import BenchError

MOONCAKE_BLOCK = 512
"""Prompt tokens to each of a Mooncake record's `hash_ids`."""
MAX_TOKENS = 2**31 - 1

AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+(?:(?!\1)[.,]0+)?")


class Record(NamedTuple):
    at: float
    """Seconds since the first request."""
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()


class Value(NamedTuple):
    raw: Any
    name: str
    place: str

    @property
    def text(self) -> str:
        return str(self.raw).strip()

    def fault(self, cause: str) -> BenchError:
        return BenchError(f"{self.place}: {self.name} is {self.text[:60]!r}, {cause}.")


Row = dict[str, Value]


def read_azure(path: Path) -> list[Record]:
    rows = list(_csv_rows(path, read_text(path), AZURE_COLUMNS))
    times, prompts, outputs = (_column(path, rows, name) for name in AZURE_COLUMNS)
    return _in_order(list(map(Record, _seconds(times), _counts(prompts), _counts(outputs))))


def read_mooncake(path: Path) -> list[Record]:
    rows = list(_json_rows(path, read_text(path)))
    times = [_number(value) / 1000 for value in _column(path, rows, "timestamp")]
    prompts, outputs = (_counts(_column(path, rows, n)) for n in ("input_length", "output_length"))
    blocks = []
    for ids in _column(path, rows, "hash_ids"):
        if not isinstance(ids.raw, list):
            raise ids.fault("not a list")
        blocks.append(tuple(_counts([ids._replace(raw=item) for item in ids.raw], math.inf)))
    return _in_order(list(map(Record, times, prompts, outputs, blocks)))


def read_prompts(path: Path) -> list[tuple[str, int | None]]:
    """Prompts and any `output_tokens`: from JSON lines, a table, or one prompt to a line."""
    text = read_text(path)
    kinds = {suffix.lower() for suffix in path.suffixes}
    if kinds & {".json", ".jsonl", ".ndjson"} or re.match(r'\s*\[?\s*\{\s*"', text):
        rows = list(_json_rows(path, text))
    elif kinds & {".csv", ".tsv"}:
        rows = list(_csv_rows(path, text, ("prompt",)))
    else:
        lines = [line.strip() for line in text.split("\n")]
        rows = [{"prompt": Value(line, "prompt", str(path))} for line in lines if line]
    prompts = []
    for row, prompt in zip(rows, _column(path, rows, "prompt"), strict=True):
        if not isinstance(prompt.raw, str) or not prompt.text:
            raise prompt.fault("not a text")
        if re.search("[\ud800-\udfff]", prompt.raw):
            raise prompt.fault("which holds half of a surrogate pair")
        output = row.get("outputtokens")
        given = output and output.raw is not None and output.text
        prompts.append((prompt.raw, _counts([output])[0] if output and given else None))
    return prompts


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise BenchError(f"{path} is a workbook or an archive: save it as CSV or text.")
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = data.decode("utf-16")
        elif b"\0" in data[:2]:
            text = data.decode("utf-16-le" if data[0] else "utf-16-be")
        else:
            try:
                text = data.decode("utf-8")
            except UnicodeDecodeError:
                text = data.decode("cp1252")
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        raise BenchError(
            f"Cannot read {path}: {getattr(error, 'strerror', '') or error}."
        ) from None
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
    fenced = re.fullmatch(r"```\w*(\n.*)```\s*", text, re.DOTALL)  # pasted from Markdown
    return fenced[1] if fenced else text


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _csv_rows(path: Path, text: str, required: tuple[str, ...]) -> Iterator[Row]:
    """The rows under the first line that names the columns, with whatever separates them."""
    lines = text.split("\n")
    wanted = {_key(name) for name in required}
    headers = [
        (number, [_key(cell) for cell in line.split(delimiter)], delimiter)
        for number, line in enumerate(lines[:100], 1)
        for delimiter in ",;\t|"
    ]
    found = next((header for header in headers if wanted <= set(header[1])), None)
    if found is None:
        number, keys, _ = max(headers, key=lambda header: len(wanted & set(header[1])))
        missing = ", ".join(name for name in required if _key(name) not in keys)
        raise BenchError(f"{path}, line {number}: expected a header, but it lacks {missing}.")
    start, keys, delimiter = found
    if any(keys.count(key) > 1 for key in wanted):
        raise BenchError(f"{path}, line {start}: a column is named twice.")
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            place = f"{path}, line {start + reader.line_num}"
            if not "".join(cells).strip() or [_key(cell) for cell in cells] == keys:
                continue
            if "".join(cells[len(keys) :]).strip():
                raise BenchError(f"{place}: {len(cells)} cells under {len(keys)} columns.")
            yield {key: Value(cell, key, place) for key, cell in zip(keys, cells, strict=False)}
    except csv.Error as error:
        raise BenchError(f"{path}, line {start + reader.line_num}: {error}.") from None


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another or in an array, on a line each or spread over several."""
    decoder, between = json.JSONDecoder(), re.compile(r"(?:[\s,\[\]]|(?:#|//).*)*")
    title = re.match(r"(?:[^\n{\[]*\n)*(?=\s*[{\[])", text)
    position, line, counted = title.end() if title else 0, 1, 0
    while (gap := between.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        place = f"{path}, line {line}"
        try:
            record, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise BenchError(f"{place}: not JSON ({getattr(error, 'msg', error)}).") from None
        if not isinstance(record, dict) or not record:
            raise BenchError(f"{place}: expected a JSON object with fields.")
        yield {_key(name): Value(raw, name, place) for name, raw in record.items()}


def _column(path: Path, rows: list[Row], name: str) -> list[Value]:
    if not rows:
        raise BenchError(f"{path} holds no requests.")
    key = _key(name)
    for row in rows:
        if key not in row:
            raise BenchError(f"{next(iter(row.values())).place}: {name} is missing.")
    return [row[key]._replace(name=name) for row in rows]


def _number(value: Value) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(value.text.replace(",", "."))) < math.inf:
            return number
    raise value.fault("not a number of 0 or more")


def _counts(values: list[Value], most: float = MAX_TOKENS) -> list[int]:
    """Counts are whole, so 1,020 and 1.020 are 1020, unless the column is all like 374.000."""
    if values and all(re.fullmatch(r"\d{1,3}[.,]000", value.text) for value in values):
        raise values[0].fault("which may be thousands or decimals: write plain whole numbers")
    counts = []
    for value in values:
        if isinstance(value.raw, str) and GROUPED.fullmatch(value.text):
            value = value._replace(raw=re.sub(r"[.,]0{1,2}$|\D", "", value.text))
        if not (number := _number(value)).is_integer():
            raise value.fault("not a whole number")
        if number > most:
            raise value.fault(f"over {most:,}")
        counts.append(int(Decimal(value.text)) if value.text.isdecimal() else int(number))
    return counts


def _seconds(values: list[Value]) -> list[float]:
    if re.fullmatch(r"\d+([.,]\d*)?", values[0].text):
        numbers = [_number(value) for value in values]
        if 36_526 < min(numbers) <= max(numbers) < 73_050:
            raise values[0].fault("which looks like a spreadsheet's day number: save it as a date")
        return [number / 1000 if number > 1e11 else number for number in numbers]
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
    text = re.sub(r"(:\d\d),(\d)", r"\1.\2", " ".join(value.text.split()))
    if not re.search(r"\d:\d\d:\d\d|T\d{6}", text):
        raise value.fault("not a time with hours, minutes and seconds")
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        both = re.search(r"(?<![\d./-])(\d\d?)[./-](\d\d?)[./-]\d\d", text)
        if both and int(both[2 if day_first else 1]) > 12:
            raise value.fault("whose day and month are not in the order of other lines") from None
        try:
            with warnings.catch_warnings(action="error"):  # an unknown zone is only a warning
                moment = dates.parse(text, dayfirst=day_first and bool(both))
            moment.utcoffset()  # an offset of a day or more is refused only when it is used
        except (ValueError, OverflowError, Warning):
            raise value.fault("not a date and time") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _in_order(records: list[Record]) -> list[Record]:
    records.sort(key=lambda record: record.at)
    return [record._replace(at=record.at - records[0].at) for record in records]
