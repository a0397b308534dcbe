"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and an optional window in later layers."""

from engine.errors import StartupError
from engine.models.attention import GroupedAttention
from engine.models.config import ConfigFile, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import Mlp


class Config(ConfigFile, kw_only=True):
    ARCHITECTURE = "Qwen2ForCausalLM"

    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    def window(self) -> int | None:
        window = self.sliding_window if self.use_sliding_window else None
        if window is not None and window < 1:
            raise StartupError(f"sliding_window = {window} is not a window")
        return window

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers


def build_layer(loader: Loader, layer: int) -> Layer:
    return Layer(GroupedAttention(loader, layer, qkv_bias=True), Mlp(loader, layer))
