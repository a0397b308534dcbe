"""The options that belong to the command line itself, not to a service."""

import os
from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from protocol.wire import Role
from proxy.settings import ProxySettings

# `serve` decides the first options itself, and vLLM workers cannot share a fleet with its nodes.
NOT_FOR_SERVE = (
    *("expect_nodes", "node_id", "proxy", "advertise_url", "nixl_ports"),
    *("nnodes", "node_rank", "master_addr", "master_port"),
    *(name for name in ProxySettings.model_fields if name.startswith("vllm_")),
)


class _Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KVRELAY_", env_ignore_empty=True)


class ProcessSettings(_Settings):
    """The options that are applied before a service starts."""

    config: Path | None = Field(
        None, description="A YAML file of options. The command line takes precedence."
    )
    download_dir: Path | None = Field(
        None, description="Where downloaded models are kept. Default: Hugging Face's cache."
    )
    hf_token: SecretStr | None = Field(
        None, description="For a private or gated model. Default: HF_TOKEN, or the saved login."
    )
    cluster_secret_file: Path | None = Field(
        None, description="A file that holds the cluster secret. A missing one is made."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least that is logged."
    )
    log_format: Literal["text", "json"] = Field("text", description="The form of a log line.")

    def export_hub(self) -> None:
        """Call it before huggingface_hub is imported, which is when that reads the environment."""
        if self.download_dir:
            os.environ["HF_HUB_CACHE"] = str(self.download_dir.expanduser().absolute())
        if self.hf_token:
            os.environ["HF_TOKEN"] = self.hf_token.get_secret_value()

    def export_logging(self) -> None:
        os.environ["KVRELAY_LOG_LEVEL"] = self.log_level
        os.environ["KVRELAY_LOG_FORMAT"] = self.log_format


class ClusterSettings(_Settings):
    """The shape of the cluster that `kvrelay serve` starts."""

    prefill: int = Field(1, ge=0, le=256, description="Prefill nodes; 0 serves colocated.")
    decode: int = Field(1, ge=1, le=256, description="Decode nodes.")
    prefill_tensor_parallel_size: int | None = Field(
        None, ge=1, description="For prefill nodes. Default: --tensor-parallel-size."
    )
    decode_tensor_parallel_size: int | None = Field(
        None, ge=1, description="For decode nodes. Default: --tensor-parallel-size."
    )
    prefill_pipeline_parallel_size: int | None = Field(
        None, ge=1, description="For prefill nodes. Default: --pipeline-parallel-size."
    )
    decode_pipeline_parallel_size: int | None = Field(
        None, ge=1, description="For decode nodes. Default: --pipeline-parallel-size."
    )
    prefill_enable_expert_parallel: bool | None = Field(
        None, description="For prefill nodes. Default: --enable-expert-parallel."
    )
    decode_enable_expert_parallel: bool | None = Field(
        None, description="For decode nodes. Default: --enable-expert-parallel."
    )
    threads: int | None = Field(
        None, ge=1, description="Compute threads of each node. Default: its share of the cores."
    )
    pin_cores: bool = Field(
        True, description="Give each node cores of its own, if there are enough."
    )
    memory_budget: ByteSize | None = Field(
        None,
        gt=0,
        description="The most memory that all nodes together take. Default: what is free.",
    )
    restart_timeout: float = Field(
        60.0,
        ge=0,
        le=86400,
        description="Seconds after which a frozen or unhealthy service is restarted; 0 is never.",
    )

    def parallel_sizes(self, role: Role) -> dict[str, int]:
        """The options of a node that are set for this role alone."""
        names = ("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel")
        options = {name: getattr(self, f"{role}_{name}") for name in names}
        return {name: value for name, value in options.items() if value is not None}


class ControlSettings(_Settings):
    """How to reach a running cluster."""

    url: str = Field(
        "http://127.0.0.1:8000", pattern=r"^https?://", description="The URL of a proxy."
    )
    cluster_secret: SecretStr | None = Field(
        None, description="The cluster's secret. Default: the one that `serve` saved here."
    )
    cluster_secret_file: Path | None = Field(
        None, description="A file that holds the cluster secret."
    )
    api_key: SecretStr | None = Field(None, description="Enough for `status`, without the secret.")
