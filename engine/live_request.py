"""A scheduler's request on a real engine: its owner, its times, its sampler and its loads."""

import time
from dataclasses import dataclass, field
from typing import Literal, Protocol

from engine.own_range import OwnRange
from engine.request import Load, Request
from engine.sampling.sampler import ChoiceState
from protocol.errors import Failure
from protocol.jobs import Logprob, Speculation, Token
from telemetry.tracing import Stage, Trace

PEER = "peer"
"""The name of a hand-off, as a source of KV."""


class Owner:
    """Hears what becomes of a request. A request that has ended gets a plain one, which is deaf."""

    def on_progress(self) -> None:
        """An export has more KV, or the request has ended."""

    def on_token(self, request: "LiveRequest", token: Token) -> None:
        pass

    def on_drafts(self, counts: Speculation) -> None:
        """A step has verified drafts. Its tokens come next."""

    def on_failure(self, failure: Failure) -> None:
        """The owner must now end the request."""


class KVSource(Protocol):
    """One place that KV can come from. Either call may be cancelled at any time."""

    async def look_up(self, load: "Load[LiveRequest]") -> int:
        """The tokens up to which it expects to supply KV."""

    async def fetch(self, load: "Load[LiveRequest]") -> None:
        """Fill `load.refs`, raising `load.verified` on the way. Raises LoadFailure if short."""


@dataclass
class PrefillReport:
    """What a prefill node did for a request."""

    node: str
    transport: Literal["nixl", "tls", "store"]
    origin: Literal["pushed", "pulled", "offloaded"] = "offloaded"
    cached_tokens: int = 0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0


class Handoff(KVSource, Protocol):
    """Another node, as one of a request's sources."""

    is_computed: bool
    """That node has computed the KV already."""

    @property
    def report(self) -> PrefillReport | None:
        """None until that node has done something."""

    def order(self, tiers: list[str]) -> list[str]:
        """This node's tiers, with PEER in its place among them while it is worth asking."""

    def close(self) -> None:
        """Let the other node release what it holds. It may be called again."""


class RequestTimeline:
    """A request's times, and its name in logs and traces."""

    def __init__(self, request_id: str, trace: Trace | None) -> None:
        self.request_id = request_id
        self.trace = trace
        self.stamp = time.time()
        """Tiers evict by this."""
        self.arrived_at = time.monotonic()
        self.admitted_at: float | None = None

    def stage(self, name: str, began: float | None = None) -> Stage:
        """By default it begins at admission. A node's stages are all siblings, so that a node
        that dies leaves no span without its parent."""
        return Stage(
            name, self.request_id, self.trace, began or self.admitted_at or self.arrived_at
        )

    @property
    def queue_seconds(self) -> float:
        return (self.admitted_at or self.arrived_at) - self.arrived_at


@dataclass
class LoadRecord:
    """How a request's loads went, for its account and the metrics."""

    seconds: float = 0.0
    failures: int = 0
    failed_copies: set[tuple[str, bytes]] = field(default_factory=set)
    """(source, key) of each block that was promised and did not load."""
    preempted_until: int = 0
    """Computing a token before this position is the cost of a preemption."""
    unloaded_until: int = 0
    """Computing any other token before this position is the cost of a failed load."""
    is_split: bool = False
    computed_from: int | None = None
    """Where this node's own range of a split prompt began, which the hand-off's load includes."""

    def received(self, source: str, start: int, end: int) -> int:
        """How many of a load's tokens came from its source."""
        if source == PEER and self.computed_from is not None:
            end = min(end, self.computed_from)
        return max(0, end - start)


@dataclass
class PromptScores:
    alternatives: int = 0
    logprobs: list[Logprob] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class LiveRequest(Request):
    prompt_len: int
    longest: int = 0
    """Its length if it runs to `max_tokens`."""
    owner: Owner
    timeline: RequestTimeline
    handoff: Handoff | None = None
    own_range: OwnRange | None = None
    """Set while it computes a range of a split prompt."""
    sampling: ChoiceState | None = None
    """An export has none."""
    scores: PromptScores = field(default_factory=PromptScores)
    loads: LoadRecord = field(default_factory=LoadRecord)
