"""One request as the page shows it: counts, times and names, but none of its tokens."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from protocol.errors import Failure
from protocol.jobs import Account
from proxy.dispatch.tracked_job import AttemptRecord, TrackedJob

MAX_MESSAGE_CHARS = 300
MAX_ATTEMPTS = 32
"""Only the latest attempts are shown."""
_OUR_REFUSALS = (408, 429)

Outcome = Literal["running", "ok", "cancelled", "failed"]
Phase = Literal["queue", "prompt", "prefill", "transfer", "decode", "stall"]


class Span(Struct, array_like=True):
    """In seconds from the request's arrival. A span is drawn over earlier ones in its list."""

    phase: Phase
    start: float
    end: float


class Incident(Struct, omit_defaults=True):
    kind: Literal["failover", "gave_up", "prefill_lost", "load_failure", "move"]
    at: float
    node: str | None = None
    cause: str | None = None


class AttemptView(Struct, kw_only=True):
    """Every figure is this attempt's own. Its account's times count from its `start`."""

    number: int
    start: float
    end: float
    nodes: list[str]
    """The prefill node, if there is one, and the decode node."""
    given_up: bool
    took_over: bool
    """It went on with a stream that was moved off a crowded node."""
    account: Account | None
    cached_tokens: int
    output_tokens: int
    spans: list[Span]
    incidents: list[Incident]


class Timeline(Struct, kw_only=True):
    """The request as its client saw it, and the attempts that served it."""

    number: int
    """Its place in the order of arrival."""
    ended: int | None
    """Its place in the order of ending."""
    request_id: str
    tenant: str
    version: str | None = None
    unix_time: float
    seconds: float
    first_token: float | None
    outcome: Outcome
    failure: Failure | None
    troubled: bool
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    spans: list[Span]
    attempts: list[AttemptView]


def timeline_of(
    tracked: TrackedJob, number: int, unix_time: float, now: float, ended: int | None = None
) -> Timeline:
    outcome: Outcome = "running" if ended is None else "cancelled"
    if tracked.failure:
        outcome = "failed"
    elif not tracked.unfinished:
        outcome, now = "ok", tracked.last_token_at or now
    indexes = range(len(tracked.log.records))[-MAX_ATTEMPTS:]
    attempts = [_attempt(tracked, index, now) for index in indexes]
    firsts = (record.first_token_at for record in tracked.log.records)
    first = next((at for at in firsts if at is not None), None)
    return Timeline(
        number=number,
        ended=ended,
        request_id=tracked.job.request_id,
        tenant=tracked.job.tenant,
        unix_time=unix_time,
        seconds=now - tracked.arrived,
        first_token=None if first is None else first - tracked.arrived,
        outcome=outcome,
        failure=tracked.failure and _without_quotes(tracked.failure),
        troubled=tracked.had_incident or tracked.failure is not None,
        prompt_tokens=len(tracked.job.prompt),
        cached_tokens=tracked.served.cached_tokens if tracked.served else None,
        output_tokens=tracked.output_tokens,
        spans=_overview(tracked, attempts, now - tracked.arrived),
        attempts=attempts,
    )


def _without_quotes(failure: Failure) -> Failure:
    """When a node finds fault with a request, its message may quote the request."""
    safe = failure.status >= 500 or failure.status in _OUR_REFUSALS
    return replace(failure, message=failure.message[:MAX_MESSAGE_CHARS] if safe else "")


def _attempt(tracked: TrackedJob, index: int, now: float) -> AttemptView:
    record, later = tracked.log.records[index], tracked.log.records[index + 1 : index + 2]
    ends = (record.given_up_at, record.left_at, now)
    account, end = record.account, next(at for at in ends if at is not None)
    if account:
        first = end if record.first_token_at is None else record.first_token_at
        account = replace(
            account, seconds=replace(account.seconds, first_token=first - record.began)
        )
    # The route may name a prefill node that was not used in the end; the account does not.
    pair = account or record
    took_over = index > 0 and tracked.log.records[index - 1].left_at is not None
    tokens_at_end = later[0].earlier_tokens if later else tracked.output_tokens
    return AttemptView(
        number=index + 1,
        start=record.began - tracked.arrived,
        end=end - tracked.arrived,
        nodes=[name for name in (pair.prefill_node, pair.decode_node) if name],
        given_up=record.given_up_at is not None,
        took_over=took_over,
        account=account,
        cached_tokens=record.cached_tokens,
        output_tokens=tokens_at_end - record.earlier_tokens,
        spans=_phases(record, took_over, tracked.arrived, end),
        incidents=_incidents(record, tracked.arrived),
    )


def _phases(record: AttemptRecord, took_over: bool, arrived: float, end: float) -> list[Span]:
    began, first = record.began, record.first_token_at
    if took_over:
        return [Span("decode", began - arrived, end - arrived)]
    if record.account is None or first is None:
        # Only the account tells the node's queue, the prefill and the transfer apart.
        return [Span("prompt", began - arrived, end - arrived)]
    seconds = record.account.seconds
    queued = min(first, began + seconds.queue)
    computed = min(first, queued + seconds.prefill)
    phases: list[tuple[Phase, float, float]] = [
        ("queue", began, queued),
        ("prefill", queued, computed),
        ("transfer", computed, min(first, computed + seconds.transfer)),
        ("decode", first, end if record.last_token_at is None else record.last_token_at),
    ]
    return [Span(phase, a - arrived, b - arrived) for phase, a, b in phases if b > a]


def _incidents(record: AttemptRecord, arrived: float) -> list[Incident]:
    incidents = []
    if record.prefill_lost_at is not None:
        at = record.prefill_lost_at - arrived
        incidents.append(Incident("prefill_lost", at, record.prefill_node))
    if record.account and record.account.load_failures:
        at = (record.first_token_at or record.began) - arrived
        incidents.append(Incident("load_failure", at, record.decode_node))
    if record.left_at is not None:
        incidents.append(Incident("move", record.left_at - arrived, record.decode_node))
    if record.given_up_at is not None:
        at, node = record.given_up_at - arrived, record.decode_node
        incidents.append(
            Incident("failover" if record.moved else "gave_up", at, node, record.cause)
        )
    return incidents


def _overview(tracked: TrackedJob, attempts: list[AttemptView], end: float) -> list[Span]:
    """All attempts on one line, with the time that the failovers cost the client on top."""
    waited = tracked.log.records[0].began - tracked.arrived if tracked.log.records else end
    spans = [Span("queue", 0.0, waited)] if waited or not attempts else []
    spans += [span for attempt in attempts for span in attempt.spans]
    return spans + _stalls(tracked, end)[-MAX_ATTEMPTS:]


def _stalls(tracked: TrackedJob, end: float) -> list[Span]:
    """A failover stalls a stream until its next token or, if it had none, its next attempt."""
    stalls, since, streaming = [], None, False
    for record in tracked.log.records:
        resumed = record.first_token_at if streaming else record.began
        if since is not None and resumed is not None:
            stalls.append(Span("stall", since - tracked.arrived, resumed - tracked.arrived))
            since = None
        streaming = streaming or record.first_token_at is not None
        if record.given_up_at is not None and since is None:
            since = record.began if record.last_token_at is None else record.last_token_at
    if since is not None:
        stalls.append(Span("stall", since - tracked.arrived, end))
    return stalls
