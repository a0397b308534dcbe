"""Each family's format is found from its template, enforced, read, and written back as it was."""

import functools
import json
import random
from typing import NamedTuple

import jsonschema
import pytest

from api.replies.formats import FORMATS
from api.settings import ServiceSettings
from protocol.errors import ApiError
from tests.api.test_reply_parser import write
from tests.support.call_families import DSML, KIMI
from tests.support.chat_families import load, write_family
from tests.support.scripted_chat import ScriptedChat, calls_in

HELLO = [{"role": "user", "content": "Hello"}]


def tool(name, properties, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "parameters": parameters | keywords, "strict": strict}
    return {"type": "function", "function": function}


PLACE = {"zip": {"type": "string"}, "days": {"type": "integer"}, "metric": {"type": "boolean"}}
TOOLS = [tool("weather", PLACE), tool("now", {})]
WEATHER = {"zip": "0150", "days": 3, "metric": True}
AS_JSON = json.dumps(WEATHER)
THEN = "<|end|><|start|>assistant"


class Family(NamedTuple):
    format: str
    thought: str
    """How the model reasons "Hm", from the end of the prompt to the start of its answer."""
    calls: str
    """How it goes on to say "So", and to call the weather."""


def dsml(key, is_string, value):
    return f'<{DSML}parameter name="{key}" string="{is_string}">{value}</{DSML}parameter>\n'


DEEPSEEK = Family(
    "deepseek_v32",
    "Hm</think>",
    f'So\n\n<{DSML}function_calls>\n<{DSML}invoke name="weather">\n{dsml("zip", "true", "0150")}'
    f"{dsml('days', 'false', 3)}{dsml('metric', 'false', 'true')}</{DSML}invoke>\n"
    f"</{DSML}function_calls>",
)
FAMILIES = {
    "qwen3_5": Family(
        "qwen3_coder",
        "Hm\n</think>\n\n",
        "So\n\n<tool_call>\n<function=weather>\n<parameter=zip>\n0150\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    "glm45": Family(
        "glm45",
        "\n<think>Hm</think>\n",
        "So\n<tool_call>weather\n<arg_key>zip</arg_key>\n<arg_value>0150</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n"
        "<arg_key>metric</arg_key>\n<arg_value>true</arg_value>\n</tool_call>",
    ),
    "glm47": Family(
        "glm47",
        "Hm</think>",
        "So<tool_call>weather<arg_key>zip</arg_key><arg_value>0150</arg_value><arg_key>days"
        "</arg_key><arg_value>3</arg_value><arg_key>metric</arg_key><arg_value>true</arg_value>"
        "</tool_call>",
    ),
    "minimax": Family(
        "minimax_m2",
        "Hm\n</think>\n\n",
        'So<minimax:tool_call>\n<invoke name="weather">\n<parameter name="zip">0150</parameter>\n'
        '<parameter name="days">3</parameter>\n<parameter name="metric">true</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
    ),
    "kimi": Family(
        "kimi_k2",
        "Hm</think>",
        f"So{KIMI[0]}{KIMI[1]}functions.weather:0{KIMI[2]}{AS_JSON}{KIMI[3]}{KIMI[4]}",
    ),
    "deepseek_v32": DEEPSEEK,
    "deepseek_v32_special": DEEPSEEK,
    "magistral": Family(
        "mistral_v11", "[THINK]Hm[/THINK]", f"So[TOOL_CALLS]weather[ARGS]{AS_JSON}"
    ),
    "pythonic": Family("pythonic", "", '[weather(zip="0150", days=3, metric=True)]'),
    "gpt_oss": Family(
        "openai",
        f"<|channel|>analysis<|message|>Hm{THEN}",
        f" to=functions.weather<|channel|>commentary json<|message|>{AS_JSON}",
    ),
}
each_family = pytest.mark.parametrize(("name", "family"), FAMILIES.items(), ids=FAMILIES)
each_keyed_family = pytest.mark.parametrize(
    ("name", "family"),
    [
        pytest.param(*item, id=item[0])
        for item in FAMILIES.items()
        if item[0] not in ("kimi", "magistral", "gpt_oss")
    ],
)


@pytest.fixture(scope="module")
def chat_with(tmp_path_factory):
    @functools.cache
    def chat_with(name, **parsers):
        folder = tmp_path_factory.mktemp(name)
        write_family(folder, name, model_type=name.removesuffix("_special"))
        chat = ScriptedChat(load(folder), **parsers)
        if name.startswith("deepseek"):  # It reasons only when it is asked to.
            chat.ask = functools.partial(chat.ask, reasoning_effort="high")
        return chat

    return chat_with


