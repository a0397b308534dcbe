"""Random Qwen3-Next and Qwen3.5 models."""

from torch import Tensor

from benchmarks.random_model.llama import Config, Llama, Shapes, linear
from benchmarks.random_model.qwen import Qwen3

_EXPERTS: Config = {
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


class Hybrid(Llama):
    """Gated delta layers between layers of gated attention, with experts if the config has any."""

    CONFIG = Qwen3.CONFIG | {
        "num_hidden_layers": 4,
        "full_attention_interval": 2,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
    }
    NORM_OFFSET = 1.0

    def values(self, name: str, noise: Tensor) -> Tensor:
        if name.endswith("A_log"):
            return noise - 3  # a slow decay, so that a wrong state changes the output for long
        if name.endswith("linear_attn.norm.weight"):
            return 1 + 0.1 * noise
        return super().values(name, noise)

    def gain(self, module: str) -> float:
        """Half of q_proj is gates, so q_norm alone makes attention sharp.

        A state carries each tipped choice of experts on to later tokens. Embeddings as large as
        what a layer adds keep such errors from growing.
        """
        gains: dict[str, float] = {"q_proj": 1, "embed_tokens": self.hidden**0.5}
        return gains.get(module, super().gain(module))

    def attention(self, prefix: str, layer: int) -> Shapes:
        config = self.config
        if types := config.get("layer_types"):
            recurrent = types[layer] == "linear_attention"
        else:
            recurrent = (layer + 1) % config["full_attention_interval"] != 0
        if recurrent:
            yield from self.delta_net(f"model.layers.{layer}.linear_attn")
            return
        for name, (outputs, *inputs) in super().attention(prefix, layer):
            yield name, (2 * outputs if ".q_proj." in name else outputs, *inputs)
        yield from self.head_norms(prefix)

    def delta_net(self, prefix: str) -> Shapes:
        config = self.config
        heads, width = config["linear_num_value_heads"], config["linear_value_head_dim"]
        values = heads * width
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        for name, outputs in self.delta_projections(channels, values, heads).items():
            yield from linear(f"{prefix}.in_proj_{name}", outputs, self.hidden)
        yield f"{prefix}.conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])
        yield f"{prefix}.A_log", (heads,)
        yield f"{prefix}.dt_bias", (heads,)
        yield f"{prefix}.norm.weight", (width,)
        yield from linear(f"{prefix}.out_proj", self.hidden, values)

    def delta_projections(self, channels: int, values: int, heads: int) -> dict[str, int]:
        return {"qkv": channels, "z": values, "b": heads, "a": heads}

    def feed_forward(self, prefix: str, layer: int) -> Shapes:
        config = self.config
        if not config.get("num_experts") or layer in config.get("mlp_only_layers", []):
            yield from super().feed_forward(prefix, layer)
            return
        yield from self.experts(prefix, config["num_experts"], config["moe_intermediate_size"])
        yield from self.mlp(f"{prefix}.shared_expert", config["shared_expert_intermediate_size"])
        yield from linear(f"{prefix}.shared_expert_gate", 1, self.hidden)

    def unused(self) -> Shapes:
        yield "mtp.norm.weight", (self.hidden,)

    def head(self) -> Shapes:
        """Its layer is like the model's last, which has full attention."""
        last = self.config["num_hidden_layers"] - 1
        for name, shape in self.layer(last):
            yield name.replace(f"model.layers.{last}", "mtp.layers.0"), shape
        yield from linear("mtp.fc", self.hidden, 2 * self.hidden)
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            yield f"mtp.{norm}.weight", (self.hidden,)


class Qwen3Next(Hybrid):
    ARCHITECTURE = "Qwen3NextForCausalLM"
    CONFIG = Hybrid.CONFIG | _EXPERTS | {"model_type": "qwen3_next"}

    def delta_projections(self, channels: int, values: int, heads: int) -> dict[str, int]:
        return {"qkvz": channels + values, "ba": 2 * heads}


class Qwen35(Hybrid):
    """The text model alone, as transformers saves a fine-tune."""

    ARCHITECTURE = "Qwen3_5ForCausalLM"
    CONFIG = Hybrid.CONFIG | {
        "model_type": "qwen3_5_text",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    }


class Qwen35Moe(Qwen35):
    """As it is published: under a vision tower, and with a layer's experts in two tensors."""

    ARCHITECTURE = "Qwen3_5MoeForCausalLM"
    CONFIG = Qwen35.CONFIG | _EXPERTS | {"model_type": "qwen3_5_moe_text"}

    def stored_config(self) -> Config:
        left_out = ("architectures", "intermediate_size")
        return {
            "architectures": ["Qwen3_5MoeForConditionalGeneration"],
            "model_type": "qwen3_5_moe",
            "tie_word_embeddings": self.config["tie_word_embeddings"],
            "text_config": {k: v for k, v in self.config.items() if k not in left_out},
            "vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1},
        }

    def stored_name(self, name: str) -> str:
        return name.replace("model.", "model.language_model.")

    def experts(self, prefix: str, count: int, size: int, choice_bias: str | None = None) -> Shapes:
        yield from linear(f"{prefix}.gate", count, self.hidden)
        yield f"{prefix}.experts.gate_up_proj", (count, 2 * size, self.hidden)
        yield f"{prefix}.experts.down_proj", (count, self.hidden, size)

    def unused(self) -> Shapes:
        yield from super().unused()
        yield "model.visual.merger.norm.weight", (8,)
