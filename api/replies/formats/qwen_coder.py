"""Qwen3-Coder, and Qwen3.5 and later."""

from api.replies.formats.tagged import TaggedFormat

QWEN_CODER = TaggedFormat(
    parsers=("qwen3_coder", "qwen3_xml"),
    signs=("<function=", "<parameter="),
    opener="<tool_call>\n",
    before_name="<function=",
    before_arguments=">\n",
    before_key="<parameter=",
    after_key=">",
    before_text="\n",
    after_value="\n</parameter>\n",
    after_arguments="</function>",
    separator="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    # After some text, Qwen3-Coder often leaves <tool_call> out.
    triggers=("<tool_call>", "<function="),
    punctuation=("</tool_call>",),
    python_words=True,
)
