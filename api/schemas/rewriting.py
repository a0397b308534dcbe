"""Copies a client's schema, keeping only the keywords that a grammar can use.

Every value that the copy allows is valid under the original, except where `Problems` was told.
The copy may allow fewer values, such as only the usual spelling of a format.
"""

from collections import deque
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from api.requests.options import Schema
from api.schemas import formats, keywords, references
from api.schemas.keywords import SHAPES, Subschema, allows_all
from api.schemas.patterns import plain_pattern
from api.schemas.problems import Problems
from api.schemas.text import compiler_error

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
    """In the copy, every `$ref` is `#/$defs/N`, where N is a key of `definitions`."""

    def __init__(self, problems: Problems) -> None:
        self.parts: list[Part] = []
        self.definitions: dict[str, Subschema] = {}
        self._problems = problems
        self._names: dict[int, str] = {}
        self._ends: dict[str, Subschema] = {}
        """Where each reference that was followed leads."""
        self._undefined: deque[tuple[str, Subschema, Resolver[Any]]] = deque()

    def rewrite(self, root: Schema) -> Schema:
        copy = self._object(root, references.resolver_of(root))
        while self._undefined:  # A loop, since a chain of references can be of any length.
            name, target, resolver = self._undefined.popleft()
            if isinstance(target, dict):
                target = False if allows_all(target.get("not")) else self._object(target, resolver)
            self.definitions[name] = target
        return copy

    def follow(self, schema: Subschema) -> Subschema:
        """What a part of the copy stands for, if it is only a reference."""
        passed: set[str] = set()  # References may go round in a circle.
        while isinstance(schema, dict) and schema.keys() == {"$ref"}:
            if (name := schema["$ref"].removeprefix(DEFINITIONS)) in passed:
                break
            passed.add(name)
            schema = self._ends.get(name, self.definitions[name])
        self._ends.update(dict.fromkeys(passed, schema))
        return schema

    def share(self, schema: Subschema) -> Subschema:
        """A reference to a part of the copy, whose text is then written only once."""
        if isinstance(schema, bool) or schema.keys() <= {"type", "$ref"}:
            return schema
        name = str(len(self.definitions))
        self.definitions[name] = schema
        return {"$ref": DEFINITIONS + name}

    def _subschema(self, schema: Any, resolver: "Resolver[Any]") -> Any:
        if isinstance(schema, list):
            return [self._subschema(each, resolver) for each in schema]
        if isinstance(schema, bool):
            return schema
        if allows_all(schema.get("not")):
            return False
        return self._object(schema, references.inside(schema, resolver))

    def _object(self, original: Schema, resolver: "Resolver[Any]") -> Schema:
        copy: Schema = {}
        self.parts.append(Part(copy, original))
        for keyword, value in original.items():  # Their order decides that of the properties.
            if keyword not in SHAPES:
                self._other_keyword(copy, original, keyword)
            elif (value is None and keyword != "const") or not keywords.applies(original, keyword):
                continue
            elif not keywords.has_shape(value, keyword):
                found = msgspec.json.encode(value).decode()[:60]
                reason = f"it must be {SHAPES[keyword].words}, not {found}"
                self._problems.invalid(original, keyword, reason)
            elif keyword in keywords.NAMED_SUBSCHEMAS:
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
            rest = "additionalItems" if isinstance(original.get("items"), list) else "items"
            copy[rest if keyword == "unevaluatedItems" else "additionalProperties"] = False
        else:
            self._problems.unenforceable(original, keyword, "a grammar cannot express it")

    def _reference(self, copy: Schema, original: Schema, resolver: "Resolver[Any]") -> None:
        reference = original["$ref"]
        if found := references.look_up(reference, resolver):
            if (key := id(found.contents)) not in self._names:
                self._names[key] = str(len(self._names))
                self._undefined.append((self._names[key], found.contents, found.resolver))
            copy["$ref"] = DEFINITIONS + self._names[key]
        elif reference.startswith("#"):
            self._problems.invalid(original, "$ref", f"there is no schema at {reference[:100]!r}")
        else:
            self._problems.unenforceable(original, "$ref", "other documents are not fetched")

    def _string_keywords(self, copy: Schema, original: Schema) -> None:
        if "pattern" in copy:
            copy["pattern"], left_out = plain_pattern(copy["pattern"])
            if left_out:
                self._problems.unenforceable(original, "pattern", f"it has a {left_out}")
        format = copy.pop("format", "")
        # zod gives each of its formats a name, and a pattern that defines it.
        has_pattern = original.keys() & {"pattern", "allOf"}
        if format in formats.NATIVE:
            self._add_format(copy, original, {"format": format})
        elif format in formats.FREE or original.keys() & {"enum", "const"}:
            return
        elif format in formats.PATTERNS:
            if not (has_pattern and format == "base64url"):  # zod's has no padding, and ours has.
                self._add_format(copy, original, {"pattern": formats.PATTERNS[format]})
        elif format in formats.IRREGULAR:
            self._problems.unenforceable(original, "format", f"no pattern describes {format!r}")
        elif not has_pattern:
            self._problems.note(original, "format", f"{format[:60]!r} is not a known format")

    def _add_format(self, copy: Schema, original: Schema, rule: Schema) -> None:
        """Where a string is optional, llguidance takes a conflict to mean that it never comes."""
        if "pattern" in copy and _conflicts(copy["pattern"], *rule.items()):
            reason = "it conflicts with the pattern, which is enforced"  # as a time with no zone
            self._problems.note(original, "format", reason)
        elif rule.keys() & copy.keys():
            copy["allOf"] = [*copy.get("allOf", ()), rule]
        else:
            copy.update(rule)


@lru_cache(maxsize=64)
def _conflicts(pattern: str, rule: tuple[str, str]) -> bool:
    both = {"type": "string", "allOf": [{"pattern": pattern}, dict([rule])]}
    return "unsatisfiable" in compiler_error(both).lower()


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
