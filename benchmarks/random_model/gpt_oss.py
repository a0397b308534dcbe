"""A random gpt-oss, with its experts in bf16."""

from torch import Tensor

from benchmarks.random_model.llama import Llama, Shapes, linear


class GptOss(Llama):
    ARCHITECTURE = "GptOssForCausalLM"
    CONFIG = Llama.CONFIG | {
        "model_type": "gpt_oss",
        "intermediate_size": 128,
        "head_dim": 32,
        "attention_bias": True,
        "sliding_window": 40,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 7.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
            "truncate": False,
        },
    }

    def attention(self, prefix: str, layer: int) -> Shapes:
        yield from super().attention(prefix, layer)
        yield f"{prefix}.sinks", (self.heads,)

    def feed_forward(self, prefix: str, layer: int) -> Shapes:
        """The experts are fused: [experts, inputs, outputs], with gate and up interleaved."""
        count, size = self.config["num_local_experts"], self.config["intermediate_size"]
        yield from linear(f"{prefix}.router", count, self.hidden, bias=True)
        yield f"{prefix}.experts.gate_up_proj", (count, self.hidden, 2 * size)
        yield f"{prefix}.experts.gate_up_proj_bias", (count, 2 * size)
        yield f"{prefix}.experts.down_proj", (count, size, self.hidden)
        yield f"{prefix}.experts.down_proj_bias", (count, self.hidden)

    def values(self, name: str, noise: Tensor) -> Tensor:
        if name.endswith("sinks"):
            return 4 + noise  # near the best keys' scores, so that a sink takes a real share
        if name.endswith("gate_up_proj_bias"):
            return noise
        if name.endswith("_proj"):
            # Gate and up are large enough to reach their clamps, and down makes up for that.
            spread: float = (0.1 if name.endswith("down_proj") else 4) * noise.shape[1] ** -0.5
            return spread * noise
        return super().values(name, noise)
