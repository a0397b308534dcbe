"""Llama's calls in Python's notation: `[weather(city="Oslo"), now()]`."""

import json
import string

from api.replies.formats import parameters
from api.replies.formats.arguments import Arguments
from api.replies.formats.format import Call, Constraint
from api.replies.formats.inline import InlineFormat, read_name
from api.replies.formats.literals import unescaped
from api.replies.lark import Lark, quoted, without
from api.replies.markers import Markers
from api.replies.parser import ReplyParser, Signature
from api.replies.scanner import Emit, Scan, Scanner
from api.requests.options import Schema

_OPEN, _CLOSE, _EQUALS, _COMMA = map(Markers, "()=,")
_QUOTES = Markers(['"', "'", '"""', "'''"])
_STRUCTURE = Markers("()[]{},\"'")
_DIGITS_IN_ESCAPE = {"x": 2, "u": 4, "U": 8}


class _Pythonic(InlineFormat):
    def write_arguments(self, call: Call) -> str:
        return ", ".join(
            f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
            for key, value in call.named_arguments.items()
        )

    def signature(self, schema: Schema, enforced: bool) -> Signature:
        return parameters.signature_of(schema)

    def read_call(self, reply: ReplyParser) -> Scan[bool]:
        scanner = reply.scanner
        if "".join(scanner.record or ()).rstrip().endswith("]"):  # A to-do list: [ ] f()
            return False
        name = yield from read_name(scanner)
        if name not in reply.shape.tools or not (yield from scanner.accept(_OPEN)):
            return False
        known = Markers(f"{key}=" for key in reply.shape.tools[name] if key)
        if (key := (yield from _read_key(scanner, known))) is None:
            return False  # It may be code: [f(x) for x in y].
        reply.begin_call(name)
        arguments = Arguments(reply.shape.tools[name], reply.arguments)
        while key:
            quote = yield from scanner.accept(_QUOTES, or_cut_off=True)
            arguments.begin_value(key, is_text=bool(quote))
            read = (
                _read_string(scanner, quote, arguments.add)
                if quote
                else _read_bare(scanner, arguments.add)
            )
            if not (yield from read):
                return True  # The arguments stay unfinished, so no client takes them for whole.
            arguments.end_value()
            yield from scanner.spaces()
            yield from scanner.accept(_COMMA)
            key = yield from _read_key(scanner, known)
        if key is not None:
            arguments.close()
        return True

    def call_rule(self, lark: Lark, name: str, constraint: Constraint) -> str:
        root = constraint.schemas[name]
        listed = parameters.enforced_parameters(name, constraint)
        # The parameters from here on, where none has been written yet, and where one has.
        first = later = '")"'
        for key, schema, required in reversed(listed):
            head = quoted(key) if key else parameters.other_key(lark, listed)
            one = f'{head} "=" {parameters.value_rule(lark, schema, root, python_words=True)}'
            if not key:
                later = lark.rule(f'(", " {one})* {later}')
            first = lark.rule(f"{one} {later}", *([] if required else [first]))
            if key:
                later = lark.rule(f'(", " {one}){"" if required else "?"} {later}')
        return f"{quoted(f'{name}(')} {first}"

    def free_answers(self, lark: Lark, calls: str, constraint: Constraint) -> list[str]:
        """A bracket does not announce calls in the middle of a text, so they come only alone."""
        names = " | ".join(map(quoted, constraint.schemas))
        call = rf'"[" /\s*/ ({names}) "("'
        return [lark.lexeme(rf"/[^\[\s](?s:.*)/ & {without(call)}"), f'"[" {calls}']


def _read_key(scanner: Scanner, known: Markers) -> Scan[str | None]:
    """Empty if the call ends here, and None if neither that nor `key=` comes.

    The `known` keys, each with its "=", are the schema's. They may hold any character.
    """
    yield from scanner.spaces()
    if key := (yield from scanner.accept(known)):
        yield from scanner.spaces()
        return key.removesuffix("=")
    if (yield from scanner.accept(_CLOSE)):
        return ""
    key = yield from scanner.span(lambda letter: not (letter.isspace() or letter in '"=,()[]'))
    yield from scanner.spaces()
    if not (key and (yield from scanner.accept(_EQUALS))):
        return None
    yield from scanner.spaces()
    return key


def _read_string(scanner: Scanner, quote: str, emit: Emit) -> Scan[bool]:
    """Like `_read_bare`, it returns whether the value ended before the text did."""
    ends = Markers([quote, "\\"])
    while (end := (yield from scanner.until(ends, emit, or_cut_off=True))) == "\\":
        scanner.put_back(end)
        escapes = []  # Neighbours are decoded together, since two may spell one character.
        while (yield from scanner.peek()) == "\\":
            escapes.append((yield from _read_escape(scanner)))
        if (yield from scanner.peek()):
            emit(unescaped("".join(escapes)))
    return bool(end)


def _read_escape(scanner: Scanner) -> Scan[str]:
    escape = scanner.take(1)
    yield from scanner.peek()
    escape += scanner.take(1)
    for _ in range(_DIGITS_IN_ESCAPE.get(escape[1:], 0)):
        if (yield from scanner.peek()) not in string.hexdigits:
            break
        escape += scanner.take(1)
    return escape


def _read_bare(scanner: Scanner, emit: Emit) -> Scan[bool]:
    """Read a value without quotes, up to the comma or parenthesis that ends it."""
    parts: list[str] = []
    depth = 0
    while mark := (yield from scanner.until(_STRUCTURE, parts.append)):
        if depth == 0 and mark in ",)":
            scanner.put_back(mark)
            emit("".join(parts).rstrip())
            return True
        parts.append(mark)
        depth = max(0, depth + (mark in "([{") - (mark in ")]}"))
        if depth and mark in "\"'":
            ends = Markers([mark, f"\\{mark}", "\\\\"])
            while (end := (yield from scanner.until(ends, parts.append))) not in (mark, ""):
                parts.append(end)
            parts.append(end)
    return False


PYTHONIC = _Pythonic(
    parsers=("pythonic", "llama4_pythonic"),
    opener="[",
    before_arguments="(",
    after_arguments=")",
    separator=", ",
    closer="]",
    triggers=("[", "<|python_tag|>", "<|python_start|>"),
    punctuation=(",", "]", "<|python_end|>"),
)
