"""Where a recurrent state leaves snapshots, what they let later requests skip, and their cost."""

import pytest

from kv_cache.holdings import Holdings
from kv_cache.manager import CacheManager
from protocol.wire import OWN_STORE
from tests.support.answers import prompt_of
from tests.support.scheduling import Rig, answer, layout_of

STATE = 20
BLOCK = 16


def rig_of(blocks=2000, **how):
    usual = {"block_size": BLOCK, "chunk": 512, "length": 5000, "state_blocks": STATE}
    return Rig(blocks, **usual | how)


def hit(rig, prompt, length=1):
    """Serve a prompt. Returns the tokens that it did not compute."""
    request = rig.add(prompt, length)
    rig.run()
    assert rig.output(request) == answer(prompt, length)
    return request.cached_tokens


def stored_snapshots(rig):
    return [(ref.depth + 1) * BLOCK for ref in rig.stored if ref.group == len(rig.layout.groups)]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_chats_next_turn_resumes_near_the_end_of_the_last_answer(runs_ahead):
    rig, prompt = rig_of(), prompt_of(100)
    rig.runs_ahead = runs_ahead
    hit(rig, prompt, 170)
    assert stored_snapshots(rig) == [80, 256]  # not the answer's 128 and 192
    assert hit(rig, prompt + answer(prompt, 170) + prompt_of(30)) == 256


@pytest.mark.parametrize("length", [96, 97, 100, 111])
def test_a_turn_whose_template_rewrote_the_prompts_end_resumes_just_before_it(length):
    rig, prompt = rig_of(), prompt_of(length)
    hit(rig, prompt, 100)
    assert length - 24 < hit(rig, prompt[:-4] + prompt_of(60)) <= length - 4


def test_a_shared_system_prompt_hits_from_its_third_use():
    rig, system = rig_of(), prompt_of(200)
    assert [hit(rig, system + prompt_of(90, seed)) for seed in range(4)] == [0, 0, 192, 192]


@pytest.mark.parametrize("evicted", [False, True])
def test_kv_that_was_computed_again_stays_cached_as_long_as_the_blocks_after_it(evicted):
    rig, system = rig_of(blocks=200), prompt_of(200)
    pool, second = rig.cache.pool, system + prompt_of(90, 1)
    hit(rig, system + prompt_of(90))
    hit(rig, prompt_of(300))
    request = rig.add(second, 5)
    while not rig.output(request):
        rig.step()
    if evicted:  # all that the two earlier requests left, but none of this one's snapshots
        pool.release([pool.take() for _ in range(pool.free - 2 * STATE)])
    rig.run()
    pool.release([pool.take() for _ in range(pool.size - 2 * STATE - 18)])
    assert hit(rig, [*second, 1]) == 272


def test_a_long_prompt_leaves_snapshots_at_depths_that_double():
    rig, prompt = rig_of(), prompt_of(4500)
    hit(rig, prompt)
    assert stored_snapshots(rig) == [512, 1024, 2048, 4096, 4480]
    assert hit(rig, prompt[:3000] + prompt_of(50)) == 2048


