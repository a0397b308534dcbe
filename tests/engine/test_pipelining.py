"""How the scheduler keeps a node's stages busy, on a clock that is worked out from step costs."""

from itertools import pairwise

import pytest

from protocol.jobs import Targets
from protocol.step_cost import StepCost
from tests.support.scheduling import Rig, answer

COST = StepCost(step=0.005, stream=0.0001, token=0.0002, pair=1e-7)
PROMPT = [at % 3 for at in range(1000)]


def rig_of(stages):
    return Rig(400, seqs=16, chunk=4096, length=2000, cost=lambda: COST, stages=stages)


def play(rig):
    """Each stage takes an equal share of a step's cost. Gives every step with its end."""
    stages = rig.scheduler.limits.stages
    free_at, ends = [0.0] * stages, {}
    while True:
        while step := rig.plan():
            rows = (COST.of_row(row.start, len(row.tokens)) for row in step.plan.rows)
            seconds, done = (COST.step + sum(rows)) / stages, rig.now
            for stage in range(stages):
                free_at[stage] = done = max(done, free_at[stage]) + seconds
            ends[step] = done
        if not rig.steps:
            return
        step, rig.now = rig.steps[0], ends[rig.steps[0]]
        rig.finish_step()
        yield step, rig.now


@pytest.mark.parametrize("targets", [None, Targets(2.0, 0.1)])
@pytest.mark.parametrize(("stages", "gain"), [(2, 1.5), (4, 2.5)])
def test_a_lone_prompt_that_fits_one_step_is_cut_so_that_it_fills_the_stages(stages, gain, targets):
    rig = rig_of(stages)
    request = rig.add(PROMPT, targets=targets)
    *_, (_, end) = play(rig)
    assert rig.output(request) == answer(PROMPT, 1)
    assert (COST.step + COST.of_row(0, len(PROMPT))) / end > gain


def test_a_short_prompt_is_not_cut():
    rig = rig_of(2)
    rig.add(PROMPT[:40])
    assert len(list(play(rig))) == 1


def test_streams_take_turns_so_that_every_stage_has_a_step():
    rig = rig_of(3)
    requests = [rig.add([first, 1, 2], 30) for first in range(9)]
    busy = [(len(step.requests), len(rig.steps)) for step, _ in play(rig)]
    assert set(busy[10:-10]) == {(3, 2)}
    assert all(rig.output(each) == answer(rig.prompts[each], 30) for each in requests)


def test_a_stream_keeps_its_gap_while_a_prompt_fills_the_other_steps():
    rig, targets = rig_of(2), Targets(2.0, 0.02)
    stream = rig.add([0, 1, 2], 60, targets=targets)
    times, prompt = [], None
    for step, end in play(rig):
        times += [end] * (stream in step.requests)
        prompt = prompt or rig.add(PROMPT, targets=targets)
        if not rig.output(prompt):
            prompt_seconds = end
    assert max(b - a for a, b in pairwise(times)) <= targets.gap
    assert prompt_seconds < times[-1] and prompt_seconds < COST.of_row(0, len(PROMPT))
