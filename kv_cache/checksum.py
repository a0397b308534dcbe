"""The checksum that every unit carries once it leaves a node. Stored entries depend on it.

Take the rows of the tokens that a unit holds, plane after plane, each plane padded with zeros to a
multiple of 8 bytes, as little-endian 64-bit words w[i].
With `seed` from the unit's name, and all arithmetic modulo 2^64:

    x[i] = w[i] xor (seed + i * STEP)
    sum  = seed + the total over i of (low32(x[i]) * high32(x[i]) + w[i])

The terms are independent, so any device can add them in any order, and stages can sum their parts
of a unit apart. It catches damage and mix-ups; it is no defence against a forger.
"""

import ctypes
import logging
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout

logger = logging.getLogger(__name__)

STEP = 0x9E3779B97F4A7C15
_GROUP_AND_HEAD = struct.Struct("<II").pack

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint64]


class Unit(NamedTuple):
    """One KV head of one block, and the contiguous `layout.unit_bytes` bytes to sum."""

    ref: BlockRef
    head: int
    """Numbered over the whole model."""
    data: Bytes
    copy_from: Bytes | None = None
    """If given, it is copied to `data` first. The sum covers the copy, never the source."""


class Part(NamedTuple):
    """Bytes of a unit that lie together in some memory: whole planes, or lines of a state."""

    ref: BlockRef
    head: int
    start: int
    """Where they begin in the unit."""
    size: int
    at: int
    """Where they begin in the memory."""


def checksums(layout: KVLayout, units: Sequence[Unit]) -> list[int]:
    """Each unit's checksum. The GIL is released while the bytes are read."""
    for unit in units:
        for data in (unit.data, unit.copy_from):
            if data is not None and (data.nbytes != layout.unit_bytes or not data.flags.contiguous):
                raise ValueError(f"a unit is {layout.unit_bytes} contiguous bytes")
    places = [unit.data.ctypes.data for unit in units]
    sources = [0 if unit.copy_from is None else unit.copy_from.ctypes.data for unit in units]
    return Summing(layout, [(unit.ref, unit.head) for unit in units], places, sources).all()


class Summing:
    """Units that are ready to be summed, all at once or a run of them at a time.

    Each has a name, (ref, head), an address, and an address to copy from or 0. The addresses are
    not checked, because making an array for each unit would cost as much as reading its bytes.
    """

    def __init__(
        self,
        layout: KVLayout,
        names: Sequence[tuple[BlockRef, int]],
        places: ArrayLike,
        sources: ArrayLike,
    ) -> None:
        tokens = [ref.tokens for ref, _ in names]
        if tokens and not 0 < min(tokens) <= max(tokens) <= layout.block_size:
            raise ValueError(f"a block holds 1 to {layout.block_size} tokens")
        self._layout, self._names, self._native = layout, names, _native()
        self._size, self._plane = layout.unit_bytes, layout.block_size * layout.row_bytes
        self._jobs = jobs = np.empty((len(names), 4), np.uint64)  # as _checksum.c takes them
        jobs[:, 0], jobs[:, 1], jobs[:, 2], jobs[:, 3] = sources, places, seeds_of(names), tokens
        jobs[:, 3] *= layout.row_bytes
        self._jobs_at: int = jobs.ctypes.data

    def all(self) -> list[int]:
        return self.run(0, len(self._names))

    def run(self, start: int, stop: int) -> list[int]:
        size, plane, names = self._size, self._plane, self._names[start:stop]
        if self._native is None:
            addresses = self._jobs[start:stop, :2].tolist()
            return [
                reference_checksum(
                    self._layout,
                    Unit(*name, _view(at, size), _view(source, size) if source else None),
                )
                for name, (source, at) in zip(names, addresses, strict=True)
            ]
        sums, jobs = array("Q", bytes(8 * len(names))), self._jobs_at + 32 * start
        self._native(jobs, len(sums), size // plane, plane, sums.buffer_info()[0])
        return sums.tolist()


def sum_parts(layout: KVLayout, parts: Sequence[Part], address: int) -> list[int]:
    """What each part adds to its unit's checksum. The memory is the host's, at `address`."""
    masks, seeds = masks_of(layout, parts)
    by_shape: dict[tuple[int, int, int], list[int]] = {}
    for index, part in enumerate(parts):
        plane, held = layout.block_size * layout.row_bytes, part.ref.tokens * layout.row_bytes
        if held == plane and not plane % 8:  # The words run on from one plane to the next.
            plane = held = part.size
        by_shape.setdefault((part.size, plane, held), []).append(index)
    terms, native = np.empty(len(parts), np.uint64), _native()
    for (size, plane, held), chosen in by_shape.items():
        places = [address + parts[index].at for index in chosen]
        if native is None:
            runs = (_view(at, size).reshape(-1, plane)[:, :held] for at in places)
            terms[chosen] = [*map(_terms, runs, masks[chosen].tolist())]
            continue
        jobs, sums = np.zeros((len(chosen), 4), np.uint64), np.empty(len(chosen), np.uint64)
        jobs[:, 1], jobs[:, 2], jobs[:, 3] = places, masks[chosen], held
        native(jobs.ctypes.data, len(chosen), size // plane, plane, sums.ctypes.data)
        terms[chosen] = sums - masks[chosen]  # It takes a mask for a seed, and adds that.
    return cast("list[int]", (terms + seeds).tolist())


def masks_of(layout: KVLayout, parts: Sequence[Part]) -> tuple[Words, Words]:
    """For each part, `seed + i * STEP` of its first word, and the seed if it begins its unit."""
    seeds = seeds_of([(part.ref, part.head) for part in parts])
    first_words = []
    for part in parts:
        planes, rest = divmod(part.start, layout.block_size * layout.row_bytes)
        first_words.append(planes * -(-part.ref.tokens * layout.row_bytes // 8) + rest // 8)
    firsts = np.array(first_words, np.uint64)
    return seeds + firsts * np.uint64(STEP), np.where(firsts == 0, seeds, np.uint64(0))


def reference_checksum(layout: KVLayout, unit: Unit) -> int:
    """The definition, in numpy."""
    if unit.copy_from is not None:
        unit.data[:] = unit.copy_from
    rows = unit.data.reshape(-1, layout.block_size, layout.row_bytes)[:, : unit.ref.tokens]
    seed = int(seeds_of([(unit.ref, unit.head)])[0])
    return (seed + _terms(rows.reshape(len(rows), -1), seed)) % 2**64


def _terms(planes: Bytes, mask: int) -> int:
    words = np.pad(planes, ((0, 0), (0, -planes.shape[1] % 8))).reshape(-1).view("<u8")
    mixed = words ^ (np.arange(len(words), dtype=np.uint64) * np.uint64(STEP) + np.uint64(mask))
    return int(((mixed & np.uint64(0xFFFFFFFF)) * (mixed >> np.uint64(32)) + words).sum())


def seeds_of(names: Sequence[tuple[BlockRef, int]]) -> Words:
    """The first eight bytes of each name's SHA-256."""
    digests = [sha256(ref.key + _GROUP_AND_HEAD(ref.group, head)).digest() for ref, head in names]
    return np.frombuffer(b"".join(digests), "<u8")[::4]


def _view(address: int, size: int) -> Bytes:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


@cache
def _native() -> Callable[[int, int, int, int, int], None] | None:
    spec = find_spec("kv_cache._checksum")
    if spec is None or spec.origin is None:
        logger.warning("The native checksum was not built; verifying blocks with numpy, slowly.")
        return None
    function = ctypes.CDLL(spec.origin).checksum_units
    function.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    function.restype = None
    return function
