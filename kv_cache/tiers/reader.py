"""Looks blocks up in one tier, and loads and verifies them, on threads of its own."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from msgspec import Struct

from kv_cache.checksum import Bytes
from kv_cache.keys import BlockRef, is_mark
from kv_cache.memory import Units, zeroed_rows
from kv_cache.tiers.calls import Call, Lane
from kv_cache.tiers.entry import Entry, Flaw, entries_of, entry_bytes, unpack
from kv_cache.tiers.health import Health
from kv_cache.tiers.news import Sighting
from kv_cache.tiers.tier import Tier, full_groups

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BANS = 2**16
SLOWEST_BYTES_PER_SECOND = 4 * 2**20
"""A load that is slower than this, queueing included, is given up."""


class Loaded(Struct, frozen=True):
    count: int
    """How many of the leading refs are good."""
    cause: str | None = None
    """Why the next one is not: "missing", "corrupt", "unavailable" or "timeout"."""


class Bans:
    """Entries that failed verification but are still in the tier. Look-ups report them missing."""

    def __init__(self) -> None:
        self._flaws: dict[str, Flaw] = {}
        self._lock = threading.Lock()
        self.get = self._flaws.get

    def add(self, name: str, flaw: Flaw) -> None:
        with self._lock:
            self._flaws[name] = flaw
            if len(self._flaws) > MAX_BANS:
                del self._flaws[next(iter(self._flaws))]

    def remove_damaged(self, names: Sequence[str], tier: Tier) -> None:
        """Delete those of `names` that are damaged. Whatever is stored there next is a new copy."""
        if damaged := [name for name in names if self.get(name) is Flaw.CORRUPT]:
            tier.drop(damaged)
            with self._lock:
                for name in damaged:
                    self._flaws.pop(name, None)


class TierReader:
    def __init__(
        self,
        tier: Tier,
        memory: Units,
        health: Health,
        bans: Bans,
        timeout: float,
        remove_damaged: Callable[[Sequence[str]], object],
    ) -> None:
        self._tier = tier
        self._memory = memory
        self._health = health
        self._bans = bans
        self._timeout = timeout
        self._remove_damaged = remove_damaged
        self._entry_bytes = entry_bytes(memory.layout)
        self._batch = blocks_per_batch(tier, memory)
        self._first_batch = max(1, tier.look_up_batch // 16 // len(memory.heads))
        self._local = threading.local()
        failed = partial(health.failed, writing=False)
        # Look-ups have their own threads, so that a long load delays no other request's look-up.
        self._look_ups = Lane("tier-look-up", 2, timeout, failed)
        self._loads = Lane("tier-load", 2, timeout, failed)
        self._check: Future[None] | None = None

    def look_up(self, refs: Sequence[BlockRef]) -> Future[list[bool]]:
        found = [False] * len(refs)

        def answer(_cause: str | None = None) -> list[bool]:
            self._health.count(misses=found.count(False) * len(self._memory.heads))
            return list(found)

        def run(call: Call[list[bool]]) -> list[bool]:
            useful_depth = self._find(call, refs, found)
            if call.ended:
                return found
            if self._health.readable:
                answers = zip(refs, found, strict=True)
                self._note((ref, held and ref.depth <= useful_depth) for ref, held in answers)
            return answer()

        # Every request waits for its look-ups, so they give up long before a tier counts as down.
        batches = 1 + len(refs) * len(self._memory.heads) // self._tier.look_up_batch
        patience = self._timeout / 4
        call = Call(run, answer, patience, limit=self._timeout + batches * patience)
        return self._submit(self._look_ups, call)

    def load(self, refs: Sequence[BlockRef]) -> Future[Loaded]:
        good: list[BlockRef] = []

        def answer(cause: str | None) -> Loaded:
            heads = len(self._memory.heads)
            self._health.count(hits=len(good) * heads, misses=(len(refs) - len(good)) * heads)
            return Loaded(len(good), cause)

        def run(call: Call[Loaded]) -> Loaded:
            cause = self._copy(call, refs, good)
            if cause in ("missing", "corrupt"):
                self._note((ref, False) for ref in refs[len(good) :])
            return Loaded(0, cause) if call.ended else answer(cause)

        limit = 3 * self._timeout + len(refs) * self._memory.block_bytes / SLOWEST_BYTES_PER_SECOND
        return self._submit(self._loads, Call(run, answer, self._timeout, limit))

    @property
    def room_to_check(self) -> int:
        """One small batch at a time, so that requests' look-ups do not wait."""
        busy = not self._health.readable or (self._check and not self._check.done())
        return 0 if busy else self._first_batch

    def check(self, refs: Sequence[BlockRef]) -> None:
        """Note in the tier's news which of these blocks have gone."""

        def run(call: Call[None]) -> None:
            answers = zip(refs, self._ask(call, refs, lambda: math.inf), strict=False)
            self._note((ref, held) for ref, held in answers if not held)

        call = Call(run, lambda _: None, self._timeout, 2 * self._timeout)
        self._check = self._submit(self._look_ups, call)

    def close(self) -> None:
        self._look_ups.close()
        self._loads.close()

    def _submit(self, lane: Lane, call: Call[T]) -> Future[T]:
        if not self._health.readable:
            call.give_up("unavailable")
            return call.future
        return lane.submit(call)

    def _note(self, answers: Iterable[tuple[BlockRef, bool]]) -> None:
        """Any rank's miss loses a block, but only the first rank says that one is held."""
        first = self._memory.heads.start == 0
        self._tier.news.add(
            Sighting(ref.key, ref.group, ref.depth, held)
            for ref, held in answers
            if is_mark(ref.depth)
            and (first or not held)
            and ref.tokens == self._memory.layout.block_size
        )

    def _find(self, call: Call[list[bool]], refs: Sequence[BlockRef], found: list[bool]) -> float:
        """Fill in `found`, and return the depth beyond which no hit can reach."""
        full = full_groups(self._memory.layout)
        useful_depth = self._depth_worth_asking(call, refs)
        answers = self._ask(call, refs, lambda: useful_depth)
        for index, held in enumerate(answers):
            found[index] = held
            # Full attention can use no block after a miss, so a cold prompt costs one batch.
            if not held and refs[index].group in full:
                useful_depth = min(useful_depth, refs[index].depth)
        return useful_depth

    def _depth_worth_asking(self, call: Call[list[bool]], refs: Sequence[BlockRef]) -> float:
        """Bound the search if every layer has a sliding window, since then no miss ends it.

        A hit needs a whole window, so asking for one block in each shows how deep a hit can be.
        """
        layout = self._memory.layout
        windows = [group.window for group in layout.groups if group.window is not None]
        if len(windows) < len(layout.groups) or len(refs) <= self._tier.look_up_batch // 16:
            return math.inf
        stride = max(1, (min(windows) - 1) // layout.block_size)
        sample = [ref for ref in refs if (ref.depth - refs[0].depth) % stride == 0]
        answers = zip(sample, self._ask(call, sample, lambda: math.inf), strict=False)
        return max((ref.depth + stride for ref, held in answers if held), default=-1)

    def _ask(
        self, call: Call[T], refs: Sequence[BlockRef], last_depth: Callable[[], float]
    ) -> Iterator[bool]:
        """Yield whether each block is there. The first batch is small, as most misses are early."""
        heads = self._memory.heads
        start, step = 0, self._first_batch
        while start < len(refs) and refs[start].depth <= last_depth():
            if call.ended or not self._health.readable:
                return
            names = [entry.name for entry in entries_of(refs[start : start + step], heads)]
            # Check the bans before and after: deleting an entry lifts its ban during the call.
            banned = set(filter(self._bans.get, names))
            answers = zip(names, self._tier.contains(names), strict=True)
            banned.update(filter(self._bans.get, names))
            there = [held and name not in banned for name, held in answers]
            call.progress()
            yield from (all(there[at : at + len(heads)]) for at in range(0, len(there), len(heads)))
            start, step = start + step, max(1, self._tier.look_up_batch // len(heads))

    def _copy(
        self, call: Call[Loaded], refs: Sequence[BlockRef], good: list[BlockRef]
    ) -> str | None:
        heads = self._memory.heads
        cause = None
        damaged: list[str] = []
        try:
            for start in range(0, len(refs), self._batch):
                if not self._health.readable:
                    return cause or "unavailable"
                entries = entries_of(refs[start : start + self._batch], heads)
                names = [entry.name for entry in entries]
                # The tier reads into scratch, because a read that hangs cannot be cancelled.
                with self._tier.read(names, self._scratch()) as stored, call.gate:
                    if call.ended:
                        return "timeout"
                    flaws = unpack(self._memory, entries, stored)
                    damaged += self._ban(entries, flaws)
                    if cause is None:
                        bad = next((at for at, flaw in enumerate(flaws) if flaw), len(flaws))
                        good += refs[start : start + bad // len(heads)]
                        if bad < len(flaws):
                            cause = "corrupt" if flaws[bad] is Flaw.CORRUPT else "missing"
                self._health.count(bytes_read=flaws.count(None) * self._entry_bytes)
                call.progress()
                # After a damaged entry, read on to find any others, so one request replaces all.
                if cause and not damaged and Flaw.FOREIGN not in flaws:
                    break
        finally:
            if damaged:
                self._health.count(errors=len(damaged))
                where = self._tier.location
                logger.warning("Dropping %d damaged entries from %s.", len(damaged), where)
                self._remove_damaged(damaged)
        self._health.succeeded(writing=False)
        return cause

    def _ban(self, entries: Sequence[Entry], flaws: Sequence[Flaw | None]) -> list[str]:
        """Ban the entries that are damaged or of another format. Returns the newly damaged."""
        damaged = []
        for (name, _, _), flaw in zip(entries, flaws, strict=True):
            if flaw in (Flaw.CORRUPT, Flaw.FOREIGN) and not self._bans.get(name):
                self._bans.add(name, flaw)
                if flaw is Flaw.CORRUPT:
                    damaged.append(name)
        return damaged

    def _scratch(self) -> Bytes:
        if not hasattr(self._local, "scratch"):
            rows = self._batch * len(self._memory.heads)
            self._local.scratch = zeroed_rows(rows, self._entry_bytes + 64)
        scratch: Bytes = self._local.scratch
        return scratch


def blocks_per_batch(tier: Tier, memory: Units) -> int:
    return max(1, min(tier.batch_bytes // memory.block_bytes, 256 // len(memory.heads)))
