"""GLM-4.5 to 4.7: grouped-query attention with partial rope, and DeepSeek-V3's experts."""

from msgspec import UNSET
from msgspec.structs import replace

from engine.models.attention import GroupedAttention
from engine.models.config import ConfigFile, Count, ExpertConfig, ModelConfig, Positive, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import feed_forward


class Config(ConfigFile, kw_only=True):
    ARCHITECTURE = "Glm4MoeForCausalLM"
    PARTIAL_ROPE = 0.5

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size = 128
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def normalise(self) -> ModelConfig:
        experts = ExpertConfig(
            layers=tuple(range(self.first_k_dense_replace, self.num_hidden_layers)),
            count=self.n_routed_experts,
            size=self.moe_intermediate_size,
            shared_size=self.moe_intermediate_size * self.n_shared_experts,
            top_k=self.num_experts_per_tok,
            scoring="sigmoid",
            biased=True,
            groups=self.n_group,
            top_groups=self.topk_group,
            group_top=2,
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        return replace(super().normalise(), experts=experts, qk_norm=self.use_qk_norm or UNSET)


def build_layer(loader: Loader, layer: int) -> Layer:
    config = loader.config
    attention = GroupedAttention(
        loader, layer, qkv_bias=config.attention_bias, qk_norm=bool(config.qk_norm)
    )
    return Layer(attention, feed_forward(loader, layer))