def answered(message):
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "Rain"} for c in message["tool_calls"]
    ]
    return [message, *results]


@each_family
def test_each_turn_of_an_agent_starts_with_the_last_prompt_and_answer(chat_with, name, family):
    chat, messages = chat_with(name), HELLO
    prompt = chat.ask(messages, tools=TOOLS)
    assert (chat.order.rules.shape.format, chat.job.sampling.grammar) == (family.format, None)
    for turn in range(3):
        text = family.thought + family.calls.replace("weather:0", f"weather:{turn}")
        message = chat.answer(text)
        assert calls_in(message) == [("weather", WEATHER)]
        assert message["reasoning"] == ("Hm" if family.thought else "")
        assert message["content"] == ("So" if text.count("So") else "")
        messages = [*messages, *answered(message)]
        before, prompt = prompt + chat.encode(text), chat.ask(messages, tools=TOOLS)
        assert prompt[: len(before)] == before


@each_family
def test_a_grammar_allows_the_familys_calls_and_no_wrong_ones(chat_with, name, family):
    chat, format = chat_with(name), FORMATS[family.format]
    two = family.thought + write(format, ("weather", WEATHER), ("now", {}))
    text = "<|channel|>final<|message|>Hi <b>" if name == "gpt_oss" else "Hi <b>"
    for forced in (True, False):
        tools = [tool("weather", PLACE, strict=True), TOOLS[1]]
        chat.ask(HELLO, tools=tools, tool_choice="required" if forced else "auto")
        assert chat.allows(family.thought + text) != forced
        assert chat.allows(family.thought + family.calls.removeprefix("So" * forced))
        assert chat.allows(two) == (name != "gpt_oss")  # Its one call ends the reply.
        for wrong in ({"days": 3}, {"zip": "1", "days": "many"}, {"zip": "1", "colour": "red"}):
            assert not chat.allows(family.thought + write(format, ("weather", wrong)))
        assert not chat.allows(family.thought + write(format, ("then", {})))
    chat.ask(HELLO, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert not chat.allows(two)
    chat.ask(HELLO, tools=TOOLS, guided_choice=["Hi <b>"])
    assert chat.allows(family.thought + text) and not chat.allows(family.thought + text + "!")
    assert chat.allows(family.thought + write(format, ("now", {})))


KINDS = {
    "text": {"type": "string"},
    "choice": {"enum": ["1", "12", "true"]},
    "code": {"type": "string", "pattern": r"^\d{2}(\n|<)?$"},
    "inside": {"type": "string", "pattern": "[0-9]", "maxLength": 3},
    "short": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
    "day": {"type": "string", "format": "date"},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 500}]},
    "maybe": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
}


def walk(chat, draws):
    """A random answer that the grammar allows. Free text is ended by the format's own markers."""
    matcher, tokens = chat.matcher(), []
    format = FORMATS[chat.order.rules.shape.format]
    ends = [chat.encode(text) for text in ('"', "</think>", getattr(format, "after_value", ")"))]
    while not matcher.is_stopped():
        mask = matcher.compute_logit_bias()
        end = draws.choice(ends)
        if draws.random() > 0.3 or matcher.validate_tokens(end) < len(end):
            end = [draws.choice([token for token, allowed in enumerate(mask) if allowed])]
        assert matcher.consume_tokens(end), matcher.get_error()
        tokens += end
        if matcher.is_accepting():
            break
        if end == ends[2] and matcher.validate_tokens(chat.encode("<")):
            tokens += chat.encode("<")
            matcher.consume_tokens(chat.encode("<"))
    return chat.preparer.vocabulary.decode(tokens)


@each_keyed_family
def test_whatever_the_grammar_allows_is_read_as_arguments_that_fit(chat_with, name, family):
    chat, draws = chat_with(name), random.Random(0)
    more = {"$defs": {"unit": {"enum": ["C", "10"]}}, "additionalProperties": {"type": "boolean"}}
    strict = tool("f", KINDS, strict=True, required=list(KINDS)[2:], **more)
    chat.ask(HELLO, tools=[strict], tool_choice="required", parallel_tool_calls=False)
    seen = set()
    for _ in range(6):
        text = walk(chat, draws)
        [(_, arguments)] = calls_in(chat.answer(text))
        jsonschema.validate(arguments, strict["function"]["parameters"])
        seen |= arguments.keys()
    assert seen > KINDS.keys()


