"""Finds the caller that a key belongs to, and follows the file of tenants as it changes."""

import asyncio
import logging
from hashlib import sha256
from pathlib import Path

from api.settings import ServiceSettings
from api.tenants.file import TenantsError, parse_tenants, read_file
from api.tenants.tenant import Caller, Tenant
from api.tenants.usage import MeteredBackend, Usage
from protocol.jobs import Backend
from protocol.tls import secrets_in

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Tenants:
    """A service has one, for all of its models. Raises TenantsError if the file is broken."""

    def __init__(self, settings: ServiceSettings, *, on_node: bool = False) -> None:
        self.usage = Usage()
        self.is_open = not settings.needs_key
        """Whether it asks for no key."""
        # Shares and limits are kept by the proxy. So where there are tenants, a node takes no key.
        keys = [] if on_node and settings.tenants else settings.api_keys
        self._given = {_digest(key): default_caller(key) for key in map(str.encode, keys)}
        self._callers = self._given
        self._taken = dict.fromkeys(keys, "an --api-key")
        self._taken |= dict.fromkeys(secrets_in(settings.cluster_secret), "the cluster secret")
        self._file = None if on_node else settings.tenants
        self._seen: tuple[str, str] | None = None
        self._tried: tuple[str, str] | None = None
        if self._file:
            self._seen = self._tried = _look_at(self._file)
            self._load(*self._tried)

    def find(self, key: bytes) -> Caller | None:
        # Only digests are compared, so the time that this takes tells nothing about any key.
        return self._callers.get(_digest(key))

    def metered(self, backend: Backend) -> Backend:
        """The back end, with its jobs counted against their tenants' limits."""
        return MeteredBackend(backend, self.usage) if self._file else backend

    async def follow_file(self) -> None:
        """Until cancelled."""
        while self._file:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self.poll)

    def poll(self) -> None:
        """A change counts once two polls have seen it, since the file may be half written.

        The text itself is compared, so it does not matter how the file was replaced.
        """
        assert self._file
        before, self._seen = self._seen, _look_at(self._file)
        if self._seen != before or self._seen == self._tried:
            return
        self._tried = self._seen
        try:
            self._load(*self._tried)
            self.usage.file_is_broken = False
        except TenantsError as error:
            self.usage.file_is_broken = True
            logger.error("The tenants stay as they were: %s", error)

    def _load(self, text: str, trouble: str) -> None:
        if trouble:
            raise TenantsError(trouble)
        by_key = parse_tenants(str(self._file), text, self._taken)
        self._callers = self._given | {
            # Its responses are the tenant's, so they outlast the key that made them.
            _digest(key.encode()): Caller(tenant, _owner(b"tenant " + tenant.name.encode()))
            for key, tenant in by_key.items()
        }
        count = len(set(by_key.values()))
        logger.info("Read %d tenants with %d keys from %s", count, len(by_key), self._file)


def default_caller(key: bytes) -> Caller:
    """A caller of the default tenant. Its stored responses belong to its key."""
    return Caller(Tenant(), _owner(b"caller " + key))


def _owner(name: bytes) -> str:
    return sha256(b"kvrelay " + name).hexdigest()[:32]


def _digest(key: bytes) -> bytes:
    return sha256(key).digest()


def _look_at(file: Path) -> tuple[str, str]:
    """Its text, or why it cannot be read."""
    try:
        return read_file(file), ""
    except TenantsError as error:
        return "", str(error)
