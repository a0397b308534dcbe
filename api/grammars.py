"""Structured output and forced tool calls, as a grammar that the nodes' samplers enforce."""

import dataclasses
import json
from typing import Literal

import msgspec
from llguidance import (
    LLMatcher,
    LLParserLimits,
    LLTokenizer,
    gbnf_to_lark,
    grammar_from,
)
from msgspec import Struct

from api import limits
from api.refusals import Ignore
from api.requests.options import Options, Schema, StructuredOutputs
from api.schemas.enforceable import enforceable
from api.schemas.problems import Origin
from api.schemas.text import schema_text
from api.tools.offer import Function, ToolOffer
from protocol.errors import ApiError, bad_request, unsupported
from protocol.jobs import Grammar
from sandbox.limits import limited


class NamedSchema(Struct):
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


def requested_grammar(
    options: Options,
    format: ResponseFormat | None,
    ignore: Ignore,
    format_param: str = "response_format",
) -> Grammar | None:
    """Find and validate the request's constraint on the answer. It may have at most one."""
    extra = options.structured_outputs or StructuredOutputs()
    for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
        if getattr(extra, name):
            raise unsupported(f"structured_outputs.{name}")
    forms: list[tuple[str, str, Schema | list[str] | str | None]] = [
        (format_param, "json", _format_schema(format, format_param)),
        (
            "structured_outputs.json_object",
            "json",
            {"type": "object"} if extra.json_object else None,
        ),
    ]
    for kind in ("json", "regex", "choice", "grammar"):
        forms.append((f"structured_outputs.{kind}", kind, getattr(extra, kind)))
        forms.append((f"guided_{kind}", kind, getattr(options, f"guided_{kind}")))
    given = [(param, kind, value) for param, kind, value in forms if value is not None]
    if not given:
        return None
    if len(given) > 1:
        raise bad_request(f"Give only one of {given[0][0]} and {given[1][0]}.", given[1][0])
    param, kind, value = given[0]
    _check_length(value, param)
    with limited(limits.compiling(param, len(json.dumps(value)), param)):
        if kind == "json" and isinstance(value, str):
            value = _schema_in(value, param)
        if not isinstance(value, dict):
            return checked(_grammar(param, kind, value), param)
        named = format.json_schema if format and param == format_param else None
        schema = enforceable(value, Origin(param, strict=bool(named and named.strict)), ignore)
    grammar = Grammar("json_schema", schema_text(schema))
    _check_length(grammar.text, param)
    return grammar


def _format_schema(format: ResponseFormat | None, param: str) -> Schema | None:
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return {"type": "object"}
    if format.json_schema is None or format.json_schema.schema is None:
        raise bad_request(f"{param} is of type json_schema, but holds no schema.", param)
    return format.json_schema.schema


def _grammar(param: str, kind: str, value: list[str] | str) -> Grammar:
    if isinstance(value, list):
        if not value:
            raise bad_request(f"{param} needs at least one choice.", param)
        return Grammar("choice", json.dumps(value, ensure_ascii=False))
    if kind == "regex":
        return Grammar("regex", value)
    try:
        return Grammar("lark", gbnf_to_lark.any_to_lark(value))
    except Exception as error:  # The GBNF reader raises plain Exceptions.
        raise bad_request(f"{param} cannot be read: {str(error)[:500]}", param) from error


def _schema_in(text: str, param: str) -> Schema:
    try:
        limits.check_json_shape(text.encode())
        return msgspec.json.decode(text, type=Schema)
    except (ApiError, msgspec.DecodeError) as error:
        raise bad_request(f"{param} cannot be read: {str(error)[:500]}", param) from error


def needs_tool_grammar(content: Grammar | None, offer: ToolOffer) -> bool:
    return bool(content or offer.required or any(f.strict for f in offer.callable))


def enforceable_tools(offer: ToolOffer, ignore: Ignore) -> ToolOffer:
    """The offer with the schemas that a grammar can enforce. The model is shown the client's."""
    size = limits.characters_in([function.parameters for function in offer.callable])
    with limited(limits.compiling("tools", size, "tools")):
        functions = [
            msgspec.structs.replace(function, parameters=_arguments_schema(function, ignore))
            for function in offer.callable
        ]
    return dataclasses.replace(offer, callable=functions)


def _arguments_schema(function: Function, ignore: Ignore) -> Schema:
    schema: Schema = {"type": "object"} | (function.parameters or {"properties": {}})
    properties, required = schema.get("properties"), schema.get("required") or []
    if (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "propertyNames"}
    ):
        # Allow only the listed arguments, or the model will invent others.
        schema.setdefault("additionalProperties", False)
    origin = Origin("tools", bool(function.strict), function.name)
    return {"type": "object"} | enforceable(schema, origin, ignore)


def _check_length(value: Schema | list[str] | str, param: str) -> None:
    if limits.characters_in(value) > limits.MAX_GRAMMAR_LENGTH:
        raise bad_request(f"{param} is longer than {limits.MAX_GRAMMAR_LENGTH} characters.", param)


def checked(grammar: Grammar, param: str) -> Grammar:
    _check_length(grammar.text, param)
    try:
        problem = LLMatcher.validate_grammar(grammar_from(grammar.kind, grammar.text))
    except ValueError as error:
        problem = str(error)
    if problem:
        raise bad_request(f"{param} cannot be enforced: {problem[:500].strip()}", param)
    return grammar


def check_first_token(grammar: Grammar, tokenizer: LLTokenizer) -> None:
    """Compute the first mask. Validation builds only part of a grammar, and misses its cost."""
    with limited(limits.compiling(f"the {grammar.kind} grammar", len(grammar.text))):
        source, quiet = (
            grammar_from(grammar.kind, grammar.text),
            LLParserLimits(verbose_errors=False),
        )
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=quiet)
        matcher.compute_bitmask()
    if matcher.is_error():
        cause = matcher.get_error()[:500].strip()
        raise bad_request(f"The {grammar.kind} grammar cannot be followed: {cause}")
