import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from api.replies import formats
from api.replies.formats.format import Call
from api.replies.formats.json_calls import JsonFormat
from api.replies.parser import ReplyParser, ReplyShape, Spacing
from api.replies.scanner import Scanner
from tests.support.call_families import DSML, KIMI
from tests.support.chat_families import BEGIN, CALL, END, END_CALL, SEP

FORMATS = list(formats.FORMATS.values())
KEYED = [format for format in FORMATS if format.signature({"properties": {"a": {}}}, False)]
quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def parse(format, pieces, thinking="no", parallel=True, schema=None, cut_off=False, **shape):
    out = []
    tools = dict.fromkeys(("f", "function"), format.signature(schema or {}, enforced=False))
    shape = ReplyShape(thinking=thinking, format="", tools=tools, parallel=parallel, **shape)
    parser = ReplyParser(shape, out, format.read)
    for piece in pieces:
        parser.feed(piece)
    parser.feed("", last=True, cut_off=cut_off)
    merged = []
    for kind, text in out:
        if merged and merged[-1][0] == kind != "call":
            merged[-1] = (kind, merged[-1][1] + text)
        else:
            merged.append((kind, text))
    return merged


def write(format, *calls):
    return format.write([Call("", name, dumps(arguments), arguments) for name, arguments in calls])


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def named(format):
    return next((name for name, known in formats.FORMATS.items() if known is format), None)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (formats.HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n'),
        (formats.HERMES, ' <tool_call>{"arguments": {"a": 1}, "id": 3, "name": "f"}'),
        (formats.HERMES, '<tool_call>{"name":"f","arguments":"{\\"a\\": 1}"}</tool_call>'),
        (formats.LLAMA3, '{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        (formats.LLAMA3, '<|python_tag|>{"name": "f", "parameters": {"a": 1}}'),
        (formats.MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}]'),
        (formats.MISTRAL, '[TOOL_CALLS]f[ARGS]{"a": 1}'),
        (formats.MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}'),
        (
            formats.DEEPSEEK_V3,
            f'{BEGIN}{CALL}function{SEP}f\n```json\n{{"a": 1}}\n```{END_CALL}{END}',
        ),
        (formats.DEEPSEEK_V3, f'{BEGIN}{CALL}f{SEP}{{"a": 1}}{END_CALL}{END}'),
        (
            formats.KIMI,
            f'{KIMI[0]} {KIMI[1]} functions.f:12 {KIMI[2]} {{"a": 1}} {KIMI[3]}{KIMI[4]}',
        ),
        (formats.KIMI, f'{KIMI[1]}f{KIMI[2]}{{"a": 1}}'),
        (
            formats.QWEN_CODER,
            "<function=f>\n<parameter=a>\n1\n</parameter>\n</function></tool_call>",
        ),
        (formats.QWEN_CODER, "<tool_call><function=f><parameter=a>1</parameter></tool_call>"),
        (
            formats.QWEN_CODER,
            "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>",
        ),
        (formats.GLM45, "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
        (
            formats.GLM47,
            "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        ),
        (formats.MINIMAX, '<invoke name="f">\n  <parameter name="a">1</parameter>\n </invoke>'),
        (
            formats.DSML,
            f'<{DSML}function_calls><{DSML}invoke name="f"><{DSML}parameter name="a" '
            f'string="false">1</{DSML}parameter></{DSML}invoke></{DSML}function_calls>',
        ),
        (formats.PYTHONIC, "<|python_start|>[ f( a = 1 , ) ]<|python_end|>"),
        (
            formats.HARMONY,
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}',
        ),
        (formats.HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}<|call|>'),
        (formats.HARMONY, '<|channel|>analysis to=functions.f code<|message|> {"a": 1}'),
        (formats.HARMONY, '<|channel|>commentary to=f<|channel|>commentary<|message|>{"a": 1}'),
    ],
)
def test_each_familys_calls_are_read(format, text):
    assert parse(format, text, "maybe") == [("call", "f"), ("arguments", '{"a": 1}')]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (formats.HERMES, "  Write <tool_call> before a call, not <tool_"),
        (formats.HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (formats.HERMES, '<tool_call>{"name": "\\ud800"'),
        (formats.HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (formats.HERMES, '<tool_call>{"name": "f", "arguments": "Paris"}</tool_call>'),
        (formats.LLAMA3, '{"name": "f", "age": 3}'),
        (formats.MISTRAL, "[TOOL_CALLS] is a marker"),
        (formats.QWEN_CODER, "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        (formats.GLM47, "<tool_call>f is how a call starts"),
        (formats.PYTHONIC, "[1, 2] and [f(x) for x in y] and [f]\n- [ ] f()"),
        (formats.HARMONY, "<|channel|>analysis to=python code<|message|>print(1)"),
        (formats.HARMONY, "No header at all"),
    ],
)
def test_what_is_no_call_stays_content(format, text):
    assert parse(format, text, "maybe") == [("content", text)]


@pytest.mark.parametrize("format", [f for f in FORMATS if isinstance(f, JsonFormat)], ids=named)
def test_a_reply_that_is_cut_off_just_after_a_call_has_no_content(format):
    call, _ = write(format, ("f", {})).split("{}")
    for after in (format.closer, format.separator):
        rest = format.after_arguments + after
        for end in range(len(rest) + 1):
            assert parse(format, f"{call}{{}}{rest[:end]}") == [("call", "f"), ("arguments", "{}")]


def test_text_around_calls_and_reasoning_are_kept_apart():
    text = '<think>\nWhy <tool_call>?</think>\n\nSo: <tool_call>{"name": "f"}</tool_call>\nDone'
    expected = [
        ("reasoning", "Why <tool_call>?"),
        ("content", "So: "),
        ("call", "f"),
        ("arguments", "{}"),
        ("content", "Done"),
    ]
    assert parse(formats.HERMES, text, "maybe") == expected
    assert parse(formats.HERMES, text.removeprefix("<think>"), "begun") == expected


def test_the_white_space_that_the_template_adds_is_left_out():
    text = " Hm \n\n</think>\n\nSo\n\n\n" + write(formats.MINIMAX, ("f", {}))
    pieces = parse(formats.MINIMAX, text, "begun", spacing=Spacing("\n", "\n\n"))
    assert pieces[:2] == [("reasoning", " Hm \n"), ("content", "So\n")]


def test_a_call_in_the_reasoning_counts_only_if_the_model_stops_there():
    text = "Hm <tool_call>? " + write(formats.QWEN_CODER, ("f", {}))
    made = [("reasoning", "Hm <tool_call>? "), ("call", "f"), ("arguments", "{}")]
    draft = [("reasoning", text)]
    assert parse(formats.QWEN_CODER, text, "begun") == made
    twice = text + write(formats.QWEN_CODER, ("f", {})).removeprefix("<tool_call>")
    assert parse(formats.QWEN_CODER, twice.replace("\n</tool_call>", ""), "begun", False) == made
    assert parse(formats.QWEN_CODER, text, "begun", cut_off=True) == draft
    assert parse(formats.QWEN_CODER, f"{text}</think>No", "begun") == [*draft, ("content", "No")]


def test_long_reasoning_that_ends_in_a_call_is_not_copied_at_each_step(monkeypatch):
    copied, take = [], Scanner.take
    monkeypatch.setattr(Scanner, "take", lambda s, n: copied.append(len(s.text)) or take(s, n))
    thought = "So a[i] it is. " * 200
    text = thought + write(formats.PYTHONIC, ("f", {}))
    made = [("reasoning", thought), ("call", "f"), ("arguments", "{}")]
    assert parse(formats.PYTHONIC, text, "begun") == made
    assert sum(copied) < 10 * len(text)


@pytest.mark.parametrize("format", KEYED, ids=named)
def test_a_parameter_is_read_whose_name_is_no_identifier(format):
    arguments = {"filter[status]": "open", "filter": "new", "first name": "Ada"}
    schema = {"properties": {key: {"type": "string"} for key in arguments}}
    pieces = parse(format, write(format, ("f", arguments)), schema=schema)
    assert pieces == [("call", "f"), ("arguments", dumps(arguments))]


def test_harmonys_channels_are_kept_apart():
    then = "<|end|><|start|>assistant<|channel|>"
    text = (
        f"<|channel|>analysis<|message|>One{then}analysis<|message|>Two{then}commentary<|message|>"
        f"Wait{then}final <|constrain|>json<|message|>Write <|end|> there<|return|>"
    )
    expected = [("reasoning", "One\nTwo"), ("content", "Wait\nWrite <|end|> there")]
    assert parse(formats.HARMONY, text, "maybe") == expected
    assert parse(formats.HARMONY, "<|channel|>fin", "maybe", cut_off=True) == []
    assert parse(formats.HARMONY, " to=the end", "no") == [("content", " to=the end")]


def arguments_in(format, text, schema):
    [call, (kind, arguments)] = parse(format, text, schema=schema)
    assert (call, kind) == (("call", "f"), "arguments")
    return json.loads(arguments)


STRING, NULL = {"type": "string"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "null", "null"),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, "\n  indented \n", "\n  indented \n"),
        (STRING, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "12345", "12345"),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "true", "true"),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"type": ["string", "null"]}, "nothing", "nothing"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "integer"}, " 12345678901234567890123 ", 12345678901234567890123),
        ({"type": "integer"}, "a few", "a few"),
        ({"type": "boolean"}, "True", True),
        (
            {"type": "array"},
            r"[('it\'s', None), {'True': '\xe9'},]",
            [["it's", None], {"True": "\xe9"}],
        ),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, '{"b": 1}', {"b": 1}),
        ({"$ref": "#/nowhere", "type": 7}, "text", "text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_has_the_type_that_the_schema_gives_it(schema, text, value):
    root = {"properties": {"a": schema}, "$defs": {"zip": STRING}}
    for format in (formats.QWEN_CODER, formats.GLM45, formats.GLM47, formats.MINIMAX):
        assert arguments_in(format, write(format, ("f", {"a": text})), root) == {"a": value}


@pytest.mark.parametrize("format", [formats.DSML, formats.PYTHONIC], ids=named)
def test_where_the_model_marks_strings_the_schema_still_decides(format):
    schema = {"properties": {"zip": STRING, "count": {"type": "integer"}}}
    text = write(format, ("f", {"zip": 12345, "count": "5", "any": "5", "other": 5}))
    assert arguments_in(format, text, schema) == {
        "zip": "12345",
        "count": 5,
        "any": "5",
        "other": 5,
    }


def test_pythons_strings_are_read():
    text = (
        r"""[f(a='it\'s', b=''' "x"''', c="\ud83d\ude00\n\d\ud800", d="", e=Old Oslo, f=[")"])]"""
    )
    values = ["it's", ' "x"', "\U0001f600\n\\d\ufffd", "", "Old Oslo", [")"]]
    assert arguments_in(formats.PYTHONIC, text, {}) == dict(zip("abcdef", values, strict=True))


@pytest.mark.parametrize("format", KEYED, ids=named)
def test_a_string_streams_and_keeps_the_markup_in_it(format):
    inner = write(format, ("function", {"a": "1", "b": "TWO"})).split("TWO")[0]
    nested = [inner.replace("\n", "\n  ")] if "\n" in inner else []
    schema = {"properties": {"a": STRING, "b": STRING}}
    for value in (*nested, *format.markers, *(f"a{m}b" for m in format.markers), format.closer):
        arguments = {"a": value, "b": value}
        assert arguments_in(format, write(format, ("f", arguments)), schema) == arguments
    begun = write(format, ("f", {"a": "Once upon"})).split(" upon")[0]
    assert parse(format, begun, cut_off=True) == [("call", "f"), ("arguments", '{"a": "Once')]


VALUES = st.recursive(
    st.integers() | st.none() | st.sampled_from(["}", '"', "\\", "</tool_call>", END, "]", ")"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
CALLS = st.tuples(st.sampled_from(["f", "function"]), st.fixed_dictionaries({"a": VALUES}))


@quick
@given(st.sampled_from(FORMATS), st.lists(CALLS, min_size=1, max_size=3))
def test_written_calls_are_read_back(format, calls):
    expected = [piece for n, a in calls for piece in (("call", n), ("arguments", a))]
    pieces = parse(format, write(format, *calls), "maybe")
    assert [(k, json.loads(text) if k == "arguments" else text) for k, text in pieces] == expected


def fragments(format):
    own = (*format.markers, write(format, ("f", {})), write(format, ("f", {"a": "b", "c": [1]})))
    shared = ('{"name": "f"', ', "arguments": ', "<think>", "</think>", *"{}\"'\\ \nf<:")
    return st.sampled_from(sorted({*own, *shared}))


@quick
@given(
    st.one_of(st.tuples(st.just(f), st.lists(fragments(f), max_size=20)) for f in FORMATS),
    st.sampled_from(["no", "maybe", "begun"]),
)
def test_how_the_text_is_cut_changes_nothing_and_no_content_is_lost(reply, thinking):
    format, pieces = reply
    text = "".join(pieces)
    whole = parse(format, [text], thinking)
    assert whole == parse(format, pieces, thinking) == parse(format, text, thinking)
    if thinking == "no" and not format.channels and all(kind == "content" for kind, _ in whole):
        assert "".join(piece for _, piece in whole) == text
