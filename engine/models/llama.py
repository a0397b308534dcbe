"""Llama 2 and 3, and the many models of their shape, such as SmolLM2."""

from engine.models.attention import GroupedAttention
from engine.models.config import ConfigFile
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import Mlp


class Config(ConfigFile, kw_only=True):
    ARCHITECTURE = "LlamaForCausalLM"


def build_layer(loader: Loader, layer: int) -> Layer:
    return Layer(GroupedAttention(loader, layer), Mlp(loader, layer))
