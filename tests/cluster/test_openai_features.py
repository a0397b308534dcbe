"""With the real model, each feature gives one answer: disaggregated, colocated or failed over."""

import json
import os
import re
import signal
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from benchmarks.servers import free_port
from tests.support.cluster import serve, service
from tests.support.gate import gate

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
def rig():
    """One prefill and one decode node, under a proxy behind a gate and under one set to `auto`."""
    ports = free_port(), free_port()
    with ExitStack() as stack:
        between = stack.enter_context(gate(ports[0], "only-for-this-test"))

        def start(command, **options):
            options |= {"cluster_secret": "only-for-this-test", "wait": False}
            return stack.enter_context(service(command, MODEL, **options))

        proxies = f"{between.url},http://127.0.0.1:{ports[1]}"
        start("prefill", node_id="prefill-0", proxy=proxies)
        start("decode", node_id="decode-0", proxy=proxies)
        nodes = {"expect_nodes": "prefill-0,decode-0"}
        front = start("proxy", port=ports[0], max_retries=999, max_failovers=999, **nodes)
        # On any machine, every prompt meets this first-token target, and no step this gap target.
        targets = {"disaggregate": None, "ttft_target": 600_000, "itl_target": 1}
        auto = start("proxy", port=ports[1], **targets, **nodes)
        colocated = stack.enter_context(serve(MODEL, prefill=0, **targets))
        front.wait_healthy(), auto.wait_healthy()
        yield SimpleNamespace(front=front, gate=between, auto=auto, colocated=colocated)
        front.wait_idle()


@pytest.fixture
def ask(rig, request):
    """Asks in all three ways, checks that they agree and that KV moved, and gives the answer."""

    def ask(path, **fields):
        def post(server, salt):
            body = {"seed": 7, "cache_salt": request.node.name + salt} | fields
            response = server.http.post(path, json=body, timeout=120)
            assert response.status_code == 200, response.text
            return json.loads(re.sub(r"[_-][0-9a-f]{24}", "", response.text))  # Ids are random.

        moved, local = post(rig.front, ""), post(rig.colocated, "")
        with rig.gate.shut(after=2, fail=True):
            resumed = post(rig.front, "cold again")
        for field in ("choices", "output", "usage"):
            assert moved.get(field) == local.get(field) == resumed.get(field)
        usage = moved["usage"]
        written = usage.get("completion_tokens", usage.get("output_tokens"))
        assert resumed["kvrelay"]["failovers"] >= (written - 1) // 2
        sources = resumed["kvrelay"]["prompt_tokens"]
        assert sum(sources.values()) == usage["total_tokens"] - written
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


def test_echo_and_prompt_logprobs_before_an_answer(ask):
    options = {"echo": True, "logprobs": 2, "prompt_logprobs": 1, "n": 2, "max_tokens": 4}
    for choice in ask(TEXT, prompt="One, two,", ignore_eos=True, **options)["choices"]:
        assert len(choice["logprobs"]["tokens"]) == len(choice["prompt_logprobs"]) + 4 == 8
        assert max(entry["rank"] for entry in choice["prompt_logprobs"][1].values()) > 2


def test_characters_that_take_several_tokens(ask):
    [choice] = ask(TEXT, prompt="Animals:", guided_regex="🦩🦦")["choices"]
    assert choice["text"] == "🦩🦦"


def test_logit_bias_stop_token_ids_and_min_tokens(ask):
    options = {"logit_bias": {"500": 100}, "stop_token_ids": [500], "min_tokens": 3}
    [choice] = ask(TEXT, prompt="Once upon a time", return_token_ids=True, **options)["choices"]
    assert (choice["token_ids"].index(500), choice["finish_reason"]) == (3, "stop")


def test_allowed_token_ids_and_bad_words(ask):
    counting = {"prompt": "1, 2, 3, 1, 2, 3, 1, 2, 3, 1,", "temperature": 0, "max_tokens": 12}
    [choice] = ask(TEXT, bad_words=["2, 3"], **counting)["choices"]
    assert choice["text"].startswith(" 2,") and "2, 3" not in choice["text"]
    [choice] = ask(TEXT, allowed_token_ids=[500, 501], return_token_ids=True, **counting)["choices"]
    assert set(choice["token_ids"]) <= {500, 501}


