"""The format of --tenants FILE. A slip can put a key anywhere in it, so errors quote nothing."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from api.counts import parse_count
from api.model.hub import read_text
from api.tenants.tenant import Tenant
from api.yaml_file import NULL, compose, place_of
from protocol.jobs import DEFAULT_TENANT

MAX_BYTES = 2**20
MAX_NAME_LENGTH = 128
_LEAST_SHARE, _MOST_SHARE = 0.001, 1_000_000
_MOST_PER_MINUTE = 10**15
_KEY = re.compile(r"[!-~]+")
_VARIABLE = re.compile(r"\$(\{.*\}|\(.*\)|[A-Z_][A-Z0-9_]*)")
_MERGE = "tag:yaml.org,2002:merge"

_Entries = dict[str, tuple[Node, Node]]
"""By name, the nodes of the name and of its value."""


class TenantsError(Exception):
    """The file of tenants cannot be used. The message names the line."""


def read_file(path: Path) -> str:
    with suppress(OSError):  # `read_text` names the cause.
        if path.stat().st_size > MAX_BYTES:
            raise TenantsError(f"{path} is over 1 MiB, the limit for a file of tenants")
    return read_text(path, TenantsError)


def parse_tenants(file: str, text: str, taken: Mapping[str, str]) -> dict[str, Tenant]:
    """The tenant of each key. `taken` has the keys that are in use elsewhere, and says where."""
    if (document := compose(file, text, TenantsError)) is None:
        raise TenantsError(f"{file}, line 1: it is empty. For no tenants, write `tenants: {{}}`")
    try:
        return _Parser(file, taken).parse(document)
    except RecursionError:
        raise TenantsError(f"{file} is nested too deeply") from None


class _Parser:
    def __init__(self, file: str, taken: Mapping[str, str]) -> None:
        self._file = file
        self._taken = dict(taken)
        self._readers: dict[str, Callable[[Node, str], Any]] = {
            "keys": self._keys,
            "share": self._share,
            "requests_per_minute": self._limit,
            "tokens_per_minute": self._limit,
            "models": self._models,
            "cache": self._name,
        }

    def parse(self, document: Node) -> dict[str, Tenant]:
        top = self._fields(document, ["tenants"], "expected `tenants:`, with the tenants below it")
        expected = "expected a tenant's name on each line. For no tenants, write `tenants: {}`"
        by_key: dict[str, Tenant] = {}
        for name, body in self._entries(top["tenants"], expected).values():
            fields = self._fields(body, [*self._readers], "expected a tenant's `keys: [...]`")
            values = {field: self._readers[field](node, field) for field, node in fields.items()}
            keys = values.pop("keys")
            tenant = Tenant(self._name(name, "a tenant's name"), **values)
            if tenant.name == DEFAULT_TENANT:
                raise self._error(name, f"{DEFAULT_TENANT} is the name of --api-key's tenant")
            by_key |= dict.fromkeys(keys, tenant)
        return by_key

    def _fields(self, node: Node, known: list[str], expected: str) -> dict[str, Node]:
        """The first of `known` is required."""
        entries = self._entries(node, expected, lambda name: name.lower().replace("-", "_"))
        for field, (name, _) in entries.items():
            if field not in known:
                close = get_close_matches(field, known, 1, 0.75)
                hint = f"Did you mean {close[0]}?" if close else f"Expected {', '.join(known)}"
                raise self._error(name, f"no such field. {hint}")
        if known[0] not in entries:
            raise self._error(node, expected)
        return {field: value for field, (_, value) in entries.items()}

    def _entries(self, node: Node, expected: str, spell: Callable[[str], str] = str) -> _Entries:
        if not isinstance(node, MappingNode):
            raise self._error(node, expected)
        merged: _Entries = {}
        own: _Entries = {}
        for name, value in node.value:
            if name.tag == _MERGE:
                for each in value.value if isinstance(value, SequenceNode) else [value]:
                    merged = self._entries(each, "`<<` takes a mapping", spell) | merged
            elif (text := spell(self._text(name, "a name"))) in own:
                raise self._error(name, f"this name is also on line {_line(own[text][0])}")
            else:
                own[text] = name, value
        return merged | own

    def _keys(self, node: Node, field: str) -> list[str]:
        keys = self._items(node, field)
        for key, item in keys.items():
            if not _KEY.fullmatch(key):
                raise self._error(item, "a key must be ASCII, without spaces. Is a comma missing?")
            if _VARIABLE.fullmatch(key):  # It would be a key that anyone can guess.
                raise self._error(item, "variables are not expanded. Write the key itself")
            if key in self._taken:
                raise self._error(item, f"this key is also {self._taken[key]}")
            self._taken[key] = f"another tenant's, on line {_line(item)}"
        return list(keys)

    def _models(self, node: Node, field: str) -> frozenset[str]:
        models = self._items(node, field)
        for name, item in models.items():
            if name.lower() == "all" or "*" in name or not name.isprintable():
                raise self._error(item, "expected a model's served name. For all, remove `models`")
        return frozenset(models)

    def _share(self, node: Node, field: str) -> float:
        with suppress(ValueError):
            if _LEAST_SHARE <= (share := float(self._text(node, field))) <= _MOST_SHARE:
                return share
        raise self._error(node, f"share must be a number from {_LEAST_SHARE} to {_MOST_SHARE}")

    def _limit(self, node: Node, field: str) -> int:
        with suppress(ValueError):
            if 1 <= (limit := int(str(parse_count(self._text(node, field))))) <= _MOST_PER_MINUTE:
                return limit
        advice = "such as 600 or 200k. For no limit, remove the line"
        raise self._error(node, f"{field} must be a whole number above 0, {advice}")

    def _name(self, node: Node, what: str) -> str:
        name = self._text(node, what)
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise self._error(node, f"{what} must be up to {MAX_NAME_LENGTH} printable characters")
        return name

    def _items(self, node: Node, field: str) -> dict[str, Node]:
        """One item needs no brackets."""
        is_list = isinstance(node, SequenceNode)
        what = f"an item of {field}" if is_list else field
        items = {self._text(item, what): item for item in (node.value if is_list else [node])}
        for text, item in items.items():
            is_quoted = isinstance(item, ScalarNode) and item.style
            if "," in text and not (is_list and is_quoted):  # In a list, quotes keep a comma.
                raise self._error(item, f"write several {field} in brackets, as [one, two]")
        return items

    def _text(self, node: Node, what: str) -> str:
        """As it was written, so 0123 and `no` stay what they are."""
        if node.tag.startswith("!"):
            raise self._error(node, "YAML reads `!` as a tag. Put the value in quotes")
        if not isinstance(node, ScalarNode):
            raise self._error(node, f"{what} must be a single value")
        if node.tag == NULL or not node.value.strip():
            raise self._error(node, f"{what} has no value")
        return str(node.value).strip()

    def _error(self, node: Node, problem: str) -> TenantsError:
        return TenantsError(f"{place_of(self._file, node)}: {problem}")


def _line(node: Node) -> int:
    return int(node.start_mark.line) + 1
