"""One rank's share of a run of blocks, as bytes: its paged cache, or its inbox."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kv_cache.checksum import Bytes, Part, Summing, Unit, checksums, sum_parts
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout
from kv_cache.shares import Share


def zeroed_rows(count: int, size: int) -> Bytes:
    """[count, size] bytes of host memory, whose pages the system provides at their first write."""
    pages = mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):  # huge pages are only a hint
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8).reshape(count, size)


class Units(Protocol):
    """What a tier copies its entries from and to: a `Memory`, or all stages' memories together."""

    layout: KVLayout
    heads: range
    block_bytes: int

    def copy_out(self, units: Sequence[Unit]) -> list[int]: ...

    def copy_in(self, units: Sequence[Unit]) -> list[int]: ...


class Memory(ABC):
    """Blocks in host or GPU memory, as hand-offs and tiers use them. All calls are synchronous."""

    data: Any
    """An array or a tensor of bytes: [blocks, local heads, unit_bytes]."""
    gpu: int | None = None
    """The GPU whose memory it is."""

    def __init__(self, share: Share, blocks: int) -> None:
        self.share = share
        self.layout = share.local
        """On a stage, a unit of this memory is smaller than one of the model."""
        self.heads = share.heads
        self.blocks = blocks
        self.block_bytes = share.block_bytes
        self._padding = self.layout.padding

    @property
    @abstractmethod
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes

    def bind_thread(self) -> None:  # noqa: B027  host memory needs nothing
        """Let the calling thread hand this memory's addresses to other libraries."""

    @abstractmethod
    def clear_unheld(self, refs: Sequence[BlockRef]) -> None:
        """Zero the rest of partial blocks, so that another request's KV never leaves with them."""

    @abstractmethod
    def seal(self, refs: Sequence[BlockRef]) -> list[int]:
        """Zero the padding and the rest of partial blocks, and return each unit's checksum."""

    @abstractmethod
    def copy_blocks(self, inbox: Self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy slots into blocks, without a checksum."""

    @abstractmethod
    def unpack(self, inbox: Self, refs: Sequence[BlockRef], slots: Sequence[int]) -> list[int]:
        """Copy slots into blocks, and return the copies' checksums, in the order of `seal`."""

    @abstractmethod
    def copy_out(self, units: Sequence[Unit]) -> list[int]:
        """Fill each unit's `data`, in host memory, from its block. Returns the checksums."""

    @abstractmethod
    def copy_in(self, units: Sequence[Unit]) -> list[int]:
        """The reverse of `copy_out`. It zeroes a partial block's rest, which no checksum covers."""

    @abstractmethod
    def sum_parts(self, parts: Sequence[Part]) -> list[int]:
        """What each part of one of the model's units adds to that unit's checksum."""

    @abstractmethod
    def read_parts(self, parts: Sequence[Part], into: Sequence[Bytes]) -> None: ...

    @abstractmethod
    def write_parts(self, parts: Sequence[Part], data: Sequence[Bytes]) -> None: ...

    def _clear_padding(self, refs: Sequence[BlockRef], blocks: Iterable[int]) -> None:
        """Padding may hold another request's KV, and stages neither hold nor send it."""
        if self._padding:
            for ref, block in zip(refs, blocks, strict=True):
                if ref.group in self._padding:
                    self.data[block, :, self._padding[ref.group] :] = 0

    def _check_parts(self, parts: Sequence[Part]) -> None:
        if not all(0 <= part.at <= self.nbytes - part.size for part in parts):
            raise IndexError(f"there are {self.blocks} blocks")


class BlockMemory(Memory):
    """Blocks in host memory."""

    def __init__(self, share: Share, blocks: int) -> None:
        super().__init__(share, blocks)
        # [blocks, local heads, unit_bytes]
        self.data: Bytes = zeroed_rows(blocks, self.block_bytes).reshape(
            blocks, len(self.heads), -1
        )

    @property
    def address(self) -> int:
        return int(self.data.ctypes.data)

    def clear_unheld(self, refs: Sequence[BlockRef]) -> None:
        layout = self.layout
        for ref in refs:
            if ref.tokens < layout.block_size:
                rows = self.data[ref.block].reshape(-1, layout.block_size, layout.row_bytes)
                rows[:, ref.tokens :] = 0

    def seal(self, refs: Sequence[BlockRef]) -> list[int]:
        return self.sealing(refs).all()

    def sealing(self, refs: Sequence[BlockRef]) -> Summing:
        """Prepare a `seal` that the caller can run in parts, as the blocks leave."""
        self.clear_unheld(refs)
        self._clear_padding(refs, (ref.block for ref in refs))
        return self._summing(refs, 0)

    def copy_blocks(self, inbox: Self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        for slot, block in zip(slots, blocks, strict=True):
            self.data[block] = inbox.data[slot]

    def unpack(self, inbox: Self, refs: Sequence[BlockRef], slots: Sequence[int]) -> list[int]:
        inbox._clear_padding(refs, slots)
        return self.unpacking(inbox, refs, slots).all()

    def unpacking(self, inbox: Self, refs: Sequence[BlockRef], slots: Sequence[int]) -> Summing:
        """Prepare an `unpack` that the caller can run in parts, as the slots arrive."""
        assert inbox.block_bytes == self.block_bytes
        return self._summing(refs, inbox._addresses(slots))

    def copy_out(self, units: Sequence[Unit]) -> list[int]:
        first, refs = self.heads.start, [unit.ref for unit in units]
        self._clear_padding(refs, (ref.block for ref in refs))
        copies = [
            Unit(r, head, data, self.data[r.block, head - first]) for r, head, data, _ in units
        ]
        return checksums(self.layout, copies)

    def copy_in(self, units: Sequence[Unit]) -> list[int]:
        first = self.heads.start
        copies = [
            Unit(r, head, self.data[r.block, head - first], data) for r, head, data, _ in units
        ]
        sums = checksums(self.layout, copies)
        self.clear_unheld([unit.ref for unit in units])
        return sums

    def sum_parts(self, parts: Sequence[Part]) -> list[int]:
        self._check_parts(parts)
        return sum_parts(self.layout, parts, self.address)

    def read_parts(self, parts: Sequence[Part], into: Sequence[Bytes]) -> None:
        for part, room in zip(parts, into, strict=True):
            room[:] = self.data.reshape(-1)[part.at : part.at + part.size]

    def write_parts(self, parts: Sequence[Part], data: Sequence[Bytes]) -> None:
        for part, values in zip(parts, data, strict=True):
            self.data.reshape(-1)[part.at : part.at + part.size] = values

    def _addresses(self, blocks: Sequence[int]) -> NDArray[np.int64]:
        """Of these blocks' units."""
        if blocks and not 0 <= min(blocks) <= max(blocks) < self.blocks:
            raise IndexError(f"there are {self.blocks} blocks")
        units = np.arange(self.address, self.address + self.block_bytes, self.layout.unit_bytes)
        return (np.array(blocks, np.int64)[:, None] * self.block_bytes + units).ravel()

    def _summing(self, refs: Sequence[BlockRef], sources: ArrayLike) -> Summing:
        places = self._addresses([ref.block for ref in refs])
        return Summing(self.layout, [*product(refs, self.heads)], places, sources)
