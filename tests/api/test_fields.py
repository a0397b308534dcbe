"""Each request field of OpenAI and vLLM is honoured or refused, or cannot change the answer."""

import typing
from dataclasses import replace
from importlib.metadata import version

import msgspec
import pytest
from openai.types import chat, completion_create_params, responses, shared_params
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from api.endpoints.chat import ChatRequest
from api.endpoints.completions import CompletionRequest
from api.endpoints.response_input import InputItem
from api.endpoints.response_tools import FlatTool
from api.endpoints.responses import Reasoning, ResponseRequest, TextOptions
from api.endpoints.tokens import TokenizeRequest
from api.requests.messages import Message
from api.tools.offer import Function
from tests.support.chat_families import load, write_family
from tests.support.scripted_api import HELLO, MODEL, scripted_api, smollm_files

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    "/tokenize": {"messages": HELLO},
}
TOOL = {"type": "function", "name": "now"}
CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}


def names(text):
    return set(text.split())


# Bookkeeping, hints about speed, and settings of features that are themselves refused.
IGNORED = names(
    """user metadata store service_tier prediction prompt_cache_key prompt_cache_retention
    safety_identifier access_programs background_options storage_routing image max_tool_calls
    length_penalty spaces_between_special_tokens priority request_id session_id stream_interval
    media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs ec_transfer_params
    return_token_offsets routed_experts_prompt_start"""
)
# What vLLM 0.36 adds to OpenAI's fields.
VLLM = names(
    """top_k min_p repetition_penalty watermarking stop_token_ids include_stop_str_in_output
    ignore_eos min_tokens skip_special_tokens spaces_between_special_tokens structured_outputs
    thinking_token_budget priority request_id session_id mm_payload return_mm_kwargs cache_salt
    kv_transfer_params ec_transfer_params vllm_xargs"""
)
VLLM_CHOICES = VLLM | names(
    """use_beam_search length_penalty truncate_prompt_tokens truncation_side prompt_logprobs
    logprob_token_ids allowed_token_ids bad_words add_special_tokens return_tokens_as_token_ids
    return_token_ids return_weight_versions routed_experts_prompt_start return_token_offsets
    repetition_detection stream_interval"""
)
VLLM_TEMPLATE = names("chat_template_kwargs media_io_kwargs mm_processor_kwargs")
VLLM_CHAT = VLLM_TEMPLATE | names(
    "add_generation_prompt continue_final_message chat_template documents"
)


def of(*kinds):
    return {name for kind in kinds for name in kind.__required_keys__ | kind.__optional_keys__}


