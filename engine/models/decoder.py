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
    """One rank's share of a model. Hidden states are fp32 [tokens, hidden_size] on every rank.

    Only the first stage has the embedding, and only the last has the head.
    """

    def __init__(self, loader: Loader, build_layer: LayerBuilder) -> None:
        config = self._config = loader.config
        self._kernels = loader.kernels
        self._parallel = loader.parallel
        self._vocab = loader.share(config.vocab_size)
        is_first, is_last = 0 in loader.layers, len(config.windows) - 1 in loader.layers
        # Load the largest matrices first. A matrix is in memory twice while it is packed, and
        # that raises the peak least while few other weights are loaded.
        shape = (config.vocab_size, config.hidden_size)
        if is_first or (is_last and config.tied):
            self._embedding = loader.matrix(Slice("model.embed_tokens.weight", shape, self._vocab))
        if is_last:
            head = Slice("lm_head.weight", shape, self._vocab)
            self._head = self._embedding if config.tied else loader.matrix(head)
            self._norm = loader.norm("model.norm")
        layers = [build_layer(loader, layer) for layer in loader.layers]
        self._layers, self.last_layer = layers[:-1], layers[-1]

    def forward(self, batch: Batch, entering: Tensor | None = None) -> Tensor:
        """`entering` begins with the hidden states from the stage before, if there is one."""
        return self.last_layer(self.forward_but_last(batch, entering), batch)

    def forward_but_last(self, batch: Batch, entering: Tensor | None = None) -> Tensor:
        hidden = self.embed(batch) if entering is None else self._kernels.take_in(entering, batch)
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
