"""Options that the proxy and the nodes have in common. Each is also read as KVRELAY_<NAME>."""

import os
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ByteSize, Field, SecretStr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from api.counts import parse_count
from api.keys import listed_keys
from api.sites import host_name, parse_hosts, parse_origins


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KVRELAY_", env_ignore_empty=True)

    model: str = Field(description="A Hugging Face id or a folder.")
    revision: str | None = Field(None, description="The model's branch, tag or commit.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="Tokens of prompt plus output; 32k is 32,000 and 32K is 32,768. "
        "Default: the model's.",
    )
    api_key: SecretStr | None = Field(
        None,
        description="The key that clients must send. For several, repeat the option, or give a "
        "JSON list. They are all one tenant.",
    )
    tenants: Path | None = Field(
        None,
        description="A YAML file with each tenant's keys, share, limits and models. The proxy "
        "reads it again when it changes. A node that is given it takes only the cluster secret.",
    )
    cluster_secret: SecretStr | None = Field(
        None,
        description="Encrypts and guards the links between services, and the control routes. Of "
        "two, separated by a space, both are accepted and the first is presented.",
    )
    ssl_certfile: Path | None = Field(
        None, description="A PEM file of certificates, with which clients are served over HTTPS."
    )
    ssl_keyfile: Path | None = Field(
        None, description="A PEM file of its private key. Default: the key in --ssl-certfile."
    )
    drain_timeout: float = Field(
        300.0, ge=0, description="Seconds that running requests get to finish after SIGTERM."
    )
    peer_timeout: float = Field(
        3.0, ge=1, description="Seconds without a heartbeat after which a peer counts as frozen."
    )
    served_model_name: str | None = Field(
        None, description="The model's names in the API, comma-separated. Default: MODEL."
    )
    chat_template: str | None = Field(
        None, description="A Jinja chat template, or its file. Default: the model's."
    )
    tool_call_parser: str = Field(
        "auto",
        description="How the model writes tool calls, by vLLM's name for it, such as hermes. "
        "auto reads it off the chat template.",
    )
    reasoning_parser: str = Field(
        "auto",
        description="How the model marks its reasoning, by vLLM's name for it, such as qwen3. "
        "auto reads it off the chat template.",
    )
    return_tokens_as_token_ids: bool = Field(
        False, description="Name tokens in logprobs as token_id:N, unless a request says otherwise."
    )
    allowed_origins: str | None = Field(
        None, description="Origins that browsers may call from, comma-separated, or *."
    )
    allowed_hosts: str | None = Field(
        None,
        description="Names that clients may call this service by, comma-separated, or *. "
        "localhost and IP addresses always pass. Default: no other name on loopback without "
        "--api-key or --tenants, else any.",
    )
    max_body_size: ByteSize = Field(
        ByteSize(16 * 2**20), ge=1024, description="The largest request body, such as 16MiB."
    )
    sse_keep_alive: float = Field(
        5.0, gt=0, description="Seconds between the comments that a waiting stream sends."
    )
    enable_log_requests: bool = Field(
        False, description="Log a line for each stage of each request, without its text."
    )
    otlp_traces_endpoint: str | None = Field(
        None, description="An OTLP/HTTP collector for traces, such as http://collector:4318."
    )

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _parser_exists(cls, given: str, field: ValidationInfo) -> str:
        if given == "auto":
            return given
        from api.replies import formats  # Its libraries would slow every command's start.

        for_calls = field.field_name == "tool_call_parser"
        names = sorted(formats.TOOL_CALL_PARSERS if for_calls else formats.REASONING_PARSERS)
        if given not in names:
            raise ValueError(f"must be auto or one of {', '.join(names)}")
        return given

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _context(cls, given: object) -> object:
        return None if given in ("auto", "-1") else parse_count(given)

    @field_validator("api_key")
    @classmethod
    def _keys_parse(cls, given: SecretStr | None) -> SecretStr | None:
        keys = listed_keys(given)
        if given and not (keys and all(map(str.strip, keys))):
            raise ValueError("a list of keys must not be empty, or hold an empty key")
        text = given.get_secret_value() if given else ""
        if keys == [text] and text.startswith("[") and text.endswith("]"):
            # A shell takes the quotes out of KVRELAY_API_KEY=["one","two"].
            raise ValueError("""write a list of keys as JSON, such as '["one", "two"]'""")
        return given

    @field_validator("tenants", "ssl_certfile", "ssl_keyfile")
    @classmethod
    def _in_home(cls, given: Path | None) -> Path | None:
        return given and Path(os.path.expanduser(given))

    @field_validator("allowed_origins")
    @classmethod
    def _origins_parse(cls, given: str | None) -> str | None:
        return given if parse_origins(given) else None

    @field_validator("allowed_hosts")
    @classmethod
    def _hosts_parse(cls, given: str | None) -> str | None:
        return given if parse_hosts(given) else None

    @property
    def model_names(self) -> list[str]:
        """What clients may call the model. The first is its usual name."""
        served = [name.strip() for name in (self.served_model_name or "").split(",")]
        return [name for name in served if name] or [self.model]

    @property
    def api_keys(self) -> list[str]:
        return listed_keys(self.api_key)

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.tenants)

    @property
    def origins(self) -> set[str]:
        return parse_origins(self.allowed_origins)

    @property
    def host_names(self) -> set[str]:
        """The names that the operator has given this service. Only a node advertises a URL."""
        own = (self.host, getattr(self, "advertise_url", None) or "")
        return parse_hosts(self.allowed_hosts) | {name for name in map(host_name, own) if name}

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _collector(cls, given: str | None) -> str | None:
        if not given:
            return None
        url = urlsplit(given)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("must be like http://HOST:4318; traces go over HTTP, not gRPC")
        try:
            installed = find_spec("opentelemetry.exporter.otlp.proto.http")
        except ModuleNotFoundError:
            installed = None
        if not installed:
            raise ValueError("traces need the otel extra: in a clone, pip install '.[otel]'")
        return given if url.path.strip("/") else url._replace(path="/v1/traces").geturl()
