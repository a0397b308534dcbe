"""The handful of ops that every model is written over, and that every back end implements.

Activations are float32 `[tokens, width]`, with heads side by side. An op accepts column slices
(`qkv[:, :n]`), never changes an argument, and returns a new tensor. Any dimensions work.
"""

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.attention import Attention, Indexer, PagedAttention, Rope
from engine.kernels.interface.base import Graphs, Norm
from engine.kernels.interface.products import Activation, Matrix, Products, Routing
from engine.kernels.interface.recurrence import Delta, DeltaHead, Recurrence

__all__ = [
    "Activation",
    "Attention",
    "Delta",
    "DeltaHead",
    "Graphs",
    "Indexer",
    "Kernels",
    "Matrix",
    "Norm",
    "Rope",
    "Routing",
]


class Kernels(Products, PagedAttention, Recurrence):
    """All the ops. Each back end implements these three parts in a file each."""

    def latent_attention(
        self,
        q: Tensor,
        latent: Tensor,
        into_latent: Matrix,
        out_of_latent: Matrix,
        layer: Attention,
        batch: Batch,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """MLA: each head's query moves into the latent space, and its result moves out again.

        Expanding the latents to keys and values is less work for a long prompt, but it rounds
        differently. So only a back end that need not be batch-invariant may do that instead.
        """
        queries = self.linear_heads(q, into_latent)
        attended = self.attention(queries, latent, None, layer, batch, chosen)
        return self.linear_heads(attended, out_of_latent)
