"""Builds a call's JSON arguments, as they stream, from values that the model writes one by one."""

import json
from collections.abc import Sequence

from api.replies.formats.literals import as_json
from api.replies.formats.parameters import ALL_TYPES
from api.replies.parser import Signature
from api.replies.scanner import Emit

_STARTS = {"null": "nN", "boolean": "tfTF", "number": "-0123456789", "array": "[", "object": "{"}


class Arguments:
    """A value's text does not show its type, so the tool's schema decides.

    A string streams. Any other value is held until it ends, and is a string if it is malformed.
    """

    def __init__(self, signature: Signature, emit: Emit) -> None:
        self._signature = signature
        self._emit = emit
        self._comma = ""
        self._types: Sequence[str] = ()
        self._held: list[str] | None = None
        emit("{")

    def begin_value(self, key: str, is_text: bool | None = None) -> None:
        """`is_text` is what the model said, if it can. That counts where the schema allows both."""
        types = self._signature.get(key, self._signature.get("", ALL_TYPES))
        if is_text and "string" in types:
            types = ["string"]
        elif is_text is False:
            types = [*types, "null"]
        self._types, self._held = types, []
        self._emit(f"{self._comma}{_string(key)}: ")
        self._comma = ", "

    def add(self, text: str) -> None:
        if not text:
            return
        if self._held == [] and self._must_be_string(text[0]):
            self._held = None
            self._emit('"')
        if self._held is None:
            self._emit(_string(text)[1:-1])
        else:
            self._held.append(text)

    def end_value(self) -> None:
        if self._held is None:
            self._emit('"')
            return
        text = "".join(self._held)
        value = as_json(text)
        fits = value and (value[1] in self._types or "string" not in self._types)
        self._emit(value[0] if value and fits else _string(text))

    def close(self) -> None:
        self._emit("}")

    def _must_be_string(self, first: str) -> bool:
        starts = "".join(_STARTS.get(type, "") for type in self._types)
        return "string" in self._types and first not in starts


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
