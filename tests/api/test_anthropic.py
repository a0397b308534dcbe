"""/v1/messages, called through Anthropic's own client."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from protocol.errors import ApiError, Failure
from tests.support.chat_families import load, write_family
from tests.support.scripted_api import HELLO, MODEL, scripted_api

ROUTE, KEY = "/v1/messages", "only-for-this-test"
EVENT = TypeAdapter(RawMessageStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather", "input_schema": CITY}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
THINKING = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def call(arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A node's API with a key, for a model that can reason and whose template shows that."""
    folder = write_family(tmp_path_factory.mktemp("model"), "qwen3")
    template = (folder / "chat_template.jinja").read_text()
    template = template.replace("{{ m.content or '' }}", "{{ m.reasoning }}{{ m.content or '' }}")
    template += "{% if thinking and mark %}!{% endif %}"  # DeepSeek's name for the switch
    files = load(folder, chat_template=template)
    with (
        scripted_api(files, on_node=True, api_key=KEY, max_body_size=2**20) as api,
        anthropic.Anthropic(base_url=api.url, api_key=KEY) as api.anthropic,
    ):
        api.http.headers["x-api-key"] = KEY
        yield api


@pytest.fixture
def api(node):
    node.backend.reset()
    return node


def request(**fields):
    return {"model": MODEL, "max_tokens": 1000, "messages": HELLO} | fields


def create(api, **fields):
    return api.anthropic.messages.create(**request(**fields))


def both_ways(api, **fields):
    """The message, once it has come out the same streamed and whole, and the stream's events."""
    whole = Message.model_validate_json(create(api, **fields).to_json(), strict=True)
    with api.anthropic.messages.stream(**request(**fields)) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        blocks = [block.to_dict(exclude_none=True) | {"id": ""} for block in message.content]
        ending = (message.stop_reason, message.stop_sequence, message.usage.output_tokens)
        if message is whole:
            expected = blocks, ending
        assert (blocks, ending) == expected
    events = [
        EVENT.validate_json(event.to_json(), strict=True)
        for event in create(api, stream=True, **fields)
    ]
    assert [e.type for e in (events[0], *events[-2:])] == [
        "message_start",
        "message_delta",
        "message_stop",
    ]
    for type in ("content_block_start", "content_block_stop"):
        assert [e.index for e in events if e.type == type] == list(range(len(whole.content)))
    return whole, events


def input_pieces(events):
    deltas = [e.delta for e in events if e.type == "content_block_delta"]
    return [d.partial_json for d in deltas if d.type == "input_json_delta" and d.partial_json]


def test_text_comes_with_its_cached_tokens_its_count_and_the_account(api):
    message, events = both_ways(api, system="Be brief", metadata={"user_id": "a"})
    assert ([b.text for b in message.content], message.stop_reason) == (
        ["Hello there, world!"],
        "end_turn",
    )
    prompt = len(api.backend.job.prompt)
    for usage in (message.usage, events[0].message.usage, events[-2].usage):
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (prompt - 1, 1)
    assert message.kvrelay == events[-2].kvrelay and message.kvrelay["ignored"] == []
    for messages in (api.anthropic.messages, api.anthropic.beta.messages):
        count = messages.count_tokens(model=MODEL, system="Be brief", messages=HELLO)
        assert count.input_tokens == prompt


def test_a_prompt_beyond_the_context_is_counted_and_refused_in_the_words_that_agents_know(api):
    long = [{"role": "user", "content": "a" * 5000}]
    assert api.anthropic.messages.count_tokens(model=MODEL, messages=long).input_tokens > 5000
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 50\d\d tokens > 4095 max"
    ):
        create(api, messages=long)


