"""One request as the page shows it: counts, times and names, but none of its tokens."""

from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from api.errors import Failure
from api.jobs import Account
from proxy.ticket import Ticket

MAX_MESSAGE_CHARS = 300
MAX_MOVES = 32
_OUR_REFUSALS = (408, 429)

Outcome = Literal["running", "ok", "cancelled", "failed"]
Phase = Literal["queue", "prompt", "prefill", "transfer", "decode", "stall"]


class Start(NamedTuple):
    """An attempt's first token."""

    at: float
    load_failures: int


class Span(Struct, array_like=True):
    """In seconds from the request's arrival. A span covers those before it in its list."""

    phase: Phase
    start: float
    end: float


class Incident(Struct, omit_defaults=True):
    kind: Literal["failover", "load_failure"]
    at: float
    node: str | None = None
    cause: str | None = None


class Timeline(Struct, kw_only=True):
    number: int
    request_id: str
    unix_time: float
    seconds: float
    outcome: Outcome
    failure: Failure | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    nodes: list[str]
    """The prefill node, if there is one, and the decode node."""
    account: Account | None
    spans: list[Span]
    incidents: list[Incident]


def timeline_of(
    ticket: Ticket, starts: list[Start], now: float, *, number: int, unix_time: float, closed: bool
) -> Timeline:
    outcome: Outcome = "cancelled" if closed else "running"
    if ticket.failure:
        outcome = "failed"
    elif not ticket.unfinished:
        outcome, now = "ok", ticket.last_token_at or now
    seconds, served = now - ticket.arrived, ticket.served
    stalls, incidents = _failovers(ticket, starts, seconds)
    incidents += [
        Incident("load_failure", s.at - ticket.arrived) for s in starts if s.load_failures
    ]
    return Timeline(
        number=number,
        request_id=ticket.job.request_id,
        unix_time=unix_time,
        seconds=seconds,
        outcome=outcome,
        failure=ticket.failure and _without_quotes(ticket.failure),
        prompt_tokens=len(ticket.job.prompt),
        cached_tokens=served.cached_tokens if served else 0,
        output_tokens=sum(map(len, ticket.outputs.values())),
        nodes=_nodes(ticket),
        account=served.account if served else None,
        spans=_phases(ticket, seconds) + stalls,
        incidents=sorted(incidents, key=lambda incident: incident.at),
    )


def _without_quotes(failure: Failure) -> Failure:
    """When a node finds fault with a request, its message may quote the request."""
    safe = failure.status >= 500 or failure.status in _OUR_REFUSALS
    return replace(failure, message=failure.message[:MAX_MESSAGE_CHARS] if safe else "")


def _nodes(ticket: Ticket) -> list[str]:
    if ticket.served:
        account = ticket.served.account
        return [name for name in (account.prefill_node, account.decode_node) if name]
    if ticket.attempt:
        return [node.id for node in (ticket.attempt.prefill, ticket.attempt.decode) if node]
    return []


def _phases(ticket: Ticket, end: float) -> list[Span]:
    if not ticket.attempts:
        return [Span("queue", 0.0, end)]
    if ticket.served is None or ticket.last_token_at is None:
        # Only the account tells the node's queue, the prefill and the transfer apart.
        return [Span("queue", 0.0, ticket.waited), Span("prompt", ticket.waited, end)]
    seconds = ticket.served.account.seconds
    first = seconds.first_token
    queued = min(first, seconds.queue)
    computed = min(first, queued + seconds.prefill)
    spans = [
        Span("queue", 0.0, queued),
        Span("prefill", queued, computed),
        Span("transfer", computed, min(first, computed + seconds.transfer)),
        Span("decode", first, end),
    ]
    return [span for span in spans if span.end > span.start]


def _failovers(
    ticket: Ticket, starts: list[Start], end: float
) -> tuple[list[Span], list[Incident]]:
    """What a failover cost: the silence in the stream or, before any token, the whole attempt."""
    stalls, incidents = [], []
    for index, move in enumerate(ticket.moves[:MAX_MOVES], 1):
        if move.last_token_at is not None:
            since = at = move.last_token_at - ticket.arrived
            later = (s.at - ticket.arrived for s in starts if s.at > move.last_token_at)
            # A reader that lags takes two attempts' tokens at once, and so misses a start.
            until = next(later, end if ticket.last_token_at == move.last_token_at else at)
        else:
            since = move.waited
            if index < len(ticket.moves):
                until = at = ticket.moves[index].waited
            else:
                until = at = ticket.waited if ticket.attempts > index else end
        stalls.append(Span("stall", since, until))
        incidents.append(Incident("failover", at, move.node, move.cause))
    return stalls, incidents
