"""Lays weights out as the native matmul reads them (csrc/formats.h, groups.h, twelve_bits.h)."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.interface import Matrix
from engine.kernels.library import Library
from engine.kernels.weights import PIECE, Form, Part, Quantized, Scheme, quantize

PANEL = 32
CHUNK_WORDS = 16
PIECE_COLUMNS = 16
HUGE_PAGE = 2 << 20
REGION_BYTES = 64 << 20


class Arena:
    """Allocates consecutive pieces of zeroed memory, so a step reads the weights in one sweep.

    Small matrices share huge pages. A region is freed when its last array is.
    """

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._from_last = self._free

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            pages = mmap.mmap(-1, max(size, REGION_BYTES) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with suppress(OSError, AttributeError):  # huge pages are only a hint
                pages.madvise(mmap.MADV_HUGEPAGE)
            region = np.frombuffer(pages, np.uint8)
            self._free = region[-region.ctypes.data % HUGE_PAGE :]
        self._from_last, self._free = self._free, self._free[size + -size % 64 :]
        return self._from_last[:size]

    def shorten_last(self, size: int) -> NDArray[np.uint8]:
        """The first `size` bytes of the last piece. Its rest must be unwritten, and is reused."""
        self._free = self._from_last
        return self.take(size)


class Stack:
    """Matrices of one form, which are packed in order into panels of one size."""

    def __init__(self, arena: Arena, lanes: int, count: int, form: Form, *, int8: bool) -> None:
        self._form, self._lanes, panels = form, lanes, -(-form.rows // PANEL)
        size = _panel_bytes(form, int8=int8)
        self._data = torch.from_numpy(arena.take(count * panels * size)).view(count, panels, size)
        rounded = int8 and form.scheme is None
        self._scales = torch.empty(count, panels, PANEL, dtype=torch.float32) if rounded else None

    def fill(self, index: int, parts: Sequence[Part]) -> None:
        for run in _runs(self._form):
            scales = None if self._scales is None else self._scales[index, run]
            _place(self._data[index, run], scales, run, self._form, self._lanes, parts)

    def finish(self) -> Matrix:
        form, data = self._form, torch.unflatten(self._data, 2, (-1, self._lanes))
        return Matrix(form.outputs, form.inputs, data, len(data), self._scales, scheme=form.scheme)


class CompressedStack:
    """bf16 matrices in about twelve bits a weight. A panel's size depends on its values."""

    def __init__(self, arena: Arena, library: Library, count: int, form: Form) -> None:
        self._arena, self._library, self._count, self._form = arena, library, count, form
        self._panels = -(-form.rows // PANEL)
        self._room = arena.take(count * self._panels * library.most_compressed(form.inputs))
        self._starts = torch.zeros(count * self._panels + 1, dtype=torch.int64)

    def fill(self, index: int, parts: Sequence[Part]) -> None:
        form, size = self._form, _panel_bytes(self._form, int8=False)
        for run in _runs(form):
            plain = torch.empty(run.stop - run.start, size, dtype=torch.uint8)
            _place(plain, None, run, form, self._library.lanes, parts)
            starts = self._starts[index * self._panels + run.start :]
            addresses = self._room.ctypes.data, starts.data_ptr(), plain.data_ptr()
            self._library.compress(*addresses, len(plain), size, form.inputs)

    def finish(self) -> Matrix:
        used = self._arena.shorten_last(int(self._starts[-1]))
        form, data = self._form, torch.from_numpy(used).view(1, 1, -1, self._library.lanes)
        return Matrix(form.outputs, form.inputs, data, self._count, starts=self._starts)


def new_stack(
    arena: Arena, library: Library, count: int, form: Form, *, int8: bool
) -> Stack | CompressedStack:
    """`int8` says whether float weights are rounded. Finish one stack before making the next."""
    if library.compresses and form.scheme is None and not int8:
        return CompressedStack(arena, library, count, form)
    return Stack(arena, library.lanes, count, form, int8=int8)


def _panel_bytes(form: Form, *, int8: bool) -> int:
    if form.scheme is not None:
        return form.scheme.nbytes(PANEL, form.columns + -form.columns % PIECE_COLUMNS)
    return -(-form.inputs // (CHUNK_WORDS * (4 if int8 else 2))) * CHUNK_WORDS * PANEL * 4


def _runs(form: Form) -> Iterator[slice]:
    """A matrix's panels, in runs of about `PIECE` weights."""
    panels, step = -(-form.rows // PANEL), max(1, PIECE // (PANEL * form.columns))
    return (slice(first, min(first + step, panels)) for first in range(0, panels, step))


def _place(
    place: Tensor, scales: Tensor | None, run: slice, form: Form, lanes: int, parts: Sequence[Part]
) -> None:
    """Pack a run of panels into uint8 `[panels, bytes]`. With `scales`, floats become int8."""
    if form.outputs == form.rows:
        sides, height = [parts], PANEL
    else:  # a vector of gates is followed by that of their ups
        sides, height = [parts[:1], parts[1:]], PANEL // 2
    rows = range(run.start * height, run.stop * height)
    if form.scheme is not None:
        pieces = [_codes(side, rows, form.scheme, form.columns) for side in sides]
        fields = (_in_panels(field, lanes) for field in zip(*pieces, strict=True))
        _place_groups(place, form.scheme, lanes, *fields)
        return
    width = place.shape[1] // PANEL // (2 if scales is None else 1)
    values = _in_panels([_floats(side, rows, width) for side in sides], lanes)
    if scales is not None:
        codes, row_scales = quantize(values.flatten(0, 1))
        values, scales[:] = codes.view(values.shape), row_scales.view(-1, PANEL)
    words = values.view(torch.int32).mT
    place.view(torch.int32).view(words.shape).copy_(words)


def _place_groups(
    place: Tensor, scheme: Scheme, lanes: int, codes: Tensor, scales: Tensor, zeros: Tensor
) -> None:
    """`place` is `[panels, bytes]`, and the others are `[panels, PANEL, columns or groups]`."""
    count = len(place)
    if scheme.bits == 4:
        low, high = codes.view(torch.int32).view(count, PANEL, -1, 2).unbind(3)
        codes = (low | high << 4).mT
    else:
        codes = codes ^ 0x80 if scheme.encoding == "fp8" else codes
        pairs = codes.view(torch.int16).view(count, -1, 2, lanes // 4, 4, codes.shape[2] // 2)
        codes = pairs.permute(0, 5, 1, 3, 2, 4)
    codes = codes.reshape(-1).view(torch.uint8).view(count, -1)
    headers = scales.mT.reshape(-1).view(torch.uint8).view(count, scales.shape[2], -1)
    if scheme.zeros:
        headers = torch.cat([headers, zeros.mT], 2)

    # Only the last group may be short.
    full, header = headers.shape[1] - 1, headers.shape[2]
    size = (scheme.group or 0) * PANEL * scheme.bits // 8
    groups = place[:, : full * (header + size)].view(count, full, header + size)
    groups[..., :header] = headers[:, :full]
    groups[..., header:] = codes[:, : full * size].view(count, full, size)
    place[:, full * (header + size) :] = torch.cat([headers[:, full], codes[:, full * size :]], 1)


def _in_panels(sides: Sequence[Tensor], lanes: int) -> Tensor:
    """`[panels, PANEL, width]`, which takes `lanes` rows from each side in turn."""
    width = sides[0].shape[1]
    vectors = torch.stack([side.view(-1, lanes, width) for side in sides], 1)
    return vectors.view(-1, PANEL, width)


def _floats(parts: Sequence[Part], rows: range, width: int) -> Tensor:
    """bf16 `[rows, width]` of the joined parts, padded with zeros."""
    values = torch.zeros(len(rows), width, dtype=torch.bfloat16)
    for part, own, to in _overlaps(parts, rows):
        assert isinstance(part, Tensor)
        values[to, : part.shape[1]] = part.detach()[own]
    return values


def _codes(
    parts: Sequence[Part], rows: range, scheme: Scheme, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zero points of the joined parts, padded with zeros."""
    codes = torch.zeros(len(rows), columns + -columns % PIECE_COLUMNS, dtype=torch.uint8)
    scales = torch.zeros(len(rows), scheme.groups(columns), dtype=scheme.scale_type)
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    for part, own, to in _overlaps(parts, rows):
        assert isinstance(part, Quantized)
        piece = part.read(own)
        codes[to, :columns], scales[to] = piece.codes, piece.scales
        if piece.zeros is not None:
            zeros[to] = piece.zeros
    return codes, scales, zeros


def _overlaps(parts: Sequence[Part], rows: range) -> Iterator[tuple[Part, slice, slice]]:
    """Each part that holds some of the joined `rows`: its own rows, and their place in `rows`."""
    first = 0
    for part in parts:
        start, stop = max(rows.start, first), min(rows.stop, first + part.shape[0])
        if start < stop:
            own = slice(start - first, stop - first)
            yield part, own, slice(start - rows.start, stop - rows.start)
        first += part.shape[0]
