"""Writes one entry to a tier, reads and verifies it, and deletes it."""

import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress

from kv_cache.layout import KVLayout, group_layers
from kv_cache.memory import BlockMemory, Memory, zeroed_rows
from kv_cache.shares import Share
from kv_cache.tiers.entry import entries_of, entry_bytes, pack, unpack
from kv_cache.tiers.health import describe
from kv_cache.tiers.host import HostTier
from kv_cache.tiers.opening import open_shared_tier
from kv_cache.tiers.settings import TierError, TierSettings
from kv_cache.tiers.tier import SharedTier
from kvrelay.doctor.findings import Finding
from transfer.probe import fill_with_noise, probe_refs

LAYOUT = KVLayout(
    block_size=16,
    kv_heads=1,
    planes=2,
    width=64,
    groups=group_layers([None] * 32),
    config="",
    weights="",
)
"""A made-up layout, so that the checks also run if the model cannot be read."""

ADVICE = {
    "host": "Lower --cpu-cache.",
    "disk": "Give --disk-cache a folder that this user can write, on a disk with room.",
    "remote": "Check the store's address, password and permissions in --remote-cache.",
}
_NO_LIMIT = 2**50


def check(name: str, settings: TierSettings) -> Iterator[Finding]:
    memory = BlockMemory(Share(LAYOUT, range(1)), 1)
    with closing(_open(name, settings, memory)) as tier:
        started = time.monotonic()
        try:
            _round_trip(tier, memory)
        except Exception as error:  # Each store's client has its own errors.
            password = settings.remote_url.password if name == "remote" else None
            raise TierError(f"{tier.location}: {describe(error, password)}") from None
        seconds = time.monotonic() - started
    detail = (
        f"{tier.location}: wrote, read, verified and deleted an entry in {seconds * 1e3:.0f} ms"
    )
    yield Finding("ok", f"{name}-tier", detail, data={"seconds": seconds})


def _open(name: str, settings: TierSettings, memory: Memory) -> HostTier | SharedTier:
    if name == "host":  # Keep it small: it takes its memory at once. `memory` checks the size.
        return HostTier(entry_bytes(LAYOUT), memory)
    # A write evicts down to our size limit, which may be lower than that of the running nodes.
    sizes = {"disk_cache_size": _NO_LIMIT, "remote_cache_size": settings.remote_size and _NO_LIMIT}
    return open_shared_tier(name, settings.model_copy(update=sizes), entry_bytes(LAYOUT))


def _round_trip(tier: HostTier | SharedTier, memory: Memory) -> None:
    refs = probe_refs(LAYOUT, uuid.uuid4().hex, [0])
    fill_with_noise(memory, refs)
    entries, stamp = entries_of(refs, memory.heads), time.time_ns() // 1000
    names = [entry.name for entry in entries]
    if isinstance(tier, HostTier):
        tier.copy_in(entries, stamp)
    else:
        [slot] = zeroed_rows(1, entry_bytes(LAYOUT))
        pack(memory, entries, [slot])
        tier.write({names[0]: slot}, stamp)
    try:
        with tier.read(names, zeroed_rows(1, entry_bytes(LAYOUT) + 64)) as stored:
            [flaw] = unpack(memory, entries, stored)
    except Exception:
        with suppress(Exception):  # the first error says more
            tier.drop(names)
        raise
    tier.drop(names)
    if flaw:
        raise TierError(f"an entry that was just written is {flaw.value}")
    if any(tier.contains(names)):
        raise TierError("an entry that was deleted is still there")
