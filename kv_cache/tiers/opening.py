"""Opens a shared tier. A client library is imported only when its tier is asked for."""

import ssl
from importlib import import_module

from kv_cache.tiers.process import TierProcess
from kv_cache.tiers.sealed import SealedTier
from kv_cache.tiers.settings import OWN_PROCESS, SHARED_TIERS, TierError, TierSettings
from kv_cache.tiers.tier import SharedTier
from protocol.cache_key import SEAL_BYTES


def open_beside_engine(name: str, settings: TierSettings, entry_bytes: int) -> SharedTier:
    """Open a tier inside a node. One whose client would hold the GIL gets its own process."""
    if _kind(name, settings) in OWN_PROCESS:
        return TierProcess(name, settings, entry_bytes)
    return open_shared_tier(name, settings, entry_bytes)


def open_shared_tier(name: str, settings: TierSettings, entry_bytes: int) -> SharedTier:
    """Make the "disk" or "remote" tier. It does not have to be reachable yet."""
    kind = _kind(name, settings)
    module, class_name = SHARED_TIERS[kind]
    try:
        tier_class = getattr(import_module(f"kv_cache.tiers.{module}"), class_name)
    except ModuleNotFoundError as error:
        raise TierError(
            f"A {kind}:// cache needs the package {error.name}: pip install 'kvrelay[{module}]'"
        ) from None
    if name == "remote" and (authorities := settings.remote_cache_ca) is not None:
        try:
            ssl.create_default_context(cafile=authorities)
        except OSError as error:
            raise TierError(f"--remote-cache-ca: cannot use {authorities} ({error})") from None
    if (key := settings.cache_key()) is None:
        tier: SharedTier = tier_class(settings, entry_bytes)
        return tier
    return SealedTier(tier_class(settings, entry_bytes + SEAL_BYTES), key)


def _kind(name: str, settings: TierSettings) -> str:
    return settings.remote_url.scheme if name == "remote" else name
