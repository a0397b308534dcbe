"""Random models with latent attention: DeepSeek's, and Kimi K2, which has V3's layers."""

from benchmarks.random_model.llama import Config, Llama, Shapes, linear


class SharedExperts(Llama):
    """DeepSeek's feed-forward half: dense layers first, then routed and shared experts."""

    CONFIG = Llama.CONFIG | {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
    }
    CHOICE_BIAS: str | None = "gate.e_score_correction_bias"

    def head(self) -> Shapes:
        """It is stored as one more layer, with copies of the embedding and the output matrix."""
        prefix, hidden = f"model.layers.{self.config['num_hidden_layers']}", self.hidden
        yield from self.layer(self.config["num_hidden_layers"])
        yield from linear(f"{prefix}.eh_proj", hidden, 2 * hidden)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            yield f"{prefix}.{norm}.weight", (hidden,)
        for copy in ("embed_tokens", "shared_head.head"):
            yield from linear(f"{prefix}.{copy}", self.config["vocab_size"], hidden)

    def feed_forward(self, prefix: str, layer: int) -> Shapes:
        config = self.config
        if layer < config["first_k_dense_replace"]:
            yield from super().feed_forward(prefix, layer)
            return
        size = config["moe_intermediate_size"]
        yield from self.experts(prefix, config["n_routed_experts"], size, self.CHOICE_BIAS)
        if shared := config["n_shared_experts"]:
            yield from self.mlp(f"{prefix}.shared_experts", shared * size)


class Latent(SharedExperts):
    CONFIG = SharedExperts.CONFIG | {
        "num_key_value_heads": 8,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    }

    def attention(self, prefix: str, layer: int) -> Shapes:
        config, hidden, heads = self.config, self.hidden, self.heads
        plain, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
        q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
        bias = config.get("attention_bias", False)
        if q_rank is None:
            yield from linear(f"{prefix}.q_proj", heads * (plain + rope), hidden)
        else:
            yield from linear(f"{prefix}.q_a_proj", q_rank, hidden, bias)
            yield f"{prefix}.q_a_layernorm.weight", (q_rank,)
            yield from linear(f"{prefix}.q_b_proj", heads * (plain + rope), q_rank)
        yield from linear(f"{prefix}.kv_a_proj_with_mqa", kv_rank + rope, hidden, bias)
        yield f"{prefix}.kv_a_layernorm.weight", (kv_rank,)
        yield from linear(f"{prefix}.kv_b_proj", heads * (plain + value), kv_rank)
        yield from linear(f"{prefix}.o_proj", hidden, heads * value, bias)


class DeepseekV2(Latent):
    ARCHITECTURE = "DeepseekV2ForCausalLM"
    CONFIG = Latent.CONFIG | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "topk_method": "greedy",
    }
    CHOICE_BIAS = None


class DeepseekV3(Latent):
    ARCHITECTURE = "DeepseekV3ForCausalLM"
    CONFIG = Latent.CONFIG | {
        "model_type": "deepseek_v3",
        "n_group": 4,
        "topk_group": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
    }


class KimiK2(DeepseekV3):
    CONFIG = DeepseekV3.CONFIG | {
        "model_type": "kimi_k2",
        "num_hidden_layers": 2,
        "n_group": 1,
        "topk_group": 1,
        "rope_scaling": {
            "type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 128,
            "beta_fast": 1.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    }


class KimiK25(KimiK2):
    def stored_config(self) -> Config:
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        return {
            "architectures": ["KimiK25ForConditionalGeneration"],
            "model_type": "kimi_k25",
            "tie_word_embeddings": self.config["tie_word_embeddings"],
            "text_config": self.config,
            "vision_config": vision | {"num_attention_heads": 1},
        }

    def stored_name(self, name: str) -> str:
        return f"language_model.{name}"

    def unused(self) -> Shapes:
        yield "vision_tower.encoder.final_layernorm.weight", (8,)
