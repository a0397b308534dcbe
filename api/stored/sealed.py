"""A response store whose server can neither read nor forge the conversations in it."""

import logging
from collections.abc import Sequence

from api.stored.store import Fields, Key, LogPage, Standing, Store
from protocol.cache_key import CacheKey

logger = logging.getLogger(__name__)

_OPTIONAL_FIELD = "plan"
"""All others are sealed even if empty, or the store could cut a turn out of a conversation."""


class SealedStore:
    """A response that the key does not open counts as missing."""

    def __init__(self, store: Store, cache_key: CacheKey) -> None:
        self._store, self._cache_key = store, cache_key
        self.delete, self.claim, self.maintain = store.delete, store.claim, store.maintain

    async def add(self, key: Key, fields: Fields, runner: str = "", lease: float = 0) -> None:
        await self._store.add(key, self._seal(key, fields), runner, lease)

    async def read(self, keys: Sequence[Key], *names: str) -> list[Fields | None]:
        records = zip(keys, await self._store.read(keys, *names), strict=True)
        return [record and self._open(key, record) for key, record in records]

    async def log(self, key: Key, start: int) -> LogPage | None:
        if (page := await self._store.log(key, start)) is None:
            return None
        entries = self._open(key, {str(at): each for at, each in enumerate(page.entries, start)})
        return None if entries is None else page._replace(entries=list(entries.values()))

    async def append(
        self, key: Key, runner: str, lease: float, index: int, entry: bytes, final: Fields
    ) -> Standing:
        entry = entry and self._cache_key.seal(_name(key, str(index)), entry)
        return await self._store.append(key, runner, lease, index, entry, self._seal(key, final))

    def _seal(self, key: Key, fields: Fields) -> Fields:
        seal = self._cache_key.seal
        return {field: seal(_name(key, field), data) for field, data in fields.items()}

    def _open(self, key: Key, fields: Fields) -> Fields | None:
        opened = {}
        for field, data in fields.items():
            is_absent = field == _OPTIONAL_FIELD and not data
            plain = b"" if is_absent else self._cache_key.open(_name(key, field), data)
            if plain is None:
                logger.warning("A stored response was not sealed with this --cache-key-file")
                return None
            opened[field] = plain
        return opened


def _name(key: Key, field: str) -> str:
    return f"response {field} {key.caller} {key.id}"
