"""A grammar has only `anyOf`. That equals `oneOf` where no value can fit two of the options.

llguidance proves this for some options, but not through references, as pydantic writes them.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

from api.requests.options import Schema
from api.schemas.keywords import Subschema, may_be
from api.schemas.records import Follow

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class _Alternative(NamedTuple):
    option: int
    """Its place in the `oneOf`. An option that is itself a union has several alternatives."""
    schema: Schema


def separate_options(union: Schema, follow: Follow) -> bool:
    """Whether the options of its `oneOf` exclude each other.

    A tag that tells two objects apart may have a default, and so be optional. It becomes required.
    """
    by_type: dict[str, list[_Alternative]] = defaultdict(list)
    for i, option in enumerate(union["oneOf"]):
        for schema in _alternatives(option, follow):
            for type in _types(schema):
                by_type[type].append(_Alternative(i, schema))
    tags: list[tuple[Schema, str]] = []
    groups = list(by_type.values())
    while groups:
        if not _has_rivals(group := groups.pop()):
            continue
        by_value = _split(group, [each.schema for each in group])
        if by_value and not any(map(_has_rivals, by_value)):
            continue
        if not (found := _split_by_tag(group, follow)):
            return False
        tags += [(each.schema, found[0]) for each in group]
        groups += found[1]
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


def _has_rivals(group: list[_Alternative]) -> bool:
    return any(each.option != group[0].option for each in group)


def _split_by_tag(
    group: list[_Alternative], follow: Follow
) -> tuple[str, list[list[_Alternative]]] | None:
    """A property whose constants divide the objects into smaller groups, and those groups."""
    if any(each.schema.get("type") != "object" for each in group):
        return None
    properties = [each.schema.get("properties", {}) for each in group]
    for key in min(properties, key=len):
        if parts := _split(group, [follow(each.get(key, True)) for each in properties]):
            is_partition = len(parts) > 1 and sum(map(len, parts)) == len(group)
            if is_partition or not any(map(_has_rivals, parts)):
                return key, parts
    return None


def _split(group: list[_Alternative], schemas: list[Any]) -> list[list[_Alternative]]:
    """For each value, the alternatives whose schema lists it. Empty if one lists no values."""
    parts: dict[object, list[_Alternative]] = defaultdict(list)
    for alternative, schema in zip(group, schemas, strict=True):
        if not (values := _values(schema)):
            return []
        for value in {v if isinstance(v, Hashable) else type(v) for v in values}:
            parts[value].append(alternative)
    return list(parts.values())


def _types(schema: Schema) -> set[str]:
    """An integer counts as a number."""
    if values := _values(schema):
        return {_TYPES[type(value)] for value in values}
    types = {type for type in _TYPES.values() if may_be(schema, type)}
    return types | {"number"} if may_be(schema, "integer") else types


def _values(schema: Subschema) -> list[Any]:
    if isinstance(schema, bool):
        return []
    return [schema["const"]] if "const" in schema else schema.get("enum", [])
