"""Embeddings, matrices, norms and experts, in torch."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from engine.kernels import row_major
from engine.kernels.batch import Batch
from engine.kernels.interface import Activation, Kernels, Matrix, Norm, Routing
from engine.kernels.weights import Part, by_column, by_input, float_scales

# Weights are widened, and scores computed, in pieces of at most this many values.
PIECE = 1 << 22


class TorchProducts(Kernels):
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
        tokens = torch.from_numpy(batch.tokens).long()
        if matrix.scheme is None:
            return matrix.data[0, tokens].float() * scale
        rows = matrix.scheme.weights(row_major.read(matrix, 0, tokens))
        return by_input(rows, _order(matrix, 0), matrix.inputs) * scale

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = _multiply(normalize(x, norm), matrix, 0)
        return y if residual is None else residual + y

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        pieces = []
        for index, head in enumerate(x.chunk(matrix.count, 1)):
            pieces += [_multiply(head[:, : matrix.inputs], matrix, index), head[:, matrix.inputs :]]
        return torch.cat(pieces, 1)

    def rms_norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        y = normalize(x, norm)
        return y if residual is None else residual + y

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
        chosen, weights = _route(logits, routing)
        y = x.new_zeros(len(x), down.outputs) if residual is None else residual.clone()
        chosen = chosen - routing.first
        for expert in sorted(set(chosen.flatten().tolist()).intersection(range(down.count))):
            tokens, ranks = torch.where(chosen == expert)
            product = _multiply(_multiply(x[tokens], gate_up, expert), down, expert)
            y[tokens] += product * weights[tokens, ranks, None]
        return y


def _multiply(x: Tensor, matrix: Matrix, index: int) -> Tensor:
    x, height = by_column(x, _order(matrix, index)), max(1, PIECE // matrix.columns)
    starts = range(0, matrix.data.shape[1], height)
    y = torch.cat([_product(x, matrix, index, slice(at, at + height)) for at in starts], 1)
    if matrix.bias is not None:
        y += matrix.bias[index]
    if matrix.activation is None:
        return y
    gate, up = y.chunk(2, 1)
    if matrix.activation == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    return up * (silu(gate) if matrix.activation == "silu" else gelu(gate, approximate="tanh"))


def _product(x: Tensor, matrix: Matrix, index: int, rows: slice) -> Tensor:
    if matrix.scheme is None:
        return x @ matrix.data[index, rows].float().T
    piece = row_major.read(matrix, index, rows)
    if matrix.scheme.group is None:
        return x @ matrix.scheme.values(piece).T * float_scales(piece.scales).T
    return x @ matrix.scheme.weights(piece).T


def _order(matrix: Matrix, index: int) -> Tensor | None:
    return None if matrix.order is None else matrix.order[index]


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    covered, rest = x[..., : len(norm.weight)], x[..., len(norm.weight) :]
    factor = (covered.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return torch.cat([covered * factor * norm.weight, rest], -1)


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The chosen experts and their weights, both `[tokens, top_k]`."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    biased = scores if routing.bias is None else scores + routing.bias
    if routing.groups > 1:
        grouped = biased.view(len(biased), routing.groups, -1)
        merit = grouped.topk(min(routing.group_top, grouped.shape[-1])).values.sum(-1)
        ranked = merit.argsort(dim=-1, descending=True, stable=True)
        dropped = torch.zeros_like(merit, dtype=torch.bool)
        dropped.scatter_(1, ranked[:, routing.top_groups :], True)
        biased = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    chosen = biased.argsort(dim=-1, descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scale
