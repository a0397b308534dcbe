"""A chat template for DeepSeek-V3.2, whose checkpoint has only Python code for that job.

It lays a conversation out as that code does. The words that explain the tools are our own.
"""

DSML_TOKEN = "\uff5cDSML\uff5c"

_NAMES = {
    "start": "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    "end": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "user": "<\uff5cUser\uff5c>",
    "assistant": "<\uff5cAssistant\uff5c>",
    "dsml": DSML_TOKEN,
}
_BODY = r"""
{%- macro written(calls) %}
    {{- "<" + dsml + "function_calls>\n" }}
    {%- for call in calls %}
        {{- "<" + dsml + 'invoke name="' + call.name + '">\n' }}
        {%- for key, value in call.arguments.items() %}
            {{- "<" + dsml + 'parameter name="' + key + '" string="' }}
            {{- 'true">' + value if value is string else 'false">' + value | tojson }}
            {{- "</" + dsml + "parameter>" + ("" if loop.last else "\n") }}
        {%- endfor %}
        {{- "\n</" + dsml + "invoke>\n" }}
    {%- endfor %}
    {{- "</" + dsml + "function_calls>" }}
{%- endmacro %}

{%- macro listed(tools) %}
    {%- set example = {"name": "$FUNCTION_NAME", "arguments": {"$TEXT": "Oslo", "$OTHER": [1]} } %}
    {{- "\n\n## Tools\n\nTools can help you to answer. Call them with a block of this form, " }}
    {{- "which has one invoke element for each call:\n" + written([example]) + "\n\n" }}
    {{- 'Write a string as it is, with string="true" and with no quotes or escapes. ' }}
    {{- 'Write every other value as JSON, with string="false".\n\n' }}
    {{- "The results come in <function_results>. If thinking is on, think about them " }}
    {{- "before you go on.\n\nEach function is described by a JSON Schema:\n<functions>\n" }}
    {%- for tool in tools %}
        {{- tool.function | tojson + "\n" }}
    {%- endfor %}
    {{- "</functions>\n" }}
{%- endmacro %}

{%- set thinks = thinking if thinking is defined else enable_thinking %}
{%- set last = namespace(question=-1) %}
{%- for message in messages %}
    {%- if message.role == "user" %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
{{- start }}
{{- listed(tools) if tools and messages[0].role != "system" else "" }}
{%- for message in messages %}
    {%- set before, after = (loop.previtem or {}).role, (loop.nextitem or {}).role %}
    {%- set reasons = thinks and loop.index0 >= last.question %}
    {%- set opening = "<think>" if reasons else "</think>" %}
    {%- set is_answered = after or add_generation_prompt %}
    {%- if message.role == "system" and loop.first %}
        {{- message.content + (listed(tools) if tools else "") }}
    {%- elif message.role == "user" %}
        {{- user + message.content + (assistant + opening if is_answered else "") }}
    {%- elif message.role == "assistant" and before in ("user", "tool") %}
        {{- (message.reasoning_content or "") + "</think>" if reasons else "" }}
        {{- message.content or "" }}
        {%- if message.tool_calls %}
            {{- "\n\n" + written(message.tool_calls | map(attribute="function")) }}
        {%- endif %}
        {{- end }}
    {%- elif message.role == "tool" %}
        {{- "" if before == "tool" else "\n\n<function_results>" }}
        {{- "\n<result>" + message.content + "</result>" }}
        {%- if after != "tool" %}
            {{- "\n</function_results>" + ("\n\n" + opening if is_answered else "") }}
        {%- endif %}
    {%- else %}
        {{- raise_exception("A message of the role " + message.role + " cannot stand here.") }}
    {%- endif %}
{%- endfor %}"""

TEMPLATE = "".join(f'{{%- set {name} = "{text}" %}}' for name, text in _NAMES.items()) + _BODY
