"""The records of csrc/matmul.h, csrc/norm.h and csrc/experts.h."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from struct import Struct

import torch
from torch import Tensor

from engine.kernels import packing
from engine.kernels.batch import Batch
from engine.kernels.interface import Activation, Matrix, Norm, Routing
from engine.kernels.native.records import (
    NORM,
    VIEW,
    Fields,
    Recorder,
    address,
    norm_fields,
    require,
)
from engine.kernels.weights import SCALE_TYPES, Part, checked, order_of

MATRIX = "14q"
EMBED = 0, Struct(f"q{VIEW}{MATRIX}d")
LINEAR = 1, Struct(f"q{VIEW * 3}{MATRIX}{NORM}")
LINEAR_HEADS = 2, Struct(f"q{VIEW * 2}{MATRIX}q")
RMS_NORM = 3, Struct(f"q{VIEW * 3}{NORM}")
EXPERTS = 5, Struct(f"q{VIEW * 4}{MATRIX * 2}9qd")

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "clamped_swiglu": 3}
ENCODINGS = {"fp8": 1, "int8": 2, "fp4": 3, "int4": 4}


class NativeProducts(Recorder):
    def pack_stack(
        self,
        weights: Iterable[Sequence[Part]],
        count: int,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        quantization: str | None = None,
    ) -> Matrix:
        int8, orders = quantization is not None, []
        for index, (form, parts) in enumerate(
            checked(weights, count, bias, activation, quantization)
        ):
            if index == 0:
                stack = packing.new_stack(self._arena, self._library, count, form, int8=int8)
            stack.fill(index, parts)
            if (order := order_of(parts[0])) is not None:
                orders.append(order)
        if bias is not None:
            bias = bias.to(torch.float32, copy=True).contiguous().view(count, -1)
        order = torch.stack(orders) if orders else None
        return replace(stack.finish(), bias=bias, activation=activation, order=order)

    def embed(self, batch: Batch, matrix: Matrix, scale: float = 1.0) -> Tensor:
        require(matrix.activation is None, "an embedding without a gate")
        fields = (*self._matrix(matrix), scale)
        return self._run(EMBED, self._tokens(batch), matrix.inputs, fields, matrix, batch)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        tokens = x.shape[0]
        fields = (
            *self._view(x, tokens, matrix.inputs),
            *self._view(residual, tokens, matrix.outputs),
            *self._matrix(matrix),
            *norm_fields(norm, matrix.inputs, matrix.inputs),
        )
        return self._run(LINEAR, tokens, matrix.outputs, fields, (matrix, norm))

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        tokens, rest = x.shape[0], max(0, x.shape[1] // matrix.count - matrix.inputs)
        view = self._view(x, tokens, matrix.count * (matrix.inputs + rest))
        width = matrix.count * (matrix.outputs + rest)
        return self._run(LINEAR_HEADS, tokens, width, (*view, *self._matrix(matrix), rest), matrix)

    def rms_norm(self, x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
        tokens, width = x.shape
        fields = (
            *self._view(x, tokens, width),
            *self._view(residual, tokens, width),
            *norm_fields(norm, width, width),
        )
        return self._run(RMS_NORM, tokens, width, fields, norm)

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
        tokens, count, groups = x.shape[0], logits.shape[1], routing.groups
        require((gate_up.count, gate_up.outputs) == (down.count, down.inputs), "stacks that match")
        require(0 <= routing.first <= count - down.count, "a logit for each expert of the stacks")
        require(routing.bias is None or routing.bias.shape == (count,), "a bias per expert")
        require(0 < routing.top_groups <= groups and count % groups == 0, "equal expert groups")
        require(0 < routing.top_k <= count // groups * routing.top_groups, "top_k experts to pick")
        fields = (
            *self._view(x, tokens, gate_up.inputs),
            *self._view(logits, tokens, count),
            *self._view(residual, tokens, down.outputs),
            *self._matrix(gate_up),
            *self._matrix(down),
            *(address(routing.bias), count, routing.first),
            *(routing.top_k, routing.scoring == "sigmoid"),
            *(groups, routing.top_groups, routing.group_top, routing.normalize, routing.scale),
        )
        return self._run(EXPERTS, tokens, down.outputs, fields, (routing, gate_up, down))

    def _matrix(self, matrix: Matrix) -> Fields:
        data, scheme = matrix.data, matrix.scheme
        compressed = self._library.compresses and scheme is None and matrix.scales is None
        ours = data.shape[3:] == (self._library.lanes,) and compressed != (matrix.starts is None)
        require(ours, "a matrix that this set packed")
        tables = (0 if x is None else x.data_ptr() for x in (matrix.order, matrix.starts))
        addresses = data.data_ptr(), address(matrix.scales), address(matrix.bias), *tables
        sizes = matrix.outputs, matrix.inputs, matrix.columns, matrix.count
        codes = 0, 0, 0, 0
        if scheme is not None:
            kinds = ENCODINGS[scheme.encoding], SCALE_TYPES.index(scheme.scale_type)
            codes = *kinds, scheme.group or matrix.columns, scheme.zeros
        return *addresses, *sizes, ACTIVATIONS[matrix.activation], *codes
