"""A rank's parts of quantized modules, in the one scheme that a stack of matrices must have.

No weight changes on the way. Where a cut falls inside a group, the groups get smaller and their
scales are repeated. Where that cannot be, the inputs are sorted by group and the groups filled up.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.weights import Piece, Quantized, Scheme, float_scales
from engine.weights.format import Format, Storage, as_slice, count_of
from engine.weights.stored import Module


class Unpackable(Exception):
    """No scheme holds these parts exactly. The message says why."""


class Packing(NamedTuple):
    scheme: Scheme
    columns: int | None = None
    """Set if the inputs are sorted by group: how many there are once the groups are filled up."""

    def nbytes(self, outputs: int, inputs: int) -> int:
        return self.scheme.nbytes(outputs, self.columns or inputs) + 4 * (self.columns or 0)


class Cut(NamedTuple):
    """Some rows and columns of a quantized module, or their transpose."""

    format: Format
    module: Module
    storage: Storage
    rows: range
    columns: range
    transposed: bool

    def quantized(self, packing: Packing) -> Quantized:
        scheme, own = packing.scheme, self.storage.scheme
        codes, scales, zeros = self.format.open(self.module, self.storage)
        if scales.dtype != scheme.scale_type:
            scales = float_scales(scales)
        if scheme.zeros and zeros is None:
            zeros = torch.full(scales.shape, 2 ** (own.bits - 1), dtype=torch.uint8)
        (outputs, block), (inputs, group) = self._axes()
        if packing.columns is None:
            order, groups = None, _units(inputs[:: scheme.group or len(inputs)], group)
        else:
            order, groups = _sort_by_group(self.groups(), packing)

        def read(piece: slice) -> Piece:
            taken = outputs[piece]
            part = codes(inputs, taken).T if self.transposed else codes(taken, inputs)
            if own.encoding == "fp8" and (part | 0x80).amax() == 0xFF:
                # The kernels would take this code for 480.
                raise StartupError(f"the tensor {self.module.tensor_name('weight')} holds a NaN")
            blocks = _units(taken, block)

            def per_group(grid: Tensor) -> Tensor:
                return (grid.T if self.transposed else grid)[blocks][:, groups]

            return Piece(
                part if order is None else part[:, order],
                per_group(scales),
                None if zeros is None else per_group(zeros),
            )

        return Quantized(scheme, (len(outputs), len(inputs)), read, order)

    def widen(self) -> Tensor:
        upright = self._replace(transposed=False)
        weights = upright.quantized(common_packing([[upright]])).widen(torch.bfloat16)
        return weights.T if self.transposed else weights

    def largest_group(self) -> int:
        """Groups of this size never span two scales. It is 0 if all inputs have one scale."""
        inputs, group = self._axes()[1]
        if group is None or inputs[0] // group == inputs[-1] // group:
            return 0
        return gcd(group, inputs.start)

    def groups(self) -> Tensor:
        """The stored group of each column."""
        module, (scheme, _, name) = self.module, self.storage
        if name is None:
            return _units(self.columns, scheme.group)
        groups, count = module.read(name)[as_slice(self.columns)], scheme.groups(module.shape[1])
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(
                f"the tensor {module.tensor_name(name)} names a group outside 0 to {count - 1}"
            )
        return groups.long()

    def is_scattered(self) -> bool:
        scheme, _, name = self.storage
        return bool(name) and not torch.equal(self.groups(), _units(self.columns, scheme.group))

    def _axes(self) -> tuple[tuple[range, int | None], tuple[range, int | None]]:
        """The outputs and the inputs, each with how many of them share a scale."""
        rows, columns = (self.rows, self.storage.block), (self.columns, self.storage.scheme.group)
        return (columns, rows) if self.transposed else (rows, columns)


def common_packing(stack: Sequence[Sequence[Cut]]) -> Packing:
    """`stack` has the parts of each matrix."""
    cuts = [cut for parts in stack for cut in parts]
    schemes = {cut.storage.scheme for cut in cuts}
    encodings = {scheme.encoding for scheme in schemes}
    if len(encodings) > 1 and encodings != {"int4", "int8"}:
        raise Unpackable(f"its parts are {' and '.join(sorted(encodings))}")
    encoding = max(encodings)  # with its zero point spelled out, an int4 code is an int8 code
    zeros = len(encodings) > 1 or any(scheme.zeros for scheme in schemes)
    scale_types = {scheme.scale_type for scheme in schemes}
    scale_type = scale_types.pop() if len(scale_types) == 1 else torch.float32

    group = gcd(*(cut.largest_group() for cut in cuts))
    if group % 16 == 0 and not any(cut.is_scattered() for cut in cuts):
        return Packing(Scheme(encoding, group or None, scale_type, zeros))
    if any(cut.transposed for cut in cuts):
        raise Unpackable("it is multiplied transposed, which its scales do not allow")
    group = count = 0
    for parts in stack:
        first, *others = (cut.groups() for cut in parts)
        if not all(torch.equal(first, other) for other in others):
            raise Unpackable("its parts group their inputs differently")
        sizes = torch.unique(first, return_counts=True)[1]
        group, count = max(group, 16 * count_of(int(sizes.max()), 16)), max(count, len(sizes))
    return Packing(Scheme(encoding, group, scale_type, zeros), count * group)


def _units(span: range, unit: int | None) -> Tensor:
    """The group or block that each of these inputs or outputs lies in."""
    return torch.arange(span.start, span.stop, span.step) // (unit or span.stop)


def _sort_by_group(groups: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """The order of the inputs, and the stored group that each packed group is."""
    size = packing.scheme.group
    assert size and packing.columns
    present, counts = torch.unique(groups, return_counts=True)
    order = torch.full((packing.columns // size, size), -1, dtype=torch.int32)
    order[: len(present)][torch.arange(size) < counts[:, None]] = groups.argsort(stable=True).int()
    return order.flatten(), torch.nn.functional.pad(present, (0, len(order) - len(present)))
