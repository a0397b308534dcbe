"""A random Llama. Every other family is a subclass that overrides what differs."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]


def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


class Llama:
    """Tensors are drawn in the order of their shapes, so that order fixes a seed's weights."""

    ARCHITECTURE = "LlamaForCausalLM"
    CONFIG: ClassVar[Config] = {
        "model_type": "llama",
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
        "torch_dtype": "bfloat16",
    }
    NORMS: tuple[str, ...] = ("input", "post_attention")
    PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
    NORM_OFFSET = 0.0
    """What the model adds to every stored norm weight."""

    def __init__(self, overrides: Config) -> None:
        self.config: Config = {"architectures": [self.ARCHITECTURE]} | self.CONFIG | overrides
        self.hidden: int = self.config["hidden_size"]
        self.heads: int = self.config["num_attention_heads"]
        self.head_dim: int = self.config.get("head_dim") or self.hidden // self.heads

    def stored_config(self) -> Config:
        return self.config

    def stored_name(self, name: str) -> str:
        return name

    def tensors(self, generator: torch.Generator, head: bool = False) -> dict[str, Tensor]:
        def draw(name: str, shape: tuple[int, ...]) -> Tensor:
            noise = torch.randn(shape, generator=generator, device=generator.device)
            values = self.values(name, noise)
            if name.endswith("e_score_correction_bias"):
                return values.cpu()  # fp32 in real checkpoints too
            return values.to(getattr(torch, self.config["torch_dtype"])).cpu()

        used = {self.stored_name(name): draw(name, shape) for name, shape in self.shapes()}
        others = [*self.unused(), *(self.head() if head else ())]
        return used | {name: draw(name, shape) for name, shape in others}

    def values(self, name: str, noise: Tensor) -> Tensor:
        """A tensor's values, from standard normal noise of its shape."""
        if name.endswith("e_score_correction_bias"):
            return 0.05 * noise
        if name.endswith("bias"):
            return 0.2 * noise
        gain = self.gain(name.split(".")[-2])
        if name.endswith("norm.weight") or "pre_fc_norm" in name:
            return gain * (1 + 0.1 * noise) - self.NORM_OFFSET
        spread: float = gain * noise.shape[-1] ** -0.5
        return spread * noise

    def gain(self, module: str) -> float:
        """Queries are scaled up to make attention sharp, and the last norm to spread the logits."""
        return 2 if module in ("q_proj", "q_b_proj", "q_norm", "norm") else 1

    def shapes(self) -> Shapes:
        config = self.config
        yield "model.embed_tokens.weight", (config["vocab_size"], self.hidden)
        for layer in range(config["num_hidden_layers"]):
            yield from self.layer(layer)
        yield "model.norm.weight", (self.hidden,)
        if not config["tie_word_embeddings"]:
            yield "lm_head.weight", (config["vocab_size"], self.hidden)

    def unused(self) -> Shapes:
        """What real checkpoints hold beside the language model, named as it is stored."""
        yield from ()

    def head(self) -> Shapes:
        """Its multi-token head, named as it is stored."""
        raise ValueError(f"{self.config['model_type']} models have no multi-token head")

    def layer(self, layer: int) -> Shapes:
        prefix = f"model.layers.{layer}"
        yield from ((f"{prefix}.{norm}_layernorm.weight", (self.hidden,)) for norm in self.NORMS)
        yield from self.attention(f"{prefix}.self_attn", layer)
        yield from self.feed_forward(f"{prefix}.mlp", layer)

    def attention(self, prefix: str, layer: int) -> Shapes:
        bias = self.config.get("attention_bias", False)
        yield from self.projections(prefix, qkv_bias=bias, output_bias=bias)

    def projections(self, prefix: str, qkv_bias: bool, output_bias: bool) -> Shapes:
        kv_heads = self.config["num_key_value_heads"]
        for part, heads in (("q", self.heads), ("k", kv_heads), ("v", kv_heads)):
            yield from linear(f"{prefix}.{part}_proj", heads * self.head_dim, self.hidden, qkv_bias)
        yield from linear(f"{prefix}.o_proj", self.hidden, self.heads * self.head_dim, output_bias)

    def head_norms(self, prefix: str) -> Shapes:
        yield from ((f"{prefix}.{part}_norm.weight", (self.head_dim,)) for part in "qk")

    def feed_forward(self, prefix: str, layer: int) -> Shapes:
        yield from self.mlp(prefix, self.config["intermediate_size"])

    def mlp(self, prefix: str, size: int) -> Shapes:
        gate, up, down = (f"{prefix}.{name}" for name in self.PROJECTIONS)
        bias = self.config.get("mlp_bias", False)
        yield from linear(gate, size, self.hidden, bias)
        yield from linear(up, size, self.hidden, bias)
        yield from linear(down, self.hidden, size, bias)

    def experts(self, prefix: str, count: int, size: int, choice_bias: str | None = None) -> Shapes:
        yield from linear(f"{prefix}.gate", count, self.hidden)
        if choice_bias:
            yield f"{prefix}.{choice_bias}", (count,)
        for expert in range(count):
            yield from self.mlp(f"{prefix}.experts.{expert}", size)