@pytest.mark.parametrize("length", [40, 4000])
def test_a_sequence_holds_one_state_and_hands_off_one_whatever_its_length(length):
    rig = rig_of()
    export = rig.add(prompt_of(length), export=True)
    rig.run()
    kv_blocks = -(-length // BLOCK)
    assert rig.cache.pool.in_use == kv_blocks + STATE
    assert len(rig.cache.lacking(export.sequence, 0, length)) == kv_blocks + STATE


def test_snapshots_are_bounded_and_leave_attention_its_blocks():
    rig, long = rig_of(blocks=400), prompt_of(1000)
    hit(rig, long)
    for seed in range(50):  # Their snapshots alone would fill the pool twice.
        hit(rig, prompt_of(30, seed))
        assert len(rig.cache.states.snapshots) <= 10
    assert rig.cache.pool.evictions == 0
    assert hit(rig, prompt_of(30, 49)) == 16
    assert hit(rig, prompt_of(30, 0)) == 0


def test_a_snapshot_is_evicted_as_a_whole():
    rig = rig_of(blocks=60)
    pool = rig.cache.pool
    hit(rig, prompt_of(30))
    taken = [pool.take() for _ in range(60 - STATE)]
    assert (pool.evictions, len(rig.cache.states.snapshots)) == (1, 0)
    taken += [pool.take() for _ in range(STATE - 1)]
    assert pool.evictions == 1


def test_streams_in_a_full_cache_skip_their_snapshots_and_are_not_preempted():
    rig = rig_of(blocks=5 * STATE + 10)
    requests = []
    for seed in range(4):
        requests.append(rig.add(prompt_of(5, seed), 70))
        rig.step()
    rig.run()
    assert not rig.preempted and not rig.cache.states.snapshots
    assert all(rig.output(each) == answer(rig.prompts[each], 70) for each in requests)


def test_two_states_are_room_enough_for_a_second_choice():
    rig, prompt = rig_of(blocks=2 * STATE + 8), prompt_of(60)
    leader = rig.add(prompt, 3, choices=2)
    [follower] = leader.followers
    rig.run()
    assert rig.output(leader) == rig.output(follower) == answer(prompt, 3)
    assert rig.computed_tokens == 59 + 2 * 3


def test_a_leases_own_job_waits_only_for_the_store_of_its_snapshot():
    rig, prompt = rig_of(blocks=3 * STATE), prompt_of(60)
    rig.stores_are_slow = True
    export, job = rig.request(prompt[:-1], export=True), rig.request(prompt)
    export.lead([job], 59)
    rig.scheduler.add(export)
    rig.run()
    rig.finish_stores()
    rig.run()
    assert rig.output(job) == answer(prompt, 1) and rig.computed_tokens == 60
    assert rig.cache.pool.in_use == 4 + STATE


def test_a_preempted_stream_resumes_from_its_last_snapshot():
    rig, prompt = rig_of(), prompt_of(30)
    request = rig.add(prompt, 120)
    while len(rig.output(request)) < 110:
        rig.step()
    rig.scheduler._preempt(request)
    rig.run()
    assert request.reused == [("local", 0, 128)] and rig.output(request) == answer(prompt, 120)


@pytest.mark.parametrize("lost", [1, STATE + 3])
def test_a_load_without_the_whole_state_keeps_no_token_and_need_not_repeat_its_kv(lost):
    rig, prompt = rig_of(sources=["host", "peer"]), prompt_of(100)
    request = rig.add(prompt, 3)
    rig.promise(rig.look_ups[0])
    assert rig.deliver(rig.loads[0], 7 + STATE - lost) == 0
    rig.promise(rig.look_ups[0])
    assert len(rig.loads[0].refs) == STATE + max(1, lost - STATE)
    assert rig.deliver(rig.loads[0]) == 99
    rig.run()
    assert rig.output(request) == answer(prompt, 3) and rig.computed_tokens == 3


def test_routing_hears_of_a_mark_only_while_a_snapshot_follows_it():
    rig, prompt = rig_of(), prompt_of(1150)
    holdings = Holdings(layout_of(block_size=BLOCK, state_blocks=STATE))
    rig.cache = rig.scheduler.cache = CacheManager(rig.layout, 400, 5000, holdings)
    request = rig.add(prompt)
    rig.run()

    def reported():
        keys = enumerate(request.sequence.keys, 1)
        return [depth * BLOCK for depth, key in keys if holdings.holds(OWN_STORE, key)]

    assert reported() == [512, 1024, 1088]  # The last snapshot, at 1,136, is between two marks.
    for seed in range(9):
        hit(rig, prompt_of(30, seed))
    assert reported() == [1088]


def test_the_host_tier_counts_where_a_snapshot_was_stored_and_a_shared_tier_everywhere():
    rig = rig_of()
    holdings = Holdings(rig.layout, ["host", "disk"])
    holdings.share({"disk": "folder"})
    rig.cache = rig.scheduler.cache = CacheManager(rig.layout, 400, 5000, holdings)
    request = rig.add(prompt_of(100), 110)
    rig.run()
    rig.cache.pool.release([rig.cache.pool.take() for _ in range(400)])

    def reported(store):
        keys = enumerate(request.sequence.keys, 1)
        return [depth * BLOCK for depth, key in keys if holdings.holds(store, key)]

    for ref in rig.stored:
        for tier in ("host", "disk"):
            holdings.gain(tier, ref.key, ref.group, ref.depth)
    assert reported(OWN_STORE) == [80, 192]
    assert reported("folder") == list(range(16, 209, 16))
    holdings.miss("host", request.sequence.keys[11], 0, 11)
    holdings.gain("host", request.sequence.keys[11], 0, 11)
    assert reported(OWN_STORE) == [80]
