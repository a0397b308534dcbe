"""A stage's parts of the model's units: where they lie in its memory, and their checksums.

A unit's checksum is the total of its parts' sums, over all stages and the padding.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kv_cache.checksum import Bytes, Part, sum_parts
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout
from kv_cache.memory import Memory
from kv_cache.shares import Share


class FamilyRef(BlockRef, frozen=True):
    """A block with the others of its family, in which a stage may keep some of its bytes."""

    family: tuple[int, ...]
    member: int
    """Its own index among those."""


def with_families(layout: KVLayout, refs: Sequence[BlockRef]) -> list[FamilyRef]:
    """`refs` must be whole families, each in the order of its groups."""
    located = []
    for run in layout.family_runs([ref.group for ref in refs]):
        members = refs[run.start : run.stop]
        family = tuple(ref.block for ref in members)
        for member, ref in enumerate(members):
            fields = ref.key, ref.group, ref.depth, ref.tokens, ref.block
            located.append(FamilyRef(*fields, family, member))
    return located


def parts_of(share: Share, ref: FamilyRef, head: int) -> list[Part]:
    """What a rank holds of one unit."""
    in_block = (head - share.heads.start) * share.local.unit_bytes
    plain, parts = BlockRef(ref.key, ref.group, ref.depth, ref.tokens, ref.block), []
    for piece in share.pieces(ref.group):
        block = ref.family[ref.member + piece.neighbour]
        at = block * share.block_bytes + in_block + piece.offset
        parts.append(Part(plain, head, piece.start, piece.size, at))
    return parts


def seal_parts(memory: Memory, refs: Sequence[BlockRef]) -> list[int]:
    """A stage's `Memory.seal`: it gives the stage's terms of each unit's checksum."""
    share, layout = memory.share, memory.share.layout
    assert share.stage is not None
    memory.clear_unheld(refs)
    names = [(ref, head) for ref in with_families(layout, refs) for head in share.heads]
    by_unit = [parts_of(share, *name) for name in names]
    sums = totals(by_unit, memory.sum_parts([part for parts in by_unit for part in parts]))
    if share.stage.stop == share.stage.total and layout.padding:  # No stage holds the padding.
        zeros = np.zeros(layout.unit_bytes, np.uint8)
        return add(sums, padding_sums(layout, [(*name, zeros) for name in names]))
    return sums


def padding_sums(layout: KVLayout, units: Sequence[tuple[BlockRef, int, Bytes]]) -> list[int]:
    """The terms that each unit's padding adds to its checksum. A unit is (ref, head, its bytes)."""
    padding, size = layout.padding, layout.unit_bytes
    by_unit = [
        [Part(ref, head, start, size - start, data.ctypes.data + start)]
        if (start := padding.get(ref.group))
        else []
        for ref, head, data in units
    ]
    return totals(by_unit, sum_parts(layout, [part for parts in by_unit for part in parts], 0))


def totals(by_unit: Iterable[Sequence[Part]], sums: Iterable[int]) -> list[int]:
    """Add up the `sums` of each unit's parts."""
    each = iter(sums)
    return [sum(next(each) for _ in parts) % 2**64 for parts in by_unit]


def add(*terms: Sequence[int]) -> list[int]:
    """Add lists that have a term for each unit."""
    return [sum(of_unit) % 2**64 for of_unit in zip(*terms, strict=True)]
