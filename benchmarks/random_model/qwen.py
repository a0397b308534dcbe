"""Random Qwen2 and Qwen3 models."""

from benchmarks.random_model.llama import Llama, Shapes


class Qwen2(Llama):
    ARCHITECTURE = "Qwen2ForCausalLM"
    CONFIG = Llama.CONFIG | {"model_type": "qwen2"}

    def attention(self, prefix: str, layer: int) -> Shapes:
        yield from self.projections(prefix, qkv_bias=True, output_bias=False)


class Qwen3(Llama):
    ARCHITECTURE = "Qwen3ForCausalLM"
    CONFIG = Llama.CONFIG | {"model_type": "qwen3", "head_dim": 32}

    def attention(self, prefix: str, layer: int) -> Shapes:
        yield from super().attention(prefix, layer)
        yield from self.head_norms(prefix)


class Qwen3Moe(Qwen3):
    ARCHITECTURE = "Qwen3MoeForCausalLM"
    CONFIG = Qwen3.CONFIG | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": 128,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    }

    def feed_forward(self, prefix: str, layer: int) -> Shapes:
        config = self.config
        step = config.get("decoder_sparse_step", 1)
        if layer in config.get("mlp_only_layers", []) or (layer + 1) % step:
            return super().feed_forward(prefix, layer)
        return self.experts(prefix, config["num_experts"], config["moe_intermediate_size"])
