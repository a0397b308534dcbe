"""Qwen3-MoE: Qwen3's attention, and routed experts in most or all layers."""

from msgspec.structs import replace

from engine.models import qwen2
from engine.models.attention import GroupedAttention
from engine.models.config import ExpertConfig, ModelConfig, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import feed_forward


class Config(qwen2.Config, kw_only=True):
    ARCHITECTURE = "Qwen3MoeForCausalLM"

    num_key_value_heads: Size | None = 4
    moe_intermediate_size: Size = 768
    num_local_experts: Size | None = None
    num_experts: Size = 128  # the older spelling of num_local_experts
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def slides(self, layer: int) -> bool:
        return True  # this family has no max_window_layers

    def normalise(self) -> ModelConfig:
        step = self.decoder_sparse_step
        sparse = range(step - 1, self.num_hidden_layers, step)
        experts = ExpertConfig(
            layers=tuple(layer for layer in sparse if layer not in (self.mlp_only_layers or ())),
            count=self.num_local_experts or self.num_experts,
            size=self.moe_intermediate_size,
            top_k=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
        )
        return replace(super().normalise(), experts=experts)


def build_layer(loader: Loader, layer: int) -> Layer:
    return Layer(GroupedAttention(loader, layer, qk_norm=True), feed_forward(loader, layer))
