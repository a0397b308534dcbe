"""Copies a client's schema, keeping only the keywords that a grammar can use.

Every value that the copy allows is valid under the original, except where `Problems` was told.
The copy may allow fewer values, such as only the usual spelling of a format.
"""

from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from api.requests.options import Schema
from api.schemas import formats, keywords
from api.schemas.keywords import SHAPES, Subschema, allows_all, may_be
from api.schemas.patterns import plain_pattern
from api.schemas.problems import Problems

if TYPE_CHECKING:
    from referencing._core import Resolver

DEFINITIONS = "#/$defs/"
_WIDEST = 9 * 10**18
"""llguidance's bounds are 64-bit integers."""
_DECIMAL_AS_TEXT = "^(?!^[-+.]*$)"
"""How pydantic 2.12 begins the pattern of a Decimal, which may also be written as a number."""


class Part(NamedTuple):
    copy: Schema
    original: Schema


class Rewriter:
    """In the copy, every `$ref` is `#/$defs/N`, and only the root has definitions."""

    def __init__(self, problems: Problems) -> None:
        self.parts: list[Part] = []
        self.definitions: dict[str, Subschema] = {}
        self._problems = problems
        self._names: dict[int, str] = {}
        self._undefined: deque[tuple[str, Subschema, Resolver[Any]]] = deque()

    def rewrite(self, root: Schema) -> Schema:
        resolver = Registry[Any]().with_resource("", DRAFT202012.create_resource(root)).resolver()
        copy = self._object(root, _inside(root, resolver))
        while self._undefined:  # A loop, since a chain of references can be of any length.
            name, target, resolver = self._undefined.popleft()
            if isinstance(target, dict):
                target = False if allows_all(target.get("not")) else self._object(target, resolver)
            self.definitions[name] = target
        if self.definitions:
            copy["$defs"] = self.definitions
        return copy

    def follow(self, schema: Subschema) -> Subschema:
        """What a part of the copy stands for, if it is only a reference."""
        for _ in self.definitions:  # References may go round in a circle.
            if isinstance(schema, bool) or schema.keys() != {"$ref"}:
                break
            schema = self.definitions[schema["$ref"].removeprefix(DEFINITIONS)]
        return schema

    def _subschema(self, schema: Any, resolver: "Resolver[Any]") -> Any:
        if isinstance(schema, list):
            return [self._subschema(each, resolver) for each in schema]
        if isinstance(schema, bool):
            return schema
        if allows_all(schema.get("not")):
            return False
        return self._object(schema, _inside(schema, resolver))

    def _object(self, original: Schema, resolver: "Resolver[Any]") -> Schema:
        copy: Schema = {}
        self.parts.append(Part(copy, original))
        for keyword, value in original.items():  # Their order decides that of the properties.
            if keyword not in SHAPES:
                self._other_keyword(copy, original, keyword)
            elif value is None and keyword != "const":
                continue
            elif not _has_shape(value, keyword):
                found = msgspec.json.encode(value).decode()[:60]
                reason = f"it must be {SHAPES[keyword].words}, not {found}"
                self._problems.invalid(original, keyword, reason)
            elif keyword in ("properties", "patternProperties"):
                copy[keyword] = {key: self._subschema(v, resolver) for key, v in value.items()}
            elif keyword in keywords.SUBSCHEMAS or keyword in keywords.COMBINATIONS:
                value = _without_decimal_text(value) if keyword == "anyOf" else value
                copy[keyword] = self._subschema(value, resolver)
            elif keyword == "$ref":
                self._reference(copy, original, resolver)
            elif keyword == "not":
                if value is not False:
                    self._problems.unenforceable(original, keyword, "a grammar cannot negate")
            else:
                copy[keyword] = value
        self._string_keywords(copy, original)
        _narrow_bounds(copy)
        return copy

    def _other_keyword(self, copy: Schema, original: Schema, keyword: str) -> None:
        if not keywords.is_unenforceable(original, keyword):
            return
        is_alone = not original.keys() & {"$ref", *keywords.COMBINATIONS}
        if is_alone and keyword.startswith("unevaluated") and original[keyword] is False:
            copy["items" if keyword == "unevaluatedItems" else "additionalProperties"] = False
        else:
            self._problems.unenforceable(original, keyword, "a grammar cannot express it")

    def _reference(self, copy: Schema, original: Schema, resolver: "Resolver[Any]") -> None:
        reference = original["$ref"]
        try:
            found = resolver.lookup(reference)
        # The library takes for granted that the schema and the reference are well formed.
        except (Unresolvable, AttributeError, TypeError, ValueError):
            found = None
        if found and isinstance(found.contents, dict | bool):
            if (key := id(found.contents)) not in self._names:
                self._names[key] = str(len(self._names))
                self._undefined.append((self._names[key], found.contents, found.resolver))
            copy["$ref"] = DEFINITIONS + self._names[key]
        elif reference.startswith("#"):
            self._problems.invalid(original, "$ref", f"there is no schema at {reference[:100]!r}")
        else:
            self._problems.unenforceable(original, "$ref", "other documents are not fetched")

    def _string_keywords(self, copy: Schema, original: Schema) -> None:
        pattern, format = copy.pop("pattern", None), copy.pop("format", "")
        if not may_be(copy, "string"):
            return
        if pattern is not None:
            copy["pattern"], left_out = plain_pattern(pattern)
            if left_out:
                self._problems.unenforceable(original, "pattern", f"it has a {left_out}")
        if format in formats.NATIVE:
            copy["format"] = format
        elif format in formats.FREE or original.keys() & {"pattern", "allOf", "enum", "const"}:
            return  # zod gives each of its formats a name, and a pattern that defines it.
        elif format in formats.PATTERNS:
            copy["pattern"] = formats.PATTERNS[format]
        elif format in formats.IRREGULAR:
            self._problems.unenforceable(original, "format", f"no pattern describes {format!r}")
        else:
            self._problems.note(original, "format", f"{format[:60]!r} is not a known format")


def _inside(schema: Schema, resolver: "Resolver[Any]") -> "Resolver[Any]":
    """References start from the nearest schema that has an `$id`."""
    if isinstance(schema.get("$id"), str):
        with suppress(AttributeError, TypeError, ValueError):
            return resolver.in_subresource(DRAFT202012.create_resource(schema))
    return resolver


def _has_shape(value: Any, keyword: str) -> bool:
    try:
        msgspec.convert(value, SHAPES[keyword].type)
    except msgspec.ValidationError:
        return False
    return True


def _without_decimal_text(options: list[Subschema]) -> list[Subschema]:
    match options:
        case [{"type": "number"} as number, {"pattern": str(pattern)}, *rest]:
            if pattern.startswith(_DECIMAL_AS_TEXT):
                return [number, *rest]
    return options


def _narrow_bounds(copy: Schema) -> None:
    """Libraries write the ends of a machine type as bounds, such as float32's 3.4e38."""
    for keyword in copy.keys() & {"maximum", "exclusiveMaximum"}:
        copy[keyword] = min(copy[keyword], _WIDEST)
    for keyword in copy.keys() & {"minimum", "exclusiveMinimum"}:
        copy[keyword] = max(copy[keyword], -_WIDEST)
