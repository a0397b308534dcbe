"""Kimi K2. A call has no name, only an id that holds it: `functions.NAME:NUMBER`."""

from api.replies.formats.format import Call
from api.replies.formats.json_calls import JsonFormat
from api.replies.lark import Lark
from api.replies.parser import ReplyParser
from api.replies.scanner import Scan

_PREFIX = "functions."
_CALLS_BEGIN, _CALLS_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL_BEGIN, _CALL_END = "<|tool_call_begin|>", "<|tool_call_end|>"
_ARGUMENTS = "<|tool_call_argument_begin|>"


class _Kimi(JsonFormat):
    def call_id(self, id: str, name: str, number: int) -> str:
        """The model copies the ids in its history, so with a client's it would name no tool."""
        return f"{_PREFIX}{name}:{number}"

    def write_name(self, call: Call, number: int) -> str:
        return f"{call.name}:{number}"

    def read_bare_name(self, reply: ReplyParser) -> Scan[str]:
        id = yield from self.read_word(reply.scanner)
        name, _, number = id.rpartition(":")
        return (name if number.isdigit() else id).removeprefix(_PREFIX)

    def head_rule(self, lark: Lark, name: str) -> str:
        return f"{lark.literal(f'{name}:')} /[0-9]{{1,5}}/ {lark.literal(_ARGUMENTS)}"


KIMI = _Kimi(
    parsers=("kimi_k2",),
    signs=(_ARGUMENTS,),
    opener=_CALLS_BEGIN + _CALL_BEGIN,
    before_name=_PREFIX,
    before_arguments=_ARGUMENTS,
    separator=_CALL_END + _CALL_BEGIN,
    closer=_CALL_END + _CALLS_END,
    triggers=(_CALLS_BEGIN, _CALL_BEGIN),
    punctuation=(_ARGUMENTS, _CALL_END, _CALLS_END),
    bare_names=True,
)
