"""DeepSeek-V3, R1 and Kimi K2: V2's layers, routed by sigmoid scores with a load-balancing bias."""

from msgspec.structs import replace

from engine.models import deepseek_v2
from engine.models.config import ConfigFile, Count, ExpertConfig, Size


class Config(deepseek_v2.Config, kw_only=True):
    ARCHITECTURE = "DeepseekV3ForCausalLM"
    ONLY = ConfigFile.ONLY | {
        "moe_layer_freq": (1,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }

    max_position_embeddings: Size = 4096
    first_k_dense_replace: Count = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: Size = 256
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Size = 8
    routed_scaling_factor: float = 2.5
    topk_method: str | None = "noaux_tc"
    n_group: Size | None = 8
    topk_group: Size | None = 4
    norm_topk_prob: bool = True

    def experts(self) -> ExpertConfig:
        return replace(
            super().experts(),
            scoring="sigmoid",
            biased=True,
            group_top=2,
            normalize=self.norm_topk_prob,
        )


build_layer = deepseek_v2.build_layer
