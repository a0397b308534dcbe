"""What the proxy keeps of a job: enough to resume it on any node, with the same tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from protocol.errors import Failure
from protocol.jobs import Account, Choice, Job, Served, Speculation, Token
from proxy.fleet.forecast import Streams
from proxy.fleet.member import Member
from proxy.routing.prefixes import Mark
from telemetry.tracing import Stage

SUSPECT_AFTER_NODES_LOST = 2


@dataclass(slots=True, eq=False)
class Attempt:
    """One try at a job. It has its own job id, so a late frame of an earlier try cannot match."""

    tracked: "TrackedJob"
    job: Job
    decode: Member
    prefill: Member | None
    """Set only while that node is computing the prompt."""
    queued: int
    """Prompt tokens that remain to be computed, by `prefill` or else by `decode`."""
    arriving: int
    """Tokens for which `decode` may not have taken blocks yet."""
    streams: Streams
    stage: Stage
    range_tokens: dict[Member, int] = field(default_factory=dict)
    """While a split prompt is computed, each of its nodes' tokens, in the prompt's order."""
    storing: bool = False
    """The prefill node is filling a shared tier, and the decode node has not been told yet."""
    tokens: int = 0
    racer: "Attempt | None" = None
    """While its stream is being moved, the same stream on the new node."""

    @property
    def computing(self) -> dict[Member, int]:
        """The prompt tokens that remain, by the node that is to compute them."""
        return self.range_tokens or {self.prefill or self.decode: self.queued}

    @property
    def submitted_to(self) -> Member:
        """The node that the proxy last sent this job to."""
        return self.prefill if self.storing and self.prefill else self.decode


@dataclass(slots=True)
class AttemptRecord:
    """What happened in one attempt. It is kept after the attempt has closed."""

    began: float
    prefill_node: str | None
    decode_node: str
    earlier_tokens: int
    """Output tokens of the attempts before it."""
    account: Account | None = None
    """The node's account of this attempt alone."""
    cached_tokens: int = 0
    prefill_lost_at: float | None = None
    first_token_at: float | None = None
    left_at: float | None = None
    """When its stream was moved off a crowded node."""
    # The rest is set only if the attempt is given up.
    given_up_at: float | None = None
    cause: str | None = None
    last_token_at: float | None = None
    moved: bool = False
    """Whether the job went on to wait for another node, instead of failing."""


@dataclass(slots=True)
class AttemptLog:
    """A job's attempts so far, from which its retries are counted."""

    records: list[AttemptRecord] = field(default_factory=list)
    progress_at: int = 0
    """The index of the last attempt that made progress."""
    nodes_lost: int = 0
    """Nodes of either role that went down under the job since it last made progress."""

    @property
    def attempts(self) -> int:
        return len(self.records)

    @property
    def failovers(self) -> int:
        return sum(record.moved for record in self.records)

    @property
    def suspect(self) -> bool:
        """Whether this job may be what takes nodes down."""
        return self.nodes_lost >= SUSPECT_AFTER_NODES_LOST

    def failures(self, since: int = 0) -> int:
        """The failed attempts from index `since` on. Leaving a draining node is no failure."""
        return sum(record.cause not in (None, "drain") for record in self.records[since:])

    def note_progress(self) -> None:
        self.progress_at, self.nodes_lost = len(self.records) - 1, 0


