"""What packing means for every back end: which arguments are valid, and how int8 rounds."""

from collections.abc import Sequence

import torch
from torch import Tensor


def matrix_shape(
    parts: Sequence[Tensor], bias: Tensor | None, activation: str | None, quantization: str | None
) -> tuple[int, int]:
    """(outputs, inputs) of the matrix that these parts make."""
    if quantization not in (None, "int8"):
        raise ValueError(f"unknown quantization {quantization!r}; there is only int8")
    shapes = [tuple(part.shape) for part in parts]
    if not shapes or any(len(shape) != 2 or shape[1] != shapes[0][1] for shape in shapes):
        raise ValueError(f"parts must be [outputs, inputs] with equal inputs, not {shapes}")
    if activation is not None:
        if len(shapes) != 2 or shapes[0] != shapes[1] or bias is not None:
            raise ValueError("a gated matrix is a gate and an up of one shape, without a bias")
        return shapes[0][0], shapes[0][1]
    outputs = sum(shape[0] for shape in shapes)
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"a bias of shape {tuple(bias.shape)} does not fit {outputs} outputs")
    return outputs, shapes[0][1]


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 `[outputs, inputs]`, and the float32 scale of each output."""
    weight = weight.float()
    scales = weight.abs().amax(1) / 127
    return (weight / scales.clamp_min(1e-30)[:, None]).round_().to(torch.int8), scales
