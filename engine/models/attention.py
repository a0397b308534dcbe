"""Self-attention over the paged cache, with a rank holding some of the heads.

Where the cache has several homes (`kv_cache.homes`), a rank holds all heads instead, and attends
only for its own sequences.
"""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface import Attention
from engine.models.loader import Loader
from engine.models.tensors import Slice


def values_of(heads: range, width: int) -> range:
    """Where these heads lie in a projection's outputs."""
    return range(heads.start * width, heads.stop * width)


class SelfAttention(ABC):
    """What all kinds of attention share: the norm before it, and the output projection."""

    attention: Attention

    def __init__(self, loader: Loader, layer: int, value_dim: int, bias: bool) -> None:
        config = loader.config
        self.kernels = loader.kernels
        self.parallel, self.by_heads = loader.parallel, loader.parallel.by_heads
        self.prefix = f"model.layers.{layer}.self_attn"
        self.norm = loader.norm(f"model.layers.{layer}.input_layernorm")
        output = Slice(
            f"{self.prefix}.o_proj.weight",
            (config.hidden_size, config.heads * value_dim),
            columns=values_of(loader.heads, value_dim),
        )
        self.output = loader.matrix(output, bias=bias and self.by_heads.rank == 0)

    @abstractmethod
    def attend(self, hidden: Tensor, attention: Attention, batch: Batch) -> Tensor:
        """Write the batch's KV, and return [tokens, this rank's heads * value_dim]."""

    def __call__(self, hidden: Tensor, batch: Batch, residual: Tensor | None) -> Tensor:
        if self.parallel.home.homes == 1:
            return self.parallel.sum(self._part(hidden, batch, self.parallel.once(residual)))
        # All ranks but a token's home add zeros, so its result is the same in every home.
        total = self.parallel.sum(self.kernels.on_own_rows(self._part, hidden, batch))
        return total if residual is None else total + residual

    def write_kv(self, hidden: Tensor, batch: Batch) -> None:
        """Only write the batch's KV."""
        if self.parallel.home.homes == 1:
            self._write(hidden, batch)
        else:
            self.kernels.on_own_rows(self._write, hidden, batch)

    def _part(self, hidden: Tensor, batch: Batch, residual: Tensor | None = None) -> Tensor:
        heads = self.attend(hidden, self.attention, batch)
        return self.kernels.linear(heads, self.output, residual=residual)

    def _write(self, hidden: Tensor, batch: Batch) -> Tensor:
        """It leaves `hidden` as it is. A window of one token makes the attention almost free."""
        self.attend(hidden, replace(self.attention, window=1), batch)
        return hidden


class GroupedAttention(SelfAttention):
    """Multi-head or grouped-query attention.

    `attention_bias` in the config puts a bias on all four projections; `qkv_bias` overrides it.
    """

    def __init__(
        self,
        loader: Loader,
        layer: int,
        *,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        sinks: bool = False,
    ) -> None:
        config = loader.config
        width = config.head_dim
        super().__init__(loader, layer, width, config.attention_bias and not qkv_bias)

        queries = self.query_slices(loader)
        self.qkv = loader.matrix(
            *queries,
            self._projection(loader, "k_proj", config.kv_heads, loader.kv_heads),
            self._projection(loader, "v_proj", config.kv_heads, loader.kv_heads),
            bias=qkv_bias or config.attention_bias,
        )
        self.k_start = sum(part.size[0] for part in queries)
        self.v_start = self.k_start + len(loader.kv_heads) * width
        self.attention = loader.attention(
            layer,
            q_norm=loader.norm(f"{self.prefix}.q_norm", width) if qk_norm else None,
            k_norm=loader.norm(f"{self.prefix}.k_norm", width) if qk_norm else None,
        )
        if sinks:
            logits = loader.vector(Slice(f"{self.prefix}.sinks", (config.heads,), loader.heads))
            self.attention = replace(self.attention, sinks=logits)
        if (rope := config.ropes[layer]).llama_4_scaling_beta:
            gains = torch.tensor(rope.query_gains(len(self.attention.rope.cos)))
            self.attention = replace(
                self.attention,
                query_gains=gains.to(self.kernels.device),
                gain_span=rope.original_max_position_embeddings,
            )

    def query_slices(self, loader: Loader) -> list[Slice]:
        """The rows of the one projection that come before the keys' and the values'."""
        return [self._projection(loader, "q_proj", loader.config.heads, loader.heads)]

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.kernels.linear(hidden, self.qkv, norm=self.norm)
        k, v = self.k_start, self.v_start
        return qkv[:, :k], qkv[:, k:v], qkv[:, v:]

    def attend(self, hidden: Tensor, attention: Attention, batch: Batch) -> Tensor:
        return self.kernels.attention(*self.project(hidden), attention, batch)

    def _projection(self, loader: Loader, name: str, heads: int, own: range) -> Slice:
        width = loader.config.head_dim
        shape = (heads * width, loader.config.hidden_size)
        return Slice(f"{self.prefix}.{name}.weight", shape, values_of(own, width))
