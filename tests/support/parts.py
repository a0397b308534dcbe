"""Random quantized parts, in every kind of scheme that the kernels read."""

import torch

from engine.kernels.weights import Piece, Quantized, Scheme

SCHEMES = {
    "fp8 blocks": Scheme("fp8", 128, torch.float32),
    "fp8 rows": Scheme("fp8", None, torch.bfloat16),
    "mxfp4": Scheme("fp4", 32, torch.uint8),
    "int4": Scheme("int4", 128, torch.bfloat16),
    "int4 with zeros": Scheme("int4", 48, torch.float16, zeros=True),
    "int8": Scheme("int8", 16, torch.float16),
    "int8 with zeros": Scheme("int8", 160, torch.float32, zeros=True),
}
_TYPICAL_VALUE = {"fp8": 100, "fp4": 3, "int4": 5, "int8": 80}


def part_of(scheme, codes, scales, zeros=None, order=None):
    def read(rows):
        return Piece(codes[rows], scales[rows], None if zeros is None else zeros[rows])

    inputs = codes.shape[1] if order is None else int(order.max()) + 1
    return Quantized(scheme, (len(codes), inputs), read, order)


def random_order(inputs, fillers=5):
    return (torch.randperm(inputs + fillers, dtype=torch.int32) - fillers).clamp_min(-1)


def random_part(scheme, outputs, inputs, order=None):
    """Its products are about as large as their inputs."""
    columns = inputs if order is None else len(order)
    codes = torch.randint(2**scheme.bits, (columns, outputs), dtype=torch.uint8).T
    if scheme.encoding == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    scales = torch.rand(outputs, scheme.groups(columns)) + 0.4
    scales /= _TYPICAL_VALUE[scheme.encoding] * inputs**0.5
    if scheme.scale_type == torch.uint8:
        scales = scales.log2().round() + 127
    zeros = torch.randint(2**scheme.bits, scales.shape, dtype=torch.uint8) if scheme.zeros else None
    return part_of(scheme, codes, scales.to(scheme.scale_type), zeros, order)