@pytest.mark.parametrize(
    ("fields", "room", "texts", "reason", "sequence"),
    [
        ({"stop_sequences": ["x", ", w"]}, 99, ["Hello there"], "stop_sequence", ", w"),
        ({"max_tokens": 2}, 99, ["He"], "max_tokens", None),
        ({"max_tokens": 0}, 99, [], "max_tokens", None),
        ({}, 3, ["Hel"], "model_context_window_exceeded", None),
    ],
)
def test_an_answer_says_why_it_stopped(api, fields, room, texts, reason, sequence):
    count = api.anthropic.messages.count_tokens(model=MODEL, messages=HELLO).input_tokens
    api.backend.max_model_len = count + room
    message, _ = both_ways(api, **fields)
    assert [block.text for block in message.content] == texts
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_text_and_calls_go_back_as_the_prompt_that_chat_would_make(api, display):
    api.backend.say(f"<think>Hm é</think>Wait{call()}\n{call('{}')}\n")
    fields = {"tools": [WEATHER], "thinking": THINKING | {"display": display}}
    message, _ = both_ways(api, **fields)
    thought, said, first, second = message.content
    assert thought.thinking == ("Hm é" if display == "summarized" else "") and thought.signature
    assert (said.text, first.input, second.input) == ("Wait", {"city": "Oslo"}, {})
    assert (message.stop_reason, message.usage.output_tokens_details.thinking_tokens) == (
        "tool_use",
        7,
    )

    results = user(
        {"type": "tool_result", "tool_use_id": first.id, "content": [text("Rain"), text("Cold")]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "No city", "is_error": True},
        text("Go on"),
    )
    create(
        api, messages=[*HELLO, {"role": "assistant", "content": message.content}, results], **fields
    )
    calls = [
        {"id": block.id, "function": {"name": "weather", "arguments": json.dumps(block.input)}}
        for block in (first, second)
    ]
    chat = [
        *HELLO,
        {"role": "assistant", "content": "Wait", "reasoning": "Hm é", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first.id, "content": "Rain\nCold"},
        {"role": "tool", "tool_call_id": second.id, "content": "Error: No city"},
        {"role": "user", "content": "Go on"},
    ]
    function = {"name": "weather", "description": "The weather", "parameters": CITY}
    body = {"messages": chat, "tools": [{"function": function}]}
    tokens = api.http.post("/tokenize", json=body).json()["tokens"]
    assert api.backend.job.prompt == tokens and "Hm é" in api.backend.prompt


def test_thinking_is_off_unless_it_is_asked_for(api, tmp_path):
    create(api)
    assert api.backend.prompt.endswith("<think></think>")
    message = create(api, max_tokens=2000, thinking={"type": "enabled", "budget_tokens": 1024})
    assert "<think>" not in api.backend.prompt
    assert message.kvrelay["ignored"][0].startswith("thinking.budget_tokens: ")
    create(api, thinking=THINKING, extra_body={"chat_template_kwargs": {"mark": True}})
    assert api.backend.prompt.endswith("!")
    with scripted_api(load(write_family(tmp_path, "deepseek_r1"))) as always:
        always.backend.say("Hm</think>Yes")
        answer = always.http.post(ROUTE, json=request(thinking={"type": "disabled"})).json()
        assert answer["content"] == [text("Yes")] and "thinking" in answer["kvrelay"]["ignored"][0]


def test_the_model_continues_a_last_message_from_the_assistant(api):
    api.backend.say(" is Oslo")
    message = create(api, messages=[*HELLO, {"role": "assistant", "content": "The city"}])
    assert api.backend.prompt.endswith("[assistant]The city")
    assert message.content[0].text == " is Oslo"


def test_tool_choice_forces_narrows_and_hides(api):
    api.backend.say(f"{call()}\n{call()}")
    tools = [WEATHER, {"name": "now", "input_schema": {"type": "object"}}]

    def calls_under(**choice):
        message = create(api, tools=tools, tool_choice=choice)
        grammar = api.backend.job.sampling.grammar
        return sum(block.type == "tool_use" for block in message.content), grammar and grammar.text

    assert calls_under(type="auto") == (2, None)
    assert calls_under(type="auto", disable_parallel_tool_use=True) == (1, None)
    count, grammar = calls_under(type="any")
    assert count == 2 and "now" in grammar
    count, grammar = calls_under(type="tool", name="weather")
    assert count == 1 and "now" not in grammar
    assert calls_under(type="none") == (0, None) and "weather" not in api.backend.prompt


