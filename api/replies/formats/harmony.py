"""gpt-oss. A reply is a series of messages, and each one's header names its channel or its tool."""

import re
from collections.abc import Sequence

from api.replies.formats.format import Call, Constraint, ReplyFormat
from api.replies.lark import ANY_TEXT, Lark
from api.replies.markers import Markers
from api.replies.parser import ReplyParser, Think
from api.replies.scanner import Emit, Scan, Scanner
from api.requests.options import Schema
from api.tools.offer import NAME_LETTER

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END, _CALL, _RETURN = _TOKENS = tuple(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")
)
_NEXT = f"{_END}{_START}assistant"
_ANALYSIS, _COMMENTARY, _FINAL = (_CHANNEL + name for name in ("analysis", "commentary", "final"))
_TO, _AS_JSON = " to=functions.", f" {_CONSTRAIN}json{_MESSAGE}"
_RECIPIENT = re.compile(rf"\bto=(?:functions\.)?({NAME_LETTER.pattern}+)")

_FIRST_HEADERS = Markers([_START, _CHANNEL, "to="])
_HEADERS = Markers([_START, _CHANNEL])
_BODY = Markers([_MESSAGE])
_ENDS = Markers([_END, _CALL, _RETURN])


class _Harmony(ReplyFormat):
    channels = Think(_ANALYSIS + _MESSAGE, _FINAL + _MESSAGE)
    efforts = ("low", "medium", "high")

    @property
    def markers(self) -> tuple[str, ...]:
        return _TOKENS

    def write(self, calls: Sequence[Call]) -> str:
        written = (f"{_COMMENTARY}{_TO}{call.name}{_AS_JSON}{call.arguments}" for call in calls)
        return _NEXT.join(written)

    def read(self, reply: ReplyParser) -> Scan[None]:
        """The prompt ends at the start of a header, or in a message that is to be continued."""
        scanner = reply.scanner
        lead = yield from scanner.spaces()
        opening = ""
        if reply.shape.thinking == "maybe":
            opening = yield from scanner.accept(_FIRST_HEADERS)
        spoken: set[Emit] = set()
        if not opening:
            spoken.add(emit := reply.reasoning if reply.is_reasoning else reply.content)
            emit(lead)
            opening = yield from _read_body(scanner, emit)
        while opening and not reply.is_complete:
            reply.is_reasoning = False
            parts = [opening]
            if not (yield from scanner.until(_BODY, parts.append)):
                reply.content("" if reply.is_cut_off else "".join(parts))
                return
            opening = yield from _read_message(reply, "".join(parts), spoken)

    def rule(self, lark: Lark, constraint: Constraint) -> str:
        content = lark.embedded(constraint.content) if constraint.content else ANY_TEXT
        if constraint.shape.thinking == "no" and not constraint.required:
            return content  # The prompt ends inside the final message.
        final = f"{lark.literal(_FINAL)} ({lark.literal(_MESSAGE)} | {lark.literal(_AS_JSON)})"
        answers = [] if constraint.required else [f"{final} {content}"]
        if constraint.schemas:
            call = lark.rule(*(_call_rule(lark, *tool) for tool in constraint.schemas.items()))
            preamble = f"{lark.literal(_COMMENTARY + _MESSAGE)} {lark.through(_NEXT)}"
            answers.append(call if constraint.content else f"({preamble})? {call}")
        thought = lark.through(_NEXT)
        if constraint.shape.thinking == "maybe":
            thought = f"({lark.literal(_ANALYSIS + _MESSAGE)} {thought})?"
        return f"{thought} {lark.rule(*answers)}"


def _call_rule(lark: Lark, name: str, schema: Schema) -> str:
    """The model mostly names the channel first, and the template the tool. A call ends a reply."""
    headers = (f"{_COMMENTARY}{_TO}{name}{_AS_JSON}", f"{_TO}{name}{_COMMENTARY} json{_MESSAGE}")
    return f"({' | '.join(map(lark.literal, headers))}) {lark.json(schema)}"


def _read_message(reply: ReplyParser, header: str, spoken: set[Emit]) -> Scan[str]:
    """Returns the start of the next header, like `_read_body`."""
    scanner, recipient = reply.scanner, _RECIPIENT.search(header)
    if recipient is None:
        reply.is_reasoning = _ANALYSIS in header
        emit = reply.reasoning if reply.is_reasoning else reply.content
        emit("\n" if emit in spoken else "")
        spoken.add(emit)
        return (yield from _read_body(scanner, emit))
    # The recipient makes it a call, since the model also calls tools on the analysis channel.
    space = yield from scanner.spaces()
    first = yield from scanner.peek()
    if (first == "{" or not (first or reply.is_cut_off)) and reply.begin_call(recipient[1]):
        reply.arguments("" if first else "{}")
        yield from scanner.json_value(reply.arguments)
        if not reply.shape.parallel:
            reply.is_complete = True
            return ""
        yield from scanner.spaces()
    else:
        reply.content(header + _MESSAGE + space)
    return (yield from _read_body(scanner, reply.content))


def _read_body(scanner: Scanner, emit: Emit) -> Scan[str]:
    """Returns the start of the next header, or nothing if the text ends.

    An end marker that no header follows is part of the text: the model may be quoting it.
    """
    while end := (yield from scanner.until(_ENDS, emit)):
        opening = yield from scanner.accept(_HEADERS)
        if opening or not (yield from scanner.peek()):
            return opening
        emit(end)
    return ""


HARMONY = _Harmony(parsers=("openai",), signs=(_START, _CHANNEL, _MESSAGE))
