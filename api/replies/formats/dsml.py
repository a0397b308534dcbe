"""DeepSeek-V3.2's markup language, DSML. Each value says whether it is a string."""

from api.model.deepseek_chat import DSML_TOKEN
from api.replies.formats.tagged import TaggedFormat

_OPEN, _CLOSE = f"<{DSML_TOKEN}", f"</{DSML_TOKEN}"

DSML = TaggedFormat(
    parsers=("deepseek_v32",),
    signs=(f"{_OPEN}function_calls>",),
    opener=f"{_OPEN}function_calls>\n",
    before_name=f'{_OPEN}invoke name="',
    before_arguments='">\n',
    before_key=f'{_OPEN}parameter name="',
    after_key='"',
    before_text=' string="true">',
    before_json=' string="false">',
    after_value=f"{_CLOSE}parameter>\n",
    after_arguments=f"{_CLOSE}invoke>",
    separator="\n",
    closer=f"\n{_CLOSE}function_calls>",
    triggers=(f"{_OPEN}function_calls>", f'{_OPEN}invoke name="'),
    punctuation=(f"{_CLOSE}function_calls>",),
)
