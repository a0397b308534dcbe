"""DeepSeek V3 and R1, whose arguments are in a code block, and V3.1, whose are not."""

from dataclasses import replace

from api.replies.formats.json_calls import JsonFormat

_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
DEEPSEEK_V3 = JsonFormat(
    parsers=("deepseek_v3",),
    signs=(_CALL_BEGIN, "```json"),
    opener=_CALLS_BEGIN + _CALL_BEGIN,
    before_name="function" + _SEP,
    before_arguments="\n```json\n",
    after_arguments="\n```",
    separator=f"{_CALL_END}\n{_CALL_BEGIN}",
    closer=_CALL_END + _CALLS_END,
    triggers=(_CALLS_BEGIN, _CALL_BEGIN),
    punctuation=(_SEP, "```json", "```", _CALL_END, _CALLS_END),
    bare_names=True,
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    parsers=("deepseek_v31", "deepseek_v3"),
    signs=(_CALL_BEGIN,),
    before_name="",
    before_arguments=_SEP,
    after_arguments="",
    separator=_CALL_END + _CALL_BEGIN,
)
