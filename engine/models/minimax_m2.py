"""MiniMax-M2: Mixtral with sigmoid routing, partial rope, and norms over all heads together.

Its config.json names modules for multi-token prediction, but their weights are not published.
"""

from typing import Literal

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.models import mixtral
from engine.models.attention import GroupedAttention, values_of
from engine.models.config import ExpertConfig, Positive, Size
from engine.models.decoder import Layer
from engine.models.loader import Loader
from engine.models.mlp import feed_forward

_NAMES = mixtral.NAMES._replace(choice_bias="e_score_correction_bias")


class Config(mixtral.Config, kw_only=True):
    ARCHITECTURE = "MiniMaxM2ForCausalLM"
    ONLY = mixtral.Config.ONLY | {
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
        "sliding_window": (),
    }
    PARTIAL_ROPE = 1.0

    head_dim: Size = 128
    rotary_dim: Size | None = None  # the older spelling of partial_rotary_factor
    max_position_embeddings: Size = 196_608
    rms_norm_eps: Positive = 1e-6
    rope_theta: float = 5_000_000.0
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8
    attn_type_list: list[Literal[1]] | None = None  # 0 would be MiniMax-M1's linear attention

    def default_rotary_factor(self) -> float:
        return (self.rotary_dim or self.head_dim) / self.head_dim

    def experts(self) -> ExpertConfig:
        return replace(super().experts(), scoring="sigmoid", biased=True)


class JointlyNormedAttention(GroupedAttention):
    """One norm spans the queries of all heads, and another their keys.

    Every rank therefore gathers all heads, normalises them, and keeps its own. Summing the
    ranks' squares would send less, but would round differently at each parallel size.
    """

    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        config, width = loader.config, loader.config.head_dim
        self.q_norm = loader.norm(f"{self.prefix}.q_norm", config.heads * width)
        self.k_norm = loader.norm(f"{self.prefix}.k_norm", config.kv_heads * width)
        self.own_q, self.own_k = values_of(loader.heads, width), values_of(loader.kv_heads, width)
        self.replicas = max(self.by_heads.ranks // config.kv_heads, 1)

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project(hidden)
        if self.by_heads.ranks > 1:
            parts = self.by_heads.gather_all(torch.cat([q, k], dim=1))
            q = torch.cat([part[:, : len(self.own_q)] for part in parts], dim=1)
            k = torch.cat([part[:, len(self.own_q) :] for part in parts[:: self.replicas]], dim=1)
        q = self.kernels.rms_norm(q, self.q_norm)[:, self.own_q.start : self.own_q.stop]
        k = self.kernels.rms_norm(k, self.k_norm)[:, self.own_k.start : self.own_k.stop]
        return q, k, v


def build_layer(loader: Loader, layer: int) -> Layer:
    return Layer(JointlyNormedAttention(loader, layer), feed_forward(loader, layer, _NAMES))
