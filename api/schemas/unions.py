"""A grammar has only `anyOf`. That equals `oneOf` where no value can fit two of the options.

llguidance proves this for some options, but not through references, as pydantic writes them.
"""

from itertools import combinations
from typing import Any

from api.requests.options import Schema
from api.schemas.keywords import Subschema
from api.schemas.records import Follow


def separate_options(union: Schema, follow: Follow) -> bool:
    """Whether the options of its `oneOf` exclude each other.

    A tag that tells two objects apart may have a default, and so be optional. It becomes required.
    """
    options = [_alternatives(option, follow) for option in union["oneOf"]]
    tags: list[tuple[Schema, str]] = []
    for first, second in combinations(options, 2):
        for a, b in ((a, b) for a in first for b in second):
            if _differ(a, b):
                continue
            if (tag := _tag(a, b, follow)) is None:
                return False
            tags += [(a, tag), (b, tag)]
    for option, tag in tags:
        if tag not in option.get("required", ()):
            option["required"] = [*option.get("required", ()), tag]
    return True


def _alternatives(option: Subschema, follow: Follow) -> list[Schema]:
    """The option itself or, if it is a union too, what that is made of."""
    found: list[Schema] = []
    waiting, seen = [option], set()
    while waiting:
        schema = follow(waiting.pop())
        if schema is False or id(schema) in seen:
            continue
        seen.add(id(schema))
        if schema is True:
            found.append({})
        elif schema.keys() in ({"oneOf"}, {"anyOf"}):
            waiting += schema.get("oneOf") or schema["anyOf"]
        else:
            found.append(schema)
    return found


def _tag(a: Schema, b: Schema, follow: Follow) -> str | None:
    if a.get("type") != "object" or b.get("type") != "object":
        return None
    ours, theirs = a.get("properties", {}), b.get("properties", {})
    tags = (key for key in ours if key in theirs)
    return next(
        (key for key in tags if _have_other_values(follow(ours[key]), follow(theirs[key]))), None
    )


def _differ(a: Schema, b: Schema) -> bool:
    if "type" in a and "type" in b and not _types(a) & _types(b):
        return True
    return _have_other_values(a, b)


def _types(schema: Schema) -> set[str]:
    types = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
    return {"number" if type == "integer" else type for type in types}


def _have_other_values(a: Subschema, b: Subschema) -> bool:
    ours, theirs = _values(a), _values(b)
    return bool(ours and theirs) and not any(value in theirs for value in ours)


def _values(schema: Subschema) -> list[Any]:
    if isinstance(schema, bool):
        return []
    return [schema["const"]] if "const" in schema else schema.get("enum", [])
