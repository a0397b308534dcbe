"""Every text of a conversation reaches the prompt, whatever the chat template drops or refuses."""

import copy
import functools
import itertools

import msgspec
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from api.model.chat_template import ChatTemplate
from api.model.vocabulary import Vocabulary
from api.prompts.conversation import Prompter
from api.prompts.dialect import Dialect
from api.requests.messages import Message
from api.tools.offer import Function
from protocol.errors import ApiError
from tests.support.chat_families import byte_level

LISTED = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "[call]{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
TURN = "[{{ m.role }}]{{ m.content }}" + CALLS
TEXT_OR_CALLS = "[{{ m.role }}]{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS
SPLIT_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set messages = messages[1:] if system else messages %}"
)
SPOKEN = "messages | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls')"


def each(body, messages="messages"):
    return "{% for m in " + messages + " %}" + body + "{% endfor %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not like that') }}{% endif %}"


ALTERNATE = refuse("m.role != ['user', 'assistant'][loop.index0 % 2]")
TEMPLATES = {
    "shows all": LISTED + each(TURN),
    "knows the developer": LISTED + each("{{ '!' if m.role == 'developer' }}" + TURN),
    "has calls in its own syntax": LISTED
    + each(
        "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls or [] %}<f={{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}{{ k }}='{{ v }}'{% endfor %}{% endfor %}"
    ),
    "keeps the last system message": (
        "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
        + each(TEXT_OR_CALLS, "messages if m.role != 'system'")
    ),
    "keeps the first system message": SPLIT_SYSTEM
    + "{{ system }}"
    + LISTED
    + each(TURN, "messages if m.role != 'system'"),
    "shows the system if the user spoke last": SPLIT_SYSTEM
    + each(ALTERNATE, SPOKEN)
    + LISTED
    + each("{{ system if loop.last and m.role == 'user' }}" + TEXT_OR_CALLS),
    "takes turns": SPLIT_SYSTEM
    + "{{ system }}"
    + each(ALTERNATE + "[{{ m.role }}]{{ m.content }}"),
    "takes turns, none empty": SPLIT_SYSTEM
    + each(ALTERNATE + refuse("not m.content"), SPOKEN)
    + LISTED
    + "{{ system }}"
    + each(TURN),
    "has no system": each(ALTERNATE + "[{{ m.role }}]{{ m.content | trim }}"),
    "lists tools only with a system message": each(
        "{% if loop.first and m.role == 'system' %}" + LISTED + "{% endif %}" + TURN
    ),
    "lists only the names of tools": "{{ (tools or []) | map(attribute='function.name') | list }}"
    + each(TURN),
    "fails on tools": refuse("tools") + each(TURN),
    "cannot do without tools": "{{ tools | length }}" + LISTED + each(TURN),
    "shows one call of several": LISTED
    + each(TURN.replace("or [] ", "or [] if c == m.tool_calls[0] ")),
    "drops results": LISTED + each(TURN, "messages if m.role != 'tool'"),
    "wants reasoning": LISTED
    + each(refuse("m.role == 'assistant' and m.reasoning is undefined") + TURN),
    "shows the last message": "Translate: {{ messages[-1].content }}",
}
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
# Besides the roles' initials: c is a call, p two parallel ones, and x a call with text beside it.
ORDERS = [
    opening + rest
    for opening, rest in itertools.product(
        ("", "s", "sd"),
        ("u", "uu", "au", "uau", "uaau", "uasu", "us", "uc", "up", "uxx", "uxau", "ucu", "ucsu"),
    )
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": n, "description": f"On {n}.", "parameters": PARAMETERS},
    }
    for n in ("rain", "wind", "snow")
]


def conversation(order):
    """The messages, and the texts in them, in order."""
    messages, texts = [], []

    def text():
        texts.append(f"Text {len(texts)}.")
        return texts[-1]

    for letter in order:
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": text()})
            continue
        content = text() if letter == "x" else ""
        functions = [
            {"name": "rain", "arguments": {"city": text()}} for _ in range(1 + (letter == "p"))
        ]
        ids = [f"id{len(texts)}-{i}" for i in range(len(functions))]
        calls = [
            {"id": id, "type": "function", "function": function}
            for id, function in zip(ids, functions, strict=True)
        ]
        messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": id, "content": text()} for id in ids]
    return messages, texts


@functools.cache
def prompter(source):
    return Prompter(ChatTemplate(source, {}), Dialect(), Vocabulary(byte_level(), 300))


def render(source, messages, tools=(), continues=False):
    return prompter(source).render(
        msgspec.convert(messages, list[Message]),
        [msgspec.convert(tool["function"], Function) for tool in tools],
        {},
        limit=1000,
        add_generation_prompt=not continues,
        continue_final_message=continues,
    )


def reference(source, messages, tools, **options):
    """What transformers renders. A template that does not know the developer gets a system role."""
    messages = copy.deepcopy(messages)
    for message in messages:
        if message["role"] == "developer" and "developer" not in source:
            message["role"] = "system"
    try:
        return render_jinja_template([messages], tools or None, None, source, **options)[0][0]
    except Exception:  # A template can fail in any way.
        return ""


