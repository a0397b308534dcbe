"""The checksum that every unit carries once it leaves a node. Stored entries depend on it.

Take the rows of the tokens that a unit holds, plane after plane, each plane padded with zeros to a
multiple of 8 bytes, as little-endian 64-bit words w[i].
With `seed` from the unit's name, and all arithmetic modulo 2^64:

    x[i] = w[i] xor (seed + i * STEP)
    sum  = seed + the total over i of (low32(x[i]) * high32(x[i]) + w[i])

The terms are independent, so any device can add them in any order. It catches damage and
mix-ups; it is no defence against a forger.
"""

import ctypes
import logging
import struct
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout

logger = logging.getLogger(__name__)

STEP = 0x9E3779B97F4A7C15

Bytes = NDArray[np.uint8]


class Unit(NamedTuple):
    """One KV head of one block, and the contiguous `layout.unit_bytes` bytes to sum."""

    ref: BlockRef
    head: int
    """Numbered over the whole model."""
    data: Bytes
    copy_from: Bytes | None = None
    """If given, it is copied to `data` first. The sum covers the copy, never the source."""


def checksums(layout: KVLayout, units: Sequence[Unit]) -> list[int]:
    """Each unit's checksum. The GIL is released while the bytes are read."""
    for unit in units:
        for data in (unit.data, unit.copy_from):
            if data is not None and (data.nbytes != layout.unit_bytes or not data.flags.contiguous):
                raise ValueError(f"a unit is {layout.unit_bytes} contiguous bytes")
        if not 0 < unit.ref.tokens <= layout.block_size:
            raise ValueError(f"a block holds 1 to {layout.block_size} tokens")
    native = _native()
    if native is None:
        return [reference_checksum(layout, unit) for unit in units]
    jobs = np.array(
        [
            (
                0 if unit.copy_from is None else unit.copy_from.ctypes.data,
                unit.data.ctypes.data,
                _seed(unit),
                unit.ref.tokens * layout.row_bytes,
            )
            for unit in units
        ],
        dtype=np.uint64,
    )
    sums = np.empty(len(units), dtype=np.uint64)
    plane_bytes = layout.block_size * layout.row_bytes
    planes = layout.unit_bytes // plane_bytes
    native(jobs.ctypes.data, len(units), planes, plane_bytes, sums.ctypes.data)
    return [int(total) for total in sums]


def reference_checksum(layout: KVLayout, unit: Unit) -> int:
    """The definition, in numpy."""
    if unit.copy_from is not None:
        unit.data[:] = unit.copy_from
    rows = unit.data.reshape(-1, layout.block_size, layout.row_bytes)[:, : unit.ref.tokens]
    planes = rows.reshape(len(rows), -1)
    words = np.pad(planes, ((0, 0), (0, -planes.shape[1] % 8))).reshape(-1).view("<u8")
    seed = _seed(unit)
    mixed = words ^ (np.arange(len(words), dtype=np.uint64) * np.uint64(STEP) + np.uint64(seed))
    terms = (mixed & np.uint64(0xFFFFFFFF)) * (mixed >> np.uint64(32)) + words
    return (seed + int(terms.sum())) % 2**64


def _seed(unit: Unit) -> int:
    name = unit.ref.key + struct.pack("<II", unit.ref.group, unit.head)
    return int.from_bytes(sha256(name).digest()[:8], "little")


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
