import msgspec
import pytest

from engine.plan import StepPlan
from engine.request import State
from engine.watchdog import Watchdog
from tests.support.scheduling import Rig, answer


def prompt(length, first=0):
    return [first, *range(100, 99 + length)]


def rows(step):
    return {r: len(row.tokens) for r, row in zip(step.requests, step.plan.rows, strict=True)}


def test_a_long_prompt_is_computed_in_chunks_beside_running_streams():
    rig = Rig(chunk=16)
    stream = rig.add(prompt(3), length=20)
    rig.step()
    long = rig.add(prompt(40, first=1))
    assert [rows(rig.step()) for _ in range(3)] == [
        {stream: 1, long: 15},
        {stream: 1, long: 15},
        {stream: 1, long: 10},
    ]


def test_a_short_prompt_overtakes_a_long_one_which_still_advances():
    rig = Rig(chunk=16)
    long = rig.add(prompt(100))
    short = [rig.add(prompt(6, first=n)) for n in range(1, 5)]
    assert rows(rig.step()) == {long: 4, short[0]: 6, short[1]: 6}


def test_the_last_token_of_a_wholly_cached_prompt_is_still_computed():
    rig = Rig()
    rig.add(prompt(16), length=5)
    rig.run()
    again = rig.add(prompt(16))
    assert rows(rig.step()) == {again: 4}
    assert again.reused == [("local", 0, 12)]


@pytest.mark.parametrize(("chunk", "steps_in_flight"), [(8, 1), (128, 1), (20, 2), (128, 2)])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(chunk, steps_in_flight):
    rig = Rig(chunk=chunk)
    for last in range(3):
        rig.add([*prompt(40), last])
    while rig.scheduler.active:
        if not rig.plan() or len(rig.steps) == steps_in_flight:
            rig.finish_step()
    assert rig.computed_tokens == 40 + 3


def test_a_request_does_not_sit_out_for_a_prefix_of_a_few_blocks():
    rig = Rig(chunk=128)
    first, second = (rig.add([*prompt(12), *[last] * 20]) for last in range(2))
    assert rows(rig.step()) == {first: 32, second: 32}


def test_a_request_computes_a_shared_prefix_itself_when_the_one_ahead_of_it_ends():
    rig = Rig(chunk=128)
    first, second = (rig.add([*prompt(40), last]) for last in range(2))
    assert rows(rig.plan()) == {first: 41}
    rig.scheduler.end(first)
    assert rows(rig.step()) == {second: 41}


def test_choices_fork_from_one_prefill():
    rig = Rig()
    leader = rig.add(prompt(11), length=3, choices=4)
    choices = [leader, *leader.followers]
    rig.run()
    assert rig.computed_tokens == 10 + 4 * 3
    assert [rig.output(choice) for choice in choices] == [answer(prompt(11), 3)] * 4


def test_choices_count_towards_the_most_sequences_from_their_arrival():
    rig = Rig(seqs=4, chunk=4)
    leaders = [rig.add(prompt(11, first=n), length=3, choices=c) for n, c in enumerate([3, 3, 9])]
    choices = [choice for leader in leaders for choice in (leader, *leader.followers)]
    running = []
    while rig.step():
        running.append(len(rig.scheduler.active))
    assert max(running) == 4
    assert all(rig.output(choice) == answer(rig.prompts[choice], 3) for choice in choices)


def test_the_youngest_request_is_preempted_and_resumes_with_the_same_tokens():
    rig = Rig(blocks=10, length=40)
    old, young = rig.add(prompt(8), length=25), rig.add(prompt(8, first=1), length=25)
    rig.run()
    assert set(rig.preempted) == {young}
    assert rig.output(old) == answer(prompt(8), 25)
    assert rig.output(young) == answer(prompt(8, first=1), 25)


def test_a_whole_load_leaves_one_token_to_compute():
    rig = Rig(sources=["peer"])
    request = rig.add(prompt(14))
    rig.promise(rig.look_ups[0])
    assert [ref.tokens for ref in rig.loads[0].refs] == [4, 4, 4, 1]
    assert rig.deliver(rig.loads[0]) == 13
    assert rows(rig.step()) == {request: 1}


def test_a_short_load_keeps_its_prefix_then_tries_the_next_source_then_computes():
    rig = Rig(sources=["host", "disk"])
    request = rig.add(prompt(21))
    for source, start in (("host", 0), ("disk", 8)):
        (load,) = rig.look_ups
        assert (load.source, load.start) == (source, start)
        rig.promise(load)
        rig.deliver(load, blocks=2)
    assert rig.look_ups == []
    assert rows(rig.step()) == {request: 5}


def test_blocks_that_are_still_arriving_are_no_hit_for_another_request():
    rig = Rig(sources=["host"])
    first = rig.add(prompt(21))
    rig.promise(rig.look_ups[0])
    rig.sources = []
    second = rig.add(prompt(21))
    assert second.planned == 0
    rig.deliver(rig.loads[0], blocks=0)
    rig.run()
    assert rig.output(first) == rig.output(second) == answer(prompt(21), 1)


