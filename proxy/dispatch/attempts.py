"""Attempts: sends a job to its nodes, passes its tokens on, and counts its load on those nodes."""

import logging

from msgspec.structs import replace

from protocol.errors import Failure
from protocol.jobs import Token
from protocol.wire import (
    Abort,
    Frame,
    FromPeer,
    FromRanges,
    FromStore,
    PromptRange,
    StorePrompt,
    Submit,
)
from proxy.dispatch.router import Router
from proxy.dispatch.tracked_job import Attempt, TrackedJob
from proxy.fleet.member import Member
from proxy.metrics import Metrics
from proxy.routing.route import Route
from proxy.settings import ProxySettings
from telemetry.tracing import Stage

logger = logging.getLogger(__name__)


class Attempts:
    """The attempts under way. `close` takes off a node all the load that `start` has put on it."""

    def __init__(self, settings: ProxySettings, router: Router, metrics: Metrics) -> None:
        self._transfer = settings.transfer
        self._router = router
        self._metrics = metrics
        self.by_job: dict[str, Attempt] = {}
        self.on_trial: dict[Member, Attempt] = {}
        """By node, the attempts of suspect jobs that have not yet shown themselves harmless."""

    def start(self, tracked: TrackedJob, route: Route, now: float) -> None:
        """Send what is left of a job on its route."""
        decode, prefill, demand = route.decode, route.prefill, route.demand
        to_compute = self._router.take(tracked, route, now)
        job = tracked.begin_attempt(decode, prefill, to_compute, now)
        stage = Stage("attempt", job.request_id, job.trace)
        prefill_id = prefill.id if prefill else None
        stage.note(number=tracked.log.attempts, decode_node=decode.id, prefill_node=prefill_id)
        if targets := self._router.targets:
            resumed = tracked.log.attempts > 1
            targets = replace(targets, waited=now - tracked.arrived, resumed=resumed)
        if stage.trace or targets:
            job = replace(job, trace=stage.trace or job.trace, targets=targets)
        arriving = demand.missing(decode)
        attempt = Attempt(
            tracked, job, decode, prefill, to_compute, arriving, demand.streams, stage
        )
        if route.ranges:
            attempt.range_tokens = {node: end - start for node, start, end in route.rows()}
        tracked.attempt = self.by_job[job.id] = attempt
        if tracked.log.suspect:
            self.on_trial[decode] = attempt
        self.add_load(attempt)
        self._metrics.routes[_kind(route)].inc()
        if prefill is None:
            decode.link.send(Submit(job))
        elif route.ranges:
            ranges = [PromptRange(node.id, node.info.url, end) for node, end in route.ranges]
            assert self._transfer != "store"
            decode.link.send(Submit(job, FromRanges(ranges, self._transfer)))
        elif self._transfer == "store":
            attempt.storing = True
            prefill.link.send(StorePrompt(job))
        else:
            peer = FromPeer(prefill.id, prefill.info.url, self._transfer, prefill.info.tiers)
            decode.link.send(Submit(job, peer))

    def add_load(self, attempt: Attempt) -> None:
        decode, choices = attempt.decode, len(attempt.job.choices)
        decode.capacity.add(attempt.job, choices)
        decode.add_load(streams=choices, arriving=attempt.arriving + decode.state_tokens)
        decode.forecast.add_streams(attempt.job.group or attempt.job.id, attempt.streams)
        decode.forecast.add_not_started(attempt.streams.count)
        for node, tokens in attempt.computing.items():
            node.add_load(queued=tokens)

    def remove_load(self, attempt: Attempt) -> None:
        decode, choices = attempt.decode, len(attempt.job.choices)
        self.prompt_done(attempt)
        decode.capacity.add(attempt.job, -choices)
        decode.add_load(streams=-choices)
        decode.forecast.add_streams(attempt.job.group or attempt.job.id, attempt.streams, -1)

    def receive(self, member: Member, frame: Frame, now: float) -> None:
        """Apply the progress that a node reports. What concerns a closed attempt is dropped."""
        for job, served in frame.served:
            if (attempt := self.by_job.get(job)) and attempt.decode is member:
                self.prompt_done(attempt)
                attempt.tracked.note_served(served)
        for job, counts in frame.drafts:
            if (attempt := self.by_job.get(job)) and attempt.decode is member:
                attempt.tracked.note_drafts(counts)
        if frame.tokens:
            self._deliver(member, frame.tokens, now)
        for job, stored in frame.stored:
            if (attempt := self.by_job.get(job)) and attempt.storing and attempt.prefill is member:
                self.after_store(attempt, stored)

    def after_store(self, attempt: Attempt, stored: FromStore | None, cause: str = "") -> None:
        """Give the job to its decode node, whether or not its KV has reached the shared tier."""
        attempt.storing = False
        self.leave_to_decode(attempt, 0 if stored else attempt.arriving)
        if stored is None:
            self._metrics.store_fallbacks.inc()
            message = f"KV was not stored ({cause}), so {attempt.decode.id} computes the prompt"
            logger.warning(message, extra={"request_id": attempt.job.request_id})
        attempt.decode.link.send(Submit(attempt.job, stored))

    def leave_to_decode(self, attempt: Attempt, tokens: int) -> None:
        """The prefill node's part is over, and the decode node has `tokens` left to compute."""
        before = attempt.computing
        attempt.prefill, attempt.range_tokens, attempt.queued = None, {}, tokens
        _move_tokens(before, attempt.computing)

    def go_on_without(self, attempt: Attempt, lost: Member) -> None:
        """The next node computes the tokens of `lost`, and of any nodes before it in a split."""
        before = attempt.computing
        nodes = list(before)
        later = {node: before[node] for node in nodes[nodes.index(lost) + 1 :]}
        heir = next(iter(later), attempt.decode)
        if heir is attempt.decode:
            self.leave_to_decode(attempt, attempt.arriving)
            return
        later[heir] += sum(before.values()) - sum(later.values())
        attempt.prefill, attempt.range_tokens = heir, later
        _move_tokens(before, later)

    def close(self, attempt: Attempt, *, abort: bool) -> None:
        if abort:
            attempt.submitted_to.link.send(Abort(attempt.job.id))
        self.drop_racer(attempt)
        self.remove_load(attempt)
        self._end_trial(attempt)
        del self.by_job[attempt.job.id]
        attempt.tracked.attempt = None
        attempt.stage.end(output_tokens=attempt.tokens)

    def drop_racer(self, attempt: Attempt) -> None:
        if racer := attempt.racer:
            attempt.racer = None
            racer.decode.link.send(Abort(racer.job.id))
            self.remove_load(racer)

    def finish_job(self, tracked: TrackedJob, now: float, *, abort: bool) -> None:
        """End a job whose choices have all finished. With `abort`, its node does not know yet."""
        if tracked.attempt:
            self._router.learn(tracked, tracked.attempt.decode)
            self.close(tracked.attempt, abort=abort)
        self._metrics.duration.observe(now - tracked.arrived)
        self.end_job(tracked, "ok")

    def end_job(self, tracked: TrackedJob, outcome: str, failure: Failure | None = None) -> None:
        """Every job ends here. The caller has taken it out of any queue."""
        if tracked.attempt:
            self.close(tracked.attempt, abort=True)
        tracked.ended, tracked.failure = True, failure
        self._metrics.requests[outcome].inc()
        if tracked.served:
            self._metrics.count_prompt(tracked.served)
        tracked.wake()

    def _deliver(self, member: Member, tokens: list[tuple[str, Token]], now: float) -> None:
        attempts, observe_gap = self.by_job, self._metrics.token_gap.observe
        taken = 0
        for job, token in tokens:
            attempt = attempts.get(job)
            if attempt is None or attempt.decode is not member:
                continue
            tracked = attempt.tracked
            if not tracked.take(token, now):
                continue
            taken += 1
            if not attempt.tokens:
                tracked.log.records[-1].first_token_at = now
            elif attempt.tokens == len(attempt.job.choices):
                # Each choice's first token comes from the prompt. Only a later one shows that the
                # job also decodes without harm.
                tracked.log.note_progress()
                self._end_trial(attempt)
            attempt.tokens += 1
            last, tracked.last_token_at = tracked.last_token_at, now
            if last is None:
                self._metrics.first_token.observe(now - tracked.arrived)
                if tracked.served:
                    tracked.served.account.seconds.first_token = now - tracked.arrived
            elif last != now:
                observe_gap(now - last)
            if not tracked.unfinished:
                self.finish_job(tracked, now, abort=False)
        self._metrics.output_tokens.inc(taken)

    def prompt_done(self, attempt: Attempt) -> None:
        if not attempt.arriving:
            return
        self.leave_to_decode(attempt, 0)
        attempt.decode.add_load(arriving=-attempt.arriving - attempt.decode.state_tokens)
        attempt.decode.forecast.add_not_started(-attempt.streams.count)
        attempt.arriving = 0

    def _end_trial(self, attempt: Attempt) -> None:
        if self.on_trial.get(attempt.decode) is attempt:
            del self.on_trial[attempt.decode]


def _move_tokens(before: dict[Member, int], after: dict[Member, int]) -> None:
    """Changes which nodes carry a prompt's tokens. A node that is left with none is idle."""
    for node, tokens in after.items():
        node.add_load(queued=tokens)
    for node, tokens in before.items():
        node.add_load(queued=-tokens)
        if not node.queued:
            node.forecast.clear_prompts()


def _kind(route: Route) -> str:
    return "split" if route.ranges else "disaggregated" if route.prefill else "colocated"
