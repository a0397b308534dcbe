"""Finds what a `$ref` points to within its own schema, of any draft. Nothing is ever fetched."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from referencing import Anchor, Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from api.requests.options import Schema
from api.schemas.keywords import COMBINATIONS, NAMED_SUBSCHEMAS, SUBSCHEMAS

if TYPE_CHECKING:
    from referencing._core import Resolved, Resolver

# The library takes for granted that a schema and its references are well formed.
_MALFORMED = (AttributeError, TypeError, ValueError)


def _id_of(schema: Any) -> str | None:
    id = schema.get("$id") if isinstance(schema, dict) else None
    return id if isinstance(id, str) and not id.startswith("#") else None


def _subschemas_of(schema: Schema) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword in ("$defs", "definitions", *NAMED_SUBSCHEMAS) and isinstance(value, dict):
            inner = list(value.values())
        elif keyword in SUBSCHEMAS or keyword in COMBINATIONS:
            inner = value if isinstance(value, list) else [value]
        else:
            continue
        yield from (each for each in inner if isinstance(each, dict))


def _anchors_in(specification: Specification[Any], schema: Schema) -> Iterator[Anchor[Any]]:
    names = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
    if isinstance(id := schema.get("$id"), str) and id.startswith("#"):  # until draft 7
        names.append(id[1:])
    for name in names:
        if isinstance(name, str):
            yield Anchor(name, specification.create_resource(schema))  # type: ignore[call-arg]


_ANY_DRAFT = Specification[Any](  # type: ignore[call-arg]
    name="any draft",
    id_of=_id_of,
    subresources_of=_subschemas_of,
    anchors_in=_anchors_in,
    maybe_in_subresource=DRAFT202012.maybe_in_subresource,
)


def resolver_of(root: Schema) -> "Resolver[Any]":
    registry = Registry[Any]().with_resource("", _ANY_DRAFT.create_resource(root))
    with suppress(*_MALFORMED):
        registry = registry.crawl()  # Otherwise each reference may search the whole schema.
    return inside(root, registry.resolver())


def inside(schema: Schema, resolver: "Resolver[Any]") -> "Resolver[Any]":
    """References start from the nearest schema that has an `$id`."""
    if _id_of(schema):
        with suppress(*_MALFORMED):
            return resolver.in_subresource(_ANY_DRAFT.create_resource(schema))
    return resolver


def look_up(reference: str, resolver: "Resolver[Any]") -> "Resolved[Any] | None":
    try:
        found = resolver.lookup(reference)
    except (Unresolvable, *_MALFORMED):
        return None
    return found if isinstance(found.contents, dict | bool) else None
