"""A multi-token head: one more layer, which guesses the token after the next.

At each position it takes the model's final hidden state and the embedding of the next token. For a
further guess it takes its own result in place of the model's. Both come after their last norm. The
embedding and the output matrix are the model's, so a checkpoint's copies of them are not loaded.
"""

from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from engine.kernels.batch import Batch
from engine.models.config import ModelConfig
from engine.models.decoder import LayerBuilder
from engine.models.loader import Loader
from engine.models.tensors import Slice


class HeadNames(NamedTuple):
    """How a family stores its head. `{}` stands for the number of the model's layers."""

    layer: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    norm: str

    def after(self, layers: int) -> "HeadNames":
        return HeadNames(*(name.format(layers) for name in self))


AS_LAST_LAYER = HeadNames(
    layer="model.layers.{}",
    projection="model.layers.{}.eh_proj",
    embedding_norm="model.layers.{}.enorm",
    hidden_norm="model.layers.{}.hnorm",
    norm="model.layers.{}.shared_head.norm",
)
UNDER_MTP = HeadNames(
    layer="mtp.layers.0",
    projection="mtp.fc",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    norm="mtp.norm",
)


def with_head(config: ModelConfig) -> ModelConfig:
    """The head as a last layer: it has full attention, its own indexer, and any experts."""
    experts, layer = config.experts, len(config.windows)
    if experts and experts.layers:
        experts = replace(experts, layers=(*experts.layers, layer))
    windows, ropes = (*config.windows, None), (*config.ropes, config.ropes[-1])
    return replace(config, windows=windows, ropes=ropes, experts=experts)


class Head:
    """The loader's config is `with_head`, and its tensors name the head's layer as the last."""

    def __init__(self, loader: Loader, build_layer: LayerBuilder, names: HeadNames) -> None:
        size = loader.config.hidden_size
        self._kernels = loader.kernels
        # The projection takes the two inputs side by side. Each half of it is a matrix here.
        projection = Slice(f"{names.projection}.weight", (size, 2 * size))
        self._of_embedding = loader.matrix(projection._replace(columns=range(size)))
        self._of_hidden = loader.matrix(projection._replace(columns=range(size, 2 * size)))
        self._embedding_norm = loader.norm(names.embedding_norm)
        self._hidden_norm = loader.norm(names.hidden_norm)
        self._layer = build_layer(loader, len(loader.config.windows) - 1)
        self.norm = loader.norm(names.norm)

    def forward(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """Its result comes before `norm`."""
        return self._layer(self._join(embedded, hidden), batch)

    def write_kv(self, embedded: Tensor, hidden: Tensor, batch: Batch) -> None:
        self._layer.attention.write_kv(self._join(embedded, hidden), batch)

    def _join(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        linear = self._kernels.linear
        half = linear(embedded, self._of_embedding, norm=self._embedding_norm)
        return linear(hidden, self._of_hidden, norm=self._hidden_norm, residual=half)