def test_a_stream_goes_on_when_requests_that_wait_for_loads_hold_all_the_blocks():
    rig = Rig(blocks=12, sources=["peer"], length=48)
    stream = rig.add(prompt(1), length=40)
    stuck = rig.add(prompt(33, first=1))
    rig.promise(rig.look_ups[0])
    assert all(stream in rows(rig.step()) for _ in range(40))
    assert rig.preempted == [stuck]


def test_an_export_keeps_its_blocks_until_it_is_ended():
    rig = Rig()
    export = rig.add(prompt(10), export=True)
    rig.run()
    assert (export.state, rig.cache.pool.in_use, rig.output(export)) == (State.HELD, 3, [])
    rig.scheduler.end(export)
    assert rig.cache.pool.in_use == 0


def test_an_aborted_request_keeps_its_blocks_until_its_step_has_ended():
    rig = Rig()
    request = rig.add(prompt(10))
    rig.plan()
    rig.scheduler.end(request)
    assert rig.cache.pool.in_use == 3
    rig.finish_step()
    assert rig.cache.pool.in_use == 0


def test_a_sliding_window_holds_the_same_few_blocks_at_any_length():
    rig = Rig(windows=[8], chunk=4)
    rig.add(prompt(150), length=40)
    held = []
    while rig.plan():
        held.append(rig.cache.pool.in_use)
        rig.finish_step()
    assert max(held) == 3


def test_a_request_waits_for_the_blocks_that_its_stores_hold_and_does_not_start_again():
    rig = Rig(windows=[4], chunk=8, blocks=4)
    rig.stores_are_slow = True
    request = rig.add(prompt(40), scores_prompt=True)
    for _ in range(10):
        rig.run()
        rig.finish_stores()
    assert (rig.output(request), rig.preempted) == (answer(prompt(40), 1), [])


def test_a_plan_survives_a_pipe():
    rig = Rig()
    rig.add(prompt(10))
    plan = rig.plan().plan
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=StepPlan) == plan


def test_health_turns_red_when_steps_run_but_only_recompute():
    rig = Rig(chunk=4, blocks=30)
    watchdog = Watchdog(rig.scheduler, stall_timeout=3)
    request = rig.add(prompt(60), scores_prompt=True)
    for _ in range(10):
        rig.step()
        watchdog.tick(1, leases=0)
    assert watchdog.trouble is None
    rig.scheduler._preempt(request)
    for _ in range(10):
        assert rig.step()
        watchdog.tick(1, leases=0)
    assert "none has got further" in watchdog.trouble
    rig.step()
    watchdog.tick(1, leases=0)
    assert watchdog.trouble is None


def test_health_stays_green_when_idle_or_waiting_for_a_peer_but_not_for_a_tier():
    for source, red in (("peer", False), ("disk", True)):
        rig = Rig(sources=[source])
        watchdog = Watchdog(rig.scheduler, stall_timeout=3)
        watchdog.tick(100, leases=0)
        assert watchdog.trouble is None
        rig.add(prompt(10))
        watchdog.tick(100, leases=0)
        assert bool(watchdog.trouble) is red


def test_a_hung_step_is_red_though_its_requests_leave_and_new_ones_hit_the_cache():
    rig = Rig()
    watchdog = Watchdog(rig.scheduler, stall_timeout=3)
    rig.add(prompt(20))
    rig.run()
    request = rig.add(prompt(20, first=1))
    rig.plan()
    for _ in range(5):
        rig.scheduler.end(request)
        request = rig.add(prompt(20))
        watchdog.tick(1, leases=0)
    assert "one step has been running" in watchdog.trouble
    rig.finish_step()
    watchdog.tick(1, leases=0)
    assert watchdog.trouble is None


def test_no_step_is_planned_ahead_of_a_stream_that_could_not_be_in_it():
    rig = Rig()
    rig.runs_ahead = True
    rig.add(prompt(3), length=20)
    rig.plan()
    assert rig.scheduler.can_plan_ahead
    rig.finish_step()
    rig.runs_ahead = False  # as with a grammar
    rig.add(prompt(3, first=1), length=20)
    rig.plan()
    assert not rig.scheduler.can_plan_ahead


def test_a_windowed_prompt_waits_for_its_own_step_to_free_blocks_and_preempts_nobody():
    rig = Rig(blocks=9, windows=(4,), chunk=16)
    long = rig.add(prompt(100))
    rig.sources = ["host"]
    loading = rig.add(prompt(8, first=1))
    rig.promise(rig.look_ups[0])
    while long.state is not State.ENDED:
        rig.plan()
        rig.plan()
        while rig.steps:
            rig.finish_step()
    assert (rig.preempted, loading.state) == ([], State.LOADING)
