"""Finds the keywords for which llguidance refuses a schema, since its errors name no place.

All keywords in doubt are taken out, and then put back by halves. That compiles the whole schema
several times for each fault, so the faults that can be found more cheaply are found first.
"""

from typing import NamedTuple

from api.requests.options import Schema
from api.schemas.keywords import COMBINATIONS, NAMED_SUBSCHEMAS, SUBSCHEMAS
from api.schemas.problems import Problems
from api.schemas.rewriting import Part
from api.schemas.text import compiler_error

_STRUCTURE = {"type", "properties", "additionalProperties", "items", "prefixItems", "anyOf"}
# These depend on other keywords, so they come back last, and get the blame.
_LAST = ("format", "minLength", "maxLength", "minProperties", "maxProperties", "allOf", "oneOf")
_FAIL_ALONE = {"pattern", "patternProperties", "minProperties", "maxProperties"}
_MADE_FROM = {"pattern": "format", "allOf": "format", "patternProperties": "propertyNames"}
_REASONS = {
    "pattern": "it is not a regular expression that a grammar can hold",
    "patternProperties": "its patterns may overlap, or are not plain regular expressions",
    "oneOf": "a value might fit more than one of its options",
    "minProperties": "a grammar cannot count optional properties",
    "maxProperties": "a grammar cannot count optional properties",
    "x-guidance": "llguidance does not take these options",
}
_OTHER_REASON = "a grammar cannot hold it together with the rest of the schema"


class _Suspect(NamedTuple):
    part: Part
    keyword: str
    whole: Schema
    """The part's copy with all of its keywords."""
    absent: set[str]
    """Those that are out now. The suspects of one part share this set."""


def drop_what_fails(root: Schema, parts: list[Part], problems: Problems, strict: bool) -> None:
    """`root` does not compile. Afterwards it does, unless it fails even as a bare structure."""
    for copy, original in parts:
        if copy.keys() & _FAIL_ALONE:
            alone = _without_subschemas(copy)
            if (error := compiler_error(alone)) and "unsatisfiable" not in error.lower():
                before = set(alone)
                _search(alone, [Part(alone, original)], problems)
                for keyword in before - alone.keys():
                    del copy[keyword]
    if not strict and "oneOf" in compiler_error(root):
        for part in parts:
            if "oneOf" in part.copy:
                _switch([_Suspect(part, "oneOf", dict(part.copy), set())], on=False)
                problems.unenforceable(part.original, "oneOf", _REASONS["oneOf"])
    if compiler_error(root):
        _search(root, parts, problems)


def _without_subschemas(schema: Schema) -> Schema:
    """Each one allows either everything or, as before, nothing."""
    elsewhere = {"$ref", "$defs", "x-guidance", *COMBINATIONS}
    alone = {keyword: value for keyword, value in schema.items() if keyword not in elsewhere}
    for keyword in alone.keys() & NAMED_SUBSCHEMAS:
        alone[keyword] = {key: inner is not False for key, inner in alone[keyword].items()}
    for keyword in alone.keys() & SUBSCHEMAS:
        alone[keyword] = [] if isinstance(alone[keyword], list) else alone[keyword] is not False
    return alone


def _search(root: Schema, parts: list[Part], problems: Problems) -> None:
    suspects = []
    for part in parts:
        whole, absent = dict(part.copy), set[str]()
        # Beside a reference that leads back to it, no keyword at all compiles.
        safe = {"$defs", "$ref", *(() if "$ref" in whole else _STRUCTURE)}
        suspects += [_Suspect(part, k, whole, absent) for k in whole if k not in safe]
    suspects.sort(key=lambda s: _LAST.index(s.keyword) if s.keyword in _LAST else -1)
    _switch(suspects, on=False)
    if compiler_error(root):
        _switch(suspects, on=True)  # No keyword is dropped without being named.
    else:
        _put_back(root, suspects, problems)


def _put_back(root: Schema, suspects: list[_Suspect], problems: Problems) -> None:
    _switch(suspects, on=True)
    if not (error := compiler_error(root)):
        return
    _switch(suspects, on=False)
    if half := len(suspects) // 2:
        _put_back(root, suspects[:half], problems)
        _put_back(root, suspects[half:], problems)
        return
    original, keyword = suspects[0].part.original, suspects[0].keyword
    named = keyword if keyword in original else _MADE_FROM.get(keyword, keyword)
    if "unsatisfiable" in error.lower():
        problems.invalid(original, named, "no value fits both it and the rest of the schema")
    else:
        problems.unenforceable(original, named, _REASONS.get(keyword, _OTHER_REASON))


def _switch(suspects: list[_Suspect], on: bool) -> None:
    for (copy, _), keyword, whole, absent in suspects:
        (absent.discard if on else absent.add)(keyword)
        copy.clear()
        for key, value in whole.items():
            if key == "oneOf" and key in absent and "anyOf" not in whole:
                copy["anyOf"] = value
            elif key == "additionalProperties" and "patternProperties" in absent:
                continue  # It would now apply to the keys that the patterns matched.
            elif key not in absent:
                copy[key] = value