@each_keyed_family
def test_an_enforced_string_is_written_as_the_model_would_write_it(chat_with, name, family):
    chat, format = chat_with(name), FORMATS[family.format]
    kinds = {key: KINDS[key] for key in ("text", "choice", "code", "short")}
    kinds["long"] = {"type": "string", "minLength": 1, "maxLength": 50_000}
    chat.ask(HELLO, tools=[tool("f", kinds)], tool_choice="required")
    arguments = {"text": 'a "b"\n</parameter> c\n', "choice": "12", "code": "07\n", "short": "ab"}
    arguments["long"] = "<b>"
    text = family.thought + write(format, ("f", arguments))
    assert chat.allows(text) and calls_in(chat.answer(text)) == [("f", arguments)]
    for wrong in ({"choice": "2"}, {"code": "7"}, {"short": "abcd"}):
        assert not chat.allows(family.thought + write(format, ("f", arguments | wrong)))


@each_keyed_family
def test_a_custom_tools_grammar_holds_for_its_input(chat_with, name, family):
    chat, format = chat_with(name), FORMATS[family.format]
    grammar = {"syntax": "lark", "definition": 'start: "Patch\\n" line+\nline: "+" /.*/ "\\n"'}
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": grammar}}
    chat.ask(HELLO, tools=[{"type": "custom", "custom": custom}], tool_choice="required")
    for text, fits in (('Patch\n+a "b"\n+</c>\n', True), ("Patch\n-a\n", False)):
        assert chat.allows(family.thought + write(format, ("patch", {"input": text}))) == fits


def test_a_keyword_across_parameters_is_reported_or_refused(chat_with):
    chat, either = chat_with("glm47"), [{"required": ["days"]}, {"required": ["metric"]}]
    chat.ask(HELLO, tools=[tool("f", PLACE, anyOf=either)], tool_choice="required")
    assert ["$.anyOf of the tool 'f' is not enforced" in line for line in chat.order.ignored] == [
        True
    ]
    with pytest.raises(ApiError, match=r"\$\.anyOf of the tool 'f' cannot be enforced"):
        chat.ask(HELLO, tools=[tool("f", PLACE, strict=True, anyOf=either)])


@each_family
def test_no_text_of_a_client_becomes_a_marker(chat_with, name, family):
    chat = chat_with(name)

    def markers(text):
        escaped = "".join(f"\\u{ord(letter):04x}" for letter in text)
        calls = [
            {"id": text, "function": {"name": "now", "arguments": a}}
            for a in (f'{{"{escaped}": "{escaped}"}}', text)
        ]
        message = {"role": "assistant", "content": "A", "reasoning": text, "tool_calls": calls}
        prompt = chat.ask([{"role": "user", "content": text}, *answered(message)], tools=TOOLS)
        return [token for token in prompt if token in chat.preparer.vocabulary.added.values()]

    assert markers(family.thought + family.calls) == markers("Plain")


def test_a_broken_call_does_not_change_how_the_others_are_shown(chat_with):
    chat, family = chat_with("qwen3_5"), FAMILIES["qwen3_5"]
    chat.ask(HELLO, tools=TOOLS)
    first = [*HELLO, *answered(chat.answer(family.thought + family.calls))]
    prompt = chat.ask(first, tools=TOOLS)
    broken = chat.answer(family.thought + family.calls.partition("50")[0])
    assert chat.ask([*first, *answered(broken)], tools=TOOLS)[: len(prompt)] == prompt
    assert '{"zip": "01' in chat.prompt


def test_kimi_is_shown_its_own_ids_whatever_the_client_sends(chat_with):
    def turn(*names):
        calls = [{"id": name[0], "function": {"name": name}} for name in names]
        return {"role": "assistant", "tool_calls": calls}

    def result(id, text):
        return {"role": "tool", "tool_call_id": id, "content": text}

    chat = chat_with("kimi")
    chat.ask(
        [
            *HELLO,
            turn("weather", "now"),
            result("n", "A"),
            result("w", "B"),
            turn("now"),
            result("n", "C"),
        ]
    )
    for shown in ("functions.now:1 A", "functions.weather:0 B", "functions.now:2 C"):
        assert f"For {shown}" in chat.prompt


