"""JSON Schema's keywords: which ones constrain a value, and what each must hold."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from api.requests.options import Schema

Subschema = Schema | bool
_Type = Literal["null", "boolean", "integer", "number", "string", "array", "object"]


class Shape(NamedTuple):
    type: Any
    words: str


_SCHEMA = Shape(Subschema, "a schema")
_SCHEMAS = Shape(Annotated[list[Subschema], Meta(min_length=1)], "a list of schemas")
_NAMED_SCHEMAS = Shape(dict[str, Subschema], "an object of schemas")
_COUNT = Shape(Annotated[int, Meta(ge=0)], "a whole number, 0 or more")
_NUMBER = Shape(int | float, "a number")
_TEXT = Shape(str, "a string")

SHAPES = {
    "type": Shape(_Type | list[_Type], "one of JSON's types, or a list of them"),
    "const": Shape(Any, "a value"),
    "enum": Shape(list[Any], "a list"),
    "$ref": _TEXT,
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), _SCHEMAS),
    "not": _SCHEMA,
    **dict.fromkeys(("properties", "patternProperties"), _NAMED_SCHEMAS),
    **dict.fromkeys(("additionalProperties", "propertyNames", "additionalItems"), _SCHEMA),
    "required": Shape(list[str], "a list of names"),
    "items": Shape(Subschema | list[Subschema], "a schema"),
    "prefixItems": Shape(list[Subschema], "a list of schemas"),
    **{end + what: _COUNT for end in ("min", "max") for what in ("Properties", "Items", "Length")},
    **dict.fromkeys(("pattern", "format"), _TEXT),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), _NUMBER),
    # In draft 4, these two are switches.
    **dict.fromkeys(
        ("exclusiveMinimum", "exclusiveMaximum"), Shape(int | float | bool, "a number")
    ),
}
"""The keywords that a grammar can enforce, at least in their usual forms."""

SUBSCHEMAS = ("additionalProperties", "propertyNames", "additionalItems", "items", "prefixItems")
NAMED_SUBSCHEMAS = ("properties", "patternProperties")
COMBINATIONS = ("allOf", "anyOf", "oneOf")

_APPLIES_TO = {
    **dict.fromkeys((*NAMED_SUBSCHEMAS, "additionalProperties", "propertyNames"), "object"),
    **dict.fromkeys(("required", "minProperties", "maxProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems", "additionalItems", "minItems", "maxItems"), "array"),
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "string"),
}

_UNENFORCEABLE = {
    "uniqueItems": "array",
    "contains": "array",
    "unevaluatedItems": "array",
    "unevaluatedProperties": "object",
    "dependencies": "object",
    "dependentRequired": "object",
    "dependentSchemas": "object",
    "if": None,
    "$dynamicRef": None,
    "$recursiveRef": None,
}
"""The other keywords that can constrain a value, each with the type that it applies to."""


def may_be(schema: Schema, type: str) -> bool:
    given = schema.get("type")
    return type in given if isinstance(given, list) else given in (None, type)


def applies(schema: Schema, keyword: str) -> bool:
    """Whether the schema allows the type that this keyword is about."""
    type = _APPLIES_TO.get(keyword)
    return not type or may_be(schema, type) or not has_shape(schema["type"], "type")


def has_shape(value: Any, keyword: str) -> bool:
    try:
        msgspec.convert(value, SHAPES[keyword].type)
    except msgspec.ValidationError:
        return False
    return True


def allows_all(schema: Any) -> bool:
    """Whether it has nothing but annotations, and keywords that JSON Schema does not know."""
    if isinstance(schema, dict):
        return not any(keyword in SHAPES or keyword in _UNENFORCEABLE for keyword in schema)
    return schema is True


def is_unenforceable(schema: Schema, keyword: str) -> bool:
    """Whether a keyword that is not in `SHAPES` rules out any value here."""
    if keyword not in _UNENFORCEABLE:
        return False
    value, type = schema[keyword], _UNENFORCEABLE[keyword]
    if value is None or (type and not may_be(schema, type)):
        return False
    if keyword == "uniqueItems":
        return bool(value) and schema.get("maxItems") not in (0, 1)
    if keyword == "contains":
        return schema.get("minContains") != 0 or "maxContains" in schema
    if keyword == "if":
        return not all(allows_all(schema.get(branch, True)) for branch in ("then", "else"))
    if keyword.startswith("unevaluated"):
        rest = "items" if type == "array" else "additionalProperties"
        if type == "array" and isinstance(schema.get("items"), list):
            rest = "additionalItems"
        return not (allows_all(value) or schema.get(rest) is not None)
    if isinstance(value, dict):  # For each property, the names or the schema that it brings along.
        return not all(needs == [] or allows_all(needs) for needs in value.values())
    return True
