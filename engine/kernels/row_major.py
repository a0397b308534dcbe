"""Lays weights out row after row, as the torch and Triton kernels read them.

`data` is bf16 `[count, rows, inputs]`, or uint8 codes: one in each byte, or two with the even
column's in the low nibble. Scales and zero points are `[count, groups, rows]`.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from engine.kernels.interface import Activation, Matrix
from engine.kernels.weights import INT8, Form, Part, Piece, Quantized, as_int8, checked, order_of


def pack(
    weights: Iterable[Sequence[Part]],
    count: int,
    bias: Tensor | None,
    activation: Activation | None,
    quantization: str | None,
    device: torch.device,
) -> Matrix:
    if bias is not None:
        bias = bias.to(device, torch.float32, copy=True).contiguous()
    for index, (form, parts) in enumerate(checked(weights, count, bias, activation, quantization)):
        if index == 0:
            scheme = form.scheme or (INT8 if quantization else None)
            matrix = _allocate(form._replace(scheme=scheme), count, bias, activation, device)
        if matrix.order is not None and (order := order_of(parts[0])) is not None:
            matrix.order[index].copy_(order)
        first = 0
        for part in parts:
            if isinstance(part, Quantized):
                _place(matrix, index, first, part)
            elif quantization:
                _place(matrix, index, first, as_int8(part))
            else:
                matrix.data[index, first : first + len(part)].copy_(part.detach())
            first += part.shape[0]
    return matrix


def read(matrix: Matrix, index: int, rows: slice | Tensor) -> Piece:
    """Some rows of a quantized matrix."""
    assert matrix.scheme is not None and matrix.scales is not None
    codes = matrix.data[index, rows]
    if matrix.scheme.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)[:, : matrix.columns]
    zeros = None if matrix.zeros is None else matrix.zeros[index].T[rows]
    return Piece(codes, matrix.scales[index].T[rows], zeros)


def _allocate(
    form: Form, count: int, bias: Tensor | None, activation: Activation | None, device: torch.device
) -> Matrix:
    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(count, *shape, dtype=dtype, device=device)

    scheme, shape = form.scheme, (form.outputs, form.inputs)
    bias = None if bias is None else bias.view(count, -1)
    if scheme is None:
        data = empty(torch.bfloat16, form.rows, form.inputs)
        return Matrix(*shape, data, count, None, bias, activation)
    data = empty(torch.uint8, form.rows, -(-form.columns * scheme.bits // 8))
    groups = scheme.groups(form.columns)
    scales = empty(scheme.scale_type, groups, form.rows)
    zeros = empty(torch.uint8, groups, form.rows) if scheme.zeros else None
    order = empty(torch.int32, form.columns) if form.ordered else None
    return Matrix(*shape, data, count, scales, bias, activation, scheme, zeros, order)


def _place(matrix: Matrix, index: int, first: int, part: Quantized) -> None:
    for own, (codes, scales, zeros) in part.pieces():
        rows = slice(first + own.start, first + own.stop)
        if part.scheme.bits == 4:
            codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        matrix.data[index, rows].copy_(codes)
        for held, values in (matrix.scales, scales), (matrix.zeros, zeros):
            if held is not None and values is not None:
                held[index, :, rows].copy_(values.T)
