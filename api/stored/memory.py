"""The default response store: one proxy's memory. The least recently used record goes first."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from api.stored.store import PAGE_ENTRIES, Fields, Key, LogPage, Standing, StoreError

# What Python needs beside the bytes themselves.
_RECORD_BYTES, _ENTRY_BYTES = 1024, 48


@dataclass(slots=True)
class _Record:
    fields: dict[str, bytes]
    """Empty once a running response has been deleted."""
    runner: str = ""
    lease_end: float = 0.0
    log: list[bytes] = field(default_factory=list)
    log_bytes: int = 0
    used_at: float = 0.0

    @property
    def size(self) -> int:
        return _RECORD_BYTES + self.log_bytes + sum(map(len, self.fields.values()))


class MemoryStore:
    def __init__(self, size: int, lifetime: float, clock: Callable[[], float] = monotonic) -> None:
        self.bytes_used = 0
        self._size = size
        self._lifetime = lifetime
        self._clock = clock
        self._records: OrderedDict[Key, _Record] = OrderedDict()

    async def add(self, key: Key, fields: Fields, runner: str = "", lease: float = 0) -> None:
        record = _Record(dict(fields), runner, self._clock() + lease)
        if not self._put(key, record):
            raise StoreError(
                f"holds {self._size} bytes (--response-store-size), and this response needs "
                f"{record.size}"
            )

    async def read(self, keys: Sequence[Key], *names: str) -> list[Fields | None]:
        return [
            {name: record.fields.get(name, b"") for name in names} if record else None
            for record in map(self._use, keys)
        ]

    async def delete(self, key: Key) -> bool:
        if (record := self._use(key)) is None:
            return False
        self._remove(key)
        if record.runner:
            self._put(key, _Record({}))
        return True

    async def log(self, key: Key, start: int) -> LogPage | None:
        if (record := self._use(key)) is None:
            return None
        running = bool(record.runner)
        orphaned = running and record.lease_end <= self._clock()
        return LogPage(record.log[start : start + PAGE_ENTRIES], running, orphaned)

    async def claim(self, key: Key, runner: str, lease: float, *, by_force: bool) -> bool:
        record, now = self._use(key), self._clock()
        if not (record and record.runner and (by_force or record.lease_end <= now)):
            return False
        record.runner, record.lease_end = runner, now + lease
        return True

    async def append(
        self, key: Key, runner: str, lease: float, index: int, entry: bytes, final: Fields
    ) -> Standing:
        if (record := self._records.get(key)) is None:
            return "missing"
        if record.runner != runner:
            return "taken"
        self._remove(key)
        record.lease_end = self._clock() + lease
        if entry and index == len(record.log):
            record.log.append(entry)
            record.log_bytes += _ENTRY_BYTES + len(entry)
        if final:
            record.fields.update(final, plan=b"")
            record.runner = ""
        return "kept" if self._put(key, record) else "missing"

    async def maintain(self) -> None:
        """Users' text must also leave a proxy that nobody calls."""
        while True:
            await asyncio.sleep(min(self._lifetime, 60))
            self._trim()

    def _use(self, key: Key) -> _Record | None:
        self._trim()
        record = self._records.get(key)
        if record is None or not record.fields:
            return None
        record.used_at = self._clock()
        self._records.move_to_end(key)
        return record

    def _put(self, key: Key, record: _Record) -> bool:
        if record.size > self._size:
            return False
        record.used_at = self._clock()
        self._records[key] = record
        self.bytes_used += record.size
        self._trim()
        return True

    def _remove(self, key: Key) -> None:
        self.bytes_used -= self._records.pop(key).size

    def _trim(self) -> None:
        expired = self._clock() - self._lifetime
        while self._records:
            key, oldest = next(iter(self._records.items()))
            if self.bytes_used <= self._size and oldest.used_at > expired:
                return
            self._remove(key)
