"""Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from engine.models import qwen2
from engine.models.attention import GroupedAttention
from engine.models.config import Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import Mlp


class Config(qwen2.Config, kw_only=True):
    ARCHITECTURE = "Qwen3ForCausalLM"

    head_dim: Size | None = 128


def build_layer(loader: Loader, layer: int) -> Layer:
    return Layer(GroupedAttention(loader, layer, qk_norm=True), Mlp(loader, layer))
