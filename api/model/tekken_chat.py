"""The chat format of each version of tekken.json, for a model that ships no template.

A template lets these models share all that we do for others: escaping, rearranging and the choice
of a tool-call format. The tests hold each one to the tokens that mistral-common gives.
"""

THINK = "[THINK]"

_CONVERSATION = r"""
{%- set system, turns = "", messages %}
{%- if not system_turns %}
    {%- set texts = messages | selectattr("role", "eq", "system") | map(attribute="content") %}
    {%- set system = texts | select | join("\n\n") %}
    {%- set turns = messages | rejectattr("role", "eq", "system") | list %}
{%- endif %}
{%- set users = turns | selectattr("role", "eq", "user") | list %}
{{- bos_token }}
{%- for message in turns %}
    {%- set previous = loop.previtem or {} %}
    {%- if message.role in ("user", "assistant") and message.role == previous.role
        and not (message.tool_calls or previous.tool_calls) %}
        {{- raise_exception("The user and the assistant must take turns.") }}
    {%- elif message.role == "system" %}
        {{- "[SYSTEM_PROMPT]" + message.content + "[/SYSTEM_PROMPT]" }}
    {%- elif message.role == "user" %}
        {%- if tools and message is sameas users[tools_at] %}
            {{- "[AVAILABLE_TOOLS][" }}
            {%- for tool in tools | map(attribute="function") %}
                {{- {"type": "function", "function": {"name": tool.name,
                    "description": tool.description or "", "parameters": tool.parameters or {}
                    } } | tojson }}
                {{- "" if loop.last else ", " }}
            {%- endfor %}
            {{- "][/AVAILABLE_TOOLS]" }}
        {%- endif %}
        {{- "[INST]" + (system + "\n\n" if system and message is sameas users[-1] else "") }}
        {{- message.content + "[/INST]" }}
    {%- elif message.role == "assistant" %}
        {{- thought(message) if thought is defined else "" }}
        {{- (message.content or "").rstrip(" ") }}
        {{- calls(message) if message.tool_calls else "" }}
        {{- eos_token }}
    {%- elif message.role == "tool" %}
        {{- "[TOOL_RESULTS]" + result(message) + "[/TOOL_RESULTS]" }}
    {%- else %}
        {{- raise_exception("There is no role " + message.role + ".") }}
    {%- endif %}
{%- endfor %}"""

_CALLS_IN_A_LIST = r"""
{%- macro calls(message) %}
    {%- if message.content and not system_turns %}
        {{- raise_exception("A message with tool calls cannot have text.") }}
    {%- endif %}
    {{- "[TOOL_CALLS][" }}
    {%- for call in message.tool_calls %}
        {{- {"name": call.function.name, "arguments": call.function.arguments, "id": call.id}
            | tojson }}
        {{- "" if loop.last else ", " }}
    {%- endfor %}
    {{- "]" }}
{%- endmacro %}"""
_CALLS_BY_NAME = r"""
{%- macro calls(message) %}
    {%- for call in message.tool_calls %}
        {{- "[TOOL_CALLS]" + call.function.name + ("[CALL_ID]" + call.id if shows_ids else "") }}
        {{- "[ARGS]" + call.function.arguments | tojson }}
    {%- endfor %}
{%- endmacro %}"""

# mistral-common parses a result and prints it again. That could turn an escape in the client's
# JSON into a control token's name after our own escaping, so JSON is shown as it was sent.
_RESULT_AS_JSON = r"""
{%- macro result(message) %}
    {%- set content = message.content if message.content is json else message.content | tojson %}
    {{- '{"content": ' + content + ', "call_id": ' + message.tool_call_id | tojson + "}" }}
{%- endmacro %}"""
_RESULT_AS_TEXT = r"""
{%- macro result(message) %}
    {{- (message.tool_call_id + "[TOOL_CONTENT]" if shows_ids else "") + message.content }}
{%- endmacro %}"""
_THOUGHT = r"""
{%- macro thought(message) %}
    {{- "[THINK]" + message.reasoning + "[/THINK]" if message.reasoning else "" }}
{%- endmacro %}"""


def _template(
    calls: str,
    result: str,
    *,
    system_turns: bool = True,
    shows_ids: bool = True,
    tools_at: int = -1,
) -> str:
    """The tools stand before the user's message number `tools_at`.

    Without `system_turns`, the system's text opens the user's last message.
    """
    names = "system_turns, shows_ids, tools_at"
    settings = f"{{%- set {names} = {system_turns}, {shows_ids}, {tools_at} %}}"
    return settings + calls + result + _CONVERSATION


TEMPLATES = {
    "v3": _template(_CALLS_IN_A_LIST, _RESULT_AS_JSON, system_turns=False),
    "v7": _template(_CALLS_IN_A_LIST, _RESULT_AS_TEXT),
    "v11": _template(_CALLS_BY_NAME, _RESULT_AS_TEXT),
    "v13": _template(_CALLS_BY_NAME, _RESULT_AS_TEXT, shows_ids=False, tools_at=0),
}


def chat_template(version: str, thinks: bool) -> str | None:
    """`thinks` says whether the vocabulary has the tokens that go around reasoning."""
    template = TEMPLATES.get(version)
    return _THOUGHT + template if template and thinks else template
