"""A node's options. Importing them loads no torch."""

from typing import Self

from pydantic import ByteSize, Field, model_validator

from api.settings import ServiceSettings
from engine.settings import EngineSettings


class NodeSettings(ServiceSettings, EngineSettings):
    port: int = Field(8100, ge=0, le=65535, description="The node's HTTP port; 0 takes a free one.")
    node_id: str | None = Field(
        None, pattern=r"^[\w.-]{1,100}$", description="Its name. Default: role, host and port."
    )
    proxy: str | None = Field(
        None,
        description="Comma-separated URLs of proxies to join. "
        "A name with several addresses stands for several proxies.",
    )
    advertise_url: str | None = Field(
        None, description="Where other nodes reach this one. Default: its own address and port."
    )
    nixl_ports: str | None = Field(
        None,
        pattern=r"^\d+-\d+$",
        description="TCP ports for KV, over NIXL or encrypted, such as 5600-5663.",
    )
    threads: int | None = Field(
        None,
        ge=1,
        description="Compute threads of this host's ranks. Default: the cores that it has.",
    )
    memory_budget: ByteSize | None = Field(
        None, description="Memory for this whole node. Default: a share of what is free."
    )
    nnodes: int = Field(1, ge=1, description="Hosts that share this node's ranks equally.")
    node_rank: int = Field(0, ge=0, description="This host's number among them. Host 0 leads.")
    master_addr: str = Field(
        "127.0.0.1", min_length=1, description="Host 0's name or address on their private network."
    )
    master_port: int = Field(
        29501, ge=1, le=65535, description="The port at which the other hosts join host 0."
    )

    @model_validator(mode="after")
    def _fits_its_hosts(self) -> Self:
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}")
        if self.ranks % self.nnodes:
            raise ValueError(
                f"--nnodes {self.nnodes} must divide the node's {self.ranks} rank(s), which are "
                "--tensor-parallel-size times --pipeline-parallel-size"
            )
        return self
