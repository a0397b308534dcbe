"""What a client is told about a keyword of its schema that is not enforced."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from api.refusals import Ignore
from api.requests.options import Schema
from protocol.errors import bad_request

_LONGEST_PATH = 200


@dataclass(frozen=True)
class Origin:
    """Where a schema stands in its request."""

    param: str
    strict: bool
    tool: str | None = None
    """The name of the tool whose arguments it describes."""


class Problems:
    """Each method takes the client's own subschema, which is found in `root` by its identity."""

    def __init__(self, root: Schema, origin: Origin, ignore: Ignore) -> None:
        self._root = root
        self._origin = origin
        self._ignore = ignore

    def note(self, part: Schema, keyword: str, reason: str) -> None:
        """The keyword has no effect, and the answer is valid all the same."""
        self._ignore(self._origin.param, f"{self._name(part, keyword)} is not enforced: {reason}")

    def unenforceable(self, part: Schema, keyword: str, reason: str) -> None:
        if self._origin.strict:
            message = (
                f"{self._origin.param}: {self._name(part, keyword)} cannot be enforced: {reason}. "
                "The schema is strict, so it must do without this keyword."
            )
            raise bad_request(message, self._origin.param, "unenforceable_schema")
        self.note(part, keyword, reason)

    def invalid(self, part: Schema, keyword: str, reason: str) -> None:
        """An agent's tools come from many authors, so a fault in a loose one fails no request."""
        if self._origin.strict or not self._origin.tool:
            message = f"{self._origin.param}: {self._name(part, keyword)} is not valid: {reason}."
            raise bad_request(message, self._origin.param, "invalid_schema")
        self.note(part, keyword, reason)

    def _name(self, part: Schema, keyword: str) -> str:
        path = self._paths[id(part)]
        if len(path) > _LONGEST_PATH:
            path = f"$...{path[-_LONGEST_PATH:]}"
        tool = f" of the tool {self._origin.tool!r}" if self._origin.tool else ""
        return f"{path}.{keyword}{tool}"

    @cached_property
    def _paths(self) -> dict[int, str]:
        return dict(_paths_in(self._root, "$"))


def _paths_in(value: Any, path: str) -> Iterator[tuple[int, str]]:
    if isinstance(value, dict):
        yield id(value), path
        for key, inner in value.items():
            is_word = key.removeprefix("$").isidentifier()
            step = f".{key}" if is_word else f"[{json.dumps(key, ensure_ascii=False)}]"
            yield from _paths_in(inner, (path + step)[-2 * _LONGEST_PATH :])
    elif isinstance(value, list):
        for i, inner in enumerate(value):
            yield from _paths_in(inner, f"{path}[{i}]")
