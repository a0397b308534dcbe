"""Counts and removes the tiers' entries, for `kvrelay cache`, a probe and a reset."""

from collections.abc import Callable

from msgspec import Struct

from kv_cache.tiers.health import describe
from kv_cache.tiers.opening import open_beside_engine, open_shared_tier
from kv_cache.tiers.settings import HEADER_BYTES, TierError, TierSettings
from kv_cache.tiers.tier import SharedTier, Usage


class TierSummary(Struct, frozen=True):
    tier: str
    location: str
    entries: int = 0
    bytes_used: int = 0
    error: str | None = None
    """Why the tier could not be reached. It holds no password."""


def cache_stats(settings: TierSettings) -> list[TierSummary]:
    """What the disk and remote tiers hold, of any model."""
    return _each_tier(_without_key(settings), lambda tier: tier.usage())


def cache_clear(settings: TierSettings) -> list[TierSummary]:
    """Empty the disk and remote tiers, and report what was removed. Nodes may keep running."""
    return _each_tier(_without_key(settings), lambda tier: tier.clear())


def remove_entries(settings: TierSettings, names: list[str], entry_bytes: int) -> list[str]:
    """Delete entries from the disk and remote tiers, inside a node. Returns what went wrong."""

    def drop(tier: SharedTier) -> Usage:
        tier.drop(names)
        return Usage(len(names), len(names) * entry_bytes)

    return _inside_node(settings, drop, entry_bytes)


def clear_shared_tiers(settings: TierSettings, entry_bytes: int) -> list[str]:
    """`cache_clear`, inside a node. Returns what went wrong."""
    return _inside_node(settings, lambda tier: tier.clear(), entry_bytes)


def _without_key(settings: TierSettings) -> TierSettings:
    """Counting and clearing cover the entries of every key, and must not make a key file."""
    return settings.model_copy(update={"cache_key_file": None})


def _inside_node(
    settings: TierSettings, action: Callable[[SharedTier], Usage], entry_bytes: int
) -> list[str]:
    try:
        reports = _each_tier(settings, action, entry_bytes, open_beside_engine)
    except TierError as error:
        return [str(error)]
    return [f"{report.location}: {report.error}" for report in reports if report.error]


def _each_tier(
    settings: TierSettings,
    action: Callable[[SharedTier], Usage],
    entry_bytes: int = HEADER_BYTES,
    open_tier: Callable[[str, TierSettings, int], SharedTier] = open_shared_tier,
) -> list[TierSummary]:
    if not settings.shared_tier_names:
        raise TierError("Name a cache with --disk-cache or --remote-cache")
    reports = []
    for name in settings.shared_tier_names:
        tier = open_tier(name, settings, entry_bytes)
        try:
            reports.append(TierSummary(name, tier.location, *action(tier)))
        except Exception as error:  # one store that is down must not hide the other
            password = settings.remote_url.password if name == "remote" else None
            reports.append(TierSummary(name, tier.location, error=describe(error, password)))
        finally:
            tier.close()
    return reports
