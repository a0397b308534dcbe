"""What the scheduler knows of a request, and its one interface to all sources of KV."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import Generic, Protocol, Self, TypeVar

from engine.speculation.drafter import Drafting
from kv_cache.keys import BlockRef
from kv_cache.manager import Sequence
from protocol.jobs import ORDINARY, PATIENCE, Precedence, Targets

# Logits for a whole chunk would take hundreds of megabytes.
MAX_SCORED_TOKENS = 128

R = TypeVar("R", bound="Request")
"""Whoever drives the scheduler adds its own fields to `Request`, and gets that type back."""


class State(Enum):
    WAITING = auto()
    """It holds no blocks. It is new, was preempted, or waits to fork from another request."""
    LOADING = auto()
    """It waits for its own `load`, or for an `awaited` one."""
    RUNNING = auto()
    HELD = auto()
    """An export whose KV is complete."""
    ENDED = auto()


@dataclass(eq=False)
class Request:
    """One sequence to compute. It has no prefill or decode phase, only tokens that lack KV."""

    id: str
    sequence: Sequence
    group: str | None = None
    """The client's request that it is part of, where that may have other sequences."""
    export: bool = False
    """Its KV is for another node, so it samples nothing and keeps its blocks until it is ended."""
    scores_prompt: bool = False
    """It needs logits at every position, so it cannot use cached or loaded KV."""
    followers: list[Self] = field(default_factory=list)
    """Requests that fork from this one once it has KV for `shared` tokens."""
    shared: int = 0
    ahead_until: int = 0
    """Below this length, the row for its next token may be planned before that token is known.
    The token must then be appended, or the request ended, as soon as its step has ended."""
    drafting: Drafting | None = None
    targets: Targets | None = None
    precedence: Precedence = ORDINARY
    one_token: bool = False
    """Its first token is its last, so it never becomes a stream."""
    may_await: bool = True
    """False if its answer has begun, or if its KV lies ready on another node or in a store."""
    arrived: float = 0.0
    """When it reached this node, on the clock that the scheduler is given."""

    state: State = State.WAITING
    planned: int = 0
    """The tokens whose KV is ready, or will be when the steps in flight have ended."""
    awaits_token: bool = False
    fell_back: bool = False
    """A draft was rejected, so its state must go through some tokens of its answer again."""
    sources: list[str] = field(default_factory=list)
    """The sources of KV that have not been asked yet, cheapest first."""
    load: "Load[Self] | None" = None
    awaited: "Awaited[Self] | None" = None
    """It asks no source until this has ended."""
    reused: list[tuple[str, int, int]] = field(default_factory=list)
    """(source, from, to) for the tokens that it did not compute since it was last admitted."""
    first_computed: int | None = None
    """The first position that it ever computed."""
    furthest: int = 0
    """The most tokens that it has ever had KV for."""
    started: bool = False
    """Its answer has begun, here or on another node."""
    catch_up_until: int = 0
    """Below this length, its steps take no new prompts."""

    def __post_init__(self) -> None:
        if self.targets:
            self.started = self.targets.resumed
            self.catch_up_until = len(self.sequence.tokens) + self.targets.catch_up

    @property
    def deadline(self) -> float:
        """When its first token is due."""
        targets = self.targets
        return self.arrived + targets.first_token - targets.waited if targets else inf

    def is_overdue(self, now: float) -> bool:
        """Whether it has waited so long that requests which are on time must leave it a share."""
        if (targets := self.targets) is None or self.started:
            return True
        return now - self.arrived + targets.waited >= PATIENCE * targets.first_token

    def targets_for_peer(self, now: float) -> Targets | None:
        """What a node that computes its prompt must meet."""
        if (targets := self.targets) is None:
            return None
        # An export's own targets already leave the decode node its time.
        needed_here = 0.0 if self.export else targets.handoff_margin
        waited = targets.waited + now - self.arrived + needed_here
        return Targets(targets.first_token, targets.gap, waited, self.started)

    @property
    def is_in_a_step(self) -> bool:
        return self.planned > self.sequence.computed_tokens

    @property
    def left_from(self) -> int:
        """Where the tokens begin that it has yet to compute or load for itself."""
        return self.awaited.until if self.awaited else self.planned

    @property
    def most_in_a_step(self) -> int:
        left, state = self.target - self.planned, self.sequence.state
        if state and (stop := state.next_stop(self.planned)):
            left = min(left, stop - self.planned)
        return min(left, MAX_SCORED_TOKENS) if self.scores_prompt else left

    def lead(self, followers: list[Self], shared: int) -> None:
        self.followers, self.shared = followers, shared

    @property
    def target(self) -> int:
        """The tokens whose KV it needs next."""
        return self.shared if self.followers else len(self.sequence.tokens)

    @property
    def samples(self) -> bool:
        """Whether reaching the target yields a token."""
        return not self.export and not self.followers

    @property
    def reusable(self) -> int:
        """The tokens whose KV may come from elsewhere. The one to sample from must be computed."""
        return 0 if self.scores_prompt else self.target - self.samples

    @property
    def cached_tokens(self) -> int:
        """The leading tokens that this node did not compute for it."""
        return self.sequence.computed_tokens if self.first_computed is None else self.first_computed


@dataclass(eq=False)
class Load(Generic[R]):
    """One source's turn to supply a request: first a look-up, then perhaps the load itself."""

    request: R
    source: str
    start: int
    end: int
    """The tokens asked for and, after the look-up, the tokens promised."""
    refs: list[BlockRef] = field(default_factory=list)
    verified: int = 0
    """How many of the leading `refs` have arrived and passed their checksums."""

    @property
    def has_ended(self) -> bool:
        return self.request.load is not self


@dataclass(frozen=True)
class Awaited(Generic[R]):
    """Another request's load, which brings the KV of the first `until` tokens."""

    load: Load[R]
    until: int


LOCAL = "local"
"""The name of the node's own paged cache, as a source."""


class Sources(Protocol[R]):
    """No method waits or calls back. Whoever works on blocks in the background holds them."""

    def order(self, request: R) -> list[str]:
        """The sources worth asking for a request that has its turn, cheapest first."""

    def look_up(self, load: Load[R]) -> None:
        """Find how much the source can supply. Answered by `Scheduler.promised`."""

    def start(self, load: Load[R]) -> None:
        """Fill `load.refs`. Answered by `Scheduler.loaded`, however it goes."""

    def cancel(self, load: Load[R]) -> None:
        """The scheduler no longer wants an answer."""

    def store(self, request: R, refs: list[BlockRef]) -> None:
        """These full blocks are worth keeping."""
