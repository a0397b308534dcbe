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
from engine.kernels.cuda.matmul import multiply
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
        if matrix.scheme is not None or self.tuning.batch_invariant:
            narrow = matrix.activation is not None and residual is None
            out = x.new_empty(len(x), matrix.outputs, dtype=x.dtype if narrow else torch.float32)
            return multiply(x, matrix, out, self.tuning.matmul(len(x), matrix), residual=residual)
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

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        x = x.bfloat16()
        heads = x.view(len(x), matrix.count, -1)
        rest = heads.shape[2] - matrix.inputs
        out = x.new_empty(len(x), matrix.count, matrix.outputs + rest)
        if rest:
            out[:, :, matrix.outputs :] = heads[:, :, matrix.inputs :]
        return multiply(x, matrix, out.flatten(1), self.tuning.matmul(len(x), matrix))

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
