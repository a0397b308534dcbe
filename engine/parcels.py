"""Parcels: how one layer's KV travels while the other layers are still being computed.

A block holds all layers of its group for a few tokens. A parcel is a spare block that holds one
layer of as many blocks. It is sealed, sent and verified like any block.
"""

import struct
from collections.abc import Sequence
from hashlib import sha256

from msgspec import Struct

from kv_cache.keys import KEY_BYTES, BlockRef
from kv_cache.layout import KVLayout

Tables = Sequence[Sequence[int]]
"""A sequence's blocks, by layer group and depth."""


class Parcel(Struct, array_like=True):
    ref: BlockRef
    """The block that holds the parcel, under a key that names its layer and its contents."""
    slot: int
    """The layer's index within its group."""
    contents: list[int]
    """The blocks that it holds this layer of."""
    last_tokens: int
    """The tokens in the last of them."""


def layer_places(layout: KVLayout) -> list[tuple[int, int]]:
    """For each layer that attends, its group and its index within that group."""
    places = {
        layer: (index, slot)
        for index, group in enumerate(layout.groups)
        for slot, layer in enumerate(group.layers)
    }
    return [places[layer] for layer in sorted(places)]


class PackingList:
    """The parcels that carry a hand-off's blocks. Sender and receiver each derive it."""

    def __init__(self, layout: KVLayout, refs: list[BlockRef]) -> None:
        self._block_size = layout.block_size
        self._places = layer_places(layout)
        self._runs: list[list[list[BlockRef]]] = []
        """For each group, its blocks in runs that fill a parcel."""
        size = layout.layers_per_group
        for group in range(len(layout.groups)):
            own = [ref for ref in refs if ref.group == group]
            self._runs.append([own[at : at + size] for at in range(0, len(own), size)])
        self.counts = [len(self._runs[group]) for group, _ in self._places]
        """The parcels of each layer."""

    def parcels(self, layer: int, tables: Tables, blocks: Sequence[int]) -> list[Parcel]:
        """A layer's parcels, placed in the first of the spare `blocks`."""
        group, slot = self._places[layer]
        parcels = []
        for run, block in zip(self._runs[group], blocks[: self.counts[layer]], strict=True):
            first, last = run[0], run[-1]
            name = b"parcel" + last.key + struct.pack("<II", layer, first.depth)
            key = sha256(name).digest()[:KEY_BYTES]
            # The first group has no padding, which would be cleared.
            ref = BlockRef(key, 0, first.depth, self._block_size, block)
            contents = list(tables[group][first.depth : last.depth + 1])
            parcels.append(Parcel(ref, slot, contents, last.tokens))
        return parcels
