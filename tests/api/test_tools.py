"""Tools and reasoning for each family: the prompt, the grammar and the answer agree."""

import json

import openai
import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.support.chat_families import BEGIN, CALL, END, END_CALL, SEP, load, write_family
from tests.support.scripted_api import HELLO, MODEL, scripted_api

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": f} for f in (WEATHER, {"name": "now"})]
OSLO = '{"city": "Oslo"}'
ONE = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
HERMES = f'{ONE}\n<tool_call>\n{{"name": "now", "arguments": {{}}}}\n</tool_call>'
TWO_CALLS = {
    "qwen3": f"<think>\nHm.</think>\n\n{HERMES}",
    "gemma": HERMES,
    "llama3": f'{{"name": "weather", "parameters": {OSLO}}}; {{"name": "now", "parameters": {{}}}}',
    "mistral": f'[TOOL_CALLS][{{"name": "weather", "arguments": {OSLO}}}, '
    '{"name": "now", "arguments": {}}]',
    "mistral_v11": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]{{}}",
    "deepseek_r1": f"Hm.</think>{BEGIN}{CALL}function{SEP}weather\n```json\n{OSLO}\n```{END_CALL}\n"
    f"{CALL}function{SEP}now\n```json\n{{}}\n```{END_CALL}{END}",
    "deepseek_v31": f"{BEGIN}{CALL}weather{SEP}{OSLO}{END_CALL}{CALL}now{SEP}{{}}{END_CALL}{END}",
}


@pytest.fixture(scope="module", params=TWO_CALLS)
def family(request, tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp(request.param), request.param)
    with scripted_api(load(folder)) as api:
        api.name, api.calls = request.param, TWO_CALLS[request.param]
        api.thought = "Hm.</think>" if request.param == "deepseek_r1" else ""
        yield api


def allows(api, text):
    """Whether the last job's grammar lets the model write this text, and end there."""
    files, grammar = api.backend.files, api.backend.job.sampling.grammar
    tokenizer = LLTokenizer(files.tokenizer.to_str(), eos_token=files.end_tokens[0])
    matcher = LLMatcher(tokenizer, grammar_from(grammar.kind, grammar.text), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    for token in [*api.backend.encode(text), files.end_tokens[0]]:
        if not matcher.compute_logit_bias()[token]:
            return False
        matcher.consume_token(token)
    return True


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_parallel_calls_come_out_the_same_streamed_or_not(family, batch_size):
    family.backend.say(family.calls, batch_size=batch_size)
    whole = ChatCompletion.model_validate_json(family.chat(tools=TOOLS).to_json(), strict=True)
    with family.client.chat.completions.stream(model=MODEL, messages=HELLO, tools=TOOLS) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate_json(event.chunk.to_json(), strict=True)
        streamed = stream.get_final_completion()
    for [choice] in (whole.choices, streamed.choices):
        assert calls_of(choice.message) == [("weather", OSLO), ("now", "{}")]
        assert len({call.id for call in choice.message.tool_calls}) == 2
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        thought = "Hm." if "Hm." in family.calls else None
        assert choice.message.model_extra.get("reasoning_content") == thought
    assert family.backend.job.sampling.grammar is None


def test_the_model_sees_its_tools_its_calls_and_their_results(family):
    family.backend.say(family.calls)
    message = family.chat(tools=TOOLS).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result {i}"}
        for i, call in enumerate(message.tool_calls)
    ]
    system = {"role": "system", "content": "Be brief"}
    family.chat(tools=TOOLS, messages=[system, *HELLO, message, *results])
    for text in ("Be brief", "The weather", OSLO, "result 0", "result 1"):
        assert family.backend.prompt.count(text) == 1
    assert ("<tool_response>" in family.backend.prompt) == (family.name == "gemma")
    family.chat(tools=TOOLS, tool_choice="none")
    assert "weather" not in family.backend.prompt


