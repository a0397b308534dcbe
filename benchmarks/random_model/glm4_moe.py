"""A random GLM-4.5."""

from benchmarks.random_model.deepseek import SharedExperts
from benchmarks.random_model.llama import Shapes, linear


class Glm4Moe(SharedExperts):
    ARCHITECTURE = "Glm4MoeForCausalLM"
    CONFIG = SharedExperts.CONFIG | {
        "model_type": "glm4_moe",
        "num_hidden_layers": 2,
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }

    def attention(self, prefix: str, layer: int) -> Shapes:
        yield from self.projections(prefix, self.config["attention_bias"], output_bias=False)
        if self.config["use_qk_norm"]:
            yield from self.head_norms(prefix)

    def unused(self) -> Shapes:
        """A piece of the multi-token head, which is stored as one more layer."""
        prefix = f"model.layers.{self.config['num_hidden_layers']}"
        yield from linear(f"{prefix}.eh_proj", self.hidden, 2 * self.hidden)
