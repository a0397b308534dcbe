"""Steps under latency targets. A step costs 1 s, and each token in it 1 s more."""

from itertools import compress, count, pairwise
from types import SimpleNamespace

import pytest

from engine.range_claim import RangeClaim, RangeLeft, claim_of
from engine.watchdog import Watchdog
from protocol.jobs import Precedence, Targets
from protocol.step_cost import StepCost
from tests.support.scheduling import UNIT_COST, Rig

GAP = 14.1
"""Steps are planned at just over 9 s, so they hold 8 tokens, and at most 7 streams."""


class PacedRig(Rig):
    def __init__(self, cost=UNIT_COST, **how):
        super().__init__(blocks=4000, seqs=64, chunk=512, length=3000, cost=lambda: cost, **how)
        self.cost, self.times, self.firsts = cost, {}, count(3)

    def ask(self, tokens, length=1, ttft=100, choices=1, gap=GAP, **targets):
        prompt = [next(self.firsts)] * tokens
        return self.add(prompt, length, choices, targets=Targets(ttft, gap, **targets))

    def step(self):
        """Returns each request's tokens in the step."""
        if not (step := super().step()):
            return {}
        rows = dict(zip(step.requests, step.plan.rows, strict=True))
        self.now += self.cost.step
        self.now += sum(self.cost.of_row(row.start, len(row.tokens)) for row in rows.values())
        for request in compress(step.requests, step.sampled):
            self.times.setdefault(request, []).append(self.now)
        return {request: len(row.tokens) for request, row in rows.items()}

    def gaps(self, request):
        return [after - before for before, after in pairwise(self.times[request])]

    def on_time(self, request):
        return self.times[request][0] <= request.deadline


def test_prompts_fill_the_step_to_the_tightest_gap_target_only_while_its_stream_runs():
    rig = PacedRig()
    tight, loose = rig.ask(2, length=2), rig.ask(2, length=3, gap=20)
    rig.step()
    long = rig.ask(300, ttft=1000)
    assert [rig.step() for _ in range(3)] == [
        {tight: 1, loose: 1, long: 6},
        {loose: 1, long: 10},
        {long: 249},  # a quarter of its first-token target
    ]


@pytest.mark.parametrize(("quiet", "tokens"), [(0, 9), (1000, 49)])
def test_a_late_prompt_gets_short_steps_only_while_others_keep_coming(quiet, tokens):
    rig = PacedRig()
    rig.ask(5, ttft=200)
    rig.run()
    rig.now += quiet
    late = rig.ask(500, ttft=200)
    assert rig.step() == {late: tokens}


def test_tokens_that_hid_behind_the_weights_do_not_overfill_a_step():
    rig = PacedRig(StepCost(step=1, stream=0.001, token=0.001, quickest=0.1))
    rig.ask(2, length=5)
    rig.step()
    long = rig.ask(1000, ttft=1000)
    assert 80 < rig.step()[long] <= 91


def test_rows_get_shorter_as_their_context_gets_longer():
    rig = PacedRig(StepCost(step=1, stream=0.1, token=0.1, pair=0.001))
    stream = rig.ask(2, length=500)
    rig.step()
    long = rig.ask(1000, ttft=10_000)
    sizes = [rig.step()[long] for _ in range(50)]
    assert sizes[0] > 4 * sizes[-1]
    assert all(8 < gap <= 9.1 for gap in rig.gaps(stream))


def test_the_earliest_deadline_goes_first_whatever_its_length():
    rig = PacedRig()
    short, long = rig.ask(30, ttft=200), rig.ask(60, ttft=100)
    rig.run()
    assert rig.times[long] < rig.times[short] and rig.on_time(long) and rig.on_time(short)


def test_one_long_prompt_gives_way_so_that_several_short_ones_are_on_time():
    rig = PacedRig()
    long, *short = rig.ask(70), *(rig.ask(20) for _ in range(3))
    rig.run()
    assert all(map(rig.on_time, short)) and not rig.on_time(long)


def test_a_step_ends_in_time_for_a_first_token_that_is_due():
    rig = PacedRig()
    due, other = rig.ask(5, ttft=400, waited=390), rig.ask(200, ttft=400)
    rig.run()
    assert rig.on_time(due) and rig.on_time(other)