@pytest.mark.parametrize("name", ["kimi", "deepseek_v32"])
def test_an_effort_switches_a_template_that_calls_it_thinking(chat_with, name):
    chat = chat_with(name)
    for effort, end in (("none", "</think>"), ("low", "<think>")):
        chat.ask(HELLO, reasoning_effort=effort)
        assert chat.prompt.endswith(end) and not chat.order.ignored


def test_gpt_oss_reasons_without_tools_and_stops_at_a_call(chat_with):
    chat = chat_with("gpt_oss")
    chat.ask(HELLO, reasoning_effort="none")
    assert "Reasoning: low" in chat.prompt and "low" in chat.order.ignored[0]
    assert {*chat.encode("<|call|><|return|>")} < {*chat.job.sampling.stop_token_ids}
    message = chat.answer(FAMILIES["gpt_oss"].thought + "<|channel|>final<|message|>Hi")
    assert (message["reasoning"], message["content"]) == ("Hm", "Hi")
    chat.ask(
        [*HELLO, {"role": "assistant", "content": "It"}],
        continue_final_message=True,
        guided_choice=[" is"],
    )
    assert chat.allows(" is") and chat.answer(" is")["content"] == " is"
    begun = [*HELLO, {"role": "assistant", "content": "It"}]
    chat.ask(begun, continue_final_message=True, tools=TOOLS, tool_choice="required")
    assert chat.allows(f" is{THEN}{FAMILIES['gpt_oss'].calls}") and not chat.allows(" is")


def test_results_without_ids_are_shown_in_the_order_of_their_calls(chat_with):
    chat = chat_with("glm47")
    chat.ask(HELLO, tools=TOOLS)
    calls = write(FORMATS["glm47"], ("weather", WEATHER), ("now", {}))
    message, first, second = answered(chat.answer(f"</think>{calls}"))
    chat.ask([*HELLO, message, second | {"content": "Noon"}, first])
    assert "[tool]Rain</s>[tool]Noon" in chat.prompt


def test_an_effort_that_the_template_refuses_becomes_the_next_that_it_takes(chat_with):
    chat = chat_with("magistral")
    chat.ask(HELLO, reasoning_effort="medium")
    assert chat.prompt.startswith("Effort high") and "high" in chat.order.ignored[0]


def test_an_unknown_format_never_loses_calls(chat_with):
    chat, call = chat_with("unknown"), write(FORMATS["hermes"], ("now", {}))
    with pytest.raises(ApiError, match="--tool-call-parser"):
        chat.ask(HELLO, tools=TOOLS)
    chat.ask(HELLO, tools=TOOLS, tool_choice="none")
    chat.ask(HELLO, tools=TOOLS, tool_choice="required")
    assert chat.allows(call) and not chat.allows("<do now>")


@pytest.mark.parametrize(("name", "own"), [("unknown", "<do "), ("qwen3_5", "<function=")])
def test_a_parser_that_is_not_the_templates_is_taught_in_its_place(chat_with, name, own):
    chat, call = chat_with(name, tool_call_parser="hermes"), write(FORMATS["hermes"], ("now", {}))
    chat.ask(HELLO, tools=TOOLS)
    chat.ask([*HELLO, *answered(chat.answer("</think>" + call))], tools=TOOLS)
    assert call in chat.prompt and "FUNCTION_NAME" in chat.prompt
    assert own not in chat.prompt and "TOOLS" not in chat.prompt


@pytest.mark.parametrize(
    ("name", "parser", "format"),
    [
        ("glm47", "glm45", "glm47"),
        ("qwen3_5", "qwen3_xml", "qwen3_coder"),
        ("gpt_oss", "hermes", "openai"),
    ],
)
def test_vllms_names_mean_the_templates_own_spelling(chat_with, name, parser, format):
    chat = chat_with(name, tool_call_parser=parser)
    chat.ask(HELLO, tools=TOOLS)
    assert chat.order.rules.shape.format == format and "FUNCTION_NAME" not in chat.prompt


def test_a_reasoning_parser_reads_what_the_template_does_not_show(chat_with):
    for parser, reasoning in (("auto", ""), ("deepseek_r1", "Hm")):
        chat = chat_with("gemma", reasoning_parser=parser)
        chat.ask(HELLO)
        assert chat.answer("<think>Hm</think>Hi")["reasoning"] == reasoning


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_known_ones(option):
    with pytest.raises(ValueError, match=r"one of deepseek.*kimi_k2"):
        ServiceSettings(model="m", **{option: "granite"})
