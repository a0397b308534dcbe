"""Hermes, Qwen2.5 and Qwen3. It is also what we teach a model that has no format of its own."""

from api.replies.formats.json_calls import JsonFormat

HERMES = JsonFormat(
    parsers=("hermes",),
    signs=("<tool_call>{",),
    opener="<tool_call>\n",
    before_name='{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}",
    separator="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    triggers=("<tool_call>",),
    punctuation=("</tool_call>",),
)
