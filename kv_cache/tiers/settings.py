"""The tiers' options."""

from pathlib import Path

from pydantic import ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict


class TierSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KVRELAY_", env_ignore_empty=True)

    cpu_cache: ByteSize | None = Field(
        None, description="Size of each node's host-memory tier, such as 512MiB."
    )
    disk_cache: Path | None = Field(None, description="The disk tier's folder; nodes may share it.")
    disk_cache_size: ByteSize | None = Field(None, description="Size of the disk tier.")
    remote_cache: SecretStr | None = Field(None, description="A redis://, valkey:// or s3:// URL.")
