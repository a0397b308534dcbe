"""Attention over the paged cache, on a GPU."""

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.attention import attend
from engine.kernels.cuda.backend import TritonBackend
from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.rope import rotate_and_write, rotate_and_write_index
from engine.kernels.cuda.sparse import choose
from engine.kernels.interface import Attention


class TritonAttention(TritonBackend):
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

    def write_index(self, k: Tensor, layer: Attention, batch: Batch) -> None:
        assert isinstance(batch, DeviceBatch)
        rotate_and_write_index(k[:, :0], k, layer, batch)

    def select(self, q: Tensor, weights: Tensor, layer: Attention, batch: Batch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        queries = rotate_and_write_index(q, q[:, :0], layer, batch)
        return choose(queries, weights, layer, batch, self.tuning)