@pytest.mark.parametrize(
    ("ours", "theirs", "ignored"),
    [
        (
            ChatRequest,
            of(chat.completion_create_params.CompletionCreateParamsStreaming)
            | VLLM_CHOICES
            | VLLM_CHAT
            | names("include_reasoning echo return_prompt_text"),
            IGNORED,
        ),
        (
            CompletionRequest,
            of(completion_create_params.CompletionCreateParamsStreaming)
            | VLLM_CHOICES
            | names("prompt_embeds response_format"),
            IGNORED,
        ),
        (
            ResponseRequest,
            of(responses.response_create_params.ResponseCreateParamsStreaming)
            | VLLM
            | VLLM_TEMPLATE
            | names("include_reasoning enable_response_messages previous_input_messages")
            | names("logit_bias presence_penalty frequency_penalty seed stop"),
            IGNORED,
        ),
        (
            TokenizeRequest,
            VLLM_CHAT | names("add_special_tokens return_token_strs reasoning_effort tools"),
            IGNORED,
        ),
        (
            Message,
            of(*typing.get_args(chat.ChatCompletionMessageParam)) | names("reasoning tools task"),
            set(),
        ),
        (Function, of(shared_params.FunctionDefinition) | {"defer_loading"}, set()),
        (FlatTool, of(responses.FunctionToolParam, responses.CustomToolParam), set()),
        (TextOptions, of(responses.ResponseTextConfigParam), set()),
        # The whole reasoning is returned, so there is nothing to sum up.
        (Reasoning, of(shared_params.Reasoning), names("summary generate_summary")),
        (
            InputItem,
            of(
                responses.EasyInputMessageParam,
                responses.ResponseFunctionToolCallParam,
                responses.ResponseReasoningItemParam,
                responses.response_input_param.FunctionCallOutput,
            ),
            names("id status phase caller async"),  # Labels on what has already happened.
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_no_field_is_dropped_as_unknown(ours, theirs, ignored):
    assert theirs - ignored - {f.encode_name for f in msgspec.structs.fields(ours)} == set()


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with scripted_api(load(write_family(tmp_path_factory.mktemp("qwen3"), "qwen3"))) as api:
        yield api


def earlier_turn(**reasoning):
    thought = {"type": "reasoning", "summary": []} | reasoning
    return [*HELLO, thought, {"role": "assistant", "content": "Hi"}, *HELLO]


THOUGHT = [{"type": "reasoning_text", "text": "Pondered"}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *((path, {"thinking_token_budget": 0}, None) for path in (CHAT, TEXT, RESPONSES)),
        (RESPONSES, {"logprob_token_ids": [1]}, None),
        (CHAT, {"repetition_detection": {"max_pattern_size": 4, "min_count": 2}}, None),
        (CHAT, {"vllm_xargs": {"a": 1}}, None),
        (CHAT, {"watermarking": True}, None),
        (CHAT, {"return_weight_versions": True}, None),
        (CHAT, {"structural_tag": "{}"}, None),
        (CHAT, {"guided_whitespace_pattern": " *"}, None),
        (CHAT, {"documents": [{"text": "a"}]}, None),
        (CHAT, {"messages": [HELLO[0] | {"tools": [TOOL]}]}, "messages[0].tools"),
        (CHAT, {"messages": [HELLO[0] | {"task": "title"}]}, "messages[0].task"),
        (CHAT, {"messages": [HELLO[0] | {"tool_calls": [CALL]}]}, "messages[0].tool_calls"),
        (CHAT, {"tools": [{"function": TOOL, "defer_loading": True}]}, "tools[0].defer_loading"),
        (
            CHAT,
            {"tools": [{"function": TOOL | {"defer_loading": True}}]},
            "tools[0].function.defer_loading",
        ),
        (RESPONSES, {"prompt_logprobs": 0}, None),
        (RESPONSES, {"enable_response_messages": True}, None),
        (RESPONSES, {"previous_input_messages": HELLO}, None),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        (RESPONSES, {"reasoning": {"experimental": {"persistent": {}}}}, "reasoning.experimental"),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": 1}]}, "input[0].output"),
        ("/tokenize", {"chat_template": "{{ 1 }}"}, None),
        ("/tokenize", {"documents": [{"text": "a"}]}, None),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(thinker, path, fields, param):
    response = thinker.http.post(path, json=GOOD[path] | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == (param or next(iter(fields)))


def test_a_conversation_from_elsewhere_goes_on_without_what_cannot_be_read(thinker):
    others = [
        {"type": "reasoning", "encrypted_content": "x"},
        {"type": "mcp_list_tools", "tools": [{"name": "now", "input_schema": {}}]},
        {"type": "shell_call_output", "output": [{"stdout": ""}]},
    ]
    body = {"input": others + earlier_turn(content=THOUGHT), "reasoning": {"context": "all_turns"}}
    ignored = thinker.http.post(RESPONSES, json=body).json()["kvrelay"]["ignored"]
    params = ["input[0].encrypted_content", "input[1]", "input[2]", "reasoning.context"]
    assert [entry.partition(":")[0] for entry in ignored] == params
    assert thinker.backend.prompt.startswith("[user]")


def test_values_that_change_nothing_are_taken(thinker):
    thinker.chat(seed=1, tools=[{"function": {"name": "now"}}])
    plain = thinker.backend.job
    neutral = {
        "thinking_token_budget": -1,
        "include_reasoning": True,
        "watermarking": False,
        "logprob_token_ids": [],
        "vllm_xargs": {},
        "repetition_detection": {"max_pattern_size": 0},
        "prompt_cache_options": {"mode": "implicit", "prewarm": False},
        "length_penalty": 2.0,
        "priority": 3,
    }
    tools = [{"function": {"name": "now", "defer_loading": False}}]
    thinker.chat(seed=1, tools=tools, extra_body=neutral)
    job = thinker.backend.job
    assert (job.prompt, job.sampling) == (plain.prompt, plain.sampling)
    off = thinker.chat(reasoning_effort="none", extra_body={"thinking_token_budget": 5})
    assert off.choices[0].finish_reason == "stop"


def test_reasoning_can_be_left_out_of_text_ids_and_logprobs(thinker):
    thinker.backend.say("<think>Secret</think>Yes")
    fields = {"include_reasoning": False, "return_token_ids": True}
    answer = thinker.chat(logprobs=True, extra_body=fields)
    [choice] = answer.choices
    assert (choice.message.content, choice.message.model_extra) == ("Yes", {})
    assert choice.token_ids == thinker.backend.encode("Yes</s>")
    assert "".join(entry.token for entry in choice.logprobs.content) == "Yes</s>"
    assert answer.usage.completion_tokens_details.reasoning_tokens == 8

    chunks = [chunk.choices[0] for chunk in thinker.chat(stream=True, extra_body=fields)]
    assert [chunk.delta.role for chunk in chunks] == ["assistant", None, None, None, None]
    assert "".join(chunk.delta.content for chunk in chunks) == "Yes"
    assert [token for chunk in chunks for token in chunk.token_ids] == choice.token_ids

    response = thinker.client.responses.create(
        model=MODEL, input="Hi", extra_body={"include_reasoning": False}
    )
    assert ([item.type for item in response.output], response.output_text) == (["message"], "Yes")


@pytest.mark.parametrize(("side", "kept"), [(None, [3, 4]), ("left", [3, 4]), ("right", [1, 2])])
def test_truncation_cuts_the_side_that_is_named(api, side, kept):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side}
    api.complete(prompt=[1, 2, 3, 4], extra_body=fields)
    assert api.backend.job.prompt == kept


def test_the_prompt_text_can_be_returned(api):
    fields = {"return_prompt_text": True}
    assert api.chat(extra_body=fields).prompt_text == api.backend.prompt
    first, *rest = api.chat(stream=True, extra_body=fields)
    assert first.prompt_text == api.backend.prompt
    assert not any("prompt_text" in chunk.model_extra for chunk in rest)


def test_tokenize_applies_the_reasoning_effort(thinker):
    thinker.chat(reasoning_effort="none")
    body = {"messages": HELLO, "reasoning_effort": "none"}
    assert thinker.http.post("/tokenize", json=body).json()["tokens"] == thinker.backend.job.prompt


def test_earlier_reasoning_reaches_a_template_that_shows_it_unless_the_context_says_no(tmp_path):
    folder = write_family(tmp_path)
    source = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }}</s>{% endfor %}"
    (folder / "chat_template.jinja").write_text(source)
    summary = [{"type": "summary_text", "text": "Pondered"}]
    with scripted_api(load(folder)) as api:
        for history in (earlier_turn(content=THOUGHT), earlier_turn(summary=summary)):
            for context in ("auto", "current_turn"):
                api.http.post(RESPONSES, json={"input": history, "reasoning": {"context": context}})
                assert ("Pondered" in api.backend.prompt) == (context == "auto")


def test_bad_words_are_tokenized_with_and_without_a_space(api):
    api.chat(extra_body={"bad_words": ["Hello", " Hello", "zebra crossing", "\n"]})
    texts = ["Hello", " Hello", "zebra crossing", " zebra crossing", "\n", " \n"]
    assert api.backend.job.sampling.bad_words == list(map(api.backend.encode, texts))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": [5, 10**6]}, "Token id 1000000 in allowed_token_ids"),
        ({"logprob_token_ids": [5]}, "needs logprobs"),
        ({"bad_words": ["a", ""]}, "bad_words[1]"),
        ({"bad_words": [f"{n:09}" for n in range(1000)]}, "more than 8192 tokens"),
    ],
)
def test_a_restriction_that_cannot_hold_is_refused(api, fields, cause):
    response = api.http.post(TEXT, json=GOOD[TEXT] | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_logprobs_can_name_tokens_by_their_ids(api):
    api.backend.say("Hello")
    [hello], by_id = api.backend.encode("Hello"), {"return_tokens_as_token_ids": True}
    entry = api.chat(logprobs=True, top_logprobs=2, extra_body=by_id).choices[0].logprobs.content[0]
    names = [f"token_id:{hello}", f"token_id:{hello + 1}"]
    assert (entry.token, bytes(entry.bytes)) == (names[0], b"Hello")
    assert [other.token for other in entry.top_logprobs] == names
    [choice] = api.complete(prompt=[60], echo=True, logprobs=2, extra_body=by_id).choices
    assert choice.logprobs.tokens[:2] == ["token_id:60", names[0]]
    assert list(choice.logprobs.top_logprobs[1]) == names and choice.text.endswith("Hello")


def test_the_server_can_make_ids_the_default_names():
    with scripted_api(return_tokens_as_token_ids=True) as api:
        asked = {"prompt": [1], "echo": True, "logprobs": 0, "max_tokens": 0}
        assert api.complete(**asked).choices[0].logprobs.tokens == ["token_id:1"]
        [choice] = api.complete(**asked, extra_body={"return_tokens_as_token_ids": False}).choices
        assert choice.logprobs.tokens == [choice.text] == ["<|im_start|>"]


def test_a_whole_body_has_vllms_fields_even_when_they_are_null(api):
    [text], chat = api.complete().choices, api.chat()
    assert text.prompt_logprobs is text.prompt_token_ids is text.token_ids is None
    assert chat.prompt_logprobs is chat.prompt_token_ids is chat.choices[0].token_ids is None


def test_stop_reason_is_the_requests_own_string_or_token(api):
    [comma] = api.backend.encode(",")
    for fields, why in (({}, None), ({"stop": "wor"}, "wor"), ({"stop_token_ids": [comma]}, comma)):
        assert api.complete(extra_body=fields).choices[0].stop_reason == why
        assert list(api.chat(stream=True, extra_body=fields))[-1].choices[0].stop_reason == why


def test_a_chat_echoes_the_message_that_it_continues(api):
    api.backend.say(" there")
    fields = {"echo": True, "continue_final_message": True}
    begun = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert api.chat(messages=begun, extra_body=fields).choices[0].message.content == "Hi there"
    assert api.chat(extra_body={"echo": True}).choices[0].message.content == " there"


def test_an_added_start_token_survives_truncation_and_is_not_echoed():
    files = smollm_files()
    tokenizer = Tokenizer.from_str(files.tokenizer.to_str())
    tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    with scripted_api(replace(files, tokenizer=tokenizer)) as api:
        for side, kept in (
            (None, [" b", " c"]),
            ("right", ["a", " b"]),
            ("left", ["a", " b", " c"]),
        ):
            fields = {"truncate_prompt_tokens": 3, "truncation_side": side}
            asked = {"prompt": "a b c", "echo": True, "logprobs": 0, "max_tokens": 0}
            [choice] = api.complete(**asked, extra_body=fields).choices
            assert (choice.text, choice.logprobs.tokens) == ("".join(kept), kept)
            assert (api.backend.job.prompt[0] == 0) == (side != "left")


def test_the_version_is_the_packages(api):
    assert api.http.get("/version").json() == {"version": version("kvrelay")}
