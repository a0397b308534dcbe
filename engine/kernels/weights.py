"""The weights that every back end packs: float tensors, or quantized parts read piece by piece."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Encoding = Literal["fp8", "fp4", "int4", "int8"]
"""fp8 is e4m3, and fp4 is e2m1. An integer's code is unsigned, and its zero point is subtracted."""

SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
"""A uint8 scale s is e8m0: it stands for 2 ** (s - 127)."""

# Packing copies about this many values at a time, so it needs little memory beside the weights.
PIECE = 1 << 19

_E2M1 = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


class Piece(NamedTuple):
    """Some rows of a quantized part. The tensors may have any strides, and are only read."""

    codes: Tensor  # uint8 [rows, columns]: one code in each byte, even if it has only four bits
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]


@dataclass(frozen=True)
class Scheme:
    """How weights are quantized: each is (its code's value - its zero point) * its scale."""

    encoding: Encoding
    group: int | None
    """How many consecutive columns share a scale, or None for all. The last group may be short."""
    scale_type: torch.dtype
    zeros: bool = False
    """Whether each scale has a zero point. Otherwise int4's is 8, and int8's is 128."""

    def __post_init__(self) -> None:
        if self.group is not None and (self.group <= 0 or self.group % 16):
            raise ValueError(f"a group is a multiple of 16 inputs, not {self.group}")
        if self.scale_type not in SCALE_TYPES:
            raise ValueError(f"scales cannot be {self.scale_type}")
        if self.zeros and self.encoding in ("fp8", "fp4"):
            raise ValueError(f"{self.encoding} has no zero points")

    @property
    def bits(self) -> int:
        return 4 if self.encoding in ("fp4", "int4") else 8

    def groups(self, columns: int) -> int:
        return 1 if self.group is None else -(-columns // self.group)

    def nbytes(self, outputs: int, columns: int) -> int:
        """The size of a packed matrix, without the padding that a back end gives odd shapes."""
        per_group = self.scale_type.itemsize + self.zeros
        return outputs * (-(-columns * self.bits // 8) + self.groups(columns) * per_group)

    def values(self, piece: Piece) -> Tensor:
        """float32 `[rows, columns]`, before they are scaled."""
        if self.encoding == "fp8":
            return piece.codes.view(torch.float8_e4m3fn).float()
        if self.encoding == "fp4":
            return torch.tensor(_E2M1)[piece.codes.int()]
        if piece.zeros is None:
            return piece.codes.float() - (1 << self.bits - 1)
        return piece.codes.float() - self._per_column(piece.zeros, piece)

    def weights(self, piece: Piece) -> Tensor:
        """float32 `[rows, columns]`."""
        return self.values(piece) * self._per_column(float_scales(piece.scales), piece)

    def _per_column(self, per_group: Tensor, piece: Piece) -> Tensor:
        if self.group is None:
            return per_group
        return per_group.repeat_interleave(self.group, 1)[:, : piece.codes.shape[1]]


INT8 = Scheme("int8", None, torch.float32)
"""What `--quantization int8` makes of float weights."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """An `[outputs, inputs]` part that stays as its checkpoint quantized it."""

    scheme: Scheme
    shape: tuple[int, int]
    read: Callable[[slice], Piece]
    """Gives the rows from `start` to `stop`, which may be any that exist."""
    order: Tensor | None = None
    """int32 [columns]: the input that each column multiplies, or -1 if it only fills up a group.
    Without an order, the columns are the inputs."""

    @property
    def columns(self) -> int:
        return self.shape[1] if self.order is None else len(self.order)

    def pieces(self) -> Iterator[tuple[slice, Piece]]:
        outputs, height = self.shape[0], max(1, PIECE // self.columns // 32) * 32
        for first in range(0, outputs, height):
            rows = slice(first, min(first + height, outputs))
            yield rows, self.read(rows)

    def widen(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights as an ordinary `[outputs, inputs]` tensor."""
        weights = torch.empty(self.shape, dtype=dtype)
        for rows, piece in self.pieces():
            weights[rows] = by_input(self.scheme.weights(piece), self.order, self.shape[1])
        return weights


Part = Tensor | Quantized


class Form(NamedTuple):
    """What all the matrices of a stack have in common."""

    outputs: int
    """After the gate, if there is one."""
    rows: int
    """The outputs of all the parts together."""
    inputs: int
    columns: int
    scheme: Scheme | None
    ordered: bool


def joinable(parts: Sequence[Part]) -> bool:
    """Whether the parts are all floats, or all have one scheme and one order."""
    first = parts[0]
    if not isinstance(first, Quantized):
        return not any(isinstance(part, Quantized) for part in parts)
    return all(
        isinstance(part, Quantized) and part.scheme == first.scheme and _same_order(part, first)
        for part in parts
    )


def order_of(part: Part) -> Tensor | None:
    return part.order.int() if isinstance(part, Quantized) and part.order is not None else None


def checked(
    weights: Iterable[Sequence[Part]],
    count: int,
    bias: Tensor | None,
    activation: str | None,
    quantization: str | None,
) -> Iterator[tuple[Form, Sequence[Part]]]:
    """The matrices that were given to `pack_stack`, one by one."""
    if quantization not in (None, "int8"):
        raise ValueError(f"unknown quantization {quantization!r}; there is only int8")
    if count < 1:
        raise ValueError("a stack has at least one matrix")
    first = None
    for _, parts in zip(range(count), weights, strict=True):
        form = _form(parts, gated=activation is not None)
        if form != (first := first or form):
            raise ValueError(f"the matrices of a stack must be alike, not {first} and {form}")
        if bias is not None and (bias.shape[-1], bias.numel()) != (form.rows, count * form.rows):
            raise ValueError(
                f"a bias of shape {tuple(bias.shape)} does not fit {count} x {form.rows} outputs"
            )
        yield form, parts


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of `INT8`, and the scale of each output."""
    weight = weight.float()
    scales = weight.abs().amax(1) / 127
    values = (weight / scales.clamp_min(1e-30)[:, None]).round_().to(torch.int8)
    return values.view(torch.uint8) ^ 0x80, scales


def as_int8(weight: Tensor) -> Quantized:
    """Float weights, rounded to bf16 and then to `INT8` as they are read."""

    def read(rows: slice) -> Piece:
        codes, scales = quantize(weight.detach()[rows].bfloat16())
        return Piece(codes, scales[:, None])

    return Quantized(INT8, (weight.shape[0], weight.shape[1]), read)


def float_scales(scales: Tensor) -> Tensor:
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def by_column(x: Tensor, order: Tensor | None) -> Tensor:
    """`[rows, inputs]` as `[rows, columns]`. The index -1 finds a column of zeros."""
    return x if order is None else torch.nn.functional.pad(x, (0, 1))[:, order]


def by_input(x: Tensor, order: Tensor | None, inputs: int) -> Tensor:
    """`[rows, columns]` as `[rows, inputs]`."""
    if order is None:
        return x
    placed = x.new_zeros(len(x), inputs + 1)
    placed[:, order] = x
    return placed[:, :inputs]


def _form(parts: Sequence[Part], *, gated: bool) -> Form:
    shapes = [tuple(part.shape) for part in parts]
    if not shapes or any(len(shape) != 2 or shape[1] != shapes[0][1] for shape in shapes):
        raise ValueError(f"parts must be [outputs, inputs] with equal inputs, not {shapes}")
    if gated and (len(shapes) != 2 or shapes[0] != shapes[1]):
        raise ValueError("a gated matrix is a gate and an up of one shape")
    if not joinable(parts):
        raise ValueError("the parts of a matrix must be quantized alike, and in one order")
    first, rows, inputs = parts[0], sum(shape[0] for shape in shapes), shapes[0][1]
    outputs = rows // 2 if gated else rows
    if not isinstance(first, Quantized):
        return Form(outputs, rows, inputs, inputs, None, False)
    order = first.order
    if order is not None and not order[order != -1].long().sort()[0].equal(torch.arange(inputs)):
        raise ValueError(f"an order must name each of the {inputs} inputs once")
    return Form(outputs, rows, inputs, first.columns, first.scheme, order is not None)


def _same_order(a: Quantized, b: Quantized) -> bool:
    if a.order is None or b.order is None:
        return a.order is b.order
    return torch.equal(a.order, b.order)
