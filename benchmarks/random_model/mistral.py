"""Random Mistral models, and MiniMax-M2, which is stored like Mixtral."""

from benchmarks.random_model.llama import Config, Llama, Shapes


class Mistral(Llama):
    ARCHITECTURE = "MistralForCausalLM"
    CONFIG = Llama.CONFIG | {"model_type": "mistral", "sliding_window": 40}


class Ministral(Mistral):
    ARCHITECTURE = "MinistralForCausalLM"
    CONFIG = Mistral.CONFIG | {
        "model_type": "ministral",
        "head_dim": 16,
        "layer_types": ["full_attention", "sliding_attention"],
    }


class Mistral3(Llama):
    """Ministral 3 under a vision tower."""

    ARCHITECTURE = "Ministral3ForCausalLM"
    CONFIG = Llama.CONFIG | {
        "model_type": "ministral3",
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 128.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.2,
        },
    }

    def stored_config(self) -> Config:
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        return {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "tie_word_embeddings": self.config["tie_word_embeddings"],
            "text_config": self.config,
            "vision_config": vision | {"model_type": "pixtral", "num_attention_heads": 1},
        }

    def stored_name(self, name: str) -> str:
        return f"language_model.{name}"

    def unused(self) -> Shapes:
        yield "vision_tower.ln_pre.weight", (8,)


class Mixtral(Llama):
    ARCHITECTURE = "MixtralForCausalLM"
    CONFIG = Llama.CONFIG | {
        "model_type": "mixtral",
        "intermediate_size": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    PROJECTIONS = ("w1", "w3", "w2")
    CHOICE_BIAS: str | None = None

    def feed_forward(self, prefix: str, layer: int) -> Shapes:
        count, size = self.config["num_local_experts"], self.config["intermediate_size"]
        return self.experts(f"model.layers.{layer}.block_sparse_moe", count, size, self.CHOICE_BIAS)


class MiniMaxM2(Mixtral):
    ARCHITECTURE = "MiniMaxM2ForCausalLM"
    CONFIG = Mixtral.CONFIG | {"model_type": "minimax_m2", "head_dim": 32, "rotary_dim": 16}
    CHOICE_BIAS = "e_score_correction_bias"

    def attention(self, prefix: str, layer: int) -> Shapes:
        yield from super().attention(prefix, layer)
        yield f"{prefix}.q_norm.weight", (self.heads * self.head_dim,)
        yield f"{prefix}.k_norm.weight", (self.config["num_key_value_heads"] * self.head_dim,)
