"""Embeddings, matrices, norms and experts, on a GPU."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from engine.kernels import row_major
from engine.kernels.batch import Batch
from engine.kernels.cuda import rowwise
from engine.kernels.cuda.backend import TritonBackend
from engine.kernels.cuda.batch import DeviceBatch
from engine.kernels.cuda.experts import mix_experts
from engine.kernels.cuda.launch import padded
from engine.kernels.cuda.matmul import multiply
from engine.kernels.cuda.tiles import Rival, Shape, Tile, describe
from engine.kernels.interface import Activation, Matrix, Norm, Routing
from engine.kernels.weights import Part


class TritonProducts(TritonBackend):
    def pack_stack(
        self,
        weights: Iterable[Sequence[Part]],
        count: int,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        quantization: str | None = None,
    ) -> Matrix:
        return row_major.pack(weights, count, bias, activation, quantization, self.device)

    def embed(self, batch: Batch, matrix: Matrix, scale: float = 1.0) -> Tensor:
        return self.embed_share(batch, matrix, scale, 0)

    def embed_share(self, batch: Batch, matrix: Matrix, scale: float, first: int) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        return rowwise.embed(batch.ids, matrix, scale, first)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = x.bfloat16() if norm is None else rowwise.normalize(x, norm)
        # cuBLAS reads no codes, and picks its order of sums by the number of rows.
        ours = matrix.scheme is not None or self.tuning.batch_invariant
        added = residual is not None
        shape = Shape("linear", describe(matrix) + " residual" * added, padded(len(x), 16))
        default = self.tuning.matmul(len(x), matrix) if ours else CUBLAS
        choice = self.tuning.choose(shape, default, matrix, added)
        if isinstance(choice, Rival):
            return choice.run(x, matrix, residual)
        assert isinstance(choice, Tile)
        narrow = matrix.activation is not None and not added
        out = x.new_empty(len(x), matrix.outputs, dtype=x.dtype if narrow else torch.float32)
        return multiply(x, matrix, out, choice, residual=residual)

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        rest = x.shape[1] // matrix.count - matrix.inputs
        out = x.new_empty(len(x), matrix.count * (matrix.outputs + rest), dtype=torch.bfloat16)
        return self.multiply_heads(x.bfloat16(), matrix, out)

    def multiply_heads(self, x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
        """`linear_heads`, from bf16 into `out`."""
        heads = x.view(len(x), matrix.count, -1)
        if rest := heads.shape[2] - matrix.inputs:
            out.view(len(x), matrix.count, -1)[:, :, -rest:] = heads[:, :, -rest:]
        shape = Shape("heads", f"{describe(matrix)} rest={rest}", padded(len(x), 16))
        tile = self.tuning.choose(shape, self.tuning.matmul(len(x), matrix), matrix, rest)
        assert isinstance(tile, Tile)
        return multiply(x, matrix, out, tile)

    def rms_norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        return rowwise.normalize(x, norm, residual)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        gate_up: Matrix,
        down: Matrix,
        *,
        residual: Tensor | None = None,
    ) -> Tensor:
        return mix_experts(x.bfloat16(), logits, routing, gate_up, down, residual, self.tuning)


def _library_product(x: Tensor, matrix: Matrix, residual: Tensor | None) -> Tensor:
    weights = matrix.data[0].T
    if matrix.activation is not None:
        y = rowwise.gate(torch.mm(x, weights), matrix.activation, matrix.bias)
        return y if residual is None else residual + y
    if x.is_cpu:  # where torch has no bf16 product with an fp32 result
        y = torch.mm(x.float(), weights.float())
    else:
        y = torch.mm(x, weights, out_dtype=torch.float32)
    for term in (matrix.bias, residual):
        if term is not None:
            y += term
    return y


CUBLAS = Rival("cuBLAS", _library_product)
