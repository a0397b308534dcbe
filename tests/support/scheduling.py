"""The real scheduler and managers over pretend memory, with sources that the test answers.

A slot's content is a hash of every token up to its own, so reading a wrong, stale or missing slot
is caught at the step that would have attended to it. Each block of a state holds its last token's.
"""

from array import array
from collections import deque
from itertools import accumulate, compress, count

from msgspec.structs import replace

from engine.request import Request, State
from engine.scheduler import Limits, Scheduler
from engine.speculation.drafter import Draft, Drafter, Drafting, Verdict
from engine.speculation.speculator import Speculator
from kv_cache.layout import KVLayout, StateLayout, group_layers
from kv_cache.manager import CacheManager
from protocol.step_cost import StepCost

UNIT_COST = StepCost(step=1.0, stream=1.0, token=1.0)


def layout_of(windows=(None,), block_size=4, kv_heads=2, width=8, state_blocks=0):
    groups = group_layers(list(windows))
    layout = KVLayout(
        block_size=block_size,
        kv_heads=kv_heads,
        planes=2,
        width=width,
        groups=groups,
        config="config",
        weights="weights",
    )
    if not state_blocks:
        return layout
    return replace(layout, state=StateLayout(state_blocks, layout.unit_bytes))


def contents(tokens):
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=0))[1:]


def next_token(tokens):
    return contents(tokens)[-1] % 3


def answer(prompt, length, stop_token=None):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
        if tokens[-1] == stop_token:
            break
    return tokens[len(prompt) :]


class Guesser(Drafter):
    """It knows the answer, and gets wrong each position for which `errs` says so."""

    name = "guesser"

    def __init__(self, errs=lambda position: False, chance=0.95):
        self._errs, self._chance = errs, chance

    def propose(self, tokens, most, least_chance):
        right = enumerate(answer(tokens, most), len(tokens))
        guesses = [(token + self._errs(position)) % 3 for position, token in right]
        return Draft(guesses, [self._chance ** (1 + depth) for depth in range(most)])


