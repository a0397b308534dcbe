"""Schemas as pydantic and zod write them: what a grammar allows, and what a client is told."""

import datetime as dt
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from collections import deque
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from
from pydantic import BaseModel, Field, create_model
from referencing import Resource
from typing_extensions import TypedDict

from api.schemas import patterns, trial, unions
from api.schemas.enforceable import enforceable
from api.schemas.problems import Origin
from api.schemas.text import schema_text
from protocol.errors import ApiError
from tests.support.scripted_api import HELLO

BYTES = LLTokenizer("byte")
ID = "123e4567-e89b-42d3-a456-426614174000"
NOTHING = object()


def enforce(schema, strict=True, tool=None):
    """The grammar's matcher, and the entries for the account."""
    ignored, before = [], json.dumps(schema)
    copy = enforceable(schema, Origin("field", strict, tool), lambda _, why: ignored.append(why))
    assert json.dumps(schema) == before
    matcher = LLMatcher(BYTES, grammar_from("json_schema", schema_text(copy)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, ignored


def allows(matcher, value):
    matcher, text = matcher.deep_copy(), json.dumps(value, ensure_ascii=False).encode()
    return matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting()


def written(matcher, count=4):
    """Values that a model which draws its bytes at random would write."""
    draws = random.Random(0)
    for _ in range(count):
        walk, text = matcher.deep_copy(), b""
        while not walk.is_accepting() and len(text) < 400:
            allowed = [b for b, bias in enumerate(walk.compute_logit_bias()[:255]) if bias]
            closing = [b for b in allowed if b in b'"]}@']
            text += bytes([draws.choice(closing if closing and draws.random() < 0.3 else allowed)])
            walk.consume_token(text[-1])
        if walk.is_accepting():
            yield json.loads(text)


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Sum(BaseModel):
    kind: Literal["sum"]
    of: list[Annotated["Sum | Cat", Field(discriminator="kind")]] = Field(max_length=2)


class Point(NamedTuple):
    x: int
    y: int


class Movie(TypedDict):
    title: str


def bound(type, **limits):
    return Annotated[type, Field(**limits)]


# Each type with a value that it must allow, and one that it must not.
PYDANTIC = [
    (str, "é\n", 1),
    (int, -3, 1.5),
    (float, 1.5, "1"),
    (bool, True, 0),
    (None, None, 0),
    (Any, {"a": [1]}, NOTHING),
    (bytes, "abc", 1),
    (int | None, None, "a"),
    (int | str, "a", None),
    (Literal["a", 1], 1, "b"),
    (Colour, "red", "green"),
    (bound(int, gt=0, le=10), 10, 0),
    (bound(int, ge=0, lt=2**64), 2**62, -1),
    (bound(float, ge=0, le=1), 0.25, 1.5),
    (bound(int, multiple_of=5), 15, 7),
    (bound(str, min_length=2, max_length=3), "abc", "abcd"),
    (bound(str, pattern=r"^[A-Z]{2}-\d+$"), "AB-12", "ab-12"),
    (bound(int, deprecated=True, examples=[1], description="Old"), 1, "a"),
    (Decimal, 1.5, None),
    (bound(Decimal, max_digits=5, decimal_places=2), 1.5, None),
    (Fraction, "1/3", "third"),
    (complex, "1+2j", None),
    (list[int], [1, 2], ["a"]),
    (bound(list[str], min_length=1, max_length=2), ["a"], []),
    (deque[int], [1], [None]),
    (tuple[int, str], [1, "a"], [1, "a", 2]),
    (tuple[int, ...], [1, 2], ["a"]),
    (Point, [1, 2], [1]),
    (Movie, {"title": "a"}, {}),
    (dict[str, int], {"a": 1}, {"a": "b"}),
    (dict[str, Any], {"a": None}, []),
    (dict[Colour, int], {"blue": 1}, {"green": 1}),
    (dict[Literal["a", "b"], int], {"a": 1, "b": 2}, {"c": 1}),
    (dict[uuid.UUID, int], {ID: 1}, {"a": 1}),
    (dict[dt.date, int], {"2025-01-31": 1}, {"2025-02-30": 1}),
    (dict[bound(str, max_length=2), int], {"ab": 1}, {"abc": 1}),
    (bound(dict[str, int], min_length=1), {"a": 1}, {}),
    (Cat | Dog, {"kind": "dog"}, {"kind": "fox"}),
    (bound(Cat | Dog, discriminator="kind"), {"kind": "cat", "lives": 1}, {"lives": 1}),
    (Sum, {"kind": "sum", "of": [{"kind": "sum", "of": []}]}, {"kind": "sum", "of": [{}]}),
    (dt.datetime, "2025-01-31T12:00:00Z", "noon"),
    (dt.date, "2025-01-31", "2025-13-01"),
    (dt.time, "12:00:00Z", "25:00:00Z"),
    (dt.timedelta, "P1DT2H", "a day"),
    (uuid.UUID, ID, "1"),
    (pydantic.UUID4, ID, ID.replace("-4", "-1")),
    (pathlib.Path, "/a b/c.txt", 1),
    (pydantic.FilePath, "a.txt", 1),
    (pydantic.DirectoryPath, "a", 1),
    (pydantic.SecretStr, "a", 1),
    (pydantic.AnyUrl, "ftp://a.example/b", "a b"),
    (pydantic.HttpUrl, "https://a.example/b?c=1", "a b"),
    (pydantic.PostgresDsn, "postgres://a:5432,b:5432/c", "a b"),
    (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.256"),
    (ipaddress.IPv6Address, "::1", "::g"),
    (ipaddress.IPv4Network, "10.0.0.0/8", "10.0.0.0/33"),
    (pydantic.IPvAnyAddress, "fe80::1", "host"),
    (pydantic.Base64Str, "YQ==", "YQ="),
    (pydantic.ByteSize, "1 GiB", "big"),
    (pydantic.Json[list[int]], "[1]", 1),
    (pydantic.JsonValue, [{"a": 1}], NOTHING),
]


def text(**keywords):
    return {"type": "string", **keywords}


def record(keys, **keywords):
    values = {"additionalProperties": {"type": "number"}}
    return {"type": "object", "propertyNames": keys, **values, **keywords}


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tagged(**tags):
    return {"type": "object", "properties": {key: {"const": tag} for key, tag in tags.items()}}


DRAFT_7 = {"$id": "https://a.example/s", "definitions": {"a": text() | {"$id": "#name"}}}
EMAIL, DURATION, HOST, EMOJI = patterns._STAND_INS
DECIMAL = text(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")
# The forms that zod and other libraries write, and pydantic does not.
OTHERS = [
    (record(text()), {"a": 1}, {"a": "b"}),
    (record(text(enum=["a", "b"]), required=["a", "b"]), {"a": 1, "b": 2}, {"a": 1}),
    (record(text(pattern="^x-")), {"x-a": 1}, {"a": 1}),
    (text(format="email", pattern=EMAIL), "a.b@c.org", "a..b@c.org"),
    (text(format="duration", pattern=DURATION), "P1DT2H", "PT"),
    (text(format="hostname", pattern=HOST), "a.example", "-a"),
    (text(format="emoji", pattern=EMOJI), "🦩🦦", "1"),
    (text(format="jwt"), "eyJh.e30.ab", "a.b"),
    (text(format="cuid2", pattern="^[0-9a-z]+$"), "a1", "A"),
    (text(format="starts_with", allOf=[{"pattern": "^a.*"}, {"pattern": ".*z$"}]), "abz", "ab"),
    (text(format="base64", pattern="^$|^(?:[A-Z]{4})*$", contentEncoding="base64"), "", "A"),
    (text(format="email"), "a@b.org", "a"),
    (text(format="name-email"), "Al <a@b.org>", "Al"),
    (text(format="uri-reference"), "../a#b", "a b"),
    (text(pattern=r"^[\w-]+\/[^[\]]{,2}$"), "a-b/c", "a/["),
    ({"anyOf": [{"type": "number"}, DECIMAL]}, 1.5, "."),
    ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, -5, 2**53),
    ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, 0.5, "a"),
    ({"type": "integer", "format": "int32", "uniqueItems": True, "nullable": False}, 1, "a"),
    ({"type": "array", "uniqueItems": False, "if": {}, "minContains": 1}, [1, 1], 1),
    ({"type": "array", "items": [text()], "additionalItems": False}, ["a"], ["a", "b"]),
    ({"anyOf": [{"not": {}}, text()]}, "a", 1),
    ({"oneOf": [fields(a={"const": 1}), fields(a={"const": 2}), text()]}, {"a": 2}, {"a": 3}),
    (fields(a=text(), b={"$ref": "#/properties/a"}), {"a": "", "b": ""}, {"a": "", "b": 1}),
    ({"type": "array", "items": {"$ref": "#", "title": "Again"}}, [[], [[]]], [1]),
    ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": text()}}, "a", 1),
    ({"$id": "urn:a", "$ref": "#b", "$defs": {"c": text() | {"$anchor": "b"}}}, "a", 1),
    (fields(a=text()) | {"unevaluatedProperties": False}, {"a": ""}, {"a": "", "b": 1}),
    (fields(format=text(), uniqueItems=text()), {"format": "", "uniqueItems": ""}, {}),
    (text(required=True, items="string"), "a", 1),
    (text(format="uuid4", pattern="^1"), ID, "1"),
    (text(format="base64url", pattern=r"^[\w-]*$"), "YQ", "Y+"),
    ({"type": "array", "items": [text()], "unevaluatedItems": False}, ["a"], ["a", "b"]),
    (record(text(enum=["a", "b"]), additionalProperties=fields(n=text())), {}, {"b": {"n": 1}}),
    (DRAFT_7 | {"items": [{"$ref": "#/definitions/a"}]}, ["a"], [1]),
    (DRAFT_7 | {"items": {"$id": "#/items", "anyOf": [{"$ref": "#name"}]}}, ["a"], [1]),
    ({"oneOf": [tagged(a=1, b=1), tagged(a=1, b=2), tagged(a=2)]}, {"a": 1, "b": 2}, {"a": 1}),
]


def check_enforced_in_full(schema, good, bad):
    matcher, ignored = enforce(schema)
    assert ignored == [] and allows(matcher, good)
    assert bad is NOTHING or not allows(matcher, bad)
    for value in written(matcher):
        jsonschema.Draft202012Validator(schema).validate(value)


@pytest.mark.parametrize(
    ("type", "good", "bad"), PYDANTIC, ids=lambda value: str(value)[:30].partition(" at 0x")[0]
)
def test_pydantics_field_types_are_enforced_in_full(type, good, bad):
    schema = create_model("Answer", field=(type, ...)).model_json_schema()
    check_enforced_in_full(schema, {"field": good}, bad if bad is NOTHING else {"field": bad})


@pytest.mark.parametrize(
    ("schema", "good", "bad"), OTHERS, ids=lambda value: str(value)[:30].partition(" at 0x")[0]
)
def test_the_forms_of_other_libraries_are_enforced_in_full(schema, good, bad):
    matcher, ignored = enforce(schema)
    assert ignored == [] and allows(matcher, good) and not allows(matcher, bad)


@pytest.mark.parametrize("pattern", [EMAIL, DURATION, HOST], ids=["email", "duration", "host"])
def test_a_stand_in_allows_only_what_its_pattern_does(pattern):
    values = list(written(enforce(text(pattern=pattern))[0], 30))
    assert len(values) > 20 and all(re.search(pattern, value) for value in values)


INTEGERS = {"type": "array", "items": {"type": "integer"}}
OPTIONAL = {"type": "object", "properties": {"a": text(), "b": text(), "c": text()}}
OVERLAPPING = {"type": "object", "patternProperties": {"^a": text(), "b$": text()}}


@pytest.mark.parametrize(
    ("schema", "keyword", "still_good", "still_bad"),
    [
        (text(pattern=r"^(?=.*(\d|[)]))[a-z\d]+$", maxLength=3), "pattern", "abc", "A1"),
        (text(pattern=r"^(?!no)"), "pattern", "no", 1),
        (text(pattern=r"^(a)\1$"), "pattern", "aa", "ba"),
        (text(pattern=r"\bword\b"), "pattern", "a word", "a ward"),
        (text(pattern="(", minLength=2), "pattern", "ab", "a"),
        (text(format="regex"), "format", "a+", 1),
        (INTEGERS | {"uniqueItems": True}, "uniqueItems", [1, 1], ["a"]),
        (INTEGERS | {"contains": {"const": 1}}, "contains", [2], ["a"]),
        (text() | {"not": {"const": "a"}}, "not", "a", 1),
        (OPTIONAL | {"if": fields(a=text()), "then": fields(b=text())}, "if", {}, {"a": 1}),
        (OPTIONAL | {"dependentRequired": {"a": ["b"]}}, "dependentRequired", {"a": ""}, []),
        (OPTIONAL | {"minProperties": 2}, "minProperties", {}, {"a": 1}),
        (OPTIONAL | {"propertyNames": {"maxLength": 1}}, "propertyNames", {"a": ""}, {"a": 1}),
        (OVERLAPPING | {"additionalProperties": False}, "patternProperties", {"ab": ""}, []),
        ({"oneOf": [text(maxLength=2), text(minLength=1)]}, "oneOf", "a", 1),
        ({"oneOf": [{"enum": [1, 2]}, {"const": 2.0}]}, "oneOf", 1, 3),
        ({"oneOf": [tagged(a=1, b=1), tagged(a=1)]}, "oneOf", {"a": 1}, {"a": 2}),
        (text(format="json-string", pattern="^1"), "format", "1a", "a"),
        (record({"anyOf": [{"enum": ["ab"]}], "maxLength": 1}), "propertyNames", {}, {"a": ""}),
        ({"$ref": "other.json"}, "$ref", 1, NOTHING),
    ],
    ids=lambda value: str(value)[:30].partition(" at 0x")[0],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_holds(
    schema, keyword, still_good, still_bad
):
    whole = fields(n={"enum": [1]}, list={"type": "array", "items": {"$ref": "#/$defs/a b"}})
    whole["$defs"] = {"a b": schema}
    path = f'$.$defs["a b"].{keyword}'
    matcher, [ignored] = enforce(whole, strict=False)
    assert ignored.startswith(f"{path} is not enforced: ")
    assert allows(matcher, {"n": 1, "list": [still_good]})
    assert not allows(matcher, {"n": 2, "list": [still_good]})
    assert still_bad is NOTHING or not allows(matcher, {"n": 1, "list": [still_bad]})
    with pytest.raises(ApiError, match=re.escape(f"field: {path} cannot be enforced: ")):
        enforce(whole)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "text"}, "type"),
        ({"type": "object", "required": True}, "required"),
        (text(maxLength=-1), "maxLength"),
        ({"properties": {"a": "string"}}, "properties"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "#/required/x"}, "$ref"),
        (text(minLength=3, maxLength=2), "maxLength"),
    ],
)
def test_a_fault_is_refused_unless_it_is_in_a_loose_tool(schema, keyword):
    path = f"$.properties.a.{keyword}"
    with pytest.raises(ApiError, match=re.escape(f"{path} is not valid: ")):
        enforce(fields(a=schema), strict=False)
    _, [ignored] = enforce(fields(a=schema), strict=False, tool="f")
    assert ignored.startswith(f"{path} of the tool 'f' is not enforced: ")


