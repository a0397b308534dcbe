"""Empties a node's caches at an operator's order. Its reports then tell every proxy."""

import asyncio
import logging

from engine.ranks.commands import EmptyHostTier
from kv_cache.tiers.admin import clear_shared_tiers
from kv_cache.tiers.entry import entry_bytes
from node.core import NodeCore

logger = logging.getLogger(__name__)


async def reset_cache(core: NodeCore, with_tiers: bool) -> str | None:
    """Returns what went wrong. The paged cache goes last, since a tier could fill it again."""
    faults = await _empty_tiers(core) if with_tiers and core.info.tiers else []
    core.engine.forget_cached()
    logger.info("Reset the paged cache%s.", " and the tiers" if with_tiers else "")
    return "; ".join(faults) or None


async def _empty_tiers(core: NodeCore) -> list[str]:
    await core.engine.io.ask(EmptyHostTier())
    if not (shared := core.settings.shared_tier_names):
        return []
    size = entry_bytes(core.engine.layout)
    faults = await asyncio.to_thread(clear_shared_tiers, core.settings, size)
    if core.holdings:
        for tier in shared:
            core.holdings.lose_all(tier)
    return faults
