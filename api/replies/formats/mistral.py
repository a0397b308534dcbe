"""Mistral: a JSON list of calls or, from version 11 of its tokenizer, `name[ARGS]arguments`."""

import hashlib
from dataclasses import replace

from api.replies.formats.json_calls import JsonFormat
from api.replies.parser import Think

MISTRAL_THINK = Think("[THINK]", "[/THINK]")


class _Mistral(JsonFormat):
    def call_id(self, id: str, name: str, number: int) -> str:
        """Mistral's templates take only ids of nine letters and digits."""
        if len(id) == 9 and id.isalnum():
            return id
        return hashlib.sha256(id.encode()).hexdigest()[:9]


MISTRAL = _Mistral(
    parsers=("mistral",),
    signs=("[TOOL_CALLS]",),
    opener="[TOOL_CALLS][",
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    separator=", ",
    closer="]",
    triggers=("[TOOL_CALLS]",),
    punctuation=("[", ",", "]", "[CALL_ID]", "[ARGS]"),
    bare_names=True,
)
MISTRAL_V11 = replace(
    MISTRAL,
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opener="[TOOL_CALLS]",
    before_name="",
    before_arguments="[ARGS]",
    after_arguments="",
    separator="[TOOL_CALLS]",
    closer="",
)
