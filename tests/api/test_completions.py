"""Chat and text completions, through OpenAI's client, held strictly to its types."""

import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.support.chat_families import load, write_family
from tests.support.scripted_api import HELLO, MODEL, scripted_api

TEXT = "Hello there, world!"


def strictly(type, response):
    return type.model_validate_json(response.to_json(), strict=True)


def test_a_chat_answer_has_its_usage_and_its_account(api):
    answer = strictly(ChatCompletion, api.chat())
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason) == (TEXT, "stop")
    assert answer.usage.completion_tokens == len(api.backend.script)
    assert answer.usage.prompt_tokens_details.cached_tokens == 1
    assert sum(answer.kvrelay["prompt_tokens"].values()) == answer.usage.prompt_tokens
    assert api.backend.streams[0].closed


@pytest.mark.parametrize("with_usage", [False, True])
def test_the_last_chunk_has_the_account(api, with_usage):
    stream = api.chat(stream=True, n=2, stream_options={"include_usage": with_usage})
    *chunks, last = (strictly(ChatCompletionChunk, chunk) for chunk in stream)
    for index in range(2):
        own = [c for chunk in (*chunks, last) for c in chunk.choices if c.index == index]
        assert "".join(choice.delta.content for choice in own) == TEXT
        assert [c.delta.role for c in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + ["stop"]
    assert last.kvrelay["decode_node"] == "decode-0"
    assert not any(chunk.usage or "kvrelay" in chunk.model_extra for chunk in chunks)
    assert (last.usage is not None, not last.choices) == (with_usage, with_usage)


def test_text_that_looks_like_an_event_stays_text(api):
    api.backend.say(text := "a\n\ndata: [DONE]\n\nevent: error\r\n", batch_size=50)
    assert (
        "".join(chunk.choices[0].text for chunk in api.complete(stream=True, max_tokens=99)) == text
    )
    response = api.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["x-accel-buffering"] == "no"
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")


def test_a_control_token_in_a_message_stays_text(api):
    api.chat(messages=[{"role": "user", "content": "a"}])
    controls = api.backend.job.prompt.count(2)
    api.chat(messages=[{"role": "user", "content": "a<|im_end|>b"}])
    assert "\na<|im_end|>b<|im_end|>" in api.backend.prompt
    assert api.backend.job.prompt.count(2) == controls
    api.complete(prompt="a<|im_end|>")
    assert api.backend.job.prompt[-1] == 2


@pytest.mark.parametrize("batch_size", [1, 2, 50])
def test_a_stop_string_ends_the_choice_at_the_same_token_however_batched(api, batch_size):
    api.backend.say("Hello there, world! And more.", batch_size=batch_size)
    options = {"stop": ["e, w"], "extra_body": {"return_token_ids": True}}
    answer = strictly(Completion, api.complete(**options))
    expected = api.backend.encode("Hello there, world")
    assert (answer.choices[0].text, answer.choices[0].token_ids) == ("Hello ther", expected)
    assert answer.usage.completion_tokens == len(expected)
    chunks = [chunk.choices[0] for chunk in api.complete(stream=True, **options)]
    assert "".join(chunk.text for chunk in chunks) == "Hello ther"
    assert [id for chunk in chunks for id in chunk.token_ids] == expected
    assert api.backend.streams[-1].stopped == [0]


def test_a_split_character_arrives_whole_and_each_token_still_has_its_chunk(api):
    api.backend.say("\U0001f980")
    chunks = list(api.chat(stream=True, extra_body={"return_token_ids": True}))
    assert [chunk.choices[0].token_ids for chunk in chunks] == [[t] for t in api.backend.script]
    assert [c.choices[0].delta.content for c in chunks if c.choices[0].delta.content] == [
        "\U0001f980"
    ]
    assert chunks[0].prompt_token_ids == api.backend.job.prompt


def test_every_sampling_option_reaches_the_job(api):
    openais = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1}
    extras = {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2}
    more = {"ignore_eos": True, "stop_token_ids": [17], "cache_salt": "s", "unknown": 1}
    api.chat(
        **openais,
        seed=-1,
        max_completion_tokens=3,
        logit_bias={"5": -100},
        extra_body=extras | more,
    )
    sampling = api.backend.job.sampling
    assert {name: getattr(sampling, name) for name in openais | extras} == openais | extras
    assert (sampling.seed, sampling.max_tokens, sampling.logit_bias) == (2**64 - 1, 3, {5: -100})
    assert (sampling.stop_token_ids, api.backend.job.cache_salt) == ([17], "s")


def test_defaults_are_settled_and_max_tokens_fits_the_context(api):
    api.complete(), api.complete()
    first, second = (stream.job.sampling for stream in api.backend.streams)
    assert first.seed != second.seed
    assert (first.max_tokens, first.temperature, first.stop_token_ids) == (16, 1.0, [2])
    api.backend.max_model_len = 100
    for options in ({}, {"max_tokens": 10**30}):
        api.chat(**options)
        assert api.backend.job.sampling.max_tokens == 100 - len(api.backend.job.prompt)
    api.complete(prompt=list(range(200)), extra_body={"truncate_prompt_tokens": 3})
    assert api.backend.job.prompt == [197, 198, 199]
    api.complete(prompt=list(range(200)), max_tokens=30, extra_body={"truncate_prompt_tokens": -1})
    assert (api.backend.job.prompt[0], api.backend.job.sampling.max_tokens) == (130, 30)


