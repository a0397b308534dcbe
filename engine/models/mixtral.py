"""Mixtral: Mistral with routed experts in every layer."""

from msgspec.structs import replace

from engine.models import mistral
from engine.models.attention import GroupedAttention
from engine.models.config import ExpertConfig, ModelConfig, Positive, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import MlpNames, feed_forward

NAMES = MlpNames(block="block_sparse_moe", projections=("w1", "w3", "w2"))


class Config(mistral.Config, kw_only=True):
    ARCHITECTURE = "MixtralForCausalLM"

    rms_norm_eps: Positive = 1e-5
    rope_theta: float = 1_000_000.0
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def experts(self) -> ExpertConfig:
        return ExpertConfig(
            layers=tuple(range(self.num_hidden_layers)),
            count=self.num_local_experts,
            size=self.intermediate_size,
            top_k=self.num_experts_per_tok,
            normalize=True,
        )

    def normalise(self) -> ModelConfig:
        return replace(super().normalise(), experts=self.experts())


def build_layer(loader: Loader, layer: int) -> Layer:
    return Layer(GroupedAttention(loader, layer), feed_forward(loader, layer, NAMES))
