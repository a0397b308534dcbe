"""A job, which is one prompt of a request as token ids, and the tokens that answer it.

The API layer runs jobs on a `Backend`: the cluster in the proxy, or the engine in a node.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from telemetry.tracing import Trace

FinishReason = Literal["stop", "length"]

DEFAULT_TENANT = "(default)"
"""The tenant of --api-key's keys, and of every client where no key is asked for."""


class TenantSalt(Struct, frozen=True, array_like=True):
    """A request's `cache_salt` within a tenant's cache. No client can send one: it is no string."""

    cache: str
    salt: str | None


Salt = str | TenantSalt | None
"""What sets a job's block keys apart. The default tenant's is the request's own `cache_salt`."""


class Grammar(Struct, frozen=True):
    kind: Literal["json_schema", "regex", "choice", "lark"]
    text: str
    """A schema as JSON, a regex, a JSON list of strings, or llguidance's Lark dialect."""


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The API layer sets every value: a node adds no defaults and picks no seed."""

    seed: int
    """0 to 2^64 - 1."""
    max_tokens: int
    """Per choice, including resumed output. The prompt plus this fits the model's context."""
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 is no limit."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] = []
    """If there are any, no other token is drawn."""
    bad_words: list[list[int]] = []
    """Runs of tokens that the output never completes."""
    stop_token_ids: list[int] = []
    """Every token that ends a choice: the request's, and the model's unless `ignore_eos`."""
    logprobs: int | None = None
    """How many alternatives to give beside each output token's logprob."""
    logprob_token_ids: list[int] = []
    """If there are any, these and the drawn token are the alternatives, however unlikely."""
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None

    @property
    def restricted(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words)

    @property
    def constrained(self) -> bool:
        """The host must see each of its tokens before the next can be drawn."""
        return self.grammar is not None or self.restricted or bool(self.logprob_token_ids)


class Choice(Struct, frozen=True):
    index: int
    output: list[int] = []
    """The tokens that it already has, when a stream is resumed."""


class Targets(Struct, frozen=True, omit_defaults=True):
    """The latencies that a job is to meet, in seconds."""

    first_token: float
    gap: float
    waited: float = 0.0
    """How much of `first_token` is used up."""
    resumed: bool = False
    """It has left another node, so it goes before other prompts and is never held back."""
    catch_up: int = 0
    """For this many tokens, its steps take no prompts. It is moving, and races its old node."""

    @property
    def handoff_margin(self) -> float:
        """How long before the first token a hand-off's KV is due.

        It waits for the decode node's step under way, and the last token takes one more.
        """
        return min(2 * self.gap, self.first_token / 10)


class Precedence(Struct, frozen=True, omit_defaults=True):
    """What a node's scheduler knows of a job's place among the others. See `Job`."""

    tenant: str = DEFAULT_TENANT
    priority: int = 0
    favoured: bool = False


ORDINARY = Precedence()


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    """kvrelay makes it, not the client, so it is unique."""
    group: str | None = None
    """An id that the jobs of one request share, if it has several prompts."""
    prompt: list[int]
    sampling: Sampling
    choices: list[Choice]
    cache_salt: Salt = None
    tenant: str = DEFAULT_TENANT
    share: float = 1.0
    """Its tenant's weight against the others."""
    priority: int = 0
    """Among its tenant's jobs, the lowest goes first."""
    favoured: bool = False
    """Its tenant is within its share while others contend, so other jobs make room for it."""
    request_id: str = ""
    """The client's `X-Request-Id`, or ours. For logs and spans only."""
    trace: Trace | None = None
    kv_transfer_params: dict[str, Any] | None = None
    """vLLM's hand-off object, unchecked. A node's routes pass it on; the proxy's drop it."""
    targets: Targets | None = None
    """Only `--disaggregate auto` sets them."""

    @property
    def precedence(self) -> Precedence:
        return Precedence(self.tenant, self.priority, self.favoured)


def fair_share(max_num_seqs: int) -> int:
    """How many sequences of one request a node runs even while other requests wait."""
    return max(1, max_num_seqs // 8)


LATE_SHARE = 0.1
"""Requests that have long missed their first-token target get at least this share of the work."""
PATIENCE = 5
"""After this many first-token targets, a request that waits for room starts without it."""


class Logprob(Struct, array_like=True, gc=False):
    value: float
    top: list[tuple[int, float]]
    """(token, logprob), likeliest first."""
    rank: int | None = None
    """Of a prompt token: 1 if no token was likelier."""


class Token(Struct, array_like=True, omit_defaults=True, gc=False):
    """One new token of one choice. With "stop", it is the stop token itself."""

    choice: int
    id: int
    finish: FinishReason | None = None
    logprob: Logprob | None = None


class PromptTokens(Struct):
    """Where the decode node got each prompt token's KV."""

    local: int = 0
    pushed: int = 0
    pulled: int = 0
    offloaded: int = 0
    computed: int = 0


class Seconds(Struct):
    queue: float = 0.0
    prefill: float = 0.0
    transfer: float = 0.0
    first_token: float = 0.0


class Speculation(Struct, frozen=True):
    """The drafts that were verified, and those of them that proved right."""

    drafted: int = 0
    accepted: int = 0

    def __add__(self, other: "Speculation") -> "Speculation":
        return Speculation(self.drafted + other.drafted, self.accepted + other.accepted)


class Account(Struct, kw_only=True):
    """How a request was served: the `kvrelay` field of its response."""

    version: str | None = None
    """The version of the model that wrote all of the answer. Only a proxy knows it."""
    prefill_node: str | None = None
    decode_node: str
    transport: str | None = None
    """One of nixl, store and vllm, or None where no KV was handed off."""
    prompt_tokens: PromptTokens = field(default_factory=PromptTokens)
    load_failures: int = 0
    failovers: int = 0
    moves: int = 0
    """How often its stream left a crowded node."""
    seconds: Seconds = field(default_factory=Seconds)
    speculation: Speculation = Speculation()
    ignored: list[str] = []
    """What the request asked for and did not get, each as `field: reason`."""


class Served(Struct, kw_only=True):
    """What is known once the prompt's KV is in place. It comes before the first token."""

    account: Account
    cached_tokens: int = 0
    prompt_logprobs: list[Logprob] | None = None
    """For every prompt token but the first."""
    kv_transfer_params: dict[str, Any] | None = None


class TokenStream(Protocol):
    @property
    def served(self) -> Served:
        """It is set by the first batch. Read it last, because a failover changes the account."""

    def __aiter__(self) -> AsyncIterator[list[Token]]:
        """Batches of tokens, until every choice has finished or been stopped. Raises ApiError."""

    def stop(self, choice: int) -> None:
        """End one choice early. Tokens of it that are already on their way may still come."""

    def close(self) -> None:
        """Release everything. It is called however the request ends, perhaps more than once."""


class OffersBatches(ABC):
    """A `TokenStream` that can hand over a batch without waking its reader's task."""

    @abstractmethod
    def offer_batches(self, take: Callable[[list[Token]], bool]) -> None:
        """While the reader waits, offer each batch to `take`. If that declines it, or raises, the
        batch or the error comes through the iterator."""


class Backend(Protocol):
    @property
    def max_model_len(self) -> int | None:
        """The most tokens of prompt plus output, if the back end has a limit of its own."""

    async def start(self, job: Job) -> TokenStream:
        """Admit a job, or raise ApiError. It does not wait for the job's turn."""