class Rig:
    def __init__(
        self,
        blocks=64,
        windows=(None,),
        seqs=8,
        chunk=16,
        sources=(),
        block_size=4,
        length=200,
        cost=lambda: UNIT_COST,
        state_blocks=0,
        drafter=None,
        homes=1,
        stages=1,
    ):
        self.layout = layout_of(windows, block_size, state_blocks=state_blocks)
        self.size = block_size
        self.cache = CacheManager(self.layout, blocks, length, homes=homes)
        self.preempted = []
        self.now, self.drafter, self.verdicts = 0.0, drafter, []
        self.scheduler = Scheduler(
            self.cache,
            Limits(seqs, chunk, stages=stages),
            self,
            cost,
            preempted=self.preempted.append,
            storing=lambda: bool(self.being_stored),
            speculator=drafter and Speculator(self.cache, cost, chunk),
        )
        self.stores_are_slow, self.being_stored = False, []
        self.sources = list(sources)
        self.memory = {}
        self.look_ups, self.loads, self.stored, self.steps = [], [], [], deque()
        self.computed_tokens = 0
        self.prompts, self.lengths = {}, {}
        self._ids = count()
        self.runs_ahead, self.stop_token = False, None
        self.samples, self.rows_ahead, self.wasted_rows = [], 0, 0

    # The scheduler's `Sources`.

    def order(self, request):
        return list(self.sources)

    def look_up(self, load):
        self.look_ups.append(load)

    def start(self, load):
        self.loads.append(load)

    def cancel(self, load):
        (self.loads if load in self.loads else self.look_ups).remove(load)

    def store(self, request, refs):
        wanted = contents(request.sequence.tokens)
        for ref in refs:
            assert ref.tokens == self.size
            for slot in range(self.size):
                assert self.memory[ref.block, slot] == self._content(ref, slot, wanted)
        self.stored += refs
        if self.stores_are_slow:
            self.cache.pool.hold(blocks := [ref.block for ref in refs])
            self.being_stored += blocks

    # What a test does.

    def request(self, prompt, length=1, **how):
        request = Request(
            f"r{next(self._ids)}", self.cache.open(list(prompt), None), arrived=self.now, **how
        )
        self.prompts[request], self.lengths[request] = list(prompt), length
        request.ahead_until = (len(prompt) + length) * self.runs_ahead
        if self.drafter:
            lengths = range(len(prompt) + 1, len(prompt) + length - 1)
            request.drafting = Drafting(request.sequence, [self.drafter], lengths)
        return request

    def add(self, prompt, length=1, choices=1, **how):
        leader = self.request(prompt, length, **how)
        leader.group = leader.group or leader.id
        others = range(choices - 1)
        leader.followers = [self.request(prompt, length, group=leader.group) for _ in others]
        leader.shared = len(prompt) - 1
        self.scheduler.add(leader)
        return leader

    def output(self, request):
        return request.sequence.tokens[len(self.prompts[request]) :]

    def promise(self, load, tokens=None):
        self.look_ups.remove(load)
        self.scheduler.promised(load, load.end if tokens is None else tokens)

    def deliver(self, load, blocks=None):
        """The first `blocks` arrive whole. The rest are overwritten with rubbish."""
        self.loads.remove(load)
        load.verified = len(load.refs) if blocks is None else blocks
        wanted = contents(load.request.sequence.tokens[: load.end])
        for index, ref in enumerate(load.refs):
            for slot in range(self.size):
                good = index < load.verified and slot < ref.tokens
                value = self._content(ref, slot, wanted) if good else "rubbish"
                self.memory[ref.block, slot] = value
        return self.scheduler.loaded(load)

    def finish_stores(self):
        self.cache.pool.release(self.being_stored)
        self.being_stored = []

    def plan(self):
        asks = self.drafter or self.scheduler.limits.stages > 1
        if asks and self.steps and not self.scheduler.can_plan_ahead:
            return None
        if step := self.scheduler.plan(self.now):
            self.steps.append(step)
        return step

    def finish_step(self):
        step = self.steps.popleft()
        sources = {source for source, _ in step.plan.copies}
        for source, copy in step.plan.copies:
            assert copy not in sources and (copy - source) % self.cache.pool.homes == 0
            for slot in range(self.size):
                self.memory[copy, slot] = self.memory.get((source, slot))
        previous, self.samples, verdicts = self.samples, [], {}
        rows = zip(step.requests, step.plan.rows, step.sampled, strict=True)
        for index, (request, row, sampled) in enumerate(rows):
            fed = [previous[-1 - token] if token < 0 else token for token in row.tokens]
            tokens = request.sequence.tokens[: row.start] + fed
            known = right = len(tokens) - row.drafts
            if request.state is not State.ENDED:
                assert tokens[:known] == request.sequence.tokens[:known]
            assert len(tokens) <= len(self.prompts[request]) + self.lengths[request] - sampled
            self.rows_ahead += fed != row.tokens
            self.wasted_rows += fed != row.tokens and fed == [self.stop_token]
            self._compute(tokens, row)
            if row.drafts:
                while tokens[right:][:1] == [next_token(tokens[:right])] != [self.stop_token]:
                    right += 1
                verdicts[index] = Verdict(row.drafts, tokens[known:right])
            self.samples += [next_token(tokens[:right])] * sampled
        self.verdicts += verdicts.values()
        self.scheduler.step_ended(step, verdicts)
        for request, token in zip(compress(step.requests, step.sampled), self.samples, strict=True):
            if request.state is not State.ENDED:
                self.scheduler.append(request, token)
                if len(self.output(request)) == self.lengths[request] or token == self.stop_token:
                    self.scheduler.end(request)

    def step(self):
        step = self.plan()
        while self.steps:
            self.finish_step()
        return step

    def run(self):
        for _ in range(10_000):
            if not self.step():
                return
        raise AssertionError("the scheduler goes round in circles")

    def _content(self, ref, slot, wanted):
        start = ref.depth * self.size
        if ref.group in self.cache.states.groups:
            return ref.group, wanted[start : start + self.size][-1]
        return ref.group, wanted[start + slot]

    def _compute(self, tokens, row):
        end = row.start + len(row.tokens)
        assert len(tokens) == end
        wanted, homes = contents(tokens), self.cache.pool.homes
        self.computed_tokens += len(row.tokens)
        for group, block in zip(self.cache.states.groups, array("i", row.state), strict=True):
            for slot in range(self.size):
                assert not row.start or self.memory[block, slot] == (group, wanted[row.start - 1])
                self.memory[block, slot] = (group, wanted[-1])
        for index, (group, raw) in enumerate(zip(self.layout.groups, row.tables, strict=True)):
            table = array("i", raw)
            first = max(0, row.start - group.window + 1) if group.window else 0
            for position in range(first, end):
                place = (table[position // self.size], position % self.size)
                assert place[0] >= 0 and (place[0] - table[first // self.size]) % homes == 0
                if position >= row.start:
                    self.memory[place] = (index, wanted[position])
                assert self.memory[place] == (index, wanted[position])
