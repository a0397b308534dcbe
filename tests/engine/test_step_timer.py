import random

import pytest
from msgspec.structs import replace

from engine.plan import Row
from engine.step_timer import StepTimer, first_guess
from protocol.step_cost import StepCost
from tests.support.scheduling import layout_of

TRUE = StepCost(step=0.03, stream=0.004, token=0.0025, context=3e-6, pair=1e-6)
GUESS = StepCost(step=0.02, stream=0.005, token=0.005, context=1e-6, pair=4e-6, jitter=0.001)
STREAMS = [(500, 1)] * 8


def rows(*shapes):
    return [Row([0] * tokens, start, [], 0) for start, tokens in shapes]


def seconds_of(step, cost=TRUE):
    return cost.step + sum(cost.of_row(row.start, len(row.tokens)) for row in step)


def trained(steps=300, noise=0.02):
    pick, timer = random.Random(0), StepTimer(GUESS)
    for _ in range(steps):
        streams = [(pick.randrange(3000), 1) for _ in range(pick.randrange(1, 12))]
        step = rows(*streams, *[(pick.randrange(3000), pick.randrange(2, 40))] * pick.randrange(2))
        timer.add(step, seconds_of(step) * pick.gauss(1, noise))
    return timer


def error(timer, step, cost=TRUE):
    return timer.expected_seconds(step) / seconds_of(step, cost) - 1


@pytest.mark.parametrize(
    "shapes", [[(10, 1)], [(4000, 1)] * 16, [(0, 128)], [(4000, 128)], [*STREAMS, (2000, 16)]]
)
def test_a_wrong_guess_is_corrected_also_for_steps_that_never_ran(shapes):
    assert abs(error(trained(), rows(*shapes))) < 0.1


@pytest.mark.parametrize("factor", [3, 1 / 3])
def test_a_change_of_speed_is_learned_in_a_few_steps_and_holds_for_other_steps(factor):
    timer, changed = trained(), TRUE.scaled(factor)
    for _ in range(5):
        timer.add(rows(*STREAMS), seconds_of(rows(*STREAMS), changed))
    assert abs(error(timer, rows((2000, 64)), changed)) < 0.15


@pytest.mark.parametrize("drafts_read_kv", [False, True])
def test_the_price_of_a_draft_is_learned_from_a_lone_stream(drafts_read_kv):
    true = replace(TRUE, drafts_read_kv=drafts_read_kv)
    timer, pick = StepTimer(replace(true, stream=true.stream / 3)), random.Random(0)
    for _ in range(300):
        drafts = pick.choice([0, 0, 2, 8])
        row = Row([0] * (1 + drafts), 2000, [], 1 + drafts, drafts=drafts)
        seconds = true.step + true.of_stream(2000) + drafts * true.of_draft(2000)
        timer.add([row], seconds * pick.gauss(1, 0.02), {0: drafts})
    assert timer.cost.of_draft(2000) == pytest.approx(true.of_draft(2000), rel=0.1)
    assert timer.expected_seconds([row]) == pytest.approx(seconds, rel=0.05)


def test_one_hiccup_changes_little():
    timer = trained()
    timer.add(rows(*STREAMS), 5.0)
    assert abs(error(timer, rows(*STREAMS))) < 0.1


def test_what_long_prompts_cost_survives_a_long_run_of_like_steps():
    timer, pick = trained(), random.Random(1)
    for _ in range(3000):
        timer.add(rows((100, 1)), seconds_of(rows((100, 1))) * pick.gauss(1, 0.05))
    assert abs(error(timer, rows((3000, 128)))) < 0.25


def test_uneven_steps_are_planned_shorter():
    steady, uneven = (trained(noise=noise).cost.longest_beside_streams(0.1) for noise in (0, 0.1))
    assert steady > 0.085 and 0.06 <= uneven < 0.075


def test_a_window_bounds_what_its_layers_cost():
    cost = first_guess(layout_of([None, 100]), step=0.01, token=0.001, weight_bytes=10**6)
    assert [cost.seen(50), cost.seen(1100)] == [50, 600]


def test_a_node_that_only_computes_prompts_still_knows_what_a_stream_would_cost():
    timer, pick = StepTimer(TRUE), random.Random(0)
    for _ in range(1000):
        tokens = pick.randrange(100, 200)
        timer.add(rows((0, tokens)), 0.0025 * tokens * (1 + tokens / 1000))
    assert abs(error(timer, rows(*STREAMS))) < 0.2


def test_a_long_step_that_overruns_does_not_shorten_the_steps_of_streams():
    timer = trained()
    before, step = timer.cost.jitter, rows((100, 1), (0, 200))
    timer.add(step, 1.5 * seconds_of(step))
    assert timer.cost.jitter == before


def test_the_quickest_time_does_not_throttle_prompts_beside_long_streams():
    true = StepCost(step=0.02, stream=5e-4, token=5e-4, context=1e-6)
    timer, streams = StepTimer(true), [Row([0], 4500, [], 1)] * 8
    for _ in range(3000):
        room = 0.09 - timer.expected_seconds(streams)
        tokens = timer.cost.when_filled(room).tokens_within(room, 0, 512)
        timer.add([*streams, Row([0] * tokens, 0, [], 0)], 0.06 + true.of_row(0, tokens))
    assert 55 <= tokens <= 60


def test_a_row_without_tokens_teaches_nothing():
    timer = StepTimer(StepCost(step=0.01, stream=0.001, token=0.001))
    before = timer.cost
    timer.add([Row([], 299, [], 0)], 0.5)
    assert timer.cost == before
