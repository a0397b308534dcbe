"""The frame of every family: an embedding, a stack of layers, and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Norm
from engine.models.loader import Loader
from engine.models.mlp import Experts, Mlp
from engine.models.tensors import Slice


class Mixer(Protocol):
    """The half of a layer in which a token sees earlier ones: attention, or a recurrence."""

    def __call__(self, hidden: Tensor, batch: Batch, residual: Tensor | None) -> Tensor: ...

    def write_kv(self, hidden: Tensor, batch: Batch) -> None:
        """Only leave in the cache what later tokens need."""


@dataclass
class Layer:
    attention: Mixer
    mlp: Mlp | Experts

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.attention(hidden, batch, residual=hidden)
        return self.mlp(hidden, residual=hidden)


LayerBuilder = Callable[[Loader, int], Layer]


class Decoder:
    """One rank's share of a model. Hidden states are fp32 [tokens, hidden_size] on every rank."""

    def __init__(self, loader: Loader, build_layer: LayerBuilder) -> None:
        config = self._config = loader.config
        self._kernels = loader.kernels
        self._parallel = loader.parallel
        self._vocab = loader.share(config.vocab_size)
        # Load the largest matrices first. A matrix is in memory twice while it is packed, and
        # that raises the peak least while few other weights are loaded.
        shape = (config.vocab_size, config.hidden_size)
        self._embedding = loader.matrix(Slice("model.embed_tokens.weight", shape, self._vocab))
        self._head = self._embedding
        if not config.tied:
            self._head = loader.matrix(Slice("lm_head.weight", shape, self._vocab))
        self._norm = loader.norm("model.norm")
        layers = [build_layer(loader, layer) for layer in range(len(config.windows))]
        self._layers, self.last_layer = layers[:-1], layers[-1]

    def forward(self, batch: Batch) -> Tensor:
        return self.last_layer(self.forward_but_last(batch), batch)

    def forward_but_last(self, batch: Batch) -> Tensor:
        hidden = self.embed(batch)
        for layer in self._layers:
            hidden = layer(hidden, batch)
        return hidden

    def forward_layer(self, layer: int, hidden: Tensor, batch: Batch) -> Tensor | None:
        """For tokens that need no logits, so the last layer only writes their KV."""
        if layer < len(self._layers):
            return self._layers[layer](hidden, batch)
        self.last_layer.attention.write_kv(hidden, batch)
        return None

    def normed(self, hidden: Tensor) -> Tensor:
        return self._kernels.rms_norm(hidden, self._norm).float()

    def logits(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        """[tokens, vocab] on rank 0. A multi-token head has a last `norm` of its own."""
        part = self._kernels.linear(hidden, self._head, norm=norm or self._norm)
        return self._parallel.gather_columns(part, self._config.vocab_size)

    def embed(self, batch: Batch) -> Tensor:
        scale = self._config.embedding_scale
        if self._parallel.ranks == 1:
            return self._kernels.embed(batch, self._embedding, scale)
        # Each token's row is on one rank. The others add zeros, so the sum is exact.
        part = self._kernels.embed_share(batch, self._embedding, scale, self._vocab.start)
        return self._parallel.sum(part)
