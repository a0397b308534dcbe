"""How deep the real scheduler drafts, by acceptance, load and the gap target."""

from math import inf

import pytest
from msgspec.structs import replace

from engine.draft_planner import DraftPlanner
from engine.plan import Draw
from engine.schedule import schedule_of
from engine.speculation.drafter import Acceptance, Verdict
from engine.speculation.on_ranks import PRIOR, OnRanks
from engine.step_timer import StepTimer
from kv_cache import states
from kv_cache.shadows import ShadowLayout, Shadows
from protocol.jobs import Sampling, Targets
from protocol.step_cost import StepCost
from tests.support.scheduling import Guesser, Rig, answer, layout_of

COST = StepCost(step=10.0, stream=1.0, token=1.0)


def rig_of(drafter, blocks=999, **how):
    return Rig(blocks, seqs=64, chunk=256, cost=lambda: COST, drafter=drafter, **how)


def depth(chance, streams=1, **how):
    rig = rig_of(Guesser(chance=chance))
    for first in range(streams):
        rig.add([first, 1], 40, **how)
    rig.step()
    return sum(row.drafts for row in rig.step().plan.rows) / streams


def test_depth_falls_to_zero_with_acceptance_and_with_load():
    assert depth(0.95) > depth(0.7) > depth(0.3) > depth(0.1) == 0
    assert depth(0.7) > depth(0.7, streams=4) > depth(0.7, streams=32) == 0


@pytest.mark.parametrize("gap", [15, 20, 30])
def test_drafts_stay_within_the_gap_target(gap):
    drafts = depth(0.99, targets=Targets(1000, gap))
    assert drafts == int(COST.longest_beside_streams(gap) - COST.step - COST.stream) < depth(0.99)


def test_a_step_with_a_prompt_has_no_drafts():
    rig = rig_of(Guesser())
    rig.add([0, 1], 40)
    rig.step()
    rig.add([1] * 9, 40)
    assert [rig.step().has_drafts for _ in range(2)] == [False, True]


@pytest.mark.parametrize(("chance", "overlaps"), [(0.05, True), (0.9, False)])
def test_steps_overlap_unless_drafts_pay(chance, overlaps):
    rig = rig_of(Guesser(chance=chance))
    rig.runs_ahead = True
    request = rig.add([0, 1], 40)
    while rig.plan() or rig.steps:
        rig.plan()
        rig.finish_step()
    assert rig.output(request) == answer([0, 1], 40)
    assert (rig.rows_ahead == 39, not rig.verdicts) == (overlaps, overlaps)


def test_drafts_take_no_block_that_a_request_needs_and_give_back_what_was_rejected():
    rig = rig_of(Guesser(errs=lambda position: True), blocks=8)
    requests = [rig.add([first, 1], 14) for first in range(2)]
    while rig.step():
        assert rig.cache.pool.in_use == sum(-(-r.sequence.computed_tokens // 4) for r in requests)
    assert rig.verdicts and not rig.preempted


@pytest.mark.parametrize("errs", [lambda position: False, lambda position: position % 7 == 0])
def test_a_recurrent_answer_leaves_its_snapshots_among_drafts(monkeypatch, errs):
    monkeypatch.setattr(states, "STRIDE_TOKENS", 16)
    rig = rig_of(Guesser(errs), state_blocks=2)
    request = rig.add([0, 1], 70)
    rig.run()
    assert rig.output(request) == answer([0, 1], 70)
    assert sum(len(verdict.accepted) for verdict in rig.verdicts) > 30
    assert len(rig.cache.states.snapshots) == 4


def test_a_model_that_drafts_badly_is_rested_and_then_tried_again():
    overall = Acceptance(PRIOR, 64, 1024)
    drafter = OnRanks(Sampling(seed=7, max_tokens=9), 2, prompt_len=3, most=4, overall=overall)
    draw = drafter.propose([0] * 5, 8, 0.3).draw
    assert (draw.seed, draw.choice, draw.position) == (7, 2, 2)
    for _ in range(60):
        drafter.learn(Verdict(2, []))
    drafts = [drafter.propose([0] * 5, 8, 0.3) for _ in range(200)]
    assert not any(drafts[:20]) and drafts[-1]


def test_a_model_that_keeps_drafting_is_rated_by_its_drafts_alone():
    drafter = OnRanks(Sampling(seed=7, max_tokens=9), 0, 3, 4, Acceptance(PRIOR, 64, 1024))
    for step in range(1000):
        [chance] = drafter.propose([0] * 5, 1, 0.0).chances
        drafter.learn(Verdict(1, [1] * (step % 5 == 0)))
    assert chance == pytest.approx(0.2, abs=0.02)


def test_a_late_mask_is_no_wrong_guess():
    acceptance = Acceptance(0.9, 16, 48)
    acceptance.add_verdict(Verdict(3, [], is_open=True))
    assert acceptance.rate == 0.9


def test_a_stream_that_falls_back_makes_progress_and_is_no_prompt():
    rig, timer = rig_of(Guesser(errs=lambda position: True), state_blocks=2), StepTimer(COST)
    request, fell_back = rig.add([0, 1], 20), 0
    rig.step()
    while True:
        progress = rig.scheduler.progress
        report = schedule_of(rig.scheduler, timer, [request], 0.0)
        if not (step := rig.step()):
            break
        [row] = step.plan.rows
        timer.add([row], 12.0, {0: row.drafts})
        fell_back += row.fell_back
        assert rig.scheduler.progress > progress and report.on_time == report.late == 0
    assert fell_back > 5 and timer.spent_on_prompts == 0 < timer.spent_on_streams


@pytest.mark.parametrize(
    ("answer_len", "spare", "gained"), [(900, inf, 256), (900, 5.0, 50), (900, 0.0, 8), (5, inf, 0)]
)
def test_a_draft_model_catches_up_in_spare_time_and_only_if_that_pays(answer_len, spare, gained):
    rig, layout = rig_of(Guesser(), length=2000), layout_of()
    request = rig.add([1] * 500, answer_len)
    while not rig.output(request):
        rig.step()
    shadows = Shadows(ShadowLayout(layout, is_head=False), layout, rig.cache)
    planner = DraftPlanner(shadows, 64, lambda: COST, 0.1, lambda _: None, lambda *_: None)
    rig.plan()
    step = rig.steps[-1]
    step.plan.rows[0] = replace(step.plan.rows[0], draw=Draw(0, 0, 0, 0, 0, 1, 0))
    assert planner.plan(step, spare) == pytest.approx(0.1 * gained)
    assert not any(row.drafts for row in step.plan.drafter.model_rows)
