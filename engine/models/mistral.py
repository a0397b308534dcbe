"""Mistral: Llama's layers with a sliding window."""

from engine.models import llama
from engine.models.config import ConfigFile, Size


class Config(ConfigFile, kw_only=True):
    ARCHITECTURE = "MistralForCausalLM"

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096

    def window(self) -> int | None:
        return self.sliding_window


build_layer = llama.build_layer
