"""The host-memory tier: equal slots in one mapping, private to its rank."""

import ctypes
import heapq
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kv_cache.checksum import Bytes
from kv_cache.memory import Units, zeroed_rows
from kv_cache.tiers.entry import Entry, entry_bytes, pack
from kv_cache.tiers.settings import TierError
from kv_cache.tiers.tier import Tier

_MADV_POPULATE_WRITE = 23
_POPULATE_STEP = 8 * 2**20


class HostTier(Tier):
    location = "host memory"
    batch_bytes = 8 * 2**20

    def __init__(self, size: int, memory: Units) -> None:
        self.size = size
        self._memory = memory
        self._entry_bytes = entry_bytes(memory.layout)
        self._capacity = size // self._entry_bytes
        if not self._capacity:
            raise TierError(f"--cpu-cache leaves a rank {size} bytes, too few for a block")
        try:
            self._slots = zeroed_rows(self._capacity, self._entry_bytes)
        except (OSError, OverflowError) as error:
            raise TierError(f"--cpu-cache: cannot reserve {size} bytes ({error})") from None
        threading.Thread(
            target=_populate, args=[self._slots], name="tier-fill", daemon=True
        ).start()
        self._free: list[int] = []
        self._slot_of: dict[str, int] = {}
        self._stamps: dict[str, int] = {}
        # A heap of (stamp, -depth, name). An outdated stamp is corrected when it reaches the top.
        self._ranks: list[tuple[int, int, str]] = []
        self._lock = threading.Lock()

    def contains(self, names: Sequence[str]) -> list[bool]:
        return [name in self._slot_of for name in names]

    @contextmanager
    def read(self, names: Sequence[str], scratch: Bytes) -> Iterator[list[Bytes | None]]:
        with self._lock:  # no slot is reused while it is being copied
            slots = [self._slot_of.get(name) for name in names]
            yield [None if slot is None else self._slots[slot] for slot in slots]

    def drop(self, names: Sequence[str]) -> None:
        with self._lock:
            for name in names:
                if name in self._slot_of:
                    self._remove(name)

    def clear(self) -> None:
        with self._lock:
            for name in list(self._slot_of):
                self._remove(name)
            self._ranks.clear()

    def copy_in(self, entries: Sequence[Entry], stamp: int) -> int:
        """Touch the entries that are here, and copy in the others. Returns how many it copied."""
        with self._lock:
            for name, _, _ in entries:
                if self._stamps.get(name, stamp) < stamp:
                    self._stamps[name] = stamp
            new = []
            for entry in entries:
                rank = (stamp, -entry.ref.depth, entry.name)
                if entry.name not in self._slot_of and self._make_room(rank):
                    slot = self._free.pop() if self._free else len(self._slot_of)
                    self._slot_of[entry.name] = slot
                    self._stamps[entry.name] = stamp
                    heapq.heappush(self._ranks, rank)
                    new.append(entry)
            new = [entry for entry in new if entry.name in self._slot_of]
            pack(self._memory, new, [self._slots[self._slot_of[entry.name]] for entry in new])
            self.bytes_used = len(self._slot_of) * self._entry_bytes
            self.news.note((name for name, _, _ in entries if name in self._slot_of), held=True)
            return len(new)

    def _make_room(self, newcomer: tuple[int, int, str]) -> bool:
        while len(self._slot_of) == self._capacity:
            stamp, height, name = self._ranks[0]
            if name not in self._stamps:
                heapq.heappop(self._ranks)
            elif self._stamps[name] != stamp:
                heapq.heapreplace(self._ranks, (self._stamps[name], height, name))
            elif (stamp, height) >= newcomer[:2]:
                return False
            else:
                heapq.heappop(self._ranks)
                self._remove(name)
                self.evictions += 1
        return True

    def _remove(self, name: str) -> None:
        self._free.append(self._slot_of.pop(name))
        del self._stamps[name]
        self.news.note([name], held=False)
        self.bytes_used = len(self._slot_of) * self._entry_bytes


def _populate(slots: Bytes) -> None:
    """Have Linux provide the pages now: a page's first write costs several times the copy.

    This changes no byte, so stores need not wait for it. `mmap.madvise` would hold the GIL.
    """
    if sys.platform == "linux":
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        for start in range(0, slots.nbytes, _POPULATE_STEP):
            length = min(_POPULATE_STEP, slots.nbytes - start)
            madvise(slots.ctypes.data + start, length, _MADV_POPULATE_WRITE)