def test_an_unknown_format_is_named_but_refuses_nothing():
    matcher, [ignored] = enforce(text(format="phone"))
    assert "$.format" in ignored and "'phone'" in ignored and allows(matcher, "any")


@pytest.mark.parametrize("others", [[], [{"type": "null"}]], ids=["required", "nullable"])
def test_a_pattern_wins_over_a_format_that_it_contradicts(others):
    matcher, [ignored] = enforce({"anyOf": [text(format="time", pattern=r"^\d\d:\d\d$"), *others]})
    assert "[0].format" in ignored and allows(matcher, "12:00") and not allows(matcher, "12")


def test_records_of_records_repeat_no_schema_for_each_key():
    schema = text(maxLength=3)
    for _ in range(4):
        schema = record(text(enum=list("abcdef")), additionalProperties=schema)
    copy = enforceable(schema, Origin("field", True), None)
    assert schema_text(copy).count("maxLength") == 1


def many(schema):
    return fields(**{f"p{i}": json.loads(json.dumps(schema)) for i in range(40)})


@pytest.mark.parametrize(
    ("schema", "owner", "step"),
    [
        ({"oneOf": [{"const": i} for i in range(40)]}, unions, "_values"),
        ({"oneOf": [tagged(kind=i) for i in range(40)]}, unions, "_values"),
        (DRAFT_7 | many({"$ref": "#/definitions/a"}), Resource, "subresources"),
    ],
    ids=["constants", "tags", "references"],
)
def test_the_work_grows_with_the_schema_and_not_its_square(monkeypatch, schema, owner, step):
    calls, original = [], getattr(owner, step)
    monkeypatch.setattr(owner, step, lambda each: calls.append(each) or original(each))
    enforce(schema)
    assert 40 <= len(calls) <= 4 * 40


