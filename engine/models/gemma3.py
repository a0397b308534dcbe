"""Gemma 3 text: sliding and full layers, each with its own rope, and norms around both halves."""

from msgspec.structs import replace
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.batch import Batch
from engine.models.attention import GroupedAttention
from engine.models.config import ConfigFile, ModelConfig, Positive, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import Mlp
from engine.models.rope import RopeConfig


class Config(ConfigFile, kw_only=True):
    ARCHITECTURE = "Gemma3ForCausalLM"

    vocab_size: Size = 262_208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256.0
    sliding_window: Size | None = 4096
    # The older spellings of layer_types and rope_parameters.
    sliding_window_pattern: Size = 6
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10_000.0

    def activation(self) -> str:
        return self.hidden_activation

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self, sliding: bool) -> RopeConfig:
        by_type = self.rope_parameters or {}
        for key, value in by_type.items():
            if key not in ("sliding_attention", "full_attention") or not isinstance(value, dict):
                raise StartupError(f"rope_parameters must be given per layer type, not as {key!r}")
        if sliding:
            parameters, theta = by_type.get("sliding_attention"), self.rope_local_base_freq
        else:
            parameters = by_type.get("full_attention", {}) | (self.rope_scaling or {})
            theta = self.rope_theta
        return RopeConfig.read(parameters, theta, self.max_position_embeddings)

    def normalise(self) -> ModelConfig:
        return replace(
            super().normalise(),
            scale=self.query_pre_attn_scalar**-0.5,
            embedding_scale=self.hidden_size**0.5,
            norm_offset=1.0,
        )


class SandwichLayer(Layer):
    """Each half's result is normalised before it joins the residual."""

    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(
            GroupedAttention(loader, layer, qk_norm=True),
            Mlp(loader, layer, norm="pre_feedforward_layernorm"),
        )
        self.kernels = loader.kernels
        self.after_attention = loader.norm(f"model.layers.{layer}.post_attention_layernorm")
        self.after_mlp = loader.norm(f"model.layers.{layer}.post_feedforward_layernorm")

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        attended = self.attention(hidden, batch, residual=None)
        hidden = self.kernels.rms_norm(attended, self.after_attention, residual=hidden)
        mixed = self.mlp(hidden, residual=None)
        return self.kernels.rms_norm(mixed, self.after_mlp, residual=hidden)


build_layer = SandwichLayer
