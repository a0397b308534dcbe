"""Calls whose arguments are one JSON object."""

import json
from dataclasses import dataclass

from api.replies.formats.format import Call, Constraint
from api.replies.formats.inline import InlineFormat, read_name
from api.replies.lark import Lark
from api.replies.markers import Markers
from api.replies.parser import ReplyParser
from api.replies.scanner import Scan, Scanner

_COLON, _COMMA, _BRACE = Markers(":"), Markers(","), Markers("}")


@dataclass(frozen=True, kw_only=True)
class JsonFormat(InlineFormat):
    bare_names: bool = False
    """A name stands before its arguments, not with them in one JSON object."""

    def write_arguments(self, call: Call) -> str:
        return call.arguments

    def read_call(self, reply: ReplyParser) -> Scan[bool]:
        if (yield from reply.scanner.peek()) == "{":
            return (yield from self._read_object(reply))
        if not self.bare_names:
            return False
        name = yield from self.read_bare_name(reply)
        if (yield from reply.scanner.peek()) != "{" or not reply.begin_call(name):
            return False
        yield from reply.scanner.json_value(reply.arguments)
        return True

    def read_bare_name(self, reply: ReplyParser) -> Scan[str]:
        """Read all that stands before the arguments."""
        name = yield from self.read_word(reply.scanner)
        if name in reply.shape.tools or name == "function":
            # DeepSeek writes the tool's type before the name, and Mistral an id after it.
            second = yield from self.read_word(reply.scanner)
            name = second if second and name == "function" else name
        return name

    def read_word(self, scanner: Scanner) -> Scan[str]:
        word = yield from read_name(scanner)
        if word:
            yield from self.skip_punctuation(scanner)
        return word

    def _read_object(self, reply: ReplyParser) -> Scan[bool]:
        """`{"name": ..., "arguments": ...}`, whose arguments stream if the name comes first."""
        scanner = reply.scanner
        scanner.take(1)
        name, arguments, begun = "", "", False
        while key := (yield from _key(scanner)):
            holds_arguments = key in ("arguments", "parameters")
            is_object = (yield from scanner.peek()) == "{"
            if holds_arguments and is_object and not begun and (begun := reply.begin_call(name)):
                yield from scanner.json_value(reply.arguments)
            else:
                # Some models put the arguments in a string.
                value = _unquoted((yield from _value(scanner)))
                name = value if key == "name" else name
                arguments = value if holds_arguments else arguments
            yield from scanner.spaces()
            yield from scanner.accept(_COMMA)
        closed = yield from scanner.accept(_BRACE)
        # Without an announcement, an object that only has a name may be an ordinary answer.
        is_call = closed and (arguments or self.opener)
        arguments = arguments.strip() if arguments.strip() not in ("", "null") else "{}"
        if not begun and is_call and arguments[0] == "{" and (begun := reply.begin_call(name)):
            reply.arguments(arguments)
        return begun

    def call_rule(self, lark: Lark, name: str, constraint: Constraint) -> str:
        arguments = lark.json(constraint.schemas[name])
        return f"{self.head_rule(lark, name)} {arguments} {lark.literal(self.after_arguments)}"

    def head_rule(self, lark: Lark, name: str) -> str:
        return lark.literal(name + self.before_arguments)


def _key(scanner: Scanner) -> Scan[str]:
    yield from scanner.spaces()
    if (yield from scanner.peek()) != '"':
        return ""
    key = yield from _value(scanner)
    yield from scanner.spaces()
    if not (yield from scanner.accept(_COLON)):
        return ""
    yield from scanner.spaces()
    return _unquoted(key)


def _value(scanner: Scanner) -> Scan[str]:
    parts: list[str] = []
    yield from scanner.json_value(parts.append)
    return "".join(parts)


def _unquoted(value: str) -> str:
    """The text of a JSON string. Anything else stays as it is."""
    if not value.startswith('"'):
        return value
    try:
        text: str = json.loads(value)
        text.encode()  # An escape can spell half a surrogate pair, which cannot be sent.
    except ValueError:
        return value
    return text
