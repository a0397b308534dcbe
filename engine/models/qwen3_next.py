"""Qwen3-Next: three gated delta layers to each layer of gated attention, and many small experts."""

from itertools import accumulate, pairwise

from msgspec.structs import replace
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.batch import Batch
from engine.kernels.interface import Attention, DeltaHead
from engine.models.attention import GroupedAttention
from engine.models.config import ConfigFile, Count, ExpertConfig, ModelConfig, Size
from engine.models.decoder import Layer
from engine.models.delta import DeltaNet
from engine.models.delta_config import DeltaConfig
from engine.models.loader import Loader
from engine.models.mlp import MlpNames, feed_forward
from engine.models.tensors import Slice

_MLP = MlpNames(shared="shared_expert", shared_gate="shared_expert_gate")


class HybridConfig(ConfigFile, kw_only=True):
    """All but the experts, which the dense Qwen3.5 lacks."""

    ONLY = ConfigFile.ONLY | {
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        "attn_output_gate": (True,),
        "use_sliding_window": (False,),
    }
    LAYER_TYPES = ("full_attention", "linear_attention")
    PARTIAL_ROPE = 0.25

    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    full_attention_interval: Size = 4  # the older spelling of layer_types
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    def normalise(self) -> ModelConfig:
        config = replace(super().normalise(), norm_offset=1.0)
        layers = tuple(filter(self.is_recurrent, range(self.num_hidden_layers)))
        if len(layers) == self.num_hidden_layers:
            raise StartupError("a model without a full_attention layer is not supported")
        if not layers:
            return config
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys or keys % config.kv_heads:
            raise StartupError(
                f"linear_num_key_heads = {keys} must divide linear_num_value_heads = {values}, "
                f"and be a multiple of num_key_value_heads = {config.kv_heads}"
            )
        head = DeltaHead(
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            values=values // keys,
            taps=self.linear_conv_kernel_dim,
        )
        return replace(config, delta=DeltaConfig(layers=layers, key_heads=keys, head=head))

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval != 0
        return self.layer_types[layer] == "linear_attention"


class Config(HybridConfig, kw_only=True):
    ARCHITECTURE = "Qwen3NextForCausalLM"

    num_experts: Count = 512
    num_experts_per_tok: Size = 10
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def normalise(self) -> ModelConfig:
        if not self.num_experts:
            return super().normalise()
        step = self.decoder_sparse_step
        sparse = range(step - 1, self.num_hidden_layers, step)
        experts = ExpertConfig(
            layers=tuple(layer for layer in sparse if layer not in (self.mlp_only_layers or ())),
            count=self.num_experts,
            size=self.moe_intermediate_size,
            shared_size=self.shared_expert_intermediate_size,
            top_k=self.num_experts_per_tok,
            normalize=self.norm_topk_prob,
        )
        return replace(super().normalise(), experts=experts)


class GatedAttention(GroupedAttention):
    """q_proj gives each head a query and then a gate, whose sigmoid weighs the head's output."""

    def query_slices(self, loader: Loader) -> list[Slice]:
        config, width = loader.config, loader.config.head_dim
        name, shape = f"{self.prefix}.q_proj.weight", (2 * config.heads * width, config.hidden_size)
        starts = [(2 * head + half) * width for half in (0, 1) for head in loader.heads]
        return [Slice(name, shape, range(start, start + width)) for start in starts]

    def attend(self, hidden: Tensor, attention: Attention, batch: Batch) -> Tensor:
        both, k, v = self.project(hidden)
        q, gates = both.chunk(2, 1)
        return self.kernels.gate(self.kernels.attention(q, k, v, attention, batch), gates)


class InterleavedDeltaNet(DeltaNet):
    """Two projections, each stored key head by key head: its q, k, v and z, and its b and a."""

    def qkvz_slices(self) -> list[Slice]:
        keys, values = self.head.key_dim, self.head.values * self.head.value_dim
        return self._by_part("in_proj_qkvz", keys, keys, values, values)

    def ba_slices(self) -> list[Slice]:
        return self._by_part("in_proj_ba", self.head.values, self.head.values)

    def _by_part(self, name: str, *sizes: int) -> list[Slice]:
        each = sum(sizes)
        return [
            self.projection(name, self.all_key_heads * each, range(first + start, first + stop))
            for start, stop in pairwise(accumulate(sizes, initial=0))
            for first in (head * each for head in self.key_heads)
        ]


def build_layer(
    loader: Loader, layer: int, delta_net: type[DeltaNet] = InterleavedDeltaNet
) -> Layer:
    delta = loader.config.delta
    if delta and layer in delta.layers:
        return Layer(delta_net(loader, layer), feed_forward(loader, layer, _MLP))
    return Layer(GatedAttention(loader, layer, qk_norm=True), feed_forward(loader, layer, _MLP))
