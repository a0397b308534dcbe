"""Copies of blocks on their way to a shared tier, so that the paged blocks need not wait."""

import threading
from collections import Counter
from collections.abc import Sequence

from kv_cache.checksum import Bytes
from kv_cache.memory import Units, zeroed_rows
from kv_cache.tiers.entry import Entry, entry_bytes, pack


class Shipment:
    """One store on its way to one tier.

    The tier's thread says which entries it lacks, and the staging thread copies those. If the
    tier is slow to say, all are copied.
    """

    def __init__(self, tier: str) -> None:
        self.tier = tier
        self.wanted: set[str] | None = None
        self.answered = threading.Event()
        self.slots: dict[str, int] = {}
        self.copies: dict[str, Bytes] = {}
        self.staged = threading.Event()
        self.released = False


class Staging:
    """Tiers share one copy of an entry. Each has its own quota, so a slow one starves no other."""

    def __init__(self, memory: Units, size: int, tiers: int) -> None:
        self._memory = memory
        self._entry_bytes = entry_bytes(memory.layout)
        block = len(memory.heads)
        self._quota = block * max(len(memory.layout.groups), size // self._entry_bytes // block)
        count = self._quota * max(1, tiers)
        self._slots = zeroed_rows(count, self._entry_bytes)
        self._free = list(reversed(range(count)))  # a stack, so that few pages are ever touched
        self._holders = [0] * count
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()

    def fill(self, entries: Sequence[Entry], shipments: Sequence[Shipment]) -> None:
        """Copy the entries that the shipments want, in order, until each tier's quota is full."""
        copies: dict[str, tuple[Entry, int]] = {}
        with self._lock:
            for shipment in shipments:
                wanted = shipment.wanted
                for entry in entries:
                    if shipment.released or self._held[shipment.tier] == self._quota:
                        break
                    if entry.name in shipment.slots or not (wanted is None or entry.name in wanted):
                        continue
                    if entry.name not in copies:
                        copies[entry.name] = entry, self._free.pop()
                    slot = shipment.slots[entry.name] = copies[entry.name][1]
                    self._holders[slot] += 1
                    self._held[shipment.tier] += 1
        # Only this thread takes slots, so one that is released meanwhile is not reused yet.
        slots = [self._slots[slot] for _, slot in copies.values()]
        pack(self._memory, [entry for entry, _ in copies.values()], slots)
        for shipment in shipments:
            shipment.copies = {name: self._slots[slot] for name, slot in shipment.slots.items()}

    def release(self, shipment: Shipment) -> None:
        with self._lock:
            if shipment.released:
                return
            shipment.released = True
            self._held[shipment.tier] -= len(shipment.slots)
            for slot in shipment.slots.values():
                self._holders[slot] -= 1
                if not self._holders[slot]:
                    self._free.append(slot)
        shipment.answered.set()
