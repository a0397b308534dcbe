"""One rank's tiers, behind futures. No method waits, and no future raises or stays pending."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from hashlib import sha256
from socket import socket

from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout
from kv_cache.memory import Memory, Units
from kv_cache.parts import with_families
from kv_cache.shares import Share
from kv_cache.tiers.assembly import Assembler
from kv_cache.tiers.calls import Call, Lane, promise
from kv_cache.tiers.entry import Entry, entries_of, entry_bytes
from kv_cache.tiers.health import Health, TierStats
from kv_cache.tiers.host import HostTier
from kv_cache.tiers.news import MAX_NEWS, TierReport
from kv_cache.tiers.opening import open_beside_engine
from kv_cache.tiers.reader import Bans, Loaded, TierReader
from kv_cache.tiers.settings import TierError, TierSettings
from kv_cache.tiers.staging import Staging
from kv_cache.tiers.tier import SharedTier, Tier
from kv_cache.tiers.writer import TierWriter

__all__ = ["Loaded", "TierSet", "TierStats", "check_sizes"]

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 0.02
"""How long a store waits for a tier to say which blocks it has, so as not to copy those."""
CLOSE_SECONDS = 3.0
REPORT_SIGHTINGS = 2048
"""The most in one report, since the node's event loop handles them in one go."""


