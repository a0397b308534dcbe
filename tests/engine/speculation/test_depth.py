"""How deep the real scheduler drafts, by acceptance, load and the gap target."""

import pytest

from engine.speculation.drafter import Acceptance, Verdict
from engine.speculation.on_ranks import PRIOR, OnRanks
from kv_cache import states
from protocol.jobs import Sampling, Targets
from protocol.step_cost import StepCost
from tests.support.scheduling import Guesser, Rig, answer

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