def test_required_calls_are_enforced_in_the_familys_own_format(family):
    family.chat(tools=TOOLS, tool_choice="required")
    assert allows(family, family.calls)
    assert not allows(family, family.thought + "Hello")
    assert not allows(family, family.calls.replace('"Oslo"', "7"))
    assert not allows(family, family.calls.replace("now", "then"))
    family.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert not allows(family, family.calls)


def test_a_strict_tool_leaves_text_free_and_binds_its_arguments(family):
    family.chat(tools=[{"type": "function", "function": WEATHER | {"strict": True}}, TOOLS[1]])
    assert allows(family, family.thought + "Hello <b>") and allows(family, family.calls)
    assert not allows(family, family.calls.replace('"Oslo"', "7"))


def test_with_a_response_format_the_answer_is_that_or_calls(family):
    schema = {"properties": {"name": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["Oslo"]}}}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    family.chat(tools=TOOLS, response_format=format)
    assert allows(family, family.thought + '{"name": "Oslo"}')
    assert allows(family, family.calls.partition("; ")[0])  # Llama then gets one call at a time.
    assert not allows(family, family.thought + '{"name": "Rome"}')


def test_a_constraint_begins_after_the_reasoning(family):
    forms = [
        ("guided_regex", "a/[0-9]"),
        ("guided_choice", ["a/1"]),
        ("guided_grammar", 'start: "a/1"'),
    ]
    for field, value in forms:
        family.chat(extra_body={field: value})
        assert allows(family, family.thought + "a/1") and not allows(family, family.thought + "b")


def test_named_and_allowed_tools_narrow_the_choice(api):
    for choice in (
        {"type": "function", "function": {"name": "weather"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}},
    ):
        api.chat(tools=TOOLS, tool_choice=choice)
        assert allows(api, ONE) and not allows(api, HERMES.removeprefix(ONE + "\n"))


def test_without_parallel_calls_the_choice_ends_after_the_first(api):
    api.backend.say(HERMES)
    [choice] = api.chat(tools=TOOLS, parallel_tool_calls=False).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("weather", OSLO)], "tool_calls")
    assert api.backend.streams[0].stopped == [0]


@pytest.mark.parametrize(
    "options",
    [{}, {"parallel_tool_calls": False}, {"tool_choice": TOOLS[0]}],
    ids=["any", "one", "named"],
)
def test_a_call_that_is_cut_off_says_so(api, options):
    api.backend.say(ONE)
    [choice] = api.chat(
        tools=TOOLS, max_tokens=len(api.backend.encode(ONE.split("Oslo")[0])), **options
    ).choices
    assert (calls_of(choice.message), choice.finish_reason) == (
        [("weather", '{"city": "')],
        "length",
    )


def test_the_older_functions_get_the_older_answer(api):
    api.backend.say(ONE)
    [choice] = api.chat(functions=[WEATHER], function_call={"name": "weather"}).choices
    assert (choice.message.function_call.arguments, choice.finish_reason) == (OSLO, "function_call")
    result = {"role": "function", "name": "weather", "content": "Rain"}
    api.chat(functions=[WEATHER], messages=[*HELLO, choice.message, result])
    assert ONE in api.backend.prompt and "Rain" in api.backend.prompt


def test_parse_reads_a_pydantic_tool(api):
    class Weather(BaseModel):
        city: str

    api.backend.say(ONE)
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    answer = api.client.chat.completions.parse(model=MODEL, messages=HELLO, tools=tools)
    assert answer.choices[0].message.tool_calls[0].function.parsed_arguments == Weather(
        **json.loads(OSLO)
    )


def test_reasoning_is_counted_and_can_be_switched_off(tmp_path):
    with scripted_api(load(write_family(tmp_path, "qwen3"))) as api:
        api.backend.say("<think>abc</think>Yes")
        answer = api.chat()
        message = answer.choices[0].message
        assert (message.reasoning, message.content) == ("abc", "Yes")
        assert answer.usage.completion_tokens_details.reasoning_tokens == 5
        for off in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ):
            api.chat(extra_body=off)
            assert api.backend.prompt.endswith("<think></think>")