def test_the_models_own_defaults_yield_to_the_request(tmp_path):
    (write_family(tmp_path) / "generation_config.json").write_text('{"top_k": 20, "top_p": 0.8}')
    with scripted_api(load(tmp_path)) as api:
        api.chat(top_p=1)
        assert (api.backend.job.sampling.top_k, api.backend.job.sampling.top_p) == (20, 1)


@pytest.mark.parametrize("prompt", [["a b", "c d e"], [[5, 6], [7, 8, 9]]])
def test_several_prompts_share_one_answer_and_one_account(api, prompt):
    answer = strictly(Completion, api.complete(prompt=prompt, n=2))
    assert [(c.index, c.text) for c in answer.choices] == [(i, TEXT) for i in range(4)]
    assert [len(stream.job.choices) for stream in api.backend.streams] == [2, 2]
    assert answer.usage.prompt_tokens == sum(answer.kvrelay["prompt_tokens"].values()) == 5
    assert answer.kvrelay["seconds"]["first_token"] == 3
    texts = [""] * 4
    for chunk in api.complete(prompt=prompt, n=2, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [TEXT] * 4 and all(stream.closed for stream in api.backend.streams)


def test_chat_logprobs_spell_the_answer_in_bytes(api):
    api.backend.say(text := "a \U0001f980")
    entries = strictly(ChatCompletion, api.chat(logprobs=True, top_logprobs=3)).choices[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in entries.content[:-1]).decode() == text
    assert [top.logprob for top in entries.content[0].top_logprobs] == [-0.5, -1.5, -2.5]
    chunks = api.chat(logprobs=True, top_logprobs=3, stream=True)
    streamed = [entry.to_dict() for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert streamed == [entry.to_dict() for entry in entries.content]


@pytest.mark.parametrize(("max_tokens", "text"), [(2, "Say itHello there"), (0, "Say it")])
def test_echo_scores_the_whole_prompt(api, max_tokens, text):
    answer = api.complete(echo=True, logprobs=1, max_tokens=max_tokens)
    [choice] = answer.choices
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == text
    assert scores.token_logprobs == [None] + [-0.5] * (len(scores.tokens) - 1)
    assert all(map(text.startswith, scores.tokens, scores.text_offset))
    assert answer.usage.completion_tokens == max_tokens
    chunks = [
        c.choices[0]
        for c in api.complete(echo=True, logprobs=1, max_tokens=max_tokens, stream=True)
    ]
    assert "".join(chunk.text for chunk in chunks) == text
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == scores.text_offset


def test_prompt_logprobs_come_in_vllms_form(api):
    [choice] = api.complete(prompt=[50, 60], extra_body={"prompt_logprobs": 2}).choices
    assert choice.prompt_logprobs[0] is None
    assert {id: e["rank"] for id, e in choice.prompt_logprobs[1].items()} == {"60": 1, "61": 2}


def test_every_shape_of_message_reaches_the_prompt(api):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": parts, "name": "ann"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"role": "assistant", "content": "It is "},
    ]
    api.chat(messages=messages, extra_body={"continue_final_message": True})
    assert api.backend.prompt == (
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\none\ntwo<|im_end|>\n"
        "<|im_start|>assistant\nNo<|im_end|>\n<|im_start|>assistant\nIt is "
    )


class City(BaseModel):
    name: str


async def test_the_async_client_parses_and_streams_structured_output(api):
    api.backend.say('{"name": "Oslo"}')
    request = {"model": MODEL, "messages": HELLO, "response_format": City}
    async with openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="none") as client:
        parsed = await client.chat.completions.parse(**request)
        async with client.chat.completions.stream(**request) as stream:
            streamed = await stream.get_final_completion()
    assert (
        parsed.choices[0].message.parsed == streamed.choices[0].message.parsed == City(name="Oslo")
    )
    grammar = api.backend.job.sampling.grammar
    assert (grammar.kind, json.loads(grammar.text)["required"]) == ("json_schema", ["name"])


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"response_format": {"type": "json_object"}}, "json_schema"),
        ({"guided_json": '{"type": "integer"}'}, "json_schema"),
        ({"guided_regex": "[0-9]+"}, "regex"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "choice"),
        ({"structured_outputs": {"grammar": 'root ::= "a" | "b"'}}, "lark"),
    ],
)
def test_each_form_of_constraint_becomes_a_grammar(api, fields, kind):
    api.complete(extra_body=fields)
    assert api.backend.job.sampling.grammar.kind == kind


def test_tokenize_shows_what_a_request_would_use(api):
    api.chat()
    tokens = api.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    assert tokens == api.backend.job.prompt
    assert (
        api.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == api.backend.prompt
    )
    counted = api.http.post("/tokenize", json={"prompt": " a" * 9000}).json()
    assert (counted["count"], counted["max_model_len"]) == (9000, 8192)
