"""Structured output and forced tool calls, as a grammar that the nodes' samplers enforce."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Literal

import msgspec
from llguidance import (
    LLMatcher,
    LLParserLimits,
    LLTokenizer,
    gbnf_to_lark,
    grammar_from,
    regex_to_lark,
)
from msgspec import Struct

from api import limits
from api.refusals import Ignore
from api.replies.parser import END_THINK, THINK, Thinking
from api.requests.options import Options, Schema, StructuredOutputs
from api.schemas.enforceable import enforceable
from api.schemas.problems import Origin
from api.schemas.text import schema_text
from api.tools.formats import ToolFormat
from api.tools.offer import Function, ToolOffer
from protocol.errors import ApiError, bad_request, unsupported
from protocol.jobs import Grammar
from sandbox.limits import limited

_ANY_TEXT = "/(?s:.*)/"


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
            return _checked(_grammar(param, kind, value), param)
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


def _checked(grammar: Grammar, param: str) -> Grammar:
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


class ReplyGrammars:
    """Builds one grammar for reasoning, content and tool calls, with the model's own markers."""

    def __init__(self, format: ToolFormat, added_tokens: Mapping[str, int]) -> None:
        self._format = format
        markers = {*format.triggers, *format.punctuation, THINK, END_THINK}
        self.tokens = {m: added_tokens[m] for m in sorted(markers) if m in added_tokens}
        """The markers that are tokens of their own."""
        self._token = re.compile(f"({'|'.join(map(re.escape, self.tokens)) or '(?!)'})")

    def combine(
        self, content: Grammar | None, offer: ToolOffer | None, thinking: Thinking
    ) -> Grammar | None:
        if offer and needs_tool_grammar(content, offer):
            rules = self._answer_with_tools(content, offer)
        elif content and thinking != "no":
            rules = [f"answer: {_as_rule(content)}"]
        else:
            return content
        thought = r"thought /\n{0,2}/"
        start = {"no": "", "maybe": f"({self._literal(THINK)} {thought})?", "begun": thought}
        rules = [f"start: {start[thinking]} answer", *rules]
        if thinking != "no":
            rules.append(self._text_through("thought", END_THINK))
        text, param = "\n".join(rules), "tools" if offer else "response_format"
        with limited(limits.compiling(param, len(text), param)):
            return _checked(Grammar("lark", text), param)

    def _answer_with_tools(self, content: Grammar | None, offer: ToolOffer) -> list[str]:
        format, literal = self._format, self._literal
        more = f"({literal(format.separator)} call)*" if offer.parallel else ""
        rules = [
            f"calls: call {more} {literal(format.closer)}",
            "call: " + " | ".join(f"call_{i}" for i in range(len(offer.callable))),
        ]
        for i, function in enumerate(offer.callable):
            head = literal(format.before_name + function.name + format.before_arguments)
            rules.append(f"call_{i}: {head} arguments_{i} {literal(format.after_arguments)}")
            rules.append(f"arguments_{i}: %json {schema_text(function.parameters or {})}")
        only_calls = f"{literal(format.opener)} calls"
        if offer.required:
            return [f"answer: {only_calls}", *rules]
        if content and content.kind == "json_schema" and not format.opener:
            return [f"answer: %json {_content_or_call(content, offer)}"]
        if content:
            return [f"answer: content | {only_calls}", f"content: {_as_rule(content)}", *rules]
        if not format.opener:  # Without an opener, an answer that starts with { is a call.
            return ["answer: /[^{\\s](?s:.*)/ | calls", *rules]
        trigger = format.triggers[0]
        after_trigger = literal(format.opener.removeprefix(trigger))
        answer = f"answer: {_ANY_TEXT} | lead {after_trigger} calls"
        return [answer, self._text_through("lead", trigger), *rules]

    def _text_through(self, rule: str, marker: str) -> str:
        if marker in self.tokens:
            return f"{rule}: {_ANY_TEXT} {self._literal(marker)}"
        return f"{rule}[lazy]: {_ANY_TEXT} {self._literal(marker)}"

    def _literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.tokens[part]}]>" if part in self.tokens else _quoted(part)
            for part in self._token.split(text)
            if part
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_rule(grammar: Grammar) -> str:
    if grammar.kind == "json_schema":
        return f"%json {grammar.text}"
    if grammar.kind == "regex":
        return f"/{regex_to_lark(grammar.text)}/"
    if grammar.kind == "choice":
        return " | ".join(map(_quoted, json.loads(grammar.text)))
    return f"%lark {{\n{grammar.text}\n}}"


def _content_or_call(content: Grammar, offer: ToolOffer) -> str:
    """Content and calls both start with {. One schema keeps the lexer from choosing too early."""

    def embedded(name: str, text: str) -> Schema:
        # With an id of its own, a schema's references still start from its own root.
        return {"$id": f"json-schema:///{name}", **json.loads(text)}

    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                "parameters": embedded(f"tool{i}", schema_text(function.parameters or {})),
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for i, function in enumerate(offer.callable)
    ]
    return schema_text({"anyOf": [embedded("content", content.text), *calls]})