class TierSet:
    def __init__(
        self,
        settings: TierSettings,
        memory: Memory,
        owners: int = 1,
        earlier: Sequence[tuple[Share, socket]] = (),
    ) -> None:
        """`owners` is how many of the node's ranks have a TierSet. They split its memory.

        Every stage keeps its own blocks in the host tier. Only the last has the shared tiers, and
        for them a socket to each of the `earlier` stages.
        """
        self._share = share = memory.share
        check_sizes(settings, share.layout)
        self._settings = settings
        self._memory = memory
        self._key_id = key.id if (key := settings.cache_key()) else ""
        self._whole: Units = Assembler(memory, earlier) if earlier else memory
        self._shared = settings.shared_tier_names if earlier or not share.stage else []
        self._tiers: dict[str, Tier] = {}
        self._host = None
        if settings.cpu_cache:
            self._tiers["host"] = self._host = HostTier(settings.cpu_cache // owners, memory)
        for name in self._shared:
            self._tiers[name] = open_beside_engine(name, settings, entry_bytes(share.layout))
        self.names = list(self._tiers)
        staging = settings.staging_size(share.layout) * (1 + len(earlier)) // owners
        self._staging = Staging(self._whole, staging, len(self._shared))
        self._copies = Lane("tier-copy", 1, math.inf, _log_fault)
        self._health: dict[str, Health] = {}
        self._readers: dict[str, TierReader] = {}
        self._writers: list[TierWriter] = []
        timeout = settings.cache_timeout
        for name, tier in self._tiers.items():
            password = settings.remote_url.password if name == "remote" else None
            health = self._health[name] = Health(name, tier, password)
            bans, units = Bans(), memory if tier is self._host else self._whole
            remove: Callable[[Sequence[str]], None] = partial(bans.remove_damaged, tier=tier)
            if isinstance(tier, SharedTier):
                writer = TierWriter(name, tier, units, health, bans, self._staging, timeout)
                self._writers.append(writer)
                remove = writer.remove_damaged
            self._readers[name] = TierReader(tier, units, health, bans, timeout, remove)

    def look_up(self, tier: str, refs: Sequence[BlockRef]) -> Future[list[bool]]:
        """Whether the tier has all of this rank's heads of each block. It takes no pins.

        `refs` are sorted by depth. The answer may be False for blocks that no hit could use:
        those beyond a miss in full attention, and runs that are shorter than a window.
        """
        return self._readers[tier].look_up(tuple(refs))

    def load(self, tier: str, refs: Sequence[BlockRef]) -> Future[Loaded]:
        """Copy blocks into the paged cache and verify them. Once resolved, it writes no more."""
        return self._readers[tier].load(self._placed(refs))

    def store(self, refs: Sequence[BlockRef], stamp: float) -> Future[None]:
        """Store or touch blocks in every tier that keeps up. Resolves once they may be reused.

        `stamp` is the request's arrival time. `refs` are sorted by depth.
        """
        entries, micros = entries_of(self._placed(refs), self._memory.heads), _microseconds(stamp)
        shipments = [writer.store(entries, micros) for writer in self._writers]
        answer_by = time.monotonic() + ANSWER_SECONDS * (1 + len(entries) / 1024)

        def copy_out(_: Call[None]) -> None:
            self._store_in_host(entries, micros)
            for shipment in shipments:
                shipment.answered.wait(max(0.0, answer_by - time.monotonic()))
            self._staging.fill(entries, shipments)

        def drop(_cause: str) -> None:
            if self._host is not None:
                self._health["host"].count(dropped=len(entries))

        def hand_over(_: Future[None]) -> None:
            for shipment in shipments:
                shipment.staged.set()

        call = Call(copy_out, drop, math.inf, math.inf)
        call.future.add_done_callback(hand_over)
        return self._copies.submit(call)

    def store_confirmed(self, refs: Sequence[BlockRef], stamp: float) -> Future[str | None]:
        """Store blocks, a partial one too, in the shared tiers. They stay pinned until it resolves.

        The result is None if some shared tier then has them all, and otherwise the cause.
        """
        result: Future[str | None] = promise()
        entries, micros = entries_of(self._placed(refs), self._memory.heads), _microseconds(stamp)
        # Wait for all, since only one of them may be in the other node's reach.
        futures = [writer.store_confirmed(entries, micros) for writer in self._writers]
        causes: list[str | None] = []
        lock = threading.Lock()

        def collect(future: Future[str | None]) -> None:
            with lock:
                causes.append(future.result())
                if len(causes) < len(futures):
                    return
            result.set_result(None if None in causes else causes[0])

        for future in futures:
            future.add_done_callback(collect)
        if not futures:
            result.set_result("unavailable")
        return result

    def stats(self) -> dict[str, TierStats]:
        return {name: health.stats() for name, health in self._health.items()}

    def reports(self, doubts: Mapping[str, Sequence[BlockRef]]) -> dict[str, TierReport]:
        """What each tier was seen to hold or to lack since the last call.

        A later report names those of `doubts` that have gone.
        """
        reports = {}
        for name, tier in self._tiers.items():
            reader, sightings = self._readers[name], tier.news.take(REPORT_SIGHTINGS)
            room, home = reader.room_to_check, self._share.home.number
            reports[name] = TierReport(self._store_name(name), sightings, room, home)
            if refs := doubts.get(name):
                reader.check(refs)
        return reports

    def flush(self, seconds: float) -> bool:
        """Block until every store so far is written or dropped, or until the time is up (False)."""
        deadline = time.monotonic() + seconds
        lanes = [self._copies, *(writer.lane for writer in self._writers)]
        return all(lane.flush(max(0.0, deadline - time.monotonic())) for lane in lanes)

    def empty_host(self) -> Future[None]:
        """Wait a little for the stores so far, and then empty the host tier."""
        done: Future[None] = promise()

        def empty() -> None:
            self.flush(CLOSE_SECONDS)
            for name in self._shared:  # The caller empties these next.
                self._tiers[name].news.take(MAX_NEWS)
            if self._host is not None:
                self._host.clear()
            done.set_result(None)

        threading.Thread(target=empty, name="tier-empty", daemon=True).start()
        return done

    def close(self) -> None:
        """Finish the stores that are under way, if that is quick, and stop."""
        self.flush(CLOSE_SECONDS)
        for writer in self._writers:
            writer.lane.close()
        self._copies.close()
        for name, tier in self._tiers.items():
            self._readers[name].close()
            self._health[name].close()
            tier.close()

    def _placed(self, refs: Sequence[BlockRef]) -> tuple[BlockRef, ...]:
        own = self._share.placed(refs)
        return tuple(own if self._whole is self._memory else with_families(self._share.layout, own))

    def _store_name(self, name: str) -> str | None:
        tier, settings = self._tiers[name], self._settings
        if not (isinstance(tier, SharedTier) and self._health[name].readable):
            return None
        address = tier.location, settings.remote_cache_endpoint, settings.remote_cache_prefix
        # Nodes with different keys share a store's room, but none of its entries.
        return (tier.identity or sha256(repr(address).encode()).hexdigest()[:16]) + self._key_id

    def _store_in_host(self, entries: Sequence[Entry], stamp: int) -> None:
        if self._host is not None:
            stored = self._host.copy_in(entries, stamp)
            size = stored * entry_bytes(self._memory.layout)
            self._health["host"].count(stores=stored, bytes_written=size)


def check_sizes(settings: TierSettings, layout: KVLayout) -> None:
    least = entry_bytes(layout) * layout.kv_heads * (len(layout.groups) + layout.state_blocks)
    what = "one block with the state" if layout.state_blocks else "one block"
    for flag, given in (
        ("--cpu-cache", settings.cpu_cache),
        ("--disk-cache-size", settings.disk_cache_size),
        ("--remote-cache-size", settings.remote_cache_size),
        # Staging always has room for a block, but a part of a state would be stored in vain.
        ("--cache-staging-size", layout.state_blocks and settings.cache_staging_size),
    ):
        if given and given < least:
            raise TierError(f"{flag} is {given} bytes, but {what} of this model takes {least}")


def _microseconds(stamp: float) -> int:
    return max(0, round(stamp * 1e6))


def _log_fault(error: Exception) -> None:
    logger.error("Blocks could not be copied out of the paged cache.", exc_info=error)
