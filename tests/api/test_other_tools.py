"""Namespaces, custom tools, built-in tools, and switches that a model lacks."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer, grammar_from

from api.tools.custom import InputGrammar, InputReader, arguments_of, with_grammar
from api.tools.offer import Function
from tests.support.chat_families import load, write_family
from tests.support.scripted_api import HELLO, MODEL, scripted_api

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
NOW, SEARCH = {"type": "function", "name": "now"}, {"type": "web_search"}
TEXT = 'print("é\\")\n\t😀'
EDITS = r"""
// One edit a line.
?start: "begin" LF edit+ "end" LF?
edit: "add " path LF line+ -> add
    | "drop "i path [" " "0".."9"~1..2] LF
path: /(.+)/
line: "+" /.*/ LF
%import common.LF
"""
SUMS = """start: term (("+" | "-") term)*
term: N | "(" start ")" | ESCAPED_STRING
%import common.INT -> N
%import common (WS, ESCAPED_STRING)
%ignore WS
"""
BYTES = LLTokenizer("byte")


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"Of {name}", "tools": list(tools)}


def custom(syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "run", "format": format}


def allows(kind, grammar, text):
    matcher = LLMatcher(BYTES, grammar_from(kind, grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with scripted_api(load(write_family(tmp_path_factory.mktemp("qwen3"), "qwen3"))) as api:
        yield api


def test_namespaced_and_custom_calls_come_back_as_they_were_declared_and_can_be_sent_again(qwen):
    tools = [NOW, namespace("clock", NOW), namespace("box", {"type": "custom", "name": "run"})]
    said = [("now", "{}"), ("clock__now", "{}"), ("box__run", json.dumps({"input": TEXT}))]
    qwen.backend.say("".join(call(*each) for each in said))
    stream = qwen.client.responses.create(model=MODEL, input="Hi", tools=tools, stream=True)
    events = list(stream)
    assert "Of clock" in qwen.backend.prompt
    output = events[-1].response.output
    for part in (*output, *(e for e in events if "custom" in e.type)):
        type(part).model_validate_json(part.to_json(), strict=True)
    names = [(None, "now"), ("clock", "now"), ("box", "run")]
    assert [(item.namespace, item.name) for item in output] == names
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert deltas == list(TEXT) and (output[2].type, output[2].input) == ("custom_tool_call", TEXT)

    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done"}
        for item in output
    ]
    qwen.client.responses.create(model=MODEL, input=[*HELLO, *output, *results], tools=tools)
    assert '"clock__now", "arguments": {}' in qwen.backend.prompt
    assert f'"box__run", "arguments": {arguments_of(TEXT)}' in qwen.backend.prompt
    assert qwen.backend.prompt.count("[tool]Done") == 3


def test_a_flattened_name_that_is_taken_or_too_long_still_leads_to_its_tool(qwen):
    tools = [NOW | {"name": "a__now"}, namespace("a", NOW), namespace("b" * 128, NOW)]
    qwen.client.responses.create(model=MODEL, input="Hi", tools=tools)
    shown = json.loads(qwen.backend.prompt.partition("\n")[0].removeprefix("TOOLS"))
    qwen.backend.say("".join(call(tool["function"]["name"], "{}") for tool in shown))
    output = qwen.client.responses.create(model=MODEL, input="Hi", tools=tools).output
    assert [item.namespace for item in output] == [None, "a", "b" * 128]
    for name, status in (("now", 400), ("a.now", 200)):
        body = {"input": "Hi", "tools": tools, "tool_choice": NOW | {"name": name}}
        assert qwen.http.post(RESPONSES, json=body).status_code == status


def test_a_chat_has_custom_tools_too(qwen):
    tools = [{"type": "custom", "custom": {"name": "run"}}, {"function": {"name": "now"}}]
    qwen.backend.say(call("run", json.dumps({"code": TEXT})) + call("now", "{}"))
    message = qwen.chat(tools=tools).choices[0].message
    first, second = message.tool_calls
    assert (first.custom.name, first.custom.input, second.function.arguments) == ("run", TEXT, "{}")
    chunks = [c.to_dict()["choices"][0]["delta"] for c in qwen.chat(tools=tools, stream=True)]
    parts = [part for chunk in chunks for part in chunk.get("tool_calls", []) if part["index"] == 0]
    assert "".join(part["custom"]["input"] for part in parts) == TEXT
    qwen.chat(tools=tools, messages=[*HELLO, message])
    assert arguments_of(TEXT) in qwen.backend.prompt


def test_the_input_is_the_same_however_its_arguments_are_cut():
    chance = random.Random(1)
    cases = [
        (json.dumps({"input": TEXT, "more": "x"}), TEXT),
        (json.dumps({"first": "x" * 70, "input": TEXT}), TEXT),
        ('{ "input" : "a\\ud83d\\n\\q\\uzz"}', "a?\n\\q\\uzz"),
        ('{"input": "cut sho', "cut sho"),
        ('{"a": 1}', '{"a": 1}'),
        ("{}", ""),
    ]
    for arguments, expected in cases * 20:
        reader, text = InputReader(), ""
        while arguments:
            cut = chance.randint(1, 9)
            text, arguments = text + reader.feed(arguments[:cut]), arguments[cut:]
        assert text + reader.finish() == expected


@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad", "note"),
    [
        ("regex", r'^"\d+"\n$', ['"12"\n'], ['"12"', 'x"1"\n', '"1"\nx'], None),
        (
            "lark",
            EDITS,
            ['begin\nadd a "b"\n+\\n\t\n+\nDROP c 12\nend', "begin\ndrop é\nend\n"],
            ["begin\nend", "begin\nadd a\nb\nend", "begin\ndrop a\nend\n\n"],
            None,
        ),
        ("lark", SUMS, [' 1 + ((2 -\n"\\"") + 3) '], ["1 +", "(1", "1 2"], "can recurse only"),
    ],
    ids=["regex", "lark", "recursive"],
)
def test_a_grammar_holds_the_input_inside_its_json_string(syntax, definition, good, bad, note):
    notes = []
    grammar = InputGrammar(syntax, definition)
    held = with_grammar(Function("run"), grammar, "format", lambda _, why: notes.append(why))
    assert [note in each for each in notes] == ([True] if note else [])
    for text in good + bad:
        assert allows("json_schema", json.dumps(held.parameters), arguments_of(text)) == (
            text in good
        )


def test_a_grammar_is_shown_and_enforced_or_else_reported_or_refused(qwen):
    def ask(tool):
        return qwen.http.post(RESPONSES, json={"input": "Hi", "tools": [tool]}).json()

    assert ask(custom("lark", EDITS))["kvrelay"]["ignored"] == []
    assert "One edit a line" in qwen.backend.prompt and "(?:" not in qwen.backend.prompt
    assert "(?:begin)" in qwen.backend.job.sampling.grammar.text
    [note] = ask(custom("lark", 'start: %json {"type": "null"}'))["kvrelay"]["ignored"]
    assert note.startswith("tools[0].format:") and qwen.backend.job.sampling.grammar is None
    assert ask(custom("lark", "start: nothing"))["error"]["param"] == "tools[0].format"


def test_what_is_left_out_changes_no_prompt_and_is_in_the_account(api):
    def ask(path, **fields):
        body = {"messages": HELLO} if path == CHAT else {"input": HELLO}
        ignored = api.http.post(path, json=body | fields).json()["kvrelay"]["ignored"]
        return api.backend.prompt, [entry.partition(":")[0] for entry in ignored]

    plain, nothing = ask(RESPONSES, tools=[NOW], reasoning={"effort": "none"})
    assert nothing == []
    assert ask(
        RESPONSES,
        input=[*HELLO, {"type": "web_search_call", "id": "ws_1", "action": {}}],
        tools=[SEARCH, NOW | {"defer_loading": True}, NOW | {"allowed_callers": ["programmatic"]}],
        reasoning={"effort": "high"},
        text={"verbosity": "low"},
    ) == (
        plain,
        [
            "tools[0]",
            "tools[1].defer_loading",
            "tools[2]",
            "input[1]",
            "reasoning.effort",
            "text.verbosity",
        ],
    )
    assert ask(
        CHAT,
        tools=[SEARCH, {"function": NOW}],
        web_search_options={},
        reasoning_effort="high",
        verbosity="high",
    ) == (plain, ["tools[0]", "web_search_options", "reasoning_effort", "verbosity"])


@pytest.mark.parametrize(
    ("path", "tools", "choice"),
    [
        (RESPONSES, [SEARCH, NOW], SEARCH),
        (RESPONSES, [SEARCH], "required"),
        (
            RESPONSES,
            [SEARCH, NOW],
            {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]},
        ),
        (CHAT, [SEARCH, {"function": NOW}], SEARCH),
        (CHAT, [SEARCH], "required"),
    ],
)
def test_a_built_in_tool_cannot_be_forced(api, path, tools, choice):
    body = {"input": "Hi", "messages": HELLO, "tools": tools, "tool_choice": choice}
    error = api.http.post(path, json=body).json()["error"]
    assert error["param"] == "tool_choice" and "'web_search'" in error["message"]


def test_a_template_that_reads_the_switches_gets_them(tmp_path):
    folder = write_family(tmp_path)
    source = (
        "{{ verbosity }} {{ reasoning_effort }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(source)
    with scripted_api(load(folder)) as api:
        assert api.chat(verbosity="low", reasoning_effort="high").kvrelay["ignored"] == []
        assert api.backend.prompt == "low high|Hello"
