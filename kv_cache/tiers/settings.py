"""The tiers' options. Importing them loads neither numpy nor a store's client."""

import netrc
import re
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from pydantic import ByteSize, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from kv_cache.layout import KVLayout
from protocol.cache_key import CACHE_KEY_HELP, CacheKey, CacheKeyError

HEADER_BYTES = 64
"""The size of an entry's header."""
DEFAULT_SIZE = 10 * 2**30
DEFAULT_STAGING_SIZE = 48 * 2**20
DEFAULT_STAGING_TOKENS = 1024
VALKEY_SCHEMES = ("valkey", "valkeys", "redis", "rediss")
TLS_SCHEMES = ("rediss", "valkeys")

# By tier name or URL scheme: the module, which is also the name of its extra, and the class.
SHARED_TIERS = {
    "disk": ("disk", "DiskTier"),
    **dict.fromkeys(VALKEY_SCHEMES, ("valkey", "ValkeyTier")),
    "s3": ("s3", "S3Tier"),
}
SCHEMES = [kind for kind in SHARED_TIERS if kind != "disk"]
OWN_PROCESS = {"s3"}
"""Schemes whose client spends so much Python on an entry that it would hold up a node's steps."""
PROCESS_BYTES = 110 * 10**6
"""The memory of such a tier's process, of which each rank has one."""

# Options that mean nothing without another.
_NEEDS = {
    "disk_cache_size": "disk_cache",
    "remote_cache_size": "remote_cache",
    "remote_cache_ttl": "remote_cache",
    "remote_cache_endpoint": "remote_cache",
    "remote_cache_ca": "remote_cache",
}


class TierError(ValueError):
    """A tier cannot be set up as asked. The message names the cause and holds no password."""


class RemoteUrl(NamedTuple):
    scheme: str
    host: str
    """For S3, the bucket."""
    port: int | None
    path: str
    username: str | None
    password: SecretStr | None

    @classmethod
    def parse(cls, url: SecretStr) -> "RemoteUrl":
        # No part of a bad URL is quoted: a password with a stray "/" may land in any of them.
        hint = "Percent-encode any of / ? # @ in a password."
        try:
            parts = urlsplit(url.get_secret_value())
            port = parts.port
        except ValueError:
            raise TierError(f"--remote-cache has a bad host or port. {hint}") from None
        if parts.scheme not in SCHEMES:
            raise TierError(f"--remote-cache must start with one of {'://, '.join(SCHEMES)}://")
        path = parts.path.strip("/")
        if not parts.hostname or parts.query or parts.fragment:
            raise TierError(f"--remote-cache needs a host or bucket, and takes no query. {hint}")
        if parts.scheme in VALKEY_SCHEMES:
            if not re.fullmatch(r"[0-9]{0,9}", path):
                raise TierError(f"--remote-cache takes only a database number as its path. {hint}")
        elif not re.fullmatch(r"([\w-][\w.-]*(/|$))*", path, re.ASCII):
            raise TierError(f"--remote-cache's path takes letters, digits and . _ - / only. {hint}")
        if parts.scheme == "s3" and port is not None:
            raise TierError(
                "An s3:// URL names a bucket; give the server as --remote-cache-endpoint"
            )
        if parts.scheme == "s3" and bool(parts.username) != bool(parts.password):
            raise TierError("An s3:// URL takes both an access key and its secret, or neither")
        username = unquote(parts.username) if parts.username else None
        password = SecretStr(unquote(parts.password)) if parts.password else None
        return cls(parts.scheme, parts.hostname, port, path, username, password)

    def with_login_from(self, file: Path) -> "RemoteUrl":
        """The same URL, if the netrc file has no entry for its host."""
        try:
            entry = netrc.netrc(file).authenticators(self.host)
        except OSError as error:
            raise TierError(f"--remote-cache-netrc {file}: {error.strerror}") from None
        except (netrc.NetrcParseError, UnicodeError):  # their messages may quote a password
            raise TierError(
                f"--remote-cache-netrc {file} must be UTF-8 without a byte order mark, with "
                "lines such as: machine HOST password PASSWORD"
            ) from None
        if entry is None:
            return self
        login, _, password = entry
        secret = SecretStr(password) if password else None
        return self._replace(username=self.username or login or None, password=secret)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port is None else f":{self.port}"
        return f"{self.scheme}://{host}{port}/{self.path}".rstrip("/")


class TierSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KVRELAY_", env_ignore_empty=True, hide_input_in_errors=True
    )

    cpu_cache: ByteSize | None = Field(
        None, description="Size of each node's host-memory tier, such as 512MiB."
    )
    disk_cache: Path | None = Field(None, description="The disk tier's folder; nodes may share it.")
    disk_cache_size: ByteSize | None = Field(
        None, description="Size of the disk tier, over all nodes that share it. Default: 10GiB."
    )
    remote_cache: SecretStr | None = Field(
        None, description="A redis://, valkey:// or s3:// URL; rediss:// or valkeys:// for TLS."
    )
    remote_cache_netrc: Path | None = Field(
        None,
        description="A netrc file with logins for Valkey or Redis, by host. It is read when "
        "--remote-cache has no password.",
    )
    remote_cache_size: ByteSize | None = Field(
        None, description="Size of the remote tier. Default: 10GiB, unless it has a lifetime."
    )
    remote_cache_ttl: float | None = Field(
        None, gt=0, le=1e9, description="Seconds that a remote entry lives after its last use."
    )
    remote_cache_prefix: str = Field(
        "kvrelay",
        pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:-]*(/[A-Za-z0-9_][A-Za-z0-9_.:-]*)*/?$",
        max_length=200,
        description="What every key in the remote store starts with.",
    )
    remote_cache_endpoint: str | None = Field(
        None, description="The URL of an S3 server other than AWS, such as http://seaweedfs:8333."
    )
    remote_cache_ca: Path | None = Field(
        None, description="A PEM file of the authorities to trust for the remote store's TLS."
    )
    cache_key_file: Path | None = Field(None, description=CACHE_KEY_HELP)
    cache_timeout: float = Field(
        3.0, gt=0, le=600, description="Seconds of silence after which a tier counts as down."
    )
    cache_staging_size: ByteSize | None = Field(
        None,
        description="A node's memory for blocks on their way to disk, and again to the remote "
        "store. Default: 48MiB, or 1,024 tokens and two recurrent states if that is more.",
    )

    @property
    def tier_names(self) -> list[str]:
        """The tiers that are on, cheapest first."""
        options = {"host": self.cpu_cache, "disk": self.disk_cache, "remote": self.remote_cache}
        return [name for name, option in options.items() if option]

    @property
    def shared_tier_names(self) -> list[str]:
        """The tiers that other nodes can read."""
        return [name for name in self.tier_names if name != "host"]

    def cache_key(self) -> CacheKey | None:
        """Reads the file, or makes it."""
        try:
            return CacheKey.from_file(self.cache_key_file) if self.cache_key_file else None
        except CacheKeyError as error:
            raise TierError(str(error)) from None

    def staging_size(self, layout: KVLayout) -> int:
        """A node's memory for blocks on their way to one shared tier."""
        # With less than a step's blocks, a large model would store only the head of each prompt.
        blocks = len(layout.groups) * -(-DEFAULT_STAGING_TOKENS // layout.block_size)
        blocks += 2 * layout.state_blocks
        return self.cache_staging_size or max(DEFAULT_STAGING_SIZE, blocks * _stored_bytes(layout))

    def tier_memory(self, layout: KVLayout, ranks: int = 1) -> int:
        """The memory that a node's tiers may fill."""
        total = (self.cpu_cache or 0) + self.staging_size(layout) * len(self.shared_tier_names)
        if self.remote_cache and self.remote_url.scheme in OWN_PROCESS:
            total += min(ranks, layout.kv_heads) * PROCESS_BYTES
        return total

    @property
    def remote_url(self) -> RemoteUrl:
        assert self.remote_cache is not None
        url = RemoteUrl.parse(self.remote_cache)
        if self.remote_cache_netrc and url.scheme in VALKEY_SCHEMES and not url.password:
            return url.with_login_from(self.remote_cache_netrc)
        return url

    def shared_blocks(self, layout: KVLayout) -> dict[str, int]:
        """How many blocks each shared tier can hold, if it has a size."""
        sizes = {"disk": self.disk_size, "remote": self.remote_size}
        each = _stored_bytes(layout)
        return {name: size // each for name in self.shared_tier_names if (size := sizes[name])}

    @property
    def disk_size(self) -> int:
        return self.disk_cache_size or DEFAULT_SIZE

    @property
    def remote_size(self) -> int | None:
        return self.remote_cache_size or (None if self.remote_cache_ttl else DEFAULT_SIZE)

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        for option, needed in _NEEDS.items():
            if getattr(self, option) is not None and not getattr(self, needed):
                raise TierError(f"{_flag(option)} needs {_flag(needed)}")
        for option in ("disk_cache_size", "remote_cache_size", "cache_staging_size"):
            if (size := getattr(self, option)) is not None and size <= 0:
                raise TierError(f"{_flag(option)} must be above 0")
        if self.cpu_cache is not None and self.cpu_cache < 0:
            raise TierError("--cpu-cache must not be negative")
        if self.remote_cache:
            self._check_remote(self.remote_url.scheme)
        return self

    def _check_remote(self, scheme: str) -> None:
        if (endpoint := self.remote_cache_endpoint) is not None:
            if scheme != "s3":
                raise TierError("--remote-cache-endpoint needs an s3:// URL in --remote-cache")
            if not re.fullmatch(r"https?://[^@\s?#/]+(/[^@\s?#]*)?", endpoint):
                raise TierError(
                    "--remote-cache-endpoint must be an http:// or https:// URL with no password"
                )
        if self.remote_cache_ca is not None and scheme not in (*TLS_SCHEMES, "s3"):
            raise TierError("--remote-cache-ca needs TLS: use rediss:// or valkeys://")


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _stored_bytes(layout: KVLayout) -> int:
    """The size of one block's entries."""
    return layout.kv_heads * (HEADER_BYTES + layout.unit_bytes)
