"""Where the scheduler places sequences, when the paged cache is divided among ranks."""

from engine.request import State
from kv_cache.holdings import Holdings
from kv_cache.manager import CacheManager
from protocol.wire import OWN_STORE
from tests.support.scheduling import Rig, answer, layout_of


def homes_of(*requests):
    return [request.sequence.home for request in requests]


def test_two_homes_run_twice_the_sequences_and_none_that_outgrows_one():
    rig = Rig(blocks=10, homes=2)
    requests = [rig.add([first] * 36, 4) for first in range(3)]
    assert [each.state for each in requests] == [State.RUNNING, State.RUNNING, State.WAITING]
    rig.run()
    assert [rig.output(each) for each in requests] == [answer([n] * 36, 4) for n in range(3)]
    assert not rig.preempted
    assert rig.add([0] * 44).state is State.WAITING


def test_requests_that_come_one_at_a_time_fill_all_homes_and_return_to_their_own():
    rig = Rig(blocks=8, homes=2)
    for _ in range(2):
        requests = []
        for first in range(4):
            requests.append(rig.add([first] * 13))
            rig.run()
        assert homes_of(*requests) == [0, 1, 0, 1]
    assert all(request.reused == [("local", 0, 12)] for request in requests)


def test_a_prefix_that_was_evicted_returns_to_the_home_whose_host_tier_may_have_it():
    rig = Rig(homes=2)
    assert homes_of(rig.add([0] * 33), rig.add([1] * 33)) == [0, 1]
    rig.run()
    rig.cache.pool.forget_all()
    assert homes_of(rig.add([1] * 40)) == [1]


def test_a_prefix_that_many_share_does_not_draw_them_all_to_its_home():
    rig, shared = Rig(homes=2), [2] * 16
    rig.add([*shared, 0])
    rig.run()
    requests = []
    for own in range(6):
        requests.append(rig.add([*shared, *[own] * 12], 40))
        for _ in range(3):
            rig.step()
    assert sorted(homes_of(*requests)) == [0, 0, 0, 1, 1, 1]


def test_requests_with_one_system_prompt_that_come_one_at_a_time_fill_all_homes():
    rig, shared = Rig(blocks=12, homes=3), [9] * 8
    for own in range(9):
        rig.add([*shared, *[own] * 9])
        rig.run()
    assert rig.cache.pool.evictions == 0


def test_a_full_home_preempts_only_its_own_and_the_victim_may_go_on_in_another():
    rig = Rig(blocks=12, homes=2)
    old, other, young = rig.add([0] * 8, 36), rig.add([1] * 16, 28), rig.add([2] * 8, 36)
    assert homes_of(old, other, young) == [0, 1, 0]
    rig.run()
    assert set(rig.preempted) == {young}
    assert rig.output(young) == answer([2] * 8, 36)


def test_a_refused_request_is_tried_again_when_any_home_gains_room():
    rig, prefix = Rig(blocks=10, homes=2), [1] * 24
    exports = []
    for prompt in prefix, [2] * 16, [*prefix, *[3] * 8]:
        exports.append(rig.add(prompt, export=True))
        while exports[-1].state is not State.HELD:
            rig.step()
    assert homes_of(*exports) == [0, 1, 0]
    assert (request := rig.add([*prefix, *[4] * 8])).state is State.WAITING
    rig.scheduler.end(exports[2])
    rig.plan()
    assert request.state is State.RUNNING


def test_choices_share_their_prompt_in_its_home():
    rig = Rig(homes=2)
    rig.add([0] * 20, 30)
    leader = rig.add([1] * 22, 5, choices=3)
    choices = [leader, *leader.followers]
    rig.run()
    assert homes_of(*choices) == [1, 1, 1]
    assert rig.computed_tokens == (20 + 29) + (21 + 3 * 5)


def test_an_export_is_held_from_the_home_that_has_it_cached():
    rig = Rig(homes=2)
    other, first = rig.add([0] * 9), rig.add([1] * 9)
    assert homes_of(other, first) == [0, 1]
    rig.run()
    rig.cache._recent.note(first.sequence.keys, 0)  # as if used there later, and evicted
    assert rig.scheduler.hold_cached(rig.request([1] * 8, export=True))


def test_proxies_count_on_a_prefix_until_its_last_home_has_evicted_it():
    holdings = Holdings(layout_of())
    cache = CacheManager(layout_of(), 1, 4, holdings, homes=2)
    for home in range(2):
        sequence = cache.open([1] * 4, None)
        sequence.home = home
        cache.grow(sequence, 4)
        (ref,) = cache.computed(sequence, 4)
        cache.free(sequence)
    cache.pool.take(0)
    assert holdings.holds(OWN_STORE, ref.key)
    cache.pool.take(1)
    assert not holdings.holds(OWN_STORE, ref.key)
