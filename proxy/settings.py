"""The proxy's options."""

from typing import Literal

from pydantic import Field, field_validator

from api.settings import ServiceSettings
from proxy.routing import POLICIES


class ProxySettings(ServiceSettings):
    transfer: Literal["push", "pull", "store"] = Field(
        "push", description="How KV reaches the decode node; store goes through a shared tier."
    )
    disaggregate: Literal["always", "auto"] = Field(
        "always", description="When to use a prefill node; auto decides from measured costs."
    )
    routing_policy: str = Field(
        "expected-time", description=f"How nodes are chosen: {', '.join(POLICIES)}."
    )
    expect_nodes: str | None = Field(
        None, description="Comma-separated ids of nodes that must join before health turns green."
    )
    max_queued_requests: int = Field(
        4096, ge=0, description="Requests that may wait in the proxy; more get 429."
    )
    max_queued_tokens: int = Field(
        4_000_000, ge=1, description="Prompt tokens that may wait in the proxy; more get 429."
    )
    node_wait_timeout: float = Field(
        30.0, ge=0, description="Seconds that a request waits for a node to exist, before 503."
    )
    max_retries: int = Field(
        3, ge=0, description="Retries of a request in a row that get it no further."
    )
    max_failovers: int = Field(
        16, ge=0, description="Retries of a request in all. Moves off a draining node are free."
    )
    slow_client_timeout: float = Field(
        60.0, gt=0, le=86400, description="Seconds after which a client that reads nothing is cut."
    )
    max_unread_tokens: int = Field(
        16384, ge=1, description="Tokens that may pile up for a client that reads nothing."
    )
    drain_timeout: float = Field(
        300.0, ge=0, description="Seconds that running requests get to finish after SIGTERM."
    )
    prefix_entries: int = Field(
        131072, ge=0, description="Size of the proxy's picture of the nodes' caches."
    )

    @field_validator("routing_policy")
    @classmethod
    def _known_policy(cls, name: str) -> str:
        if name not in POLICIES:
            raise ValueError(f"must be one of {', '.join(POLICIES)}")
        return name

    @property
    def expected_ids(self) -> list[str]:
        return [name.strip() for name in (self.expect_nodes or "").split(",") if name.strip()]
