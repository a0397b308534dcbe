"""The model families, by config.json's `model_type`."""

from typing import Any, NamedTuple

from engine.errors import StartupError
from engine.models import deepseek_v2, deepseek_v3, gemma3, llama, mistral, qwen2, qwen3, qwen3_moe
from engine.models.config import ConfigFile
from engine.models.decoder import LayerBuilder


class Family(NamedTuple):
    config: type[ConfigFile]
    build_layer: LayerBuilder


FAMILIES = {
    "llama": Family(llama.Config, llama.build_layer),
    "mistral": Family(mistral.Config, mistral.build_layer),
    "gemma3_text": Family(gemma3.Config, gemma3.build_layer),
    "qwen2": Family(qwen2.Config, qwen2.build_layer),
    "qwen3": Family(qwen3.Config, qwen3.build_layer),
    "qwen3_moe": Family(qwen3_moe.Config, qwen3_moe.build_layer),
    "deepseek_v2": Family(deepseek_v2.Config, deepseek_v2.build_layer),
    "deepseek_v3": Family(deepseek_v3.Config, deepseek_v3.build_layer),
}


def read_config(entries: dict[str, Any]) -> tuple[ConfigFile, LayerBuilder]:
    entries = gemma3.text_part(entries)
    model_type, architectures = entries.get("model_type"), entries.get("architectures")
    family = FAMILIES.get(str(model_type))
    # The architecture tells a language model from, say, a classifier of the same type.
    if family is None or architectures not in (None, [], [family.config.ARCHITECTURE]):
        supported = ", ".join(family.config.ARCHITECTURE for family in FAMILIES.values())
        raise StartupError(
            f"the architecture {architectures or ''} (model_type {model_type!r}) is not supported. "
            f"These are: {supported}"
        )
    return family.config.read(entries), family.build_layer
