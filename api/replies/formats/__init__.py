"""How each model family writes its reasoning and its tool calls."""

from api.replies.formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from api.replies.formats.dsml import DSML
from api.replies.formats.format import ReplyFormat
from api.replies.formats.glm import GLM45, GLM47
from api.replies.formats.harmony import HARMONY
from api.replies.formats.hermes import HERMES
from api.replies.formats.kimi import KIMI
from api.replies.formats.llama import LLAMA3
from api.replies.formats.minimax import MINIMAX
from api.replies.formats.mistral import MISTRAL, MISTRAL_THINK, MISTRAL_V11
from api.replies.formats.pythonic import PYTHONIC
from api.replies.formats.qwen_coder import QWEN_CODER
from api.replies.parser import THINK_TAGS, Think

FORMATS: dict[str, ReplyFormat] = {
    "hermes": HERMES,
    "llama3_json": LLAMA3,
    "pythonic": PYTHONIC,
    "mistral": MISTRAL,
    "mistral_v11": MISTRAL_V11,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DSML,
    "qwen3_coder": QWEN_CODER,
    "glm45": GLM45,
    "glm47": GLM47,
    "kimi_k2": KIMI,
    "minimax_m2": MINIMAX,
    "openai": HARMONY,
}
TOOL_CALL_PARSERS = sorted({name for format in FORMATS.values() for name in format.parsers})

REASONING_PARSERS: dict[str, Think | None] = {
    **dict.fromkeys(
        ("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "minimax_m2", "qwen3"),
        THINK_TAGS,
    ),
    "mistral": MISTRAL_THINK,
    "openai_gptoss": HARMONY.channels,
}
"""The values of `--reasoning-parser`. Like those of `--tool-call-parser`, they are vLLM's."""