@pytest.mark.parametrize(
    "fault",
    [{"oneOf": [text(), text(minLength=1)]}, text(pattern="("), OPTIONAL | {"minProperties": 2}],
    ids=["oneOf", "pattern", "minProperties"],
)
def test_the_whole_schema_is_not_compiled_again_for_each_fault(monkeypatch, fault):
    tried, original = [], trial.compiler_error
    monkeypatch.setattr(trial, "compiler_error", lambda s: tried.append(str(s)) or original(s))
    _, ignored = enforce(many(fault), strict=False, tool="f")
    assert len(ignored) == 40 and sum("p39" in schema for schema in tried) <= 2


def test_a_class_that_never_closes_is_read_once():
    assert patterns._TOKEN.findall("[a[b[c") == ["[a[b[c"]


def bodies(schema, strict):
    """For each place that takes a schema: the route, the request, and the field's name."""
    named = {"name": "f", "strict": strict}
    tool, format = named | {"parameters": schema}, named | {"schema": schema}
    wrapped = {"response_format": {"type": "json_schema", "json_schema": format}}
    chat, forced = {"messages": HELLO}, {"tool_choice": "required"}
    yield "chat/completions", chat | wrapped, "response_format"
    yield "chat/completions", chat | forced | {"tools": [{"function": tool}]}, "tools"
    yield "completions", {"prompt": "Hi"} | wrapped, "response_format"
    flat = {"format": format | {"type": "json_schema"}}
    yield "responses", {"input": "Hi", "text": flat}, "text.format"
    yield "responses", {"input": "Hi", "tools": [tool | {"type": "function"}]} | forced, "tools"


def test_every_route_reports_a_loose_schema_and_refuses_a_strict_one(api):
    schema = fields(code=text(pattern="^(?=.*[0-9]).+$"), path=text(format="path"))
    for route, body, param in bodies(schema, strict=False):
        [ignored] = api.http.post(f"/v1/{route}", json=body).json()["kvrelay"]["ignored"]
        assert ignored.startswith(f"{param}: $.properties.code.pattern")
        assert '"path"' in api.backend.job.sampling.grammar.text
        assert param != "tools" or "(?=.*[0-9])" in api.backend.prompt
    for route, body, param in bodies(schema, strict=True):
        response = api.http.post(f"/v1/{route}", json=body)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param)
        assert "$.properties.code.pattern" in error["message"] and "look-ahead" in error["message"]
