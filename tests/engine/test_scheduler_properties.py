"""Arrivals, aborts, preemptions, evictions and failed loads, in any order that a seed picks."""

import random
from array import array
from collections import Counter

import pytest

from engine.request import State
from kv_cache import states
from kv_cache.manager import blocks_to_serve
from protocol.jobs import Precedence, Targets
from protocol.step_cost import StepCost
from tests.support.scheduling import Guesser, Rig, answer, layout_of

LENGTH = 60
TARGETS = [None, None, Targets(30, 5), Targets(30, 9, waited=40), Targets(9, 5, resumed=True)]
PRECEDENCES = [*[Precedence()] * 4, Precedence(priority=-1), Precedence("light", favoured=True)]
CHEAP_ROWS = StepCost(step=2.0, stream=0.1, token=0.1)
SHAPES = [(None,), (7,), (1,), (None, 6, 6), (None, None, 9, 5, 5)]


class World:
    def __init__(self, seed, runs_ahead=False, recurrent=False, drafts=False, homes=1, stages=1):
        self.random = pick = random.Random(seed)
        windows, size, chunk = pick.choice(SHAPES), pick.choice([1, 4, 8]), pick.choice([1, 5, 32])
        state = pick.choice([1, 3, 10]) if recurrent else 0
        least = blocks_to_serve(layout_of(windows, size, state_blocks=state), LENGTH, chunk)
        blocks = int(least * pick.choice([1, 1.2, 2, 4]))
        sources = ["host", "peer"][: pick.randrange(3)]
        seqs = pick.choice([1, 3, 8])
        how = {"state_blocks": state, "homes": homes, "stages": stages}
        if drafts:
            how |= {"drafter": Guesser(lambda _: pick.random() < 0.15), "cost": lambda: CHEAP_ROWS}
        self.rig = Rig(blocks, windows, seqs, chunk, sources, size, LENGTH, **how)
        self.rig.stores_are_slow = recurrent and pick.random() < 0.5
        if runs_ahead:
            self.rig.runs_ahead, self.rig.stop_token = True, pick.choice([None, None, 2])
        self.stems = [[pick.randrange(3) for _ in range(LENGTH)] for _ in range(2)]
        self.aborted = set()
        self.seen = Counter()

    @property
    def live(self):
        return [request for request in self.rig.prompts if request.state is not State.ENDED]

    def arrive(self):
        pick = self.random
        if len(self.live) > 10:
            return
        prompt = [*pick.choice(self.stems)[: pick.randrange(45)], pick.randrange(3)]
        length = pick.randint(1, LENGTH - len(prompt))
        kind = pick.choice([{}, {}, {}, {"choices": 3}, {"export": True}, {"scores_prompt": True}])
        group = pick.choice([None, None, "batch"])
        targets, precedence = pick.choice(TARGETS), pick.choice(PRECEDENCES)
        self.rig.add(prompt, length, targets=targets, precedence=precedence, group=group, **kind)

    def abort(self):
        if self.live:
            request = self.random.choice(self.live)
            self.aborted.add(request)
            self.rig.scheduler.end(request)

    def answer_look_up(self):
        if self.rig.look_ups:
            load = self.random.choice(self.rig.look_ups)
            part = self.random.randint(load.start, load.end)
            whole_blocks = max(load.start, part - part % self.rig.size)
            self.rig.promise(load, self.random.choice([load.start, whole_blocks, load.end]))

    def answer_load(self):
        if self.rig.loads:
            load = self.random.choice(self.rig.loads)
            blocks = self.random.choice([len(load.refs), self.random.randint(0, len(load.refs))])
            self.seen["short loads"] += blocks < len(load.refs)
            self.rig.deliver(load, blocks)

    def plan(self):
        if len(self.rig.steps) <= self.rig.scheduler.limits.stages:
            self.rig.now += 1
            self.rig.plan()

    def finish_step(self):
        if self.rig.steps:
            self.rig.finish_step()

    def release_export(self):
        for request in self.live:
            if request.state is State.HELD:
                assert request.sequence.computed_tokens == len(request.sequence.tokens)
                self.rig.scheduler.end(request)
                return

    def check(self):
        rig = self.rig
        assert len(rig.scheduler.active) <= rig.scheduler.limits.max_num_seqs
        holders = Counter(rig.being_stored)
        for sequence in (request.sequence for request in self.live):
            holders.update({*rig.cache.held(sequence)})
            holders.update(ref.block for ref in sequence.awaiting_state)
            self.seen["awaited states"] += bool(sequence.awaiting_state)
        loading = [ref.block for load in rig.loads for ref in load.refs]
        holders.update(loading)
        assert all(holders[block] == 1 for block in loading), "a load writes in a shared block"
        for step in rig.steps:
            for row in step.plan.rows:
                depths = range(row.start // rig.size, -(-(row.start + len(row.tokens)) // rig.size))
                written = {array("i", table)[depth] for table in row.tables for depth in depths}
                written.update(array("i", row.state))
                assert not written & set(loading), "a step and a load write in one block"
                assert all(holders[block] <= 1 for block in written), "a step writes a shared block"
        pinned = {block for step in (*rig.steps, rig.scheduler._next) for block in step.pins}
        assert rig.cache.pool.in_use == len(holders.keys() | pinned), "a block is lost"

    def live_out(self):
        moves = [self.answer_look_up, self.answer_load, self.plan, self.finish_step]
        moves.append(self.release_export)
        if self.rig.stores_are_slow:
            moves.append(self.rig.finish_stores)
        for _ in range(250):
            weights = [3, 3, 8, 8, 1, *[3] * self.rig.stores_are_slow, 2, 0.4]
            self.random.choices([*moves, self.arrive, self.abort], weights)[0]()
            self.check()
        for _ in range(5000):
            if not self.live:
                break
            for move in moves:
                move()
        self.rig.run()
        self.rig.finish_stores()
        assert not self.live, "a request never ends"
        assert self.rig.cache.pool.in_use == 0
        for request, prompt in self.rig.prompts.items():
            if request not in self.aborted and not request.export:
                wanted = answer(prompt, self.rig.lengths[request], self.rig.stop_token)
                assert self.rig.output(request) == wanted
        self.seen.update(
            preemptions=len(self.rig.preempted),
            evictions=self.rig.cache.pool.evictions,
            aborts=len(self.aborted),
            hits=sum(each[0] == "local" for request in self.rig.prompts for each in request.reused),
            ahead=self.rig.rows_ahead,
            past_a_stop=self.rig.wasted_rows,
            accepted=sum(len(each.accepted) for each in self.rig.verdicts),
            rejected=sum(len(each.accepted) < each.drafted for each in self.rig.verdicts),
        )


@pytest.mark.parametrize(
    ("seeds", "runs_ahead", "recurrent"),
    [
        (range(100), False, False),
        (range(300, 400), False, False),
        (range(600, 700), True, False),
        (range(900, 920), False, True),
        (range(1200, 1250), True, True),
    ],
)
def test_no_block_is_lost_or_written_twice_and_every_request_ends(
    monkeypatch, seeds, runs_ahead, recurrent
):
    monkeypatch.setattr(states, "STRIDE_TOKENS", 8)
    monkeypatch.setattr(states, "REWRITTEN_TOKENS", 2)
    seen = Counter()
    for seed in seeds:
        world = World(seed, runs_ahead, recurrent)
        try:
            world.live_out()
        except Exception as error:
            error.add_note(f"World({seed}, {runs_ahead}, {recurrent}).live_out() replays it")
            raise
        seen += world.seen
    assert all(seen[kind] > 20 for kind in ("preemptions", "evictions", "aborts", "short loads"))
    assert all((seen[kind] > 20) == runs_ahead for kind in ("ahead", "past_a_stop"))
    assert seen["hits"] > 20 and (seen["awaited states"] > 20) == recurrent


@pytest.mark.parametrize("recurrent", [False, True])
def test_what_a_rejected_draft_wrote_is_never_read_cached_or_stored(monkeypatch, recurrent):
    monkeypatch.setattr(states, "STRIDE_TOKENS", 8)
    monkeypatch.setattr(states, "REWRITTEN_TOKENS", 2)
    seen = Counter()
    for seed in range(30):
        world = World(seed, seed % 2, recurrent, drafts=True)
        world.live_out()
        seen += world.seen
    assert all(seen[kind] > 10 for kind in ("accepted", "rejected", "preemptions", "hits"))


def test_with_several_homes_a_sequence_has_its_blocks_in_one_and_every_request_ends():
    seen = Counter()
    for seed in range(60):
        world = World(seed, seed % 2, drafts=seed % 3 == 0, homes=2 + seed // 40)
        world.live_out()
        seen += world.seen
    assert all(seen[kind] > 10 for kind in ("preemptions", "evictions", "short loads", "hits"))


def test_with_a_step_in_flight_for_each_stage_no_block_is_lost_and_every_request_ends(monkeypatch):
    monkeypatch.setattr(states, "STRIDE_TOKENS", 8)
    monkeypatch.setattr(states, "REWRITTEN_TOKENS", 2)
    seen = Counter()
    for seed in range(40):
        world = World(seed, True, seed % 4 == 0, drafts=seed % 3 == 0, stages=2 + seed // 20)
        world.live_out()
        seen += world.seen
    assert all(seen[kind] > 10 for kind in ("accepted", "rejected", "preemptions", "short loads"))
    assert not seen["ahead"]


@pytest.mark.parametrize("blocks", [64, 12])
def test_streams_that_run_ahead_keep_a_step_queued_and_give_way_to_older_ones(blocks):
    rig = Rig(blocks)
    rig.runs_ahead = True
    requests = [rig.add([first, 1, 2], 40) for first in range(3)]
    rig.plan()
    while rig.steps:
        rig.plan()
        rig.finish_step()
        if not rig.steps:
            rig.plan()
    for request in requests:
        assert rig.output(request) == answer(rig.prompts[request], 40)
    if blocks == 64:
        assert rig.rows_ahead == 3 * 39 and not rig.preempted
    else:
        assert rig.preempted and requests[0] not in rig.preempted
