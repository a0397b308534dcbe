"""Continuous batching: who gets blocks, where their KV comes from, and what each step computes.

A state machine over integers. It has no clock and does no I/O; results are passed in.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from math import ceil, inf
from typing import Generic, NamedTuple

from engine.fairness import Ranking, share_fairly
from engine.pacer import Pacer
from engine.pipelining import chunk_tokens, count_streams
from engine.plan import Row, StepPlan
from engine.range_claim import NO_RANGES, RangeClaim
from engine.request import LOCAL, Load, R, Request, Sources, State
from engine.speculation.drafter import Verdict
from engine.speculation.speculator import Room, Speculator
from engine.under_way import BlocksUnderWay, load_to_await
from kv_cache.keys import BlockRef
from kv_cache.manager import CacheManager
from protocol.jobs import fair_share
from protocol.step_cost import StepCost


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    replicated_heads: bool = False
    """Some ranks get their loaded blocks from other ranks, as part of a step."""
    stages: int = 1


@dataclass(eq=False)
class ScheduledStep(Generic[R]):
    plan: StepPlan
    requests: list[R] = field(default_factory=list)
    """The owner of each row."""
    sampled: list[bool] = field(default_factory=list)
    """For each row, whether its last logits yield a token."""
    pins: list[int] = field(default_factory=list)
    only_streams: bool = True
    """Only such a step takes drafts. In any other, prompts have a better use for the time."""
    has_drafts: bool = False
    chose_drafts: bool = False
    """It was planned with all earlier tokens known, so it has any drafts that pay."""
    holds_next: bool | None = None
    """Whether the next step waits for its tokens, in order to draft. None until that is asked."""


class _Refusal(NamedTuple):
    """The last request that did not fit. Looking up a long prompt again at every step is costly."""

    request: Request
    spare_blocks: list[int]
    """In each home."""
    active: int

    def still_applies(self, request: Request, spare_blocks: list[int], active: int) -> bool:
        same = request is self.request and active == self.active
        homes = zip(spare_blocks, self.spare_blocks, strict=True)
        return same and all(now <= then for now, then in homes)


class Scheduler(Generic[R]):
    """Three callbacks report events, and none of them may call the scheduler: `admitted` when a
    request has left the queue and awaits no other's load, `advanced` when an export has more KV,
    and `preempted` when a request loses its blocks because the cache is full.

    Two answer questions: `storing`, whether work that ends by itself holds blocks, and `cost`, what
    steps cost at present.
    """

    def __init__(
        self,
        cache: CacheManager,
        limits: Limits,
        sources: Sources[R],
        cost: Callable[[], StepCost],
        advanced: Callable[[R], None] = lambda request: None,
        preempted: Callable[[R], None] = lambda request: None,
        storing: Callable[[], bool] = lambda: False,
        admitted: Callable[[R], None] = lambda request: None,
        speculator: Speculator | None = None,
    ) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: deque[R] = deque()
        self.active: list[R] = []
        """Loading or running, oldest first."""
        self.progress = 0
        """Rises whenever a request gets further than it has ever been."""
        self._sources = sources
        self._advanced = advanced
        self._preempted = preempted
        self._storing = storing
        self._cost = cost
        self._pacer = Pacer[R](cost, limits.stages)
        self._admitted = admitted
        self._speculator = speculator
        self._next = ScheduledStep[R](StepPlan([]))
        self._in_flight: deque[ScheduledStep[R]] = deque()
        self._starved = False
        """A request lacks room, and the one that must give way is inside a step."""
        self._refusal: _Refusal | None = None

    def add(self, request: R) -> None:
        self.waiting.append(request)
        self._admit()

    def hold_cached(self, export: R) -> bool:
        """Complete an export from the paged cache alone, if it can, without a turn in the queue."""
        sequence = export.sequence
        sequence.home = self.cache.home_of_longest_hit(sequence, export.target)
        self.cache.take_hit(sequence, export.target)
        export.state, export.planned = State.HELD, export.sequence.computed_tokens
        return export.planned == export.target

    def end(self, request: R) -> None:
        """Finish or abort a request, in any state. Its followers go on without it."""
        if request.state is State.WAITING and request in self.waiting:
            self.waiting.remove(request)
        if refs := self.cache.left_to_store(request.sequence):
            self._sources.store(request, refs)
        self._release(request)
        request.state = State.ENDED
        self._requeue(request.followers)
        request.followers = []

    def append(self, request: R, token: int) -> None:
        request.sequence.tokens.append(token)
        request.awaits_token = request.planned == len(request.sequence.tokens)  # if it ran ahead

    # Steps.

    @property
    def oldest_step(self) -> ScheduledStep[R] | None:
        """The step in flight that has to end next."""
        return self._in_flight[0] if self._in_flight else None

    def plan(self, begins: float, ranges: RangeClaim = NO_RANGES) -> ScheduledStep[R] | None:
        """The next step, if there is work. It `begins` once the steps in flight let it.

        With targets, it leaves the `ranges` of split prompts what they claim.
        """
        self._starved = False
        self._admit(may_displace=True)
        self._keep_blocks_for_favoured()
        self._end_waits()
        ahead, surplus = self._able_to_run_ahead(), self._surplus(begins)
        budget = self.limits.max_num_batched_tokens - len(ahead.keys() - surplus)
        for request in list(self.active):
            if request.state is State.RUNNING and request.target - request.planned > 1:
                self._take_new_hit(request)
        others, turns = [], self._streams_in_a_step()
        for request in list(self.active):
            left = request.target - request.planned
            if request.state is not State.RUNNING or (left > 0 and request.awaits_token):
                continue
            # With targets, the pacer decides when an answer begins.
            is_sure = request not in surplus and (request.started or not request.targets)
            if (left == 1 or (left > 1 and request.fell_back)) and is_sure:
                if len(self._next.requests) < turns:
                    budget -= self._schedule(request, left)
            elif left > 0 or (request in ahead and not is_sure):
                others.append(request)
        under_way = BlocksUnderWay(self.cache.block_size, self.active if others else ())
        others = [request for request in others if not under_way.hold_up(request)]
        shares = self._share_out(others, surplus, budget, begins, ranges)
        for request, tokens in shares.items():
            is_due = request.state is State.RUNNING and request not in ahead
            if is_due and not under_way.hold_up(request):
                self._schedule(request, tokens)
                under_way.add(request)
        # A request cannot be preempted inside a step, so none runs ahead while another starves.
        for request, sample in (self._never_victims(ahead) if self._starved else ahead).items():
            has_turn = request in shares or request not in surplus
            if has_turn and self.cache.grow(request.sequence, request.planned + 1):
                self._add_row(request, [-1 - sample], sampled=True)

        step = self._next
        if not (step.plan.rows or step.plan.shares or step.plan.copies):
            return None
        step.only_streams &= not (ranges.reserve or self._starved)
        # Drafts follow known tokens, and with several stages no row runs ahead of its token.
        knows_tokens = self.limits.stages > 1 or not self._in_flight
        if self._speculator and step.only_streams and knows_tokens:
            self._add_drafts(self._speculator, step)
        self._next = ScheduledStep(StepPlan([]))
        self._in_flight.append(step)
        return step

    def step_ended(self, step: ScheduledStep[R], verdicts: Mapping[int, Verdict] = {}) -> None:
        """Steps end in order. Each row that was `sampled` now needs `append` or `end`.

        Each row with drafts needs a verdict, by its index. Its accepted drafts are appended here.
        """
        assert step is self._in_flight[0]
        self._in_flight.popleft()
        self.cache.pool.release(step.pins)  # first, since a fork may need them
        for index, (request, row) in enumerate(zip(step.requests, step.plan.rows, strict=True)):
            if request.state is State.RUNNING:
                end = row.start + len(row.tokens)
                if row.drafts:
                    assert self._speculator and request.drafting
                    request.planned = end = self._speculator.settle(
                        request.drafting, row, verdicts[index], lambda: self.spare_blocks
                    )
                request.fell_back = end == row.start
                self.progress += request.fell_back  # Its answer grew, though its state did not.
                self._gained(request, self.cache.computed(request.sequence, end))
                self._reach_target(request)

    @property
    def can_plan_ahead(self) -> bool:
        """Whether a step may be planned behind those in flight.

        With one stage, every stream of the last step must be able to run in the next one too.
        Otherwise the streams would split into two batches that take turns, each at half speed.
        """
        if (stages := self.limits.stages) > 1:
            # One more step keeps the first stage busy, but every stream would wait behind it.
            return len(self._in_flight) < stages + (not count_streams(self.active))
        last = self._in_flight[-1]
        streams = compress(last.requests, last.sampled)
        if last.has_drafts or not all(request.ahead_until for request in streams):
            return False
        if self._speculator and last.only_streams and last.holds_next is None:
            drafting = [request.drafting for request in last.requests]
            last.holds_next = self._speculator.wants_next_tokens(
                last.plan.rows, drafting, self._room(last), last.chose_drafts
            )
        return not last.holds_next

    def _streams_in_a_step(self) -> float:
        """Each step of a round takes an equal share of the streams."""
        stages = self.limits.stages
        return ceil(count_streams(self.active) / stages) if stages > 1 else inf

    def _add_drafts(self, speculator: Speculator, step: ScheduledStep[R]) -> None:
        drafting = [request.drafting for request in step.requests]
        step.chose_drafts = True
        if speculator.add_drafts(step.plan, drafting, self._room(step)):
            step.has_drafts = True
            for request, row in zip(step.requests, step.plan.rows, strict=True):
                request.planned = row.start + len(row.tokens)

    def _room(self, step: ScheduledStep[R]) -> Room:
        return Room(lambda: self.spare_seconds(step.plan.rows), lambda: self.spare_blocks)

    def _able_to_run_ahead(self) -> dict[R, int]:
        """Requests whose next token is being sampled now, each with that sample's index."""
        if not self._in_flight or self.limits.stages > 1:
            return {}
        last = self._in_flight[-1]
        return {
            request: sample
            for sample, request in enumerate(compress(last.requests, last.sampled))
            if request.state is State.RUNNING
            and not request.scores_prompt
            and request.planned == len(request.sequence.tokens) < request.ahead_until - 1
        }

    def _never_victims(self, ahead: dict[R, int]) -> dict[R, int]:
        """The favoured need not stand by while there are others that can give way."""
        ranks = self._ranking().ranks
        if all(rank < 0 or request.export for request, rank in ranks.items()):
            return {}
        return {request: sample for request, sample in ahead.items() if ranks.get(request) == -1}

    def _surplus(self, now: float) -> set[R]:
        """The sequences that get only what the others leave of a step."""
        surplus = self._past_fair_share()
        if any(request.precedence.favoured for request in self.active):
            order = self._ranking().in_order()
            running = [r for r in order if r.state is State.RUNNING and r not in surplus]
            surplus.update(self._pacer.to_pause(running, now))
        return surplus

    def _past_fair_share(self) -> set[R]:
        """The sequences past their request's fair share. They give way only to others' targets."""
        active = self.active
        groups = len({request.group for request in active})
        if groups + fair_share(self.limits.max_num_seqs) > len(active):
            return set()
        if not any(request.targets for request in active):
            return set()
        return {request for request, rank in self._ranking().ranks.items() if rank > 0}

    def _share_out(
        self, others: list[R], surplus: set[R], budget: int, now: float, ranges: RangeClaim
    ) -> dict[R, int]:
        """Share what the streams leave of the step."""
        if not others:
            return {}
        # However many streams there are, the others get at least a quarter of the token budget.
        budget = max(budget, -(-self.limits.max_num_batched_tokens // 4))
        if self.limits.stages > 1:
            budget = chunk_tokens(self._cost(), self.limits.stages, others, budget)
        streams = [each for each in self.active if each.awaits_token and each not in surplus]
        if surplus or any(request.targets for request in (*streams, *others)):
            loading = (each for each in self.active if each.state is State.LOADING)
            return self._pacer.share_out(streams, others, loading, surplus, budget, now, ranges)
        return share_fairly(others, budget)

    def spare_seconds(self, rows: list[Row]) -> float:
        """What the step that was just planned leaves of the time that it may take."""
        cost, streams = self._cost(), [each for each in self.active if each.awaits_token]
        planned = cost.step + sum(cost.of_row(row.start, len(row.tokens)) for row in rows)
        return max(0.0, self._pacer.longest_step(streams, self.active) - planned)

    def backlog(self, prompts: list[R], now: float) -> tuple[float, float]:
        """The seconds that are left of those that are on time, and of the late ones."""
        surplus = self._surplus(now)
        streams = [r for r in self.active if r.started and not r.export and r not in surplus]
        on_time, late = self._pacer.backlog(streams, prompts, surplus, now)
        # No new prompt can pass the steps in flight. The first is taken to be half done.
        cost = self._cost().per_round(self.limits.stages)
        for place, step in enumerate(self._in_flight):
            rows = (row for row in step.plan.rows if row.is_prompt)
            seconds = sum(cost.of_row(row.start, len(row.tokens)) for row in rows)
            on_time += seconds if place else seconds / 2
        return on_time, late

    def _schedule(self, request: R, tokens: int) -> int:
        """Add a row, preempting for its blocks if need be. Returns the tokens scheduled."""
        sequence, start, end = request.sequence, request.planned, request.planned + tokens
        while not self.cache.grow(sequence, end):
            # The end of its own step may free blocks that have left its window, so it waits.
            victim = None if request.is_in_a_step else self._victim(request)
            # A load's blocks may still be in use for a moment, which is worth waiting for.
            frees_later = victim is not None and victim.load is not None and self._storing()
            if victim is not None:
                self._preempt(victim)
            if victim is None or victim is request or frees_later:
                self._starved = True
                return 0
        sampled = request.samples and end == request.target
        self._add_row(request, sequence.tokens[start:end], sampled)
        return tokens

    def _add_row(self, request: R, tokens: list[int], sampled: bool) -> None:
        start, end = request.planned, request.planned + len(tokens)
        tables = [table.blocks.tobytes() for table in request.sequence.tables]
        logits = len(tokens) if request.scores_prompt else int(sampled)
        row = Row(tokens, start, tables, logits, fell_back=request.fell_back)
        if state := request.sequence.state:
            copies = self.cache.states.advance(state, start, end, lambda: self.spare_blocks)
            self._next.plan.copies += copies
            self._next.pins += [source for source, _ in copies]
            row.state = state.blocks.tobytes()
        self._next.plan.rows.append(row)
        self._next.requests.append(request)
        self._next.sampled.append(sampled)
        self._next.only_streams &= sampled and (len(tokens) == 1 or request.fell_back)
        request.planned, request.awaits_token = end, sampled
        request.started |= sampled
        if request.first_computed is None or start < request.first_computed:
            request.first_computed = start

    # Admission and preemption.

    @property
    def spare_blocks(self) -> int:
        """What every home can spare."""
        return min(map(self.spare_in, range(self.cache.pool.homes)))

    def spare_in(self, home: int) -> int:
        """Free blocks that no active request needs. It may be negative."""
        at_home = (request for request in self.active if request.sequence.home == home)
        return self.cache.pool.free_in(home) - sum(map(self._blocks_to_come, at_home))

    def _admit(self, may_displace: bool = False) -> None:
        while self.waiting:
            ranking = self._ranking()
            request = ranking.next_of(self.waiting)
            if request.awaits_token:
                return
            fits_batch = self._batch_has_room_for(request)
            if fits_batch and self._has_blocks_for(request):
                self.waiting.remove(request)
                self.active.append(request)
                if awaited := load_to_await(request, self.active, self.cache):
                    request.state, request.awaited = State.LOADING, awaited
                else:
                    self._ask_sources(request)
            elif not (may_displace and self._displace_for(request, ranking, fits_batch)):
                return

    def _ranking(self) -> Ranking[R]:
        return Ranking(self.active, self.limits.max_num_seqs)

    def _displace_for(self, request: R, ranking: Ranking[R], for_blocks: bool) -> bool:
        """Send a sequence of a higher rank back to the queue. Returns whether there was one."""
        rank = ranking.if_admitted(request)
        higher = [r for r in ranking.in_order() if ranking.ranks[r] > rank]
        return self._displace(higher, for_blocks)

    def _displace(self, requests: list[R], for_blocks: bool) -> bool:
        """Preempt the last that can give way, or see to it that one can after this step."""
        candidates = [request for request in requests if not request.export]
        if victim := _last_outside_a_step(candidates):
            self._preempt(victim, for_blocks)
        elif candidates:
            self._starved = True
        return victim is not None

    def _keep_blocks_for_favoured(self) -> None:
        """Preempt early. In a full cache, a stream would miss a step waiting for a victim."""
        for home in {each.sequence.home for each in self.active if each.precedence.favoured}:
            if self.spare_in(home) < 0:
                order = [r for r in self._ranking().in_order() if r.sequence.home == home]
                self._displace([r for r in order if not r.precedence.favoured], for_blocks=True)

    def _batch_has_room_for(self, request: R) -> bool:
        """Room is also kept for the choices that will fork from a prompt, up to a fair share."""
        most = self.limits.max_num_seqs
        share = fair_share(most)
        sequences = sum(min(share, 1 + len(each.followers)) for each in (*self.active, request))
        return sequences <= most

    def _has_blocks_for(self, request: R) -> bool:
        """Whether its KV fits into a home's spare blocks. If so, take its hit there."""
        sequence, pool = request.sequence, self.cache.pool
        spare = [self.spare_in(home) for home in range(pool.homes)]
        if self._refusal and self._refusal.still_applies(request, spare, len(self.active)):
            return False
        for home in self.cache.best_homes(sequence, request.reusable, spare):
            sequence.home, promised = home, pool.free_in(home) - spare[home]
            hit = self.cache.take_hit(sequence, request.reusable)
            if self._blocks_to_come(request) + promised <= pool.free_in(home):
                self._refusal, request.reused = None, []
                self._reused(request, LOCAL, 0, hit)
                return True
            self.cache.free(sequence)
        self._refusal = _Refusal(request, spare, len(self.active))
        return False

    def _blocks_to_come(self, request: R) -> int:
        """The blocks that it still needs for its tokens, and for the first block of its output."""
        tokens = len(request.sequence.tokens) + (0 if request.export else self.cache.block_size)
        chunk = self.limits.max_num_batched_tokens
        loading = len(request.load.refs) if request.load else 0
        return max(0, self.cache.blocks_to_come(request.sequence, tokens, chunk) - loading)

    def _victim(self, needy: R) -> R | None:
        """The youngest of the highest rank that can give way, or None if the needy one must wait.

        An export never gives way, because a peer may be reading its blocks. The needy request does
        not give way while stores hold blocks: they end by themselves, and recomputing would only
        start them again.
        """
        order = [r for r in self._ranking().in_order() if r.sequence.home == needy.sequence.home]
        behind = order if needy.export else order[order.index(needy) + 1 :]
        candidates = [request for request in behind if not request.export]
        if not (candidates or needy.export or self._storing()):
            candidates = [needy]
        return _last_outside_a_step(candidates)

    def _preempt(self, request: R, for_blocks: bool = True) -> None:
        if for_blocks:
            self._preempted(request)
        self._release(request)
        request.state = State.WAITING
        self.waiting.appendleft(request)

    def _requeue(self, requests: list[R]) -> None:
        self.waiting.extendleft(r for r in reversed(requests) if r.state is not State.ENDED)

    def _release(self, request: R) -> None:
        if request.state in (State.LOADING, State.RUNNING):
            self.active.remove(request)
        if load := request.load:
            request.load = None
            self._sources.cancel(load)
            self.cache.pool.release(ref.block for ref in load.refs)
        if request.is_in_a_step:  # That step is still writing in its blocks.
            self._pin(self._in_flight[-1], self.cache.held(request.sequence))
        self.cache.free(request.sequence)
        request.planned, request.fell_back, request.awaited = 0, False, None

    def _pin(self, step: ScheduledStep[R], blocks: list[int]) -> None:
        self.cache.pool.hold(blocks)
        step.pins += blocks

    # The load path.

    def promised(self, load: Load[R], tokens: int) -> None:
        """A look-up has ended: the source expects to supply KV up to `tokens`."""
        request = load.request
        assert not load.has_ended and tokens <= load.end
        refs = self.cache.begin_load(request.sequence, tokens) if tokens > load.start else None
        if refs is not None:
            load.end, load.refs = tokens, refs
            self._sources.start(load)
        elif tokens > load.start and not request.export:  # growing streams took its blocks
            request.load = None
            self._preempt(request)
        else:
            self._ask_next_source(request)

    def loaded(self, load: Load[R]) -> int:
        """A load has ended, whole or short. Returns the tokens that the request keeps of it."""
        request = load.request
        assert not load.has_ended
        full = self.cache.end_load(request.sequence, load.end, load.refs, load.verified)
        if self.limits.replicated_heads:
            self._next.plan.shares += [ref.block for ref in load.refs[: load.verified]]
        self._reused(request, load.source, load.start, full)
        self._ask_next_source(request)
        return request.sequence.computed_tokens - load.start

    def _end_waits(self) -> None:
        """Those whose awaited load has ended take what it has left in the cache, and go on."""
        for request in [r for r in self.active if r.awaited and r.awaited.load.has_ended]:
            request.awaited = None
            self._take_hit(request)
            self._ask_sources(request)

    def _ask_sources(self, request: R) -> None:
        request.sources = self._sources.order(request)
        self._admitted(request)
        self._ask_next_source(request)

    def _ask_next_source(self, request: R) -> None:
        ready = request.sequence.computed_tokens
        if request.sources and ready < request.reusable:
            request.state = State.LOADING
            request.load = Load(request, request.sources.pop(0), ready, request.reusable)
            self._sources.look_up(request.load)
        else:
            request.state, request.load = State.RUNNING, None
            self._reach_target(request)

    def _take_new_hit(self, request: R) -> None:
        """Skip what another request has computed or loaded since this one was admitted."""
        sequence = request.sequence
        if request.planned == sequence.computed_tokens and self.cache.next_block_is_cached(
            sequence, request.reusable
        ):
            self._take_hit(request)
            self._reach_target(request)

    def _take_hit(self, request: R) -> None:
        hit = self.cache.take_hit(request.sequence, request.reusable)
        self._reused(request, LOCAL, request.planned, hit)

    def _reused(self, request: R, source: str, start: int, refs: list[BlockRef]) -> None:
        request.planned = request.sequence.computed_tokens
        if request.planned > start:
            request.reused.append((source, start, request.planned))
        self._gained(request, refs)

    def _gained(self, request: R, refs: list[BlockRef]) -> None:
        if refs:
            self._sources.store(request, refs)
        if request.sequence.computed_tokens > request.furthest:
            request.furthest = request.sequence.computed_tokens
            self.progress += 1
        if request.export:
            self._advanced(request)

    def _reach_target(self, request: R) -> None:
        if request.samples or request.sequence.computed_tokens < request.target:
            return
        followers, request.followers = request.followers, []
        if request.export:
            self.active.remove(request)
            request.state = State.HELD
        self._requeue([f for f in followers if not self._fork(request, f)])

    def _fork(self, leader: R, follower: R) -> bool:
        if follower.state is State.ENDED or len(self.active) >= self.limits.max_num_seqs:
            return False
        copies = self.cache.fork(leader.sequence, follower.sequence)
        if copies is None:
            return False
        self._next.plan.copies += copies
        self._pin(self._next, [block for copy in copies for block in copy])
        follower.state, follower.planned = State.RUNNING, leader.planned
        follower.started = leader.started = True  # A request's choices begin together.
        follower.reused, follower.first_computed = list(leader.reused), leader.first_computed
        self.active.append(follower)
        return True


def _last_outside_a_step(requests: list[R]) -> R | None:
    return next((r for r in reversed(requests) if not r.is_in_a_step), None)
