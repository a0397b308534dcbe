"""The text side of Qwen3.5: Qwen3-Next's layers, with a dense MLP and plainly stored projections.

Its rope has a section for each axis of an image. Text has one position on all axes, so for text
that is ordinary rope.
"""

from engine.models import qwen3_next
from engine.models.config import Size
from engine.models.decoder import Layer
from engine.models.delta import DeltaNet
from engine.models.loader import Loader
from engine.models.tensors import Slice


class Config(qwen3_next.HybridConfig, kw_only=True):
    ARCHITECTURE = "Qwen3_5ForCausalLM"
    ROPE_NOTES = ("mrope_section", "mrope_interleaved")

    num_key_value_heads: Size | None = 4


class SeparateDeltaNet(DeltaNet):
    def qkvz_slices(self) -> list[Slice]:
        qkv = [self.projection("in_proj_qkv", self.channels, own) for own in self.own_channels()]
        return [*qkv, self.projection("in_proj_z", self.all_values, self.values)]

    def ba_slices(self) -> list[Slice]:
        names = ("in_proj_b", "in_proj_a")
        return [self.projection(name, self.all_value_heads, self.value_heads) for name in names]


def build_layer(loader: Loader, layer: int) -> Layer:
    return qwen3_next.build_layer(loader, layer, SeparateDeltaNet)
