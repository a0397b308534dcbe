"""DeepSeek-V3.2: V3 with sparse attention, whose indexer picks the tokens that a query sees."""

from dataclasses import replace
from typing import Literal

from msgspec import structs
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.batch import Batch
from engine.kernels.interface import Attention, Indexer
from engine.models import deepseek_v3
from engine.models.config import ExpertConfig, LatentConfig, ModelConfig, Size
from engine.models.decoder import Layer
from engine.models.deepseek_v2 import LatentAttention
from engine.models.indexer_config import IndexerConfig
from engine.models.loader import Loader
from engine.models.mlp import feed_forward
from engine.models.tensors import Slice

_INDEX_EPS = 1e-6  # the indexer's norm does not follow rms_norm_eps


class Config(deepseek_v3.Config, kw_only=True):
    ARCHITECTURE = "DeepseekV32ForCausalLM"
    LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")

    max_position_embeddings: Size = 163_840
    q_lora_rank: Size = 1536
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    indexer_rope_interleave: bool = False

    def experts(self) -> ExpertConfig:
        if self.mlp_layer_types is None:
            return super().experts()
        self.check_per_layer("mlp_layer_types", len(self.mlp_layer_types))
        layers = (layer for layer, kind in enumerate(self.mlp_layer_types) if kind == "sparse")
        return structs.replace(super().experts(), layers=tuple(layers))

    def shared_layers(self) -> tuple[int, ...]:
        return ()

    def check_per_layer(self, name: str, entries: int) -> None:
        if entries != self.num_hidden_layers:
            raise StartupError(f"{name} has {entries} entries, not {self.num_hidden_layers}")

    def normalise(self) -> ModelConfig:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise StartupError(
                f"index_head_dim = {self.index_head_dim} has no room for "
                f"qk_rope_head_dim = {self.qk_rope_head_dim}"
            )
        indexer = IndexerConfig(
            heads=self.index_n_heads,
            width=self.index_head_dim,
            top_k=self.index_topk,
            interleaved=self.indexer_rope_interleave,
            shared=self.shared_layers(),
        )
        return structs.replace(super().normalise(), indexer=indexer)


class SparseAttention(LatentAttention):
    """Latent attention over the top-k tokens, by the sum over small heads of weight * relu(q . k).

    The paper's constant factors and its Hadamard rotation do not change the order of the scores, so
    they are left out. Every rank computes the whole indexer, and so makes the same choice.
    """

    def __init__(
        self, loader: Loader, layer: int, latent: LatentConfig, config: IndexerConfig
    ) -> None:
        super().__init__(loader, layer, latent)
        assert latent.query_rank is not None
        prefix, hidden = f"{self.prefix}.indexer", loader.config.hidden_size
        queries = (config.heads * config.width, latent.query_rank)
        self.index_key = loader.matrix(Slice(f"{prefix}.wk.weight", (config.width, hidden)))
        self.index_query = loader.matrix(Slice(f"{prefix}.wq_b.weight", queries))
        self.index_weights = loader.matrix(
            Slice(f"{prefix}.weights_proj.weight", (config.heads, hidden)), quantize=False
        )
        indexer = Indexer(
            top_k=config.top_k,
            rope=replace(self.attention.rope, interleaved=config.interleaved, leading=True),
            k_norm=loader.norm(f"{prefix}.k_norm", config.width, _INDEX_EPS),
            k_bias=loader.vector(Slice(f"{prefix}.k_norm.bias", (config.width,))),
        )
        self.attention = replace(self.attention, indexer=indexer)

    def choose(
        self, hidden: Tensor, query_latent: Tensor, attention: Attention, batch: Batch
    ) -> Tensor | None:
        kernels = self.kernels
        keys = kernels.linear(hidden, self.index_key, norm=self.norm)
        kernels.write_index(keys, attention, batch)
        if attention.window:  # `write_kv` wants only the keys
            return None
        queries = kernels.linear(query_latent, self.index_query, norm=self.query_norm)
        weights = kernels.linear(hidden, self.index_weights, norm=self.norm)
        chosen = batch.carried["chosen"] = kernels.select(queries, weights, attention, batch)
        return chosen


def build_layer(loader: Loader, layer: int) -> Layer:
    latent, indexer = loader.config.latent, loader.config.indexer
    assert latent and indexer
    return Layer(SparseAttention(loader, layer, latent, indexer), feed_forward(loader, layer))