@pytest.mark.parametrize("flag", ["strict", "eager_input_streaming", None])
def test_a_tools_input_streams_as_it_is_written_if_that_is_safe_or_asked_for(api, flag):
    api.backend.say(call())
    _, events = both_ways(api, tools=[WEATHER | ({flag: True} if flag else {})])
    pieces = input_pieces(events)
    assert json.loads("".join(pieces)) == {"city": "Oslo"} and (len(pieces) > 1) == bool(flag)


@pytest.mark.parametrize(
    ("written", "max_tokens", "input"),
    [
        ('{"city": "a\nb"}', 999, {"city": "a\nb"}),
        ('{"city": Oslo}', 999, {"invalid_json": '{"city": Oslo}'}),
        ('{"city": "\\ud800"}', 999, {"invalid_json": '{"city": "\\ud800"}'}),
        ('{"a": 1, "city": "Oslo"}', 55, {"a": 1}),
    ],
)
def test_a_tools_input_is_an_object_whatever_the_model_wrote(api, written, max_tokens, input):
    api.backend.say(call(written))
    message, _ = both_ways(api, tools=[WEATHER], max_tokens=max_tokens)
    assert message.content[0].input == input
    assert message.stop_reason == ("tool_use" if max_tokens == 999 else "max_tokens")


