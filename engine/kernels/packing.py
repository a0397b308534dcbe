"""Lays weights out as the native matmul reads them (csrc/formats.h and groups.h)."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            pages = mmap.mmap(-1, max(size, REGION_BYTES) + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with suppress(OSError, AttributeError):  # huge pages are only a hint
                pages.madvise(mmap.MADV_HUGEPAGE)
            region = np.frombuffer(pages, np.uint8)
            self._free = region[-region.ctypes.data % HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken


def allocate(
    arena: Arena, count: int, form: Form, lanes: int, *, int8: bool
) -> tuple[Tensor, Tensor | None]:
    """Room for uint8 `[count, panels, size, lanes]`, and for the scales of `int8` floats."""
    panels = -(-form.rows // PANEL)
    if form.scheme is not None:
        size = form.scheme.nbytes(PANEL, form.columns + -form.columns % PIECE_COLUMNS)
    else:
        size = -(-form.inputs // (CHUNK_WORDS * (4 if int8 else 2))) * CHUNK_WORDS * PANEL * 4
    data = torch.from_numpy(arena.take(count * panels * size)).view(count, panels, -1, lanes)
    if form.scheme is not None or not int8:
        return data, None
    return data, torch.empty(count, panels, PANEL, dtype=torch.float32)


def fill(data: Tensor, scales: Tensor | None, form: Form, parts: Sequence[Part]) -> None:
    """Pack one matrix of a stack."""
    lanes, panels = data.shape[2], data.flatten(1)
    step = max(1, PIECE // (PANEL * form.columns))
    for first in range(0, len(panels), step):
        chosen = slice(first, first + step)
        place = panels[chosen]
        if form.outputs == form.rows:
            sides, height = [parts], PANEL
        else:  # a vector of gates is followed by that of their ups
            sides, height = [parts[:1], parts[1:]], PANEL // 2
        rows = range(first * height, (first + len(place)) * height)
        if form.scheme is not None:
            pieces = [_codes(side, rows, form.scheme, form.columns) for side in sides]
            fields = (_in_panels(field, lanes) for field in zip(*pieces, strict=True))
            _place_groups(place, form.scheme, lanes, *fields)
            continue
        width = place.shape[1] // PANEL // (2 if scales is None else 1)
        values = _in_panels([_floats(side, rows, width) for side in sides], lanes)
        if scales is not None:
            codes, row_scales = quantize(values.flatten(0, 1))
            values, scales[chosen] = codes.view(values.shape), row_scales.view(-1, PANEL)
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
