"""Small chat templates with the traits of the families that have a call format of their own."""

DSML = "\uff5cDSML\uff5c"
THINK = ["<think>", "</think>"]
HARMONY = [
    f"<|{n}|>" for n in ("start", "channel", "constrain", "message", "end", "call", "return")
]
KIMI = [
    f"<|tool_{name}|>"
    for name in (
        "calls_section_begin",
        "call_begin",
        "call_argument_begin",
        "call_end",
        "calls_section_end",
    )
]
GLM = [f"<{end}{name}>" for name in ("tool_call", "arg_key", "arg_value") for end in ("", "/")]


def _text(*parts):
    return "{{ " + " ~ ".join(parts) + " }}"


def _template(answer, opening="''", result="m.content"):
    """`answer` writes an assistant's turn, and `opening` is how the prompt starts the next."""
    return (
        "{{ 'TOOLS ' ~ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]"
        "{% if m.role == 'assistant' %}{% set calls = m.tool_calls or [] %}"
        + answer
        + "{% elif m.role == 'tool' %}"
        + _text(result)
        + "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}[assistant]"
        + _text(opening)
    )


def _calls(head, parameter, tail, before="''", after="''"):
    return (
        "{% for c in calls %}{% set name = c.function.name %}"
        + _text(f"({before} if loop.first else '')", head)
        + "{% for key, value in c.function.arguments.items() %}"
        "{% set shown = value if value is string else value | tojson %}"
        + _text(parameter)
        + "{% endfor %}"
        + _text(tail, f"({after} if loop.last else '')")
        + "{% endfor %}"
    )


_THOUGHT = _text("'<think>'", "m.reasoning_content", "'</think>'")
_SPACED_THOUGHT = _text(r"'<think>\n'", "m.reasoning_content", r"'\n</think>\n\n'")
_GPT_OSS = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }} "
    "{{ tools | tojson if tools }}<|end|>{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{{ raise_exception('Not both') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}"
    "<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>assistant"
    "{% endif %} to=functions.{{ m.tool_calls[0].function.name }}"
    "<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

# For each: the template, if it ships one, its special tokens, and its other added tokens.
CALL_FAMILIES = {
    "qwen3_5": (
        _template(
            _SPACED_THOUGHT
            + "{{ m.content }}"
            + _calls(
                r"('' if loop.first else '\n') ~ '<tool_call>\n<function=' ~ name ~ '>\n'",
                r"'<parameter=' ~ key ~ '>\n' ~ (value if value is boolean else shown)"
                r" ~ '\n</parameter>\n'",
                r"'</function>\n</tool_call>'",
                before=r"('\n\n' if m.content else '')",
            ),
            opening=r"'<think>\n'",
        ),
        [],
        [*THINK, "<tool_call>", "</tool_call>"],
    ),
    "glm45": (
        _template(
            r"{{ '\n' }}"
            + _THOUGHT
            + r"{{ '\n' ~ m.content if m.content }}"
            + _calls(
                r"'\n<tool_call>' ~ name ~ '\n'",
                r"'<arg_key>' ~ key ~ '</arg_key>\n<arg_value>' ~ shown ~ '</arg_value>\n'",
                "'</tool_call>'",
            )
        ),
        [],
        THINK + GLM,
    ),
    "glm47": (
        _template(
            _THOUGHT
            + "{{ m.content }}"
            + _calls(
                "'<tool_call>' ~ name",
                "'<arg_key>' ~ key ~ '</arg_key><arg_value>' ~ shown ~ '</arg_value>'",
                "'</tool_call>'",
            ),
            opening="'<think>'",
        ),
        [],
        THINK + GLM,
    ),
    "minimax": (
        _template(
            _SPACED_THOUGHT
            + "{{ m.content }}"
            + _calls(
                r"""'<invoke name="' ~ name ~ '">\n'""",
                r"""'<parameter name="' ~ key ~ '">' ~ shown ~ '</parameter>\n'""",
                r"'</invoke>\n'",
                before=r"'<minimax:tool_call>\n'",
                after="'</minimax:tool_call>'",
            ),
            opening=r"'<think>\n'",
        ),
        [],
        [*THINK, "<minimax:tool_call>", "</minimax:tool_call>"],
    ),
    "kimi": (
        _template(
            _THOUGHT
            + "{{ m.content }}{% if calls %}"
            + KIMI[0]
            + "{% for c in calls %}"
            + KIMI[1]
            + "{{ c.id }}"
            + KIMI[2]
            + "{{ c.function.arguments | tojson }}"
            + KIMI[3]
            + "{% endfor %}"
            + KIMI[4]
            + "{% endif %}",
            opening="('<think></think>' if thinking is false else '<think>')",
            result="'For ' ~ m.tool_call_id ~ ' ' ~ m.content",
        ),
        [],
        THINK + KIMI,
    ),
    "pythonic": (
        _template(
            "{{ m.content }}"
            + _calls(
                "('' if loop.first else ', ') ~ name ~ '('",
                "key ~ '=' ~ (value | tojson if value is string else value)"
                " ~ ('' if loop.last else ', ')",
                "')'",
                before="'['",
                after="']'",
            )
        ),
        ["<|python_tag|>"],
        [],
    ),
    "magistral": (
        "{{ raise_exception('Only none or high') if reasoning_effort in ('low', 'medium') }}"
        "Effort {{ reasoning_effort }}"
        + _template(
            "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
            "{{ b.text or '[THINK]' ~ b.thinking ~ '[/THINK]' }}{% endfor %}{% endif %}"
            "{% for c in calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
            "{{ c.function.arguments | tojson }}{% endfor %}"
        ),
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
    ),
    "gpt_oss": (_GPT_OSS, HARMONY, []),
    "deepseek_v32": (None, [], [*THINK, DSML]),
    "deepseek_v32_special": (None, [DSML], THINK),
    "unknown": (
        _template("{{ m.content }}" + _calls("'<do ' ~ name", "' ' ~ key ~ ':' ~ shown", "'>'")),
        [],
        [],
    ),
}
