"""The text side of Qwen3.5-MoE: Qwen3.5, with Qwen3-Next's experts in every layer."""

from msgspec.structs import replace

from engine.models import qwen3_5, qwen3_next
from engine.models.config import ModelConfig, Size


class Config(qwen3_next.Config, kw_only=True):
    ARCHITECTURE = "Qwen3_5MoeForCausalLM"
    # transformers ignores these three here, and other servers apply them.
    ONLY = qwen3_next.Config.ONLY | {
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }
    ROPE_NOTES = qwen3_5.Config.ROPE_NOTES

    intermediate_size: Size = 512  # no layer has a dense MLP, and config.json leaves it out
    num_experts: Size = 256
    num_experts_per_tok: Size = 8

    def normalise(self) -> ModelConfig:
        return replace(super().normalise(), mlp_size=self.moe_intermediate_size)


build_layer = qwen3_5.build_layer
