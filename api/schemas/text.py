"""A schema as the text that llguidance compiles."""

import json

from llguidance import LLMatcher, grammar_from

from api.requests.options import Schema

# JSON is kept on one line. Allowed free white space, a small model may write only that.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A schema that asks for white space gets enough to indent, but no endless run of it.
_FLEXIBLE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


def schema_text(schema: Schema | bool, root: Schema | None = None) -> str:
    """`root` is the enforceable schema that this one is a part of, and has its definitions."""
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    if root and "$defs" in root and '"$ref"' in json.dumps(schema):
        schema = schema | {"$defs": root["$defs"]}
    own = schema.get("x-guidance", {})
    spacing = (
        _FLEXIBLE if own.get("whitespace_flexible") or "whitespace_pattern" in own else _ONE_LINE
    )
    return json.dumps(schema | {"x-guidance": spacing | own}, ensure_ascii=False)


def compiler_error(schema: Schema) -> str:
    """Why llguidance refuses the schema, in its own terms. Empty if it does not."""
    try:
        return LLMatcher.validate_grammar(grammar_from("json_schema", schema_text(schema)))
    except ValueError as error:
        return str(error)
