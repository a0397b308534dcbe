"""Random models with sparse attention: DeepSeek-V3's, with an indexer."""

from benchmarks.random_model.deepseek import DeepseekV3
from benchmarks.random_model.llama import Shapes, linear


class DeepseekV32(DeepseekV3):
    ARCHITECTURE = "DeepseekV32ForCausalLM"
    CONFIG = DeepseekV3.CONFIG | {
        "model_type": "deepseek_v32",
        "num_hidden_layers": 2,
        "index_n_heads": 16,
        "index_head_dim": 32,
        "index_topk": 32,
    }

    def attention(self, prefix: str, layer: int) -> Shapes:
        yield from super().attention(prefix, layer)
        config, prefix = self.config, f"{prefix}.indexer"
        if (config.get("indexer_types") or [])[layer : layer + 1] == ["shared"]:
            return
        heads, width = config["index_n_heads"], config["index_head_dim"]
        yield from linear(f"{prefix}.wq_b", heads * width, config["q_lora_rank"])
        yield from linear(f"{prefix}.wk", width, self.hidden)
        yield from ((f"{prefix}.k_norm.{part}", (width,)) for part in ("weight", "bias"))
        yield from linear(f"{prefix}.weights_proj", heads, self.hidden)


class GlmMoeDsa(DeepseekV32):
    ARCHITECTURE = "GlmMoeDsaForCausalLM"
    CONFIG = DeepseekV32.CONFIG | {
        "model_type": "glm_moe_dsa",
        "n_group": 1,
        "topk_group": 1,
        "indexer_types": ["full", "shared"],
    }