@pytest.mark.parametrize(("left", "tokens"), [(200, 49), (20, 8), (-1, 249)])
def test_steps_shorten_as_an_answer_falls_due_whose_kv_is_on_its_way(left, tokens):
    rig = PacedRig(sources=["peer"])
    rig.ask(40, ttft=1000, waited=1000 - left)
    rig.sources = []
    long = rig.ask(500, ttft=1000)
    assert rig.step() == {long: tokens}


@pytest.mark.parametrize("how", [{"waited": 990, "choices": 2}, {"waited": 5000, "resumed": True}])
def test_steps_are_short_for_several_choices_and_for_a_stream_that_fails_over_too(how):
    rig = PacedRig(sources=["peer"])
    rig.ask(40, ttft=1000, **how)
    rig.sources = []
    long = rig.ask(500, ttft=1000)
    assert rig.step() == {long: 8}


@pytest.mark.parametrize("waited", [985, 995])
def test_a_first_token_does_not_wait_for_a_long_step_beside_it(waited):
    rig = PacedRig()
    handed_off, long = rig.ask(1, ttft=1000, waited=waited), rig.ask(500, ttft=1000)
    rig.run()
    assert rig.on_time(handed_off) and rig.on_time(long)


@pytest.mark.parametrize(("gap", "kept"), [(10, 20), (1000, 100)])
def test_a_peer_must_leave_two_gaps_of_the_target_but_at_most_a_tenth(gap, kept):
    request = PacedRig().ask(40, ttft=1000, gap=gap, waited=5)
    assert request.targets_for_peer(now=2) == Targets(1000, gap, 5 + 2 + kept)
    request.export = True  # as in the middle of a split, whose nodes all compute at once
    assert request.targets_for_peer(now=2) == Targets(1000, gap, 5 + 2)


@pytest.mark.parametrize(("ttft", "share"), [(100, 0.1), (900, 0)], ids=["overdue", "only late"])
def test_an_overdue_prompt_gets_a_tenth_of_a_node_that_is_never_short_of_others(ttft, share):
    rig = PacedRig()
    rig.ask(2000, ttft=900, waited=1000)  # is late and older, but not overdue
    late, tokens = rig.ask(2000, ttft=ttft, waited=1000), [0, 0]
    for _ in range(100):
        while len(rig.scheduler.active) < 5:
            rig.ask(20)
        for request, count_ in rig.step().items():
            tokens[request is late] += count_
    assert tokens[True] / sum(tokens) == pytest.approx(share, abs=0.02)


def test_a_stream_starts_only_once_every_gap_can_be_kept():
    rig = PacedRig()
    requests = [rig.ask(2, length=20, ttft=1000) for _ in range(20)]
    rig.run()
    assert max(gap for request in requests for gap in rig.gaps(request)) <= 9
    assert sum(rig.times[request][0] < rig.times[requests[0]][-1] for request in requests) == 7


def test_a_request_that_is_on_time_starts_before_those_that_have_missed():
    rig = PacedRig()
    rig.ask(2, length=12)
    for _ in range(6):
        rig.ask(2, length=100)
    for _ in range(8):
        rig.step()
    late, fresh = rig.ask(2, length=50, waited=200), rig.ask(2, length=50)
    rig.run()
    assert rig.on_time(fresh) and rig.times[late][0] > rig.times[fresh][0] + 100


def test_a_stream_that_finds_no_room_starts_after_five_first_token_targets():
    rig = PacedRig()
    *_, eighth = (rig.ask(2, length=200) for _ in range(8))
    rig.run()
    assert 500 <= rig.times[eighth][0] <= 520


def test_a_resumed_stream_goes_first_and_is_not_held_back():
    rig = PacedRig()
    for _ in range(7):
        rig.ask(2, length=200)
    while len(rig.times) < 7:
        rig.step()
    rig.ask(50, ttft=10_000)
    resumed = rig.ask(3, length=5, waited=10_000, resumed=True)
    assert all(resumed in rig.step() for _ in range(7))


def test_prompts_wait_while_a_moved_stream_catches_up():
    rig = PacedRig()
    moved = rig.ask(2, length=20, resumed=True, catch_up=4)
    rig.step()
    prompt = rig.ask(100, ttft=1000)
    assert [list(rig.step()) for _ in range(4)] == [[moved]] * 3 + [[moved, prompt]]


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("choices", [12, 17, 40])
def test_many_choices_of_one_request_cost_another_neither_target(choices, runs_ahead):
    rig = PacedRig()
    rig.runs_ahead = runs_ahead
    rig.ask(3, length=30, choices=choices, gap=30)
    rig.step(), rig.step()
    other = rig.ask(20, length=10, gap=30)
    rig.run()
    assert rig.on_time(other) and max(rig.gaps(other)) <= 18
    assert sorted(map(len, rig.times.values())) == [10] + [30] * choices


