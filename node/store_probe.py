"""A node's steps in a probe of `--transfer store`: one node stores, and another loads."""

import asyncio
import time

from engine.errors import LoadFailure
from engine.ranks.block_io import require_all
from engine.ranks.commands import Fetch, Store
from kv_cache.keys import BlockRef
from kv_cache.tiers.admin import remove_entries
from kv_cache.tiers.entry import entries_of, entry_bytes
from node.core import NodeCore
from protocol.wire import Measurement, Probed, ProbeStore
from transfer.commands import Fill
from transfer.probe import probe_refs, probe_step

_STORE_BYTES = 2**20
"""Little, since a full tier evicts as much to take it."""
_MOST_BLOCKS = 4
"""Both nodes must have this many to spare, however small their caches."""


async def probe_store(node: NodeCore, order: ProbeStore) -> Probed:
    layout, count = node.engine.layout, min(_MOST_BLOCKS, max(1, _STORE_BYTES // node.bytes_of(1)))
    count += -count % probe_step(layout)
    if order.step == "delete":
        entries = entries_of(probe_refs(layout, order.seed, range(count)), range(layout.kv_heads))
        names = [entry.name for entry in entries]
        errors = await asyncio.to_thread(remove_entries, node.settings, names, entry_bytes(layout))
        return Probed(cause="undeleted" if errors else None, detail="; ".join(errors))
    with node.engine.spare_blocks(count) as blocks:
        if len(blocks) < count:
            return Probed(cause="busy", detail=f"{node.info.id} has no blocks to spare")
        refs = probe_refs(layout, order.seed, blocks)
        try:
            seconds, tiers = await (_store if order.step == "store" else _load)(node, refs)
        except LoadFailure as failure:
            return Probed(cause=failure.cause, detail=str(failure))
    size = node.bytes_of(count)
    measured = Measurement(way=order.step, bytes=size, seconds=seconds, transports=tiers)
    return Probed(measurements=[measured])


async def _store(node: NodeCore, refs: list[BlockRef]) -> tuple[float, list[str]]:
    await node.engine.io.ask(Fill(refs), refs)
    started, tiers = time.monotonic(), node.settings.shared_tier_names
    try:
        require_all(await node.engine.io.ask(Store(refs, time.time(), confirmed=True), refs))
    except LoadFailure as failure:
        detail = f"{node.info.id} cannot store in its {' or '.join(tiers)} tier ({failure})"
        raise LoadFailure(failure.cause, detail) from failure
    return time.monotonic() - started, tiers


async def _load(node: NodeCore, refs: list[BlockRef]) -> tuple[float, list[str]]:
    """As in a hand-off, any one tier will do. Each entry carries its own checksum."""
    causes = {}
    for tier in node.settings.shared_tier_names:
        started = time.monotonic()
        replies = await node.engine.io.ask(Fetch(tier, refs), refs)
        if not (cause := next((reply.cause for reply in replies if reply.cause), None)):
            return time.monotonic() - started, [tier]
        causes[tier] = cause
    found = ", ".join(f"{cause} in its {tier} tier" for tier, cause in causes.items())
    raise LoadFailure(next(iter(causes.values()), "missing"), f"{node.info.id} finds them {found}")
