"""Stores blocks in one shared tier. A single thread touches, writes and deletes, in order."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import compress, islice
from typing import Any

from kv_cache.checksum import Bytes
from kv_cache.memory import Units, zeroed_rows
from kv_cache.tiers.calls import Call, Lane
from kv_cache.tiers.entry import Entry, entry_bytes, pack
from kv_cache.tiers.health import Health
from kv_cache.tiers.reader import SLOWEST_BYTES_PER_SECOND, Bans, blocks_per_batch
from kv_cache.tiers.staging import Shipment, Staging
from kv_cache.tiers.tier import SharedTier, full_groups

MAX_BACKLOG = 2**17
"""Entries that may wait to be touched or written."""
MAX_GAPS = 4096


class TierWriter:
    def __init__(
        self,
        name: str,
        tier: SharedTier,
        memory: Units,
        health: Health,
        bans: Bans,
        staging: Staging,
        timeout: float,
    ) -> None:
        self._name = name
        self._tier = tier
        self._memory = memory
        self._health = health
        self._bans = bans
        self._staging = staging
        self._timeout = timeout
        self._batch = blocks_per_batch(tier, memory) * len(memory.heads)
        self._scratch = zeroed_rows(self._batch, entry_bytes(memory.layout))
        self._backlog = 0
        # For each request's stamp, the first depth that was dropped. Deeper blocks are useless.
        self._gaps: dict[int, int] = {}
        self._lock = threading.Lock()
        # A write may have to wait for another writer, or to survey the tier.
        self.lane = Lane("tier-store", 1, 10 * timeout, partial(health.failed, writing=True))
        self._run(lambda: tier.check(writing=True))

    def store(self, entries: Sequence[Entry], stamp: int) -> Shipment:
        """Queue a best-effort store. The caller has to stage the shipment."""
        shipment = Shipment(self._name)
        # Entries not yet known to be in the tier. Any that remain at the end count as dropped.
        pending = {entry.name: entry for entry in entries}

        def run(call: Call[None]) -> None:
            if not self._health.writable:
                return
            missing = self._touch(call, entries, stamp)
            for name in pending.keys() - {entry.name for entry in missing}:
                del pending[name]
            self._close_gap(entries, stamp)
            missing = self._before_gap(missing, stamp)
            shipment.wanted = {entry.name for entry in missing}
            shipment.answered.set()
            if missing:
                shipment.staged.wait()
            lost = [entry for entry in missing if entry.name not in shipment.copies]
            self._note_gap(lost, stamp)
            ready = [e.name for e in self._before_gap(missing, stamp) if e.name in shipment.copies]
            for start in range(0, len(ready), self._batch):
                names = ready[start : start + self._batch]
                if call.ended:
                    return
                self._write({name: shipment.copies[name] for name in names}, stamp)
                for name in names:
                    pending.pop(name, None)
                call.progress()

        def settle(_: Future[None]) -> None:
            dropped = list(pending.values())
            self._note_gap(dropped, stamp)
            self._health.count(dropped=len(dropped))
            self._staging.release(shipment)
            with self._lock:
                self._backlog -= len(entries)

        # A store has no deadline: nobody waits for it, and it uses its slots until it returns.
        call = Call(run, lambda _: None, math.inf, math.inf)
        call.future.add_done_callback(settle)
        with self._lock:
            behind = self._backlog >= MAX_BACKLOG
            self._backlog += len(entries)
        if behind or not self._health.writable:
            call.give_up("unavailable")
        else:
            self.lane.submit(call)
        return shipment

    def store_confirmed(self, entries: Sequence[Entry], stamp: int) -> Future[str | None]:
        def run(call: Call[str | None]) -> str | None:
            if self._health.writable:
                missing = self._touch(call, entries, stamp)
                for start in range(0, len(missing), self._batch):
                    batch = missing[start : start + self._batch]
                    slots = list(self._scratch[: len(batch)])
                    with call.gate:
                        if call.ended:
                            return "timeout"
                        pack(self._memory, batch, slots)
                    self._write({e.name: slot for e, slot in zip(batch, slots, strict=True)}, stamp)
                    call.progress()
            # Ask again: the tier may have refused some, or evicted them for the rest.
            step = self._tier.look_up_batch
            for start in range(0, len(entries), step):
                names = [entry.name for entry in entries[start : start + step]]
                if any(map(self._bans.get, names)) or not all(self._tier.contains(names)):
                    return "missing" if self._health.writable else "unavailable"
                call.progress()
            return None

        size = len(entries) * self._memory.layout.unit_bytes
        limit = 10 * self._timeout + size / SLOWEST_BYTES_PER_SECOND
        call: Call[str | None] = Call(run, lambda cause: cause, self._timeout, limit)
        if not self._health.writable:
            call.give_up("unavailable")
            return call.future
        return self.lane.submit(call)

    def remove_damaged(self, names: Sequence[str]) -> None:
        if self._health.writable:
            self._run(lambda: self._bans.remove_damaged(names, self._tier))

    def _run(self, action: Callable[[], None]) -> None:
        self.lane.submit(Call(lambda _: action(), lambda _: None, math.inf, math.inf))

    def _touch(self, call: Call[Any], entries: Sequence[Entry], stamp: int) -> list[Entry]:
        """Returns the entries that the tier lacks."""
        missing: list[Entry] = []
        for start in range(0, len(entries), 1024):
            batch = entries[start : start + 1024]
            names = [entry.name for entry in batch]
            self._bans.remove_damaged(names, self._tier)
            there = self._tier.touch(names, stamp)
            self._tier.news.note(compress(names, there), held=True)
            missing += (entry for entry, held in zip(batch, there, strict=True) if not held)
            call.progress()
        return missing

    def _write(self, entries: Mapping[str, Bytes], stamp: int) -> None:
        stored = self._tier.write(entries, stamp)
        self._tier.news.note(islice(entries, stored), held=True)  # a tier refuses the deepest
        self._health.count(stores=stored, bytes_written=stored * self._scratch.shape[1])
        self._health.succeeded(writing=True)

    def _chain_depths(self, entries: Sequence[Entry]) -> list[int]:
        """The depths of the entries that every deeper block needs: those of full attention."""
        full = full_groups(self._memory.layout)
        return [ref.depth for _, ref, _ in entries if ref.group in full]

    def _close_gap(self, offered: Sequence[Entry], stamp: int) -> None:
        with self._lock:
            if stamp in self._gaps and self._gaps[stamp] in self._chain_depths(offered):
                del self._gaps[stamp]

    def _note_gap(self, lost: Sequence[Entry], stamp: int) -> None:
        if depths := self._chain_depths(lost):
            with self._lock:
                self._gaps[stamp] = min(*depths, self._gaps.get(stamp, depths[0]))
                if len(self._gaps) > MAX_GAPS:
                    del self._gaps[next(iter(self._gaps))]

    def _before_gap(self, entries: list[Entry], stamp: int) -> list[Entry]:
        gap = self._gaps.get(stamp)
        return entries if gap is None else [entry for entry in entries if entry.ref.depth < gap]
