"""The proxy's options."""

from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator

from api.settings import ServiceSettings
from api.stored.url import check_store_url
from protocol.cache_key import CACHE_KEY_HELP
from protocol.jobs import Targets
from protocol.wire import Role
from proxy.routing import POLICIES


class ProxySettings(ServiceSettings):
    other_models: str | None = Field(
        None,
        description="Further models, comma-separated, which may also follow MODEL. For `proxy`, "
        "their served names: their nodes bring their tokenizers and templates.",
    )
    rollout: Literal["manual", "auto"] = Field(
        "manual",
        description="manual lets a new model or version join once `kvrelay rollout` has allowed "
        "it. auto lets any join, and splits traffic by each version's ready nodes.",
    )
    transfer: Literal["push", "pull", "store"] = Field(
        "push", description="How KV reaches the decode node; store goes through a shared tier."
    )
    disaggregate: Literal["always", "auto"] = Field(
        "auto",
        description="auto schedules to the two latency targets, and uses a prefill node unless "
        "the load demands otherwise. always hands every prompt off, and has no targets.",
    )
    ttft_target: float = Field(
        2000.0, gt=0, le=3.6e6, description="Milliseconds in which a first token should come."
    )
    itl_target: float = Field(
        100.0,
        gt=0,
        allow_inf_nan=False,
        description="The longest gap that a stream should have between tokens, in milliseconds.",
    )
    auto_switch: bool = Field(
        True, description="Under --disaggregate auto, let nodes switch roles as the load demands."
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
    drain_delay: float = Field(
        0.0,
        ge=0,
        description="Seconds of --drain-timeout in which a proxy still takes new requests, while "
        "its load balancer and its clients' connections move away.",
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
    prefix_entries: int = Field(
        131072, ge=0, description="Size of the proxy's picture of the nodes' caches."
    )
    response_store: SecretStr | None = Field(
        None,
        description="A valkey:// or redis:// URL at which proxies share stored responses; "
        "valkeys:// or rediss:// for TLS, unix:// for a socket. Default: this proxy's memory.",
    )
    response_store_password: SecretStr | None = Field(
        None, description="The password of --response-store, if its URL has none."
    )
    cache_key_file: Path | None = Field(None, description=CACHE_KEY_HELP)
    response_store_size: ByteSize = Field(
        ByteSize(128 * 2**20),
        ge=0,
        description="The proxy's memory for stored responses, if there is no --response-store. "
        "0 stores none.",
    )
    response_store_ttl: float = Field(
        86400.0, gt=0, le=1e9, description="Seconds that a response is stored after its last use."
    )
    vllm_prefill: str | None = Field(
        None, description="Comma-separated URLs of stock vLLM servers to use as prefill nodes."
    )
    vllm_decode: str | None = Field(
        None, description="Comma-separated URLs of stock vLLM servers to use as decode nodes."
    )
    vllm_api_key: SecretStr | None = Field(None, description="The vLLM servers' --api-key.")
    vllm_max_num_seqs: int = Field(
        256, ge=1, description="The vLLM servers' --max-num-seqs, which they do not report."
    )

    @field_validator("response_store")
    @classmethod
    def _store_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url:
            check_store_url(url.get_secret_value())
        return url or None

    @field_validator("vllm_prefill", "vllm_decode")
    @classmethod
    def _worker_urls(cls, urls: str | None) -> str | None:
        for url in map(urlsplit, _urls(urls)):
            extras = url.query or url.fragment or "@" in url.netloc or url.path.endswith("/v1")
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or extras:
                raise ValueError("must be like http://HOST:PORT, without /v1 or a password")
        return urls

    @model_validator(mode="after")
    def _workers_fit(self) -> Self:
        urls = [url.partition("://")[2] for _, url in self.vllm_workers]
        if len(set(urls)) < len(urls):
            raise ValueError("--vllm-prefill and --vllm-decode name a server twice")
        if urls and (self.other_models or self.rollout == "auto"):
            raise ValueError("in front of vLLM servers, a proxy has one model in one version")
        if urls and self.transfer == "store":
            raise ValueError("vLLM servers hand off by pull, not by --transfer store")
        return self

    @property
    def vllm_workers(self) -> list[tuple[Role, str]]:
        given: dict[Role, str | None] = {"prefill": self.vllm_prefill, "decode": self.vllm_decode}
        return [(role, url) for role, urls in given.items() for url in _urls(urls)]

    @field_validator("routing_policy")
    @classmethod
    def _known_policy(cls, name: str) -> str:
        if name not in POLICIES:
            raise ValueError(f"must be one of {', '.join(POLICIES)}")
        return name

    @property
    def targets(self) -> Targets:
        return Targets(self.ttft_target / 1000, self.itl_target / 1000)

    @property
    def other_model_names(self) -> list[str]:
        return _words(self.other_models)

    @property
    def expected_ids(self) -> list[str]:
        return _words(self.expect_nodes)


def _words(listed: str | None) -> list[str]:
    return [word.strip() for word in (listed or "").split(",") if word.strip()]


def _urls(listed: str | None) -> list[str]:
    return [url.rstrip("/") for url in _words(listed)]
