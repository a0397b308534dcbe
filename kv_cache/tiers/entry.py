"""A unit as a tier keeps it: a name, a header and its bytes. docs/tiers.md fixes the format."""

import struct
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from kv_cache.checksum import Bytes, Unit
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout
from kv_cache.memory import Units
from kv_cache.tiers.settings import HEADER_BYTES

FORMAT_VERSION = 1
MAGIC = b"KVRE"
NAME_PATTERN = r"[0-9a-f]{32}-[0-9]{1,10}-[0-9]{1,10}-[0-9]{1,10}"

# The version is followed by its complement, which tells a later format from a damaged header.
_PREAMBLE = struct.Struct("<4sHH")
# The preamble, key, group, head, tokens held, unit bytes. The checksum fills the last 8 bytes.
_IDENTITY = struct.Struct("<4sHH16sIIIQ12x")


class Entry(NamedTuple):
    """One KV head of one block."""

    name: str
    ref: BlockRef
    head: int


class Flaw(Enum):
    MISSING = "missing"
    CORRUPT = "corrupt"
    FOREIGN = "foreign"
    """Written in a format that this release does not know."""


def entries_of(refs: Sequence[BlockRef], heads: range) -> list[Entry]:
    # The name includes the depth so that eviction can rank entries from a listing alone.
    return [
        Entry(f"{ref.key.hex()}-{ref.group}-{head}-{ref.depth}", ref, head)
        for ref in refs
        for head in heads
    ]


def depth_of(name: str) -> int:
    return int(name.rpartition("-")[2])


def entry_bytes(layout: KVLayout) -> int:
    return HEADER_BYTES + layout.unit_bytes


def pack(memory: Units, entries: Sequence[Entry], slots: Sequence[Bytes]) -> None:
    """Copy each entry out of the paged cache into its slot."""
    if not entries:
        return
    layout = memory.layout
    units = [
        Unit(ref, head, slot[HEADER_BYTES:])
        for (_, ref, head), slot in zip(entries, slots, strict=True)
    ]
    size = layout.unit_bytes
    for entry, slot, checksum in zip(entries, slots, memory.copy_out(units), strict=True):
        slot.data[:HEADER_BYTES] = _identity(entry, size) + checksum.to_bytes(8, "little")
        if entry.ref.tokens < layout.block_size:  # the rest is some other request's KV
            rows = slot[HEADER_BYTES:].reshape(-1, layout.block_size, layout.row_bytes)
            rows[:, entry.ref.tokens :] = 0


def unpack(
    memory: Units, entries: Sequence[Entry], stored: Sequence[Bytes | None]
) -> list[Flaw | None]:
    """Copy what a tier returned into the paged cache, and say what is wrong with each copy."""
    size = memory.layout.unit_bytes
    flaws: list[Flaw | None] = []
    units, claims = [], []
    for entry, data in zip(entries, stored, strict=True):
        if data is None:
            flaws.append(Flaw.MISSING)
            continue
        header = data[:HEADER_BYTES].tobytes()
        if len(data) != HEADER_BYTES + size or not header.startswith(_identity(entry, size)):
            flaws.append(Flaw.FOREIGN if _is_foreign(header) else Flaw.CORRUPT)
            continue
        units.append(Unit(entry.ref, entry.head, data[HEADER_BYTES:]))
        claims.append((len(flaws), int.from_bytes(header[_IDENTITY.size :], "little")))
        flaws.append(None)
    if units:
        for (index, claim), checksum in zip(claims, memory.copy_in(units), strict=True):
            if claim != checksum:
                flaws[index] = Flaw.CORRUPT
    return flaws


def _identity(entry: Entry, unit_bytes: int) -> bytes:
    _, ref, head = entry
    preamble = MAGIC, FORMAT_VERSION, FORMAT_VERSION ^ 0xFFFF
    return _IDENTITY.pack(*preamble, ref.key, ref.group, head, ref.tokens, unit_bytes)


def _is_foreign(header: bytes) -> bool:
    if len(header) < _PREAMBLE.size:
        return False
    magic, version, complement = _PREAMBLE.unpack_from(header)
    return bool(magic == MAGIC and version ^ complement == 0xFFFF and version != FORMAT_VERSION)