def test_an_answer_of_one_token_needs_no_room_for_a_stream():
    rig = PacedRig()
    for _ in range(7):
        rig.ask(2, length=200)
    while len(rig.times) < 7:
        rig.step()
    scored = rig.ask(3)
    scored.one_token = True
    for _ in range(4):
        rig.step()
    assert rig.on_time(scored)


def test_a_late_answer_begins_on_a_node_that_is_full_of_exports():
    rig = PacedRig()
    late = [rig.ask(20, waited=1000) for _ in range(2)]
    for _ in range(60):
        while sum(each.export for each in rig.scheduler.active) < 3:
            rig.add([next(rig.firsts)] * 20, export=True, targets=Targets(100, GAP))
        rig.step()
    assert all(request in rig.times for request in late)


def test_a_gap_target_that_no_step_can_meet_costs_no_throughput():
    rig = PacedRig(StepCost(step=20, stream=1, token=1))
    requests = [rig.ask(2, length=10, ttft=1000) for _ in range(40)]
    rig.step()
    assert len(rig.step()) == len(requests)


def test_a_step_leaves_the_share_that_is_reserved():
    rig = PacedRig()
    rig.ask(2, length=5)
    rig.step()
    rig.ask(100, ttft=1000)
    rows = rig.scheduler.plan(rig.now, RangeClaim(is_ready=True)).plan.rows
    assert rig.scheduler.spare_seconds(rows) == pytest.approx(1, abs=0.1)


def test_a_late_prompt_leaves_all_but_its_tenth_to_a_split_prompt():
    rig = PacedRig()
    rig.ask(1000, ttft=400, waited=400)
    rows = rig.scheduler.plan(rig.now, RangeClaim(is_ready=True)).plan.rows
    assert rig.scheduler.spare_seconds(rows) == pytest.approx(91)


@pytest.mark.parametrize("is_ready", [False, True])
@pytest.mark.parametrize(
    ("seconds", "prompt", "runs"),
    [
        pytest.param(200, {"ttft": 400}, False, id="due later"),
        pytest.param(200, {"ttft": 400, "waited": 400}, True, id="late and due earlier"),
        pytest.param(0, {"ttft": 400}, True, id="the range is empty"),
        pytest.param(200, {"ttft": 200}, True, id="due earlier"),
        pytest.param(200, {"ttft": 400, "resumed": True}, True, id="after a failover"),
        pytest.param(301, {"ttft": 400}, True, id="the split is late"),
    ],
)
def test_a_split_that_is_on_time_goes_before_the_prompts_that_are_due_later(
    seconds, prompt, runs, is_ready
):
    rig = PacedRig()
    rig.ask(20, **prompt)
    claim = claim_of([RangeLeft(rig.now + 300, seconds, is_ready)], rig.now)
    assert bool(rig.scheduler.plan(rig.now, claim)) == runs


@pytest.mark.parametrize(("resumed", "is_stalled"), [(False, False), (True, True)])
def test_a_prompt_that_waits_for_a_split_is_no_stall(resumed, is_stalled):
    rig = PacedRig(sources=["peer"])
    rig.ask(300)
    rig.sources = []
    rig.ask(20, resumed=resumed)
    watchdog = Watchdog(rig.scheduler, 5, SimpleNamespace(holds_blocks=True, oldest_step=None))
    watchdog.tick(6, leases=0)
    assert bool(watchdog.trouble) == is_stalled


def test_a_favoured_prompt_does_not_wait_for_a_split():
    rig = PacedRig()
    rig.add([5] * 20, targets=Targets(400, GAP), precedence=Precedence(favoured=True))
    assert rig.scheduler.plan(rig.now, claim_of([RangeLeft(rig.now + 300, 200, True)], rig.now))


def test_the_backlog_counts_what_is_left_of_the_step_in_flight():
    rig = PacedRig()
    prompt = rig.ask(90)
    rig.plan()
    assert prompt.planned == 24
    assert rig.scheduler.backlog([prompt], rig.now) == (12 + 66, 0)
