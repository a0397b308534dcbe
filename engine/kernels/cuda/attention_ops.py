"""Attention over the paged cache, on a GPU."""

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.attention import attend
from engine.kernels.cuda.backend import TritonBackend
from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.rope import rotate_and_write
from engine.kernels.interface import Attention


class TritonAttention(TritonBackend):
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor | None, layer: Attention, batch: Batch
    ) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        return attend(rotate_and_write(q, k, v, layer, batch), layer, batch, self.tuning)
