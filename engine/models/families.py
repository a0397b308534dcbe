"""The model families, by config.json's `model_type`."""

from typing import Any, NamedTuple

from engine.errors import StartupError
from engine.models import (
    deepseek_v2,
    deepseek_v3,
    deepseek_v32,
    gemma3,
    glm4_moe,
    glm_moe_dsa,
    gpt_oss,
    llama,
    minimax_m2,
    ministral3,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
)
from engine.models.config import ConfigFile
from engine.models.decoder import LayerBuilder
from engine.models.mtp import AS_LAST_LAYER, UNDER_MTP, HeadNames


class Family(NamedTuple):
    config: type[ConfigFile]
    build_layer: LayerBuilder
    alias: str | None = None
    """Another name for the config's ARCHITECTURE."""
    head: HeadNames | None = None
    """Set if its checkpoints may hold a multi-token head."""


FAMILIES = {
    "llama": Family(llama.Config, llama.build_layer),
    "mistral": Family(mistral.Config, mistral.build_layer),
    "ministral": Family(mistral.Config, mistral.build_layer, alias="MinistralForCausalLM"),
    "ministral3": Family(ministral3.Config, ministral3.build_layer),
    "mixtral": Family(mixtral.Config, mixtral.build_layer),
    "minimax_m2": Family(minimax_m2.Config, minimax_m2.build_layer),
    "gemma3_text": Family(gemma3.Config, gemma3.build_layer),
    "gpt_oss": Family(gpt_oss.Config, gpt_oss.build_layer),
    "glm4_moe": Family(glm4_moe.Config, glm4_moe.build_layer, head=AS_LAST_LAYER),
    "qwen2": Family(qwen2.Config, qwen2.build_layer),
    "qwen3": Family(qwen3.Config, qwen3.build_layer),
    "qwen3_moe": Family(qwen3_moe.Config, qwen3_moe.build_layer),
    "qwen3_next": Family(qwen3_next.Config, qwen3_next.build_layer, head=UNDER_MTP),
    "qwen3_5_text": Family(qwen3_5.Config, qwen3_5.build_layer, head=UNDER_MTP),
    "qwen3_5_moe_text": Family(qwen3_5_moe.Config, qwen3_5_moe.build_layer, head=UNDER_MTP),
    "deepseek_v2": Family(deepseek_v2.Config, deepseek_v2.build_layer),
    "deepseek_v3": Family(deepseek_v3.Config, deepseek_v3.build_layer, head=AS_LAST_LAYER),
    "deepseek_v32": Family(deepseek_v32.Config, deepseek_v32.build_layer, head=AS_LAST_LAYER),
    "glm_moe_dsa": Family(glm_moe_dsa.Config, glm_moe_dsa.build_layer, head=AS_LAST_LAYER),
    "kimi_k2": Family(deepseek_v3.Config, deepseek_v3.build_layer),
}
WRAPPERS = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "kimi_k25": "kimi_k2",
}
"""Multimodal types, each with the type of its language model where `text_config` names none."""


def read_config(entries: dict[str, Any]) -> tuple[ConfigFile, LayerBuilder]:
    entries = _language_model(entries)
    model_type, architectures = entries.get("model_type"), entries.get("architectures")
    family = FAMILIES.get(str(model_type))
    if family is None:
        raise StartupError(
            f"the architecture {architectures or ''} (model_type {model_type!r}) is not supported. "
            f"These types are: {', '.join(sorted([*FAMILIES, *WRAPPERS]))}"
        )
    # The architecture tells a language model from, say, a classifier of the same type.
    if architectures not in (None, [], [family.config.ARCHITECTURE], [family.alias]):
        raise StartupError(
            f"the architecture {architectures} is not supported. "
            f"With model_type {model_type!r}, only {family.config.ARCHITECTURE} is"
        )
    return family.config.read(entries), family.build_layer


def _language_model(entries: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal model only the language model is served, and its entries take precedence."""
    usual_type = WRAPPERS.get(str(entries.get("model_type")))
    if usual_type is None:
        return entries
    text = entries.get("text_config") or {}
    if not isinstance(text, dict):
        raise StartupError("config.json is not valid: text_config is not an object")
    architectures = entries.get("architectures")
    match architectures:
        case [str(name)] if name.endswith("ForConditionalGeneration"):
            architectures = None
    model_type = text.get("model_type") or usual_type
    return entries | text | {"model_type": model_type, "architectures": architectures}
