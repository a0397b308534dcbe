"""With the real model, each feature gives one answer: disaggregated, colocated or failed over."""

import json
import os
import re
import signal
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.cluster import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


WEATHER = {"name": "weather", "parameters": Place.model_json_schema()}
TOOLS = [{"type": "function", "function": WEATHER}]
FORMAT = {"name": "place", "schema": Place.model_json_schema() | {"additionalProperties": False}}


@pytest.fixture(scope="module")
def clusters():
    with serve(MODEL) as disaggregated, serve(MODEL, prefill=0) as colocated:
        yield disaggregated, colocated
        disaggregated.wait_idle()


@pytest.fixture
def ask(clusters, request):
    """Asks both clusters, checks that they agree and that KV moved, and gives the answer."""

    def ask(path, **fields):
        body = {"seed": 7, "cache_salt": request.node.name} | fields
        responses = [cluster.http.post(path, json=body, timeout=120) for cluster in clusters]
        assert [response.status_code for response in responses] == [200, 200], responses[0].text
        # Ids are random.
        moved, local = (json.loads(re.sub(r"[_-][0-9a-f]{24}", "", r.text)) for r in responses)
        for field in ("choices", "output", "usage"):
            assert moved.get(field) == local.get(field)
        if not fields.get("echo"):  # Loaded KV carries no logits.
            assert moved["kvrelay"]["prompt_tokens"]["computed"] == 1
            assert moved["kvrelay"]["transport"] == "nixl"
        assert local["kvrelay"]["prefill_node"] is None
        return moved

    return ask


def test_several_choices_with_penalties_and_logprobs(ask):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    options = {"n": 3, "min_p": 0.02, "logprobs": True, "top_logprobs": 2, "max_tokens": 8}
    answer = ask(CHAT, messages=QUESTION, temperature=1.5, **penalties, **options)
    assert len({choice["message"]["content"] for choice in answer["choices"]}) > 1
    assert len(answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 2


def test_echo_scores_the_prompt(ask):
    prompt = "The capital of France is Paris"
    [choice] = ask(TEXT, prompt=prompt, echo=True, logprobs=1, max_tokens=0)["choices"]
    scores = choice["logprobs"]["token_logprobs"]
    assert choice["text"] == prompt and scores[0] is None and scores[-1] > -2


def test_logit_bias_stop_token_ids_and_min_tokens(ask):
    options = {"logit_bias": {"500": 100}, "stop_token_ids": [500], "min_tokens": 3}
    [choice] = ask(TEXT, prompt="Once upon a time", return_token_ids=True, **options)["choices"]
    assert (choice["token_ids"].index(500), choice["finish_reason"]) == (3, "stop")


def test_a_stop_string(ask):
    [choice] = ask(TEXT, prompt="1, 2, 3, 4,", temperature=0, stop=" 7")["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" 5, 6,", "stop")


def test_a_json_schema(ask):
    format = {"type": "json_schema", "json_schema": FORMAT}
    [choice] = ask(CHAT, messages=QUESTION, response_format=format)["choices"]
    Place.model_validate_json(choice["message"]["content"])


@pytest.mark.parametrize("form", [{"regex": "[0-9]{2} C"}, {"choice": ["10 C", "20 C"]}])
def test_a_regex_and_a_choice(ask, form):
    [choice] = ask(CHAT, messages=QUESTION, structured_outputs=form)["choices"]
    assert re.fullmatch("[0-9]{2} C", choice["message"]["content"])


def test_a_required_call(ask):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = ask(CHAT, messages=QUESTION, **options)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == ("weather", "tool_calls")
    Place.model_validate_json(call["function"]["arguments"])


def test_a_named_call_as_a_response(ask):
    tool = {"type": "function", "name": "weather"}
    [call] = ask(RESPONSES, input=QUESTION, tools=[tool | WEATHER], tool_choice=tool)["output"]
    Place.model_validate_json(call["arguments"])


def test_forced_calls_with_penalties_and_logprobs_survive_a_failover(clusters):
    disaggregated, colocated = clusters
    words = {"type": "array", "items": {"enum": ["sun", "rain"]}, "minItems": 20, "maxItems": 20}
    parameters = {"properties": {"days": words}, "required": ["days"]}
    tool = {"type": "function", "function": {"name": "forecast", "parameters": parameters}}
    request = {"model": MODEL, "messages": QUESTION, "tools": [tool], "tool_choice": tool}
    request |= {"n": 2, "seed": 7, "frequency_penalty": 0.5, "logprobs": True}
    expected = colocated.client.chat.completions.create(**request).choices

    victim = disaggregated.pid_of("decode-0")
    arguments, scores = ["", ""], [[], []]
    for chunk in disaggregated.client.chat.completions.create(**request, stream=True):
        [choice] = chunk.choices
        arguments[choice.index] += "".join(
            c.function.arguments for c in choice.delta.tool_calls or []
        )
        scores[choice.index] += [entry.logprob for entry in choice.logprobs.content]
        if victim and "," in arguments[0]:
            os.kill(victim, signal.SIGKILL)
            victim = None
    assert chunk.kvrelay["failovers"] == 1
    assert arguments == [choice.message.tool_calls[0].function.arguments for choice in expected]
    assert scores == [[entry.logprob for entry in choice.logprobs.content] for choice in expected]
