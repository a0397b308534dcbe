"""A tool's schema, parameter by parameter, for the formats that write each one apart."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from llguidance import regex_to_lark

from api.replies.formats.format import Constraint
from api.replies.lark import ANY_TEXT, Lark, quoted
from api.replies.parser import Signature
from api.requests.options import Schema

ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_OF_VALUE = {str: "string", int: "number", float: "number", bool: "boolean"} | {
    list: "array",
    dict: "object",
    type(None): "null",
}
_COMBINATIONS = ("anyOf", "oneOf", "allOf")
_ABOUT_PARAMETERS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "x-guidance",
}
_OTHER_KEY = r'/[^\x00-\x20\s<>"=,()\[\]]{1,128}/'


class Parameter(NamedTuple):
    key: str
    """Empty for the parameters that the schema allows, but does not name."""
    schema: Schema | bool
    required: bool


class Text(NamedTuple):
    """A parameter whose string a grammar can enforce as it stands, without quotes and escapes."""

    expression: str
    nullable: bool


def signature_of(root: Schema) -> Signature:
    """`root` may be as the client sent it, with any fault."""
    signature: Signature = {}
    for branch in _branches(root, root):
        named, others = branch.get("properties"), branch.get("additionalProperties")
        schemas = dict(named) if isinstance(named, dict) else {}
        if isinstance(others, dict):
            schemas[""] = others
        for key, schema in schemas.items():
            signature[key] = sorted({*signature.get(key, ()), *_types(schema, root)})
    return signature


def _types(schema: Any, root: Schema) -> list[str]:
    found: list[Any] = []
    for branch in _branches(schema, root):
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        if isinstance(values, list):
            found += [_TYPE_OF_VALUE[type(value)] for value in values]
        elif "type" in branch:
            found += branch["type"] if isinstance(branch["type"], list) else [branch["type"]]
        elif not branch.keys() & {"$ref", *_COMBINATIONS}:
            found += ALL_TYPES
    known = ["number" if name == "integer" else name for name in found]
    return [name for name in ALL_TYPES if name in known] or list(ALL_TYPES)


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and all that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(branch := waiting.pop(), dict) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            waiting.append(_target(branch, root))
            for keyword in _COMBINATIONS:
                waiting += branch[keyword] if isinstance(branch.get(keyword), list) else []


def _target(schema: Schema, root: Schema) -> Any:
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _followed(schema: Any, root: Schema) -> Any:
    """What a part of an enforceable schema stands for, if it is only a reference."""
    for _ in root.get("$defs", ()):  # References may go round in a circle.
        if not (isinstance(schema, dict) and schema.keys() == {"$ref"}):
            break
        schema = _target(schema, root)
    return schema


def parameters_of(root: Schema) -> tuple[list[Parameter], list[str]]:
    """Those of an enforceable schema, in order, and the keywords that they do not cover."""
    schema = root
    if root.keys() - {"type", "$defs", "x-guidance"} == {"$ref"}:
        target = _followed({"$ref": root["$ref"]}, root)
        schema = target if isinstance(target, dict) else root
    required = dict.fromkeys(schema.get("required", ()))
    # Keys that a pattern allows are not told from others, so all are allowed.
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    named = schema.get("properties", {})
    named = named | {key: others for key in required if key not in named}
    parameters = [Parameter(key, each, key in required) for key, each in named.items() if key]
    allowed = [p for p in (*parameters, Parameter("", others, False)) if p.schema is not False]
    return allowed, sorted(schema.keys() - _ABOUT_PARAMETERS)


def enforced_parameters(name: str, constraint: Constraint) -> list[Parameter]:
    parameters, left_out = parameters_of(constraint.schemas[name])
    for keyword in left_out:
        constraint.unenforced(name, keyword)
    return parameters


def other_key(lark: Lark, parameters: list[Parameter]) -> str:
    """An expression for a name that none of the parameters has."""
    named = " | ".join(quoted(parameter.key) for parameter in parameters if parameter.key)
    return lark.lexeme(f"{_OTHER_KEY} & ~({named})" if named else _OTHER_KEY)


def value_rule(lark: Lark, schema: Schema | bool, root: Schema, python_words: bool) -> str:
    """An expression for a value in JSON."""
    value = lark.json(schema, root)
    if python_words and schema == {"type": "boolean"}:
        return lark.rule(value, '"True"', '"False"')
    return value


def as_text(schema: Schema | bool, root: Schema) -> Text | None:
    """None unless the value is a string, or null, whose constraints make a regular expression."""
    schema = _followed(schema, root)
    if schema is True or schema == {}:
        return Text(ANY_TEXT, nullable=False)
    if not isinstance(schema, dict):
        return None
    if schema.keys() == {"anyOf"}:
        options = [option for option in schema["anyOf"] if option != {"type": "null"}]
        option = _followed(options[0], root) if len(options) == 1 else None
        text = _text(option) if isinstance(option, dict) else None
        return text and Text(text.expression, text.nullable or len(schema["anyOf"]) > 1)
    return _text(schema)


def _text(schema: Schema) -> Text | None:
    types = set(_types(schema, {}))
    if types - {"null"} != {"string"}:
        return None
    constraints = schema.keys() - {"type"}
    if constraints in ({"const"}, {"enum"}):
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        choices = " | ".join(quoted(value) for value in values if value is not None)
        return Text(f"({choices})", "null" in types and "null" in schema.get("type", "null"))
    parts = []
    if constraints & {"minLength", "maxLength"}:
        parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    pattern = schema.get("pattern", "")
    if pattern.startswith("^") and pattern.endswith("$"):
        parts.append(f"/{regex_to_lark(pattern, 'dw')}/")
        constraints -= {"pattern"}
    if constraints - {"minLength", "maxLength"}:
        return None
    return Text(f"({' & '.join(parts)})" if parts else ANY_TEXT, "null" in types)
