"""MiniMax-M2 and later."""

from api.replies.formats.tagged import TaggedFormat

MINIMAX = TaggedFormat(
    parsers=("minimax_m2",),
    signs=("<minimax:tool_call>",),
    opener="<minimax:tool_call>\n",
    before_name='<invoke name="',
    before_arguments='">\n',
    before_key='<parameter name="',
    after_key='">',
    after_value="</parameter>\n",
    after_arguments="</invoke>",
    separator="\n",
    closer="\n</minimax:tool_call>",
    triggers=("<minimax:tool_call>", '<invoke name="'),
    punctuation=("</minimax:tool_call>",),
)
