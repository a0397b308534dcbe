"""A shared tier whose store sees neither the entries nor the keys in their names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import numpy as np
from msgspec.structs import replace

from kv_cache.checksum import Bytes
from kv_cache.keys import KEY_BYTES
from kv_cache.tiers.news import MAX_NEWS
from kv_cache.tiers.tier import SharedTier, Usage
from protocol.cache_key import PREAMBLE, CacheKey

P = ParamSpec("P")
T = TypeVar("T")

_DIGITS = 2 * KEY_BYTES


class SealedTier(SharedTier):
    def __init__(self, store: SharedTier, key: CacheKey) -> None:
        self._store, self._key = store, key
        self.location, self.size, self.identity = store.location, store.size, store.identity
        self.look_up_batch, self.batch_bytes = store.look_up_batch, store.batch_bytes

    def contains(self, names: Sequence[str]) -> list[bool]:
        return self._store.contains(self._hidden(names))

    @contextmanager
    def read(self, names: Sequence[str], scratch: Bytes) -> Iterator[list[Bytes | None]]:
        with self._store.read(self._hidden(names), scratch) as stored:
            yield [
                None if data is None else self._open(name, data)
                for name, data in zip(names, stored, strict=True)
            ]

    def touch(self, names: Sequence[str], stamp: int) -> list[bool]:
        return self._change(self._store.touch, self._hidden(names), stamp)

    def write(self, entries: Mapping[str, Bytes], stamp: int) -> int:
        sealed = (np.frombuffer(self._key.seal(n, e.data), np.uint8) for n, e in entries.items())
        hidden = dict(zip(self._hidden([*entries]), sealed, strict=True))
        return self._change(self._store.write, hidden, stamp)

    def drop(self, names: Sequence[str]) -> None:
        self._change(self._store.drop, self._hidden(names))

    def check(self, writing: bool) -> None:
        self._change(self._store.check, writing)

    def usage(self) -> Usage:
        return self._store.usage()

    def clear(self) -> Usage:
        return self._change(self._store.clear)

    def close(self) -> None:
        self._store.close()

    def _open(self, name: str, sealed: Bytes) -> Bytes:
        """In place of a forged entry, a stub that fails to load."""
        if (entry := self._key.open(name, sealed.data)) is not None:
            return np.frombuffer(entry, np.uint8)
        preamble = sealed[: len(PREAMBLE)]  # It tells a later format from damage.
        return sealed[:0] if preamble.tobytes() == PREAMBLE else preamble

    def _hidden(self, names: Sequence[str]) -> list[str]:
        keys = self._key.hide(bytes.fromhex("".join(name[:_DIGITS] for name in names))).hex()
        return [
            keys[_DIGITS * index : _DIGITS * (index + 1)] + name[_DIGITS:]
            for index, name in enumerate(names)
        ]

    def _change(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a call after which the store may have new figures and news."""
        store = self._store
        try:
            return call(*args, **kwargs)
        finally:
            self.bytes_used, self.evictions = store.bytes_used, store.evictions
            self.identity = store.identity
            sightings = store.news.take(MAX_NEWS)
            self.news.add(replace(each, key=self._key.reveal(each.key)) for each in sightings)
