"""gpt-oss: sinks in attention, a window in every other layer, and biased, clamped experts."""

from typing import Any

from msgspec.structs import replace

from engine.models import mixtral
from engine.models.attention import GroupedAttention
from engine.models.config import ModelConfig, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import MlpNames, feed_forward

_NAMES = MlpNames(router="router", biases=True)
_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class Config(mixtral.Config, kw_only=True):
    ARCHITECTURE = "GptOssForCausalLM"
    ONLY = mixtral.Config.ONLY | {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}

    head_dim: Size | None = 64
    attention_bias: bool = True
    rope_theta: float = 150_000.0
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4

    def rope_entries(self) -> dict[str, Any]:
        return super().rope_entries() or _ROPE

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def normalise(self) -> ModelConfig:
        return replace(super().normalise(), activation="clamped_swiglu")


def build_layer(loader: Loader, layer: int) -> Layer:
    return Layer(GroupedAttention(loader, layer, sinks=True), feed_forward(loader, layer, _NAMES))
