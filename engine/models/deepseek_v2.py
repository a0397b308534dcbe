"""DeepSeek-V2: multi-head latent attention (MLA), and routed and shared experts."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Attention
from engine.models.attention import SelfAttention, values_of
from engine.models.config import ConfigFile, ExpertConfig, LatentConfig, ModelConfig, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import feed_forward
from engine.models.tensors import Slice

_LATENT_EPS = 1e-6  # the inner norms do not follow rms_norm_eps


class Config(ConfigFile, kw_only=True):
    ARCHITECTURE = "DeepseekV2ForCausalLM"
    ONLY = ConfigFile.ONLY | {
        "moe_layer_freq": (1,),
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
    }

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    first_k_dense_replace: Annotated[int, Meta(ge=0)] = 0
    moe_intermediate_size: Size = 1407
    n_routed_experts: Size = 64
    n_shared_experts: Annotated[int, Meta(ge=0)] | None = 2
    num_experts_per_tok: Size
    routed_scaling_factor: float = 1.0
    topk_method: str | None = "greedy"
    n_group: Size | None = None
    topk_group: Size | None = None

    def experts(self) -> ExpertConfig:
        grouped = self.topk_method != "greedy"
        return ExpertConfig(
            layers=tuple(range(self.first_k_dense_replace, self.num_hidden_layers)),
            count=self.n_routed_experts,
            size=self.moe_intermediate_size,
            shared_size=self.moe_intermediate_size * (self.n_shared_experts or 0),
            top_k=self.num_experts_per_tok,
            groups=(self.n_group or 1) if grouped else 1,
            top_groups=(self.topk_group or 1) if grouped else 1,
            scale=self.routed_scaling_factor,
        )

    def normalise(self) -> ModelConfig:
        rope = self.rope(sliding=False)
        key_dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        return replace(
            super().normalise(),
            kv_heads=1,
            head_dim=self.kv_lora_rank + self.qk_rope_head_dim,
            scale=key_dim**-0.5 * rope.yarn_gain(rope.mscale_all_dim) ** 2,
            experts=self.experts(),
            latent=LatentConfig(
                query_rank=self.q_lora_rank,
                rank=self.kv_lora_rank,
                interleaved=self.rope_interleave,
                plain_dim=self.qk_nope_head_dim,
                rope_dim=self.qk_rope_head_dim,
                value_dim=self.v_head_dim,
            ),
        )


class LatentAttention(SelfAttention):
    """The cache holds one latent vector and its rope part per token, for all heads.

    A head's key is K c and its value V c, for the latent c. Since q . (K c) = (K^T q) . c, the
    queries move into the latent space, attend over c itself, and V is applied to the result.
    """

    def __init__(self, loader: Loader, layer: int, latent: LatentConfig) -> None:
        config = loader.config
        super().__init__(loader, layer, latent.value_dim, config.attention_bias)
        hidden, heads, bias = config.hidden_size, config.heads, config.attention_bias
        key_dim = latent.plain_dim + latent.rope_dim

        def weight(name: str, shape: tuple[int, int], rows: range | None = None) -> Slice:
            return Slice(f"{self.prefix}.{name}.weight", shape, rows)

        # Every rank computes the same latent, and the queries of its own heads.
        compress = weight("kv_a_proj_with_mqa", (config.head_dim, hidden))
        own = values_of(loader.heads, key_dim)
        self.compress = loader.matrix(compress, bias=bias)
        self.query_down = None
        if rank := latent.query_rank:
            self.query_down = loader.matrix(weight("q_a_proj", (rank, hidden)), bias=bias)
            self.query_norm = loader.norm(f"{self.prefix}.q_a_layernorm", rank, _LATENT_EPS)
            self.query = loader.matrix(weight("q_b_proj", (heads * key_dim, rank), own))
        else:
            self.query_norm = self.norm
            self.query = loader.matrix(weight("q_proj", (heads * key_dim, hidden), own))

        # kv_b_proj holds, head after head, the rows of K and then those of V.
        stride = latent.plain_dim + latent.value_dim
        expand = weight("kv_b_proj", (heads * stride, latent.rank))
        rows = [range(head * stride, (head + 1) * stride) for head in loader.heads]
        keys = [[expand._replace(rows=r[: latent.plain_dim], transposed=True)] for r in rows]
        values = [[expand._replace(rows=r[latent.plain_dim :])] for r in rows]
        self.into_latent = loader.stack(keys, quantize=False)
        self.out_of_latent = loader.stack(values, quantize=False)
        latent_norm = loader.norm(f"{self.prefix}.kv_a_layernorm", latent.rank, _LATENT_EPS)
        self.attention = loader.attention(layer, q_norm=None, k_norm=latent_norm)

    def attend(self, hidden: Tensor, attention: Attention, batch: Batch) -> Tensor:
        kernels = self.kernels
        latent = kernels.linear(hidden, self.compress, norm=self.norm)
        query_latent = hidden
        if self.query_down is not None:
            query_latent = kernels.linear(hidden, self.query_down, norm=self.norm)
        chosen = self.choose(hidden, query_latent, attention, batch)
        queries = kernels.linear(query_latent, self.query, norm=self.query_norm)
        return kernels.latent_attention(
            queries, latent, self.into_latent, self.out_of_latent, attention, batch, chosen
        )

    def choose(
        self, hidden: Tensor, query_latent: Tensor, attention: Attention, batch: Batch
    ) -> Tensor | None:
        """The tokens that each query sees, or None for all."""
        return None


def build_layer(loader: Loader, layer: int) -> Layer:
    latent = loader.config.latent
    assert latent is not None
    return Layer(LatentAttention(loader, layer, latent), feed_forward(loader, layer))
