"""One rank's share of a run of blocks, as bytes: its paged cache, or its inbox."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kv_cache.checksum import Bytes, Unit, checksums
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout


class BlockMemory:
    """Zeroed memory that the system provides only as it is first written."""

    def __init__(self, layout: KVLayout, heads: range, blocks: int) -> None:
        self.layout = layout
        self.heads = heads
        self.block_bytes = len(heads) * layout.unit_bytes
        pages = mmap.mmap(-1, blocks * self.block_bytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError, AttributeError):  # huge pages are only a hint
            pages.madvise(mmap.MADV_HUGEPAGE)
        # [blocks, local heads, unit_bytes]
        self.data: Bytes = np.frombuffer(pages, np.uint8).reshape(blocks, len(heads), -1)

    @property
    def address(self) -> int:
        return int(self.data.ctypes.data)

    def units(self, refs: Sequence[BlockRef]) -> list[Unit]:
        """Views of the blocks' units, block after block."""
        return [
            Unit(ref, head, self.data[ref.block, local])
            for ref in refs
            for local, head in enumerate(self.heads)
        ]

    def clear_unheld(self, refs: Sequence[BlockRef]) -> None:
        """Zero the rest of partial blocks, so that another request's KV never leaves with them."""
        layout = self.layout
        for ref in refs:
            if ref.tokens < layout.block_size:
                rows = self.data[ref.block].reshape(-1, layout.block_size, layout.row_bytes)
                rows[:, ref.tokens :] = 0

    def seal(self, refs: Sequence[BlockRef]) -> list[int]:
        """Make blocks fit to leave the node, and return their units' checksums."""
        self.clear_unheld(refs)
        return checksums(self.layout, self.units(refs))