class TrackedJob:
    def __init__(self, job: Job, marks: list[Mark], now: float, wake: Callable[[], None]) -> None:
        self.job = job
        self.marks = marks
        self.arrived = now
        self.wake = wake
        """Tells the reader that there is something new. It must not call the dispatcher."""
        self.outputs = {choice.index: list(choice.output) for choice in job.choices}
        self.unfinished = set(self.outputs)
        self.unread: list[Token] = []
        self.unread_since = now
        self.failure: Failure | None = None
        self.ended = False
        self.served: Served | None = None
        self.last_token_at: float | None = None
        self.attempt: Attempt | None = None
        self.log = AttemptLog()
        self.had_incident = False
        """Whether it has lost a node of either role, or a load of its KV has failed."""
        self.stranded_since: float | None = None
        self.failed_on: Member | None = None
        self._expected_hit = 0
        """Tokens that were thought to be cached before its first attempt."""

    @property
    def context(self) -> int:
        """The number of tokens that its unfinished choices share."""
        if len(self.unfinished) != 1:
            return len(self.job.prompt)
        return len(self.job.prompt) + len(self.outputs[next(iter(self.unfinished))])

    @property
    def output_tokens(self) -> int:
        return sum(map(len, self.outputs.values()))

    @property
    def wants_prompt_logprobs(self) -> bool:
        known = self.served is not None and self.served.prompt_logprobs is not None
        return self.job.sampling.prompt_logprobs is not None and not known

    def begin_attempt(
        self, decode: Member, prefill: Member | None, to_compute: int, now: float
    ) -> Job:
        """Record a new attempt, and return what is left to do. A retry gets a new job id."""
        job, prefill_id = self.job, prefill.id if prefill else None
        self.log.records.append(AttemptRecord(now, prefill_id, decode.id, self.output_tokens))
        self.stranded_since = None
        if self.log.attempts == 1:
            self._expected_hit = self.context - to_compute
            if len(self.unfinished) == len(job.choices):
                return job
        return self.remainder(f"{job.id}.{self.log.attempts}")

    def remainder(self, job_id: str) -> Job:
        choices = [Choice(index, list(self.outputs[index])) for index in sorted(self.unfinished)]
        sampling = self.job.sampling
        if not self.wants_prompt_logprobs:
            sampling = replace(sampling, prompt_logprobs=None)
        return replace(self.job, id=job_id, choices=choices, sampling=sampling)

    def note_moved(self, decode: Member, now: float) -> None:
        self.log.records[-1].left_at = now
        self.log.records.append(AttemptRecord(now, None, decode.id, self.output_tokens))
        if self.served:
            self.served.account.decode_node = decode.id
            self.served.account.moves += 1

    def note_given_up(self, cause: str, now: float) -> None:
        record = self.log.records[-1]
        record.given_up_at, record.cause = now, cause
        if record.first_token_at is not None:
            record.last_token_at = self.last_token_at
        self.had_incident = True

    def note_prefill_lost(self, now: float) -> None:
        self.log.records[-1].prefill_lost_at = now
        self.had_incident = True

    def note_served(self, served: Served) -> None:
        """Merge an attempt's account into the job's: it names the latest nodes, and sums costs."""
        account, earlier = served.account, self.served
        record = self.log.records[-1]
        record.account = replace(account, seconds=replace(account.seconds))
        record.cached_tokens = served.cached_tokens
        self.had_incident |= account.load_failures > 0
        account.failovers = self.log.failovers
        account.seconds.queue += record.began - self.arrived
        if self.log.attempts > 1:
            # KV that an earlier attempt left in a cache was computed for this job, so is no hit.
            before = earlier.cached_tokens if earlier else self._expected_hit
            served.cached_tokens = min(served.cached_tokens, before)
        if earlier is not None:
            served.prompt_logprobs = served.prompt_logprobs or earlier.prompt_logprobs
            account.moves = earlier.account.moves
            account.speculation = earlier.account.speculation
            account.load_failures += earlier.account.load_failures
            if self.last_token_at is not None:
                account.seconds = earlier.account.seconds
        self.served = served

    def note_drafts(self, counts: Speculation) -> None:
        if self.served:
            self.served.account.speculation += counts
        if account := self.log.records[-1].account:
            account.speculation += counts

    def take(self, token: Token, now: float) -> bool:
        """Queue a token for the reader, unless its choice has ended."""
        if token.choice not in self.unfinished:
            return False
        self.outputs[token.choice].append(token.id)
        if token.finish:
            self.unfinished.remove(token.choice)
        if not self.unread:
            self.unread_since = now
            self.wake()
        self.unread.append(token)
        return True

    def read(self) -> list[Token]:
        tokens, self.unread = self.unread, []
        return tokens
