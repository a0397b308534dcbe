"""Attention over the paged cache, on a GPU."""

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.attention_choice import attend
from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.expanded import attend_expanded, break_even
from engine.kernels.cuda.product_ops import TritonProducts
from engine.kernels.cuda.rope import rotate, rotate_and_write, rotate_and_write_index
from engine.kernels.cuda.sparse import choose
from engine.kernels.interface import Attention, Matrix


class TritonAttention(TritonProducts):
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        layer: Attention,
        batch: Batch,
        chosen: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        queries = rotate_and_write(q, k, v, layer, batch)
        width = k.shape[1] // batch.cache.shape[1]
        return attend(queries, width, chosen, layer, batch, self.tuning)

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
        """Long rows expand their keys, unless they see only some of their context."""
        assert isinstance(batch, DeviceBatch)
        tuning, matrices = self.tuning, (into_latent, out_of_latent)
        limit = max(tuning.long_row, break_even(*matrices))
        sees_all = chosen is None and layer.window is None
        if batch.longest <= limit or tuning.batch_invariant or not sees_all:
            return super().latent_attention(q, latent, *matrices, layer, batch, chosen)

        tokens, heads, width = len(q), into_latent.count, latent.shape[1]
        rotate_and_write(q[:, :0], latent, None, layer, batch)
        queries = rotate(q, q.shape[1] // heads, layer, batch)
        out = q.new_empty(tokens, heads * out_of_latent.outputs, dtype=torch.bfloat16)
        rows = batch.long_rows(int(limit), layer.group)
        for row in rows:
            own = row.tokens
            attend_expanded(out[own], queries[own], row, *matrices, layer, batch, tuning)

        # The tokens between the long rows attend in the latent space.
        starts = [0, *(row.tokens.stop for row in rows)]
        stops = [*(row.tokens.start for row in rows), tokens]
        if gaps := [slice(*gap) for gap in zip(starts, stops, strict=True) if gap[0] < gap[1]]:
            moved = queries.new_empty(tokens, heads * width)
            for gap in gaps:
                self.multiply_heads(queries[gap], into_latent, moved[gap])
            attended = attend(moved, width, None, layer, batch.short_rows(int(limit)), tuning)
            for gap in gaps:
                self.multiply_heads(attended[gap], out_of_latent, out[gap])
        return out

    def write_index(self, k: Tensor, layer: Attention, batch: Batch) -> None:
        assert isinstance(batch, DeviceBatch)
        rotate_and_write_index(k[:, :0], k, layer, batch)

    def select(self, q: Tensor, weights: Tensor, layer: Attention, batch: Batch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        queries = rotate_and_write_index(q, q[:, :0], layer, batch)
        return choose(queries, weights, layer, batch, self.tuning)
