"""A scheduler's work, as its node reports it to the proxies."""

from collections import Counter
from collections.abc import Iterable

from engine.range_claim import NO_RANGES, RangeClaim
from engine.request import R, Request
from engine.scheduler import Scheduler
from engine.step_timer import StepTimer
from protocol.jobs import fair_share
from protocol.wire import Schedule


def queued_tokens(own: Iterable[Request]) -> int:
    """The tokens that are left to compute, of requests whose KV no other node is computing."""
    return sum(max(0, request.target - request.left_from) for request in own)


def schedule_of(
    scheduler: Scheduler[R],
    timer: StepTimer,
    own: list[R],
    now: float,
    ranges: RangeClaim = NO_RANGES,
) -> Schedule:
    """`own` are the requests whose KV no other node is computing."""
    prompts = [each for each in own if each.target - each.planned > 1 and not each.fell_back]
    on_time, late = scheduler.backlog(prompts, now)
    streams, context, stages = 0, 0, scheduler.limits.stages
    counts: Counter[str] = Counter()
    share = fair_share(scheduler.limits.max_num_seqs)
    for request in (*scheduler.active, *scheduler.waiting):
        if not (request.export or request.one_token):
            group = request.group or request.id
            counted = min(1 + len(request.followers), share - counts[group])
            counts[group] += counted
            streams += counted
            context += counted * len(request.sequence.tokens)
    return Schedule(
        cost=timer.cost.per_round(stages),
        streams=streams,
        context=context,
        on_time=on_time + ranges.on_time,
        late=late + ranges.late,
        spent_on_prompts=timer.spent_on_prompts / stages,
        spent_on_streams=timer.spent_on_streams / stages,
    )
