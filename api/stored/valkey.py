"""The response store that proxies share: a hash in Valkey or Redis for each response.

The log's entries are the hash's fields 0, 1, 2 and so on. Leases follow the server's clock, so the
proxies' clocks need not agree. The server's `maxmemory` bounds the size.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from pydantic import SecretStr
from valkey.asyncio import Valkey
from valkey.exceptions import ValkeyError

from api.stored.store import (
    FORMAT_VERSION,
    PAGE_ENTRIES,
    Fields,
    Key,
    LogPage,
    Standing,
    StoreError,
)
from api.stored.url import TLS_SCHEMES
from protocol.errors import ApiError, Failure

logger = logging.getLogger(__name__)

_CONNECTIONS = 32
_PROBE_SECONDS = 0.2

# Every script gets the records' lifetime as its first argument. Times are in milliseconds.
_PRELUDE = """
local key, time = KEYS[1], redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function get(name) return redis.call('HGET', key, name) end
local function hold(runner, lease)
  redis.call('HSET', key, 'runner', runner, 'lease', string.format('%.0f', now + lease))
end
local function orphaned() return get('lease') and tonumber(get('lease')) <= now end
local function script()
"""
# Lifetimes are renewed last, since a full server refuses only a script's first write.
_ENDING = """
end
local result = script()
for _, each in ipairs(KEYS) do redis.call('PEXPIRE', each, ARGV[1]) end
return result
"""
_ADD = """
redis.call('HSET', key, unpack(ARGV, 4))
if ARGV[2] ~= '' then hold(ARGV[2], ARGV[3]) end
"""
_READ = """
local records = {}
for i, each in ipairs(KEYS) do
  records[i] = redis.call('HMGET', each, 'version', unpack(ARGV, 2))
end
return records
"""
# A marker stays in place of a running response, by which its runner tells this from a loss.
_DELETE = """
if not get('version') then return 0 end
local running = get('runner')
redis.call('UNLINK', key)
if running then redis.call('HSET', key, 'deleted', 1) end
return 1
"""
_LOG = """
local entries = {}
for i = 1, tonumber(ARGV[3]) do
  local entry = get(string.format('%d', ARGV[2] + i - 1))
  if not entry then break end
  entries[i] = entry
end
return {get('version'), entries, get('runner') and 1 or 0, orphaned() and 1 or 0}
"""
_CLAIM = """
if not (get('runner') and (ARGV[4] == '1' or orphaned())) then return 0 end
hold(ARGV[2], ARGV[3])
return 1
"""
_APPEND = """
if redis.call('EXISTS', key) == 0 then return 'missing' end
if get('runner') ~= ARGV[2] then return 'taken' end
hold(ARGV[2], ARGV[3])
if ARGV[5] ~= '' then redis.call('HSET', key, ARGV[4], ARGV[5]) end
if ARGV[6] then
  redis.call('HSET', key, unpack(ARGV, 6))
  redis.call('HDEL', key, 'plan', 'runner', 'lease')
end
return 'kept'
"""


class ValkeyStore:
    def __init__(
        self,
        url: SecretStr,
        password: SecretStr | None,
        *,
        lifetime: float,
        timeout: float,
        on_failure: Callable[[], None],
    ) -> None:
        options: dict[str, Any] = {"password": password and password.get_secret_value()}
        if url.get_secret_value().startswith(TLS_SCHEMES):
            options["ssl_check_hostname"] = True
        self._client: Any = Valkey.from_url(
            url.get_secret_value(), lib_name=None, lib_version=None, **options
        )
        self._lifetime = max(1, _milliseconds(lifetime))
        self._timeout = timeout
        self._on_failure = on_failure
        self._connections = asyncio.Semaphore(_CONNECTIONS)
        self._silent = asyncio.Event()
        """Set from a time-out until the next answer. Meanwhile, calls fail without waiting."""
        self._trouble: str | None = None

    async def add(self, key: Key, fields: Fields, runner: str = "", lease: float = 0) -> None:
        pairs = chain(("version", FORMAT_VERSION), *fields.items())
        await self._call(_ADD, [key], runner, _milliseconds(lease), *pairs)

    async def read(self, keys: Sequence[Key], *names: str) -> list[Fields | None]:
        return [
            {name: value or b"" for name, value in zip(names, values, strict=True)}
            if _exists(version)
            else None
            for version, *values in await self._call(_READ, keys, *names)
        ]

    async def delete(self, key: Key) -> bool:
        return bool(await self._call(_DELETE, [key]))

    async def log(self, key: Key, start: int) -> LogPage | None:
        version, entries, running, orphaned = await self._call(_LOG, [key], start, PAGE_ENTRIES)
        return LogPage(entries, bool(running), bool(orphaned)) if _exists(version) else None

    async def claim(self, key: Key, runner: str, lease: float, *, by_force: bool) -> bool:
        return bool(await self._call(_CLAIM, [key], runner, _milliseconds(lease), int(by_force)))

    async def append(
        self, key: Key, runner: str, lease: float, index: int, entry: bytes, final: Fields
    ) -> Standing:
        arguments = (runner, _milliseconds(lease), index, entry, *chain(*final.items()))
        standing: Standing = (await self._call(_APPEND, [key], *arguments)).decode()
        return standing

    async def maintain(self) -> None:
        """Probe the server at the start, so that a wrong URL is logged, and while it is silent."""
        try:
            while True:
                with suppress(StoreError):
                    await self._ask("PING")
                await self._silent.wait()
                await asyncio.sleep(_PROBE_SECONDS)
        finally:
            await self._client.aclose()

    async def _call(self, script: str, keys: Sequence[Key], *arguments: object) -> Any:
        if self._silent.is_set():
            raise self._failure("does not answer")
        names = [f"kvrelay:response:{key.caller}:{key.id}" for key in keys]
        source = _PRELUDE + script + _ENDING
        return await self._ask("EVAL", source, len(names), *names, self._lifetime, *arguments)

    async def _ask(self, *command: object) -> Any:
        try:
            async with asyncio.timeout(self._timeout), self._connections:
                answer = await self._client.execute_command(*command)
        except TimeoutError:
            self._silent.set()
            raise self._failure("does not answer") from None
        except (ValkeyError, OSError) as error:
            # The server's address and its own words are for the operator, not for clients.
            raise self._failure("has failed, and the proxy's log says why", error) from None
        self._silent.clear()
        if self._trouble:
            self._trouble = None
            logger.info("The response store answers again")
        return answer

    def _failure(self, cause: str, error: Exception | None = None) -> StoreError:
        self._on_failure()
        if self._trouble != cause:
            self._trouble = cause
            detail = error or f"no answer within {self._timeout:g} s"
            logger.warning("The response store (--response-store) has failed: %s", detail)
        return StoreError(cause)


def _exists(version: bytes | None) -> bool:
    if version is not None and version != b"%d" % FORMAT_VERSION:
        message = (
            f"The response is stored in format {version[:20].decode(errors='replace')}, and this "
            f"proxy reads format {FORMAT_VERSION}. Ask a proxy of the release that made it."
        )
        raise ApiError(Failure(409, message, "response_format_unknown"))
    return version is not None


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
