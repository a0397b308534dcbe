"""Mistral and Ministral: Llama's layers with a sliding window in all of them, or in some."""

from typing import Annotated

from msgspec import Meta

from engine.errors import StartupError
from engine.models import llama
from engine.models.config import ConfigFile, Size


class Config(ConfigFile, kw_only=True):
    ARCHITECTURE = "MistralForCausalLM"

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | Annotated[list[Size | None], Meta(min_length=1)] | None = 4096
    """A list is Mistral's own spelling of layer_types: a pattern that repeats over the layers."""

    def pattern(self) -> list[int | None]:
        window = self.sliding_window
        return window if isinstance(window, list) else [window]

    def window(self) -> int | None:
        sizes = {size for size in self.pattern() if size}
        if len(sizes) > 1:
            raise StartupError(f"sliding_window = {self.sliding_window} has more than one size")
        return max(sizes, default=None)

    def slides(self, layer: int) -> bool:
        pattern = self.pattern()
        return pattern[layer % len(pattern)] is not None


build_layer = llama.build_layer
