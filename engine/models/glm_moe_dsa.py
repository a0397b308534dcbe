"""GLM-5: DeepSeek-V3.2's layers, of which some may reuse the tokens that an earlier one chose."""

from typing import Annotated, Literal

from msgspec import Meta
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.batch import Batch
from engine.kernels.interface import Attention
from engine.models import deepseek_v32
from engine.models.config import Positive, Size
from engine.models.decoder import Layer
from engine.models.deepseek_v2 import LatentAttention
from engine.models.loader import Loader
from engine.models.mlp import feed_forward

IndexerTypes = list[Literal["full", "shared"]]


class Config(deepseek_v32.Config, kw_only=True):
    ARCHITECTURE = "GlmMoeDsaForCausalLM"

    max_position_embeddings: Size = 202_752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size | None = 1
    topk_group: Size | None = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
    # Three spellings of which layers have an indexer. The first that is given counts.
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: IndexerTypes | Annotated[str, Meta(pattern="^[FS]*$")] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def shared_layers(self) -> tuple[int, ...]:
        if kinds := self.indexer_types or self.index_topk_pattern:
            name = "indexer_types" if self.indexer_types else "index_topk_pattern"
            self.check_per_layer(name, len(kinds))
            shared = [layer for layer, kind in enumerate(kinds) if kind in ("shared", "S")]
        else:
            every, last_leading = max(self.index_topk_freq, 1), self.index_skip_topk_offset - 1
            layers = range(self.num_hidden_layers)
            shared = [layer for layer in layers if max(layer - last_leading, 0) % every]
        if 0 in shared:
            raise StartupError("the first layer has no earlier one whose indexer it could share")
        return tuple(shared)


class SharingAttention(LatentAttention):
    """It needs the layers before it to have run on the same batch."""

    def choose(
        self, hidden: Tensor, query_latent: Tensor, attention: Attention, batch: Batch
    ) -> Tensor | None:
        return None if attention.window else batch.carried["chosen"]


def build_layer(loader: Loader, layer: int) -> Layer:
    latent, indexer = loader.config.latent, loader.config.indexer
    assert latent and indexer
    if layer not in indexer.shared:
        return deepseek_v32.build_layer(loader, layer)
    return Layer(SharingAttention(loader, layer, latent), feed_forward(loader, layer))
