"""GLM-4.5 and 4.6, which put each tag on a line of its own, and GLM-4.7 and 5, which do not."""

from dataclasses import replace

from api.replies.formats.tagged import TaggedFormat

GLM47 = TaggedFormat(
    parsers=("glm47", "glm45"),
    signs=("<arg_key>", "<arg_value>"),
    opener="<tool_call>",
    before_arguments="",
    before_key="<arg_key>",
    after_key="</arg_key>",
    before_text="<arg_value>",
    after_value="</arg_value>",
    after_arguments="</tool_call>",
    separator="<tool_call>",
    triggers=("<tool_call>",),
)
GLM45 = replace(
    GLM47,
    before_arguments="\n",
    before_text="\n<arg_value>",
    after_value="</arg_value>\n",
    separator="\n<tool_call>",
)