def test_parse_reads_structured_output_and_the_tool_runner_runs_a_tool(api):
    class City(BaseModel):
        name: str

    api.backend.say('{"name": "Oslo"}')
    assert (
        api.anthropic.messages.parse(**request(), output_format=City).parsed_output.name == "Oslo"
    )
    assert api.backend.job.sampling.grammar.kind == "json_schema"

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather."""
        api.backend.say("Wet")
        return f"Rain in {city}"

    api.backend.say(call())
    last = api.anthropic.beta.messages.tool_runner(**request(), tools=[weather]).until_done()
    assert last.content[0].text == "Wet" and "[tool]Rain in Oslo" in api.backend.prompt


def test_a_coding_agents_next_turn_extends_its_last_prompt(api):
    def turn(stamp, messages):
        cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        body = request(
            messages=messages,
            system=[text(f"x-anthropic-billing-header: cch={stamp};"), text("Be brief", **cached)],
            tools=[WEATHER | cached],
            thinking=THINKING,
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "{}"},
        )
        answer = api.http.post(f"{ROUTE}?beta=true", json=body).json()
        assert answer["kvrelay"]["ignored"] == []
        return api.backend.prompt, {"role": "assistant", "content": answer["content"]}

    history = [*HELLO, {"role": "system", "content": "9 tokens left"}]
    first, answer = turn(1, history)
    second, _ = turn(2, [*history, answer, *HELLO, {"role": "system", "content": [text("8 left")]}])
    assert second.startswith(first) and "Be brief" in first and "billing" not in first


def test_a_deferred_tool_is_shown_once_it_is_found_or_if_nothing_can_find_it(api):
    def is_shown(*more, search=None):
        search = search or {"name": "find", "input_schema": {"type": "object"}}
        tools = [search, WEATHER | {"defer_loading": True}]
        api.http.post(ROUTE, json=request(messages=[*HELLO, *more], tools=tools)).raise_for_status()
        return "The weather" in api.backend.prompt

    found = [{"type": "tool_reference", "tool_name": "weather"}]
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}
    assert not is_shown()
    assert is_shown(user({"type": "tool_result", "tool_use_id": "a", "content": found}))
    assert is_shown({"role": "system", "content": [added]})
    assert is_shown(search={"type": "tool_search_tool_regex_20251119", "name": "find"})


def test_what_only_anthropic_can_do_is_left_out_and_named(api):
    searched = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "", "signature": "foreign"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"type": "error"}},
        text("Found"),
    ]
    source = {"type": "text", "media_type": "text/plain", "data": "Grass is green"}
    document = {"type": "document", "title": "Facts", "source": source}
    messages = [*HELLO, {"role": "assistant", "content": searched}]
    messages.append(user(document | {"citations": {"enabled": True}}))
    body = request(messages=messages, tools=[SEARCH, WEATHER], mcp_servers=[{"name": "a"}])
    ignored = api.http.post(ROUTE, json=body).json()["kvrelay"]["ignored"]
    assert {entry.partition(": ")[0] for entry in ignored} == {
        *(f"messages[1].content[{i}]" for i in range(4)),
        *("messages[2].content[0].citations", "tools[0]", "mcp_servers"),
    }
    assert "[assistant]Found</s>[user]Facts\nGrass is green" in api.backend.prompt
    assert "web_search" not in api.backend.prompt and "weather" in api.backend.prompt


USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
SET = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [user(text("a"), IMAGE)]}, "messages[0].content[1] is an image"),
        (
            {"messages": [user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})]},
            "messages[0].content[0].content[0] is an image",
        ),
        ({"messages": [user(IMAGE | {"type": "document"})]}, "messages[0].content[0] is a doc"),
        ({"messages": [user({"type": "song"})]}, "messages[0].content[0].type"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text"),
        ({"messages": [user(USE)]}, "outside an assistant's message"),
        ({"messages": [*HELLO, {"role": "assistant", "content": [USE]}]}, "no tool_result"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tools": [WEATHER | {"name": "a b"}]}, "tools[0]"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "b"}}, "'b'"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "forces 'web_search'"),
        (
            {"tools": [SEARCH, WEATHER], "tool_choice": {"type": "tool", "name": "web_search"}},
            "forces 'web_search'",
        ),
        (
            {"tools": [WEATHER | {"input_schema": SET, "strict": True}]},
            "$.properties.a.uniqueItems",
        ),
        ({"output_config": {"format": {"type": "json_schema", "schema": SET}}}, "a.uniqueItems"),
    ],
)
def test_a_wrong_field_is_named(api, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as refused:
        create(api, **fields)
    body = ErrorResponse.model_validate(refused.value.body, strict=True)
    assert body.error.type == "invalid_request_error" and cause in body.error.message
    assert body.request_id == refused.value.request_id and not api.backend.streams


@pytest.mark.parametrize(
    ("how", "status", "type"),
    [
        ({"headers": {"x-api-key": "wrong"}}, 401, "authentication_error"),
        (
            {"url": f"{ROUTE}/count_tokens", "headers": {"x-api-key": ""}},
            401,
            "authentication_error",
        ),
        ({"json": request(model="claude")}, 404, "not_found_error"),
        ({"url": f"{ROUTE}/batches"}, 404, "not_found_error"),
        ({"method": "GET"}, 405, "invalid_request_error"),
        ({"content": b"{"}, 400, "invalid_request_error"),
        ({"content": b" " * (2**20 + 1)}, 413, "request_too_large"),
        ({"refusal": ApiError(Failure(429, "Full", "queue_full"))}, 529, "overloaded_error"),
        ({"refusal": ApiError(Failure(503, "No node", "no_node"))}, 503, "overloaded_error"),
        ({"refusal": KeyError()}, 500, "api_error"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_failure_has_anthropics_shape(api, how, status, type):
    how = {"method": "POST", "url": ROUTE, "json": request(stream=True)} | how
    api.backend.refusal = how.pop("refusal", None)
    response = api.http.request(**how)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", type)
    assert body["request_id"] == response.headers["request-id"]
    assert ("retry-after" in response.headers) == (status == 529)


def test_a_foreign_page_is_refused_in_anthropics_shape_too(shared_api):
    response = shared_api.http.post(ROUTE, json=request(), headers={"Origin": "http://a.example"})
    assert (response.status_code, response.json()["error"]["type"]) == (403, "permission_error")


def test_either_header_may_hold_the_key_on_any_route(api):
    headers = {"x-api-key": "other", "Authorization": f"Bearer {KEY}"}
    assert api.http.post(ROUTE, json=request(), headers=headers).status_code == 200
    assert [model.id for model in api.anthropic.models.list()] == [MODEL]


def test_a_late_error_is_raised_by_the_client(api):
    api.backend.say("Hello", then=ApiError(Failure(503, "No node is left")))
    events = []
    with pytest.raises(anthropic.APIStatusError, match="No node is left") as failed:
        events.extend(create(api, stream=True))
    assert events[-1].type == "content_block_delta"
    assert failed.value.body["error"]["type"] == "overloaded_error"


def test_a_node_gives_a_router_its_hand_off(api):
    body = request(kv_transfer_params={"do_remote_decode": True})
    assert api.http.post(ROUTE, json=body).json()["kv_transfer_params"]["do_remote_prefill"]
