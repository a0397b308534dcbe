"""Llama 3.1 and later: an answer that is a JSON object may be a call."""

import json

from api.replies.formats.format import Constraint
from api.replies.formats.json_calls import JsonFormat
from api.replies.lark import Lark
from api.requests.options import Schema


class _Llama(JsonFormat):
    def answers(self, lark: Lark, constraint: Constraint) -> list[str]:
        content = constraint.content
        if constraint.required or not (content and content.kind == "json_schema"):
            return super().answers(lark, constraint)
        # Content and calls both start with {. One schema keeps the lexer from choosing too early.
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "parameters": _embedded(i, schema)},
                "required": ["name", "parameters"],
                "additionalProperties": False,
            }
            for i, (name, schema) in enumerate(constraint.schemas.items(), 1)
        ]
        if not calls:
            return [lark.embedded(content)]
        return [lark.json({"anyOf": [_embedded(0, json.loads(content.text)), *calls]})]

    def free_answers(self, lark: Lark, calls: str, constraint: Constraint) -> list[str]:
        return [r"/[^{\s](?s:.*)/", f"{lark.literal(self.before_name)} {calls}"]


def _embedded(number: int, schema: Schema) -> Schema:
    """With an id of its own, a schema's references still start from its own root."""
    return {"$id": f"json-schema:///part{number}", **schema}


LLAMA3 = _Llama(
    parsers=("llama3_json", "llama4_json"),
    signs=('{"name":functionname,"parameters":',),
    opener="",
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    separator="; ",
    triggers=("<|python_tag|>",),
    punctuation=(";",),
)