def test_a_stop_string_of_several_tokens(ask):
    [choice] = ask(TEXT, prompt="1, 2, 3, 4,", temperature=0, stop=", 7")["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" 5, 6", "stop")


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


def test_a_named_call_through_anthropics_route_and_the_next_turn_from_the_cache(rig):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    fields = {"model": MODEL, "max_tokens": 64, "tools": tools, "extra_body": {"seed": 7}}
    fields["tool_choice"] = {"type": "tool", "name": "weather"}
    with anthropic.Anthropic(base_url=rig.front.url, api_key="none") as client:
        with client.messages.stream(messages=QUESTION, **fields) as stream:
            first = stream.get_final_message()
        [call] = first.content
        Place.model_validate(call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        second = client.messages.create(messages=QUESTION + turns, **fields | {"max_tokens": 1})
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens > prompt - 16


def test_auto_hands_off_a_new_prompt_but_not_a_cached_one_and_changes_no_token(rig):
    def answer(server):
        body = {"prompt": list(range(1000, 1129)), "max_tokens": 12, "temperature": 0}
        return server.http.post(TEXT, json=body).raise_for_status().json()

    new, cached = answer(rig.auto), answer(rig.auto)
    assert new["kvrelay"]["prompt_tokens"]["pushed"] == 128
    assert cached["kvrelay"]["prompt_tokens"]["local"] == 128
    assert cached["kvrelay"]["prefill_node"] is None
    assert new["choices"] == cached["choices"] == answer(rig.colocated)["choices"]


def test_a_stream_leaves_a_crowded_node_with_its_kv_and_the_same_tokens(rig):
    def moves():
        return rig.auto.metrics()("kvrelay_moves_total", outcome="moved")

    def loaded():
        return rig.auto.metrics("prefill-0")("kvrelay_loaded_tokens_total", source="peer")

    body = {"prompt": list(range(3000, 3064)), "max_tokens": 4000, "ignore_eos": True, "seed": 5}
    body |= {"return_token_ids": True, "stream": True}
    before, tokens = loaded(), []
    with rig.auto.http.stream("POST", TEXT, json=body) as stream:
        events = (json.loads(line[6:]) for line in stream.iter_lines() if line[:1] == "d")
        ids = (token for event in events for token in event["choices"][0]["token_ids"])
        tokens.append(next(ids))
        # The other proxy has no targets, so it fills the decode node without asking.
        with ExitStack() as crowd:
            for _ in range(7):
                many = body | {"prompt": [7], "n": 8}
                crowd.enter_context(rig.front.http.stream("POST", TEXT, json=many))
            while not moves():
                tokens += [next(ids) for _ in range(4)]
                assert len(tokens) < 400
        tokens += [next(ids) for _ in range(12)]
        # The prefill node has three whole blocks from the hand-off, and must fetch the fourth.
        assert loaded() - before >= 16
    body |= {"max_tokens": len(tokens), "stream": False}
    assert rig.colocated.http.post(TEXT, json=body).json()["choices"][0]["token_ids"] == tokens


def test_auto_keeps_a_stream_running_through_a_prompt_on_its_node(rig):
    def steps():
        return rig.colocated.metrics("decode-0")("kvrelay_step_seconds_count")

    # Without targets, this prompt takes 3 steps.
    scored = {"prompt": list(range(2000, 2384)), "max_tokens": 1, "prompt_logprobs": 0}
    scored["temperature"] = 0
    endless = {"prompt": [6], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with rig.colocated.http.stream("POST", TEXT, json=endless) as stream:
        lines = stream.iter_lines()
        next(lines)
        before = steps()
        paced = rig.colocated.http.post(TEXT, json=scored).raise_for_status().json()
        assert steps() - before >= 7
    assert paced["choices"] == rig.front.http.post(TEXT, json=scored).json()["choices"]


def test_streamed_calls_with_penalties_and_logprobs_survive_a_killed_node(rig):
    """The node stays away, so this comes last."""
    disaggregated, colocated = rig.front, rig.colocated
    words = {"type": "array", "items": {"enum": ["sun", "rain"]}, "minItems": 8, "maxItems": 8}
    parameters = {"properties": {"days": words}, "required": ["days"]}
    tool = {"type": "function", "function": {"name": "forecast", "parameters": parameters}}
    request = {"model": MODEL, "messages": QUESTION, "tools": [tool], "tool_choice": tool}
    request |= {"n": 2, "seed": 7, "frequency_penalty": 0.5, "logprobs": True}
    expected = colocated.client.chat.completions.create(**request).choices

    victim = disaggregated.pid_of("decode-0")
    arguments, scores = ["", ""], [[], []]
    with ExitStack() as held:
        held.enter_context(rig.gate.shut(after=50, fail=False))
        for chunk in disaggregated.client.chat.completions.create(**request, stream=True):
            [choice] = chunk.choices
            calls = choice.delta.tool_calls or []
            arguments[choice.index] += "".join(call.function.arguments for call in calls)
            scores[choice.index] += [entry.logprob for entry in choice.logprobs.content]
            if victim and sum(map(len, scores)) == 50:
                held.close()
                os.kill(victim, signal.SIGKILL)
                victim = None
    assert chunk.kvrelay["failovers"] == 1
    assert arguments == [choice.message.tool_calls[0].function.arguments for choice in expected]
    assert scores == [[entry.logprob for entry in choice.logprobs.content] for choice in expected]