@pytest.mark.parametrize("trait", TEMPLATES)
def test_nothing_is_lost_and_a_complete_prompt_is_that_of_transformers(trait):
    source, identical = TEMPLATES[trait], 0
    for order, tools in itertools.product(ORDERS, ([], TOOLS)):
        messages, texts = conversation(order)
        texts += [tool["function"]["description"] for tool in tools]
        prompt = render(source, messages, tools)
        assert [prompt.count(text) for text in texts] == [1] * len(texts), (order, prompt)
        theirs = reference(source, messages, tools)
        if all(text in theirs for text in texts):
            assert prompt == theirs, order
            identical += 1
    assert identical


CALL = '[call]rain{{"city": "Text {}."}}'.format


@pytest.mark.parametrize(
    ("trait", "order", "prompt"),
    [
        ("keeps the last system message", "sdu", "Text 0.\n\nText 1.[user]Text 2."),
        ("takes turns", "sdu", "Text 0.\n\nText 1.[user]Text 2."),
        ("takes turns", "uasu", "[user]Text 0.[assistant]Text 1.[user]Text 2.\n\nText 3."),
        ("has no system", "suau", "[user]Text 0.\n\nText 1.[assistant]Text 2.[user]Text 3."),
        (
            "shows the system if the user spoke last",
            "suauc",
            f"[user]Text 1.[assistant]Text 2.[user]Text 0.\n\nText 3.[assistant]{CALL(4)}"
            "[tool]Text 5.",
        ),
        (
            "shows the system if the user spoke last",
            "uxx",
            f"[user]Text 0.[assistant]{CALL(2)}[tool]Text 3.[assistant]Text 1.\n\nText 4."
            f"[assistant]{CALL(5)}[tool]Text 6.",
        ),
        (
            "takes turns, none empty",
            "ucu",
            f"[user]Text 0.[assistant]{CALL(1)}[tool]Text 2.[assistant] [user]Text 3.",
        ),
        (
            "shows one call of several",
            "up",
            f"[user]Text 0.[assistant]{CALL(1)}[tool]Text 3.[assistant]{CALL(2)}[tool]Text 4.",
        ),
        ("wants reasoning", "uau", "[user]Text 0.[assistant]Text 1.[user]Text 2."),
        ("shows the last message", "ua", "Translate: user: Text 0.\n\nassistant: Text 1."),
    ],
)
def test_a_conversation_is_changed_no_more_than_the_template_needs(trait, order, prompt):
    assert render(TEMPLATES[trait], conversation(order)[0]) == prompt


@pytest.mark.parametrize(
    "source", [each("[{{ m.role }}]{{ m.content }}"), TEMPLATES["shows one call of several"]]
)
def test_rearranged_results_stay_with_their_calls_in_whatever_order_they_came(source):
    *asked, first, second = conversation("up")[0]
    assert render(source, [*asked, second, first]) == render(source, [*asked, first, second])


def test_a_lost_text_is_noticed_though_another_message_says_the_same():
    messages = [{"role": role, "content": "Same"} for role in ("system", "developer", "user")]
    assert render(TEMPLATES["keeps the last system message"], messages).count("Same") == 3


def test_a_schema_or_broken_arguments_that_the_template_fails_on_are_written_out():
    source = refuse("tools and 'city' in tools[0].function.parameters.properties")
    assert "On snow." in render(source + TEMPLATES["shows all"], conversation("u")[0], TOOLS)
    messages, _ = conversation("uc")
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Os'
    assert '{"city": "Os' in render(TEMPLATES["has calls in its own syntax"], messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [(each(refuse("'Text' in m.content") + TURN), "Not like that"), ("Hello", "does not show")],
)
def test_a_conversation_that_cannot_be_shown_is_refused(source, cause):
    with pytest.raises(ApiError, match=cause):
        render(source, conversation("su")[0])


@pytest.mark.parametrize("trait", ["shows all", "has no system"])
def test_a_continued_message_ends_as_in_transformers(trait):
    messages = [*conversation("u")[0], {"role": "assistant", "content": "It is "}]
    theirs = reference(TEMPLATES[trait], messages, [], continue_final_message=True)
    assert render(TEMPLATES[trait], messages, continues=True) == theirs


CONTINUED = TEMPLATES | {
    "lists tools after the system message": each(
        TURN + "{% if loop.first and m.role == 'system' %}" + LISTED + "{% endif %}"
    ),
    "lists tools last": each(TURN) + LISTED,
    "shows the system last": SPLIT_SYSTEM + each(TURN) + "{{ system }}",
}


@pytest.mark.parametrize("trait", CONTINUED)
def test_every_tool_and_text_comes_before_the_end_of_a_continued_message(trait):
    for order in ("s", "d", "sd", "u", "su", "us", "sua", "suca"):
        messages, texts = conversation(order)
        prompt = render(CONTINUED[trait], messages, TOOLS, continues=True)
        assert prompt.endswith(texts[-1]), (order, prompt)
        texts += [tool["function"]["description"] for tool in TOOLS]
        assert [prompt.count(text) for text in texts] == [1] * len(texts), (order, prompt)


def test_a_continued_message_with_calls_ends_as_in_transformers():
    source, messages = TEMPLATES["shows all"], conversation("ucux")[0][:-1]
    theirs = reference(source, messages, TOOLS, continue_final_message=True)
    assert render(source, messages, TOOLS, continues=True) == theirs
