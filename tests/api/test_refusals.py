"""Bad input gets a clear error, and never reaches the back end."""

import gc
import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from api import limits
from api.endpoints.chat import ChatRequest
from protocol.errors import ApiError
from tests.support.scripted_api import HELLO, wait_until

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
MESSAGES = "/v1/messages"
GOOD[MESSAGES] = GOOD[CHAT]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def tool(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (TEXT, {"prompt": ""}, "prompt", "empty"),
        (TEXT, {"prompt": [[1], []]}, "prompt", "empty"),
        (TEXT, {"prompt": [1, "a"]}, "prompt", "only"),
        (TEXT, {"prompt": [49152]}, "prompt", "49151"),
        (TEXT, {"prompt": [-1]}, "prompt", "out of vocabulary"),
        (TEXT, {"prompt": [5] * 8192}, "prompt", "8192 tokens"),
        (TEXT, {"prompt": "word " * 3_000_000}, "prompt", "more than"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt", "1024"),
        (TEXT, {"prompt": [[5] * 8000] * 132}, "prompt", "together"),
        (TEXT, {"prompt": [5] * 400, "n": 128, "echo": True, "logprobs": 20}, "logprobs", "fewer"),
        (TEXT, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (TEXT, {"min_tokens": 17}, "min_tokens", "above max_tokens"),
        (TEXT, {"suffix": "x"}, "suffix", "not supported"),
        (TEXT, {"best_of": 2}, "best_of", "not supported"),
        (TEXT, {"logit_bias": {"49152": 1}}, "logit_bias", "out of vocabulary"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias", "token ids, not 'a'"),
        (TEXT, {"stop_token_ids": [10**30]}, "stop_token_ids", "out of vocabulary"),
        (TEXT, {"stop": ["a"] * 65}, "stop", "64"),
        (TEXT, {"guided_regex": "("}, "guided_regex", "cannot be enforced"),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "only one"),
        (CHAT, {"messages": []}, "messages", ">= 1"),
        (CHAT, {"messages": HELLO * 10_001}, "messages", "10000"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role", "required"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", "no content"),
        (CHAT, {"messages": [HELLO[0] | {"content": "a" * 2**21}]}, "messages", "characters"),
        (CHAT, {"tools": tool(description="a" * 2**21)}, "tools", "characters"),
        (CHAT, {"chat_template_kwargs": {"a": "a" * 2**21}}, "messages", "characters"),
        (CHAT, {"messages": IMAGE}, "messages[0].content", "image_url"),
        (CHAT, {"temperature": -1}, "temperature", ">= 0"),
        (CHAT, {"n": 129}, "n", "128"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]", "audio"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot"),
        (CHAT, schema({"type": "nope"}), "response_format", "nope"),
        (CHAT, schema({"title": "a" * 2**19}), "response_format", "longer than"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom", "custom"),
        (CHAT, {"tools": tool(name='a"b')}, "tools[0].function.name", "regex"),
        (CHAT, {"tools": tool(strict=True, parameters={"type": "nope"})}, "tools", "nope"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"tools": tool(), "tool_choice": tool(name="g")[0]}, "tool_choice", "'g'"),
        (RESPONSES, {"previous_response_id": "r"}, "previous_response_id", "is stored"),
        (RESPONSES, {"input": None}, "input", "required"),
        (RESPONSES, {"input": []}, "input", "empty"),
        (RESPONSES, {"background": True, "store": False}, "store", "must be stored"),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0].type", "compaction"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].id", "item_reference"),
    ],
)
def test_a_wrong_field_is_named(api, path, fields, param, cause):
    response = api.http.post(path, json=GOOD[path] | {"stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param and cause in error["message"]
    assert not api.backend.streams


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "a"', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800 a"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        (b"[]", 400, "object"),
        (b'{"prompt": "a", "model": "other"}', 404, "'other' does not exist"),
        (b'{"x": ' + b"[" * 100_000, 400, "nested"),
        (b'{"x": [' + b"[]," * 200_000, 413, "arrays and objects"),
        (b'{"x": [' + b"1," * 2_000_000, 413, "values"),
        (b'{"x": [' + b'"ab",' * 500_000, 413, "strings"),
        (b" " * (2**24 + 1), 413, "max-body-size"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_body_is_refused(api, body, status, cause):
    for content in (body, iter([body])):  # With a length, and chunked.
        response = api.http.post(TEXT, content=content)
        assert response.status_code == status and cause in response.json()["error"]["message"]


def test_a_refused_request_is_freed_without_a_collection(api):
    def live():
        return sum(type(each) is ChatRequest for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = live()
        assert api.http.post(CHAT, json=GOOD[CHAT] | schema({"type": "nope"})).status_code == 400
        wait_until(lambda: live() <= before)
    finally:
        gc.enable()


def test_unknown_routes_and_methods_have_openais_shape(api):
    assert "/v1/nothing" in api.http.get("/v1/nothing").json()["error"]["message"]
    response = api.http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


@settings(derandomize=True, deadline=None, database=None)
@given(st.text('\\"[]{', max_size=12), st.integers(0, 24))
def test_brackets_in_strings_are_not_nesting_wherever_the_body_is_sliced(text, shift):
    def body(depth):
        strings = json.dumps("a" * (2**16 - shift) + text + "[" * 99)
        return f"[{strings},{'[' * depth}{']' * depth}]".encode()

    limits.check_json_shape(body(limits.MAX_DEPTH - 1))
    with pytest.raises(ApiError, match="nested"):
        limits.check_json_shape(body(limits.MAX_DEPTH))


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, MESSAGES, "/tokenize", "/detokenize"])
def test_schemathesis_finds_no_500_and_no_answer_outside_the_schema(api, path):
    document = api.http.get("/openapi.json").json()
    # Left in, these would have nearly every request refused before it got far.
    for model in document["components"]["schemas"].values():
        if model["title"].endswith("Request"):
            model["additionalProperties"] = False
            model["properties"] = {
                name: field
                for name, field in model["properties"].items()
                if name != "model" and "refused" not in field.get("description", "").lower()
            }
    operation = schemathesis.openapi.from_dict(document)[path]["POST"]
    statuses = set()

    @settings(
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=20,
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy())
    def fuzz(case):
        checks = [not_a_server_error, response_schema_conformance]
        statuses.add(case.call_and_validate(base_url=api.url, checks=checks).status_code)
        if path in GOOD:  # Each field alone, too, so that no other can get it refused.
            for name, value in case.body.items():
                response = api.http.post(path, json=GOOD[path] | {name: value})
                assert response.status_code in (200, 400, 404), response.text
                statuses.add(response.status_code)

    api.backend.script = [*api.backend.script, *[2] * 8192]  # Enough for ignore_eos.
    api.backend.batch_size, api.backend.max_model_len = 64, 200
    fuzz()
    assert 200 in statuses
