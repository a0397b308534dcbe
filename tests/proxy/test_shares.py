"""Tenants that contend for a fleet. The simulated one computes about 1,000 tokens a second."""

import pytest
from pytest import approx

from tests.support.contention import Contest, Traffic
from tests.support.dispatch import Rig

MODES = pytest.mark.parametrize("auto", [True, False], ids=["auto", "always"])


@pytest.mark.parametrize(
    ("flood", "auto", "profile"),
    [
        pytest.param(Traffic(50), True, {}, id="like requests"),
        pytest.param(Traffic(10, 1200, 10), True, {}, id="long prompts"),
        pytest.param(Traffic(10, 1200, 10), False, {}, id="long prompts, always"),
        pytest.param(Traffic(5, 50, 1000), False, {}, id="every slot, always"),
        pytest.param(Traffic(5, 600, 600), True, {"kv_blocks": 200}, id="every block"),
        pytest.param(
            Traffic(15, 20, 1000),
            True,
            {"max_num_seqs": 128, "kv_blocks": 8192},
            id="the whole gap",
        ),
    ],
)
def test_a_light_tenant_meets_its_targets_in_a_flood(flood, auto, profile):
    contest = Contest(25, auto=auto, profile=profile, flood=flood, light=Traffic(0.7, start=6))
    assert contest.on_target("light") >= 0.95
    assert contest.on_target("flood") < 0.3


@MODES
def test_tokens_follow_the_shares_and_no_capacity_is_lost(auto):
    both = Contest(40, auto=auto, large=Traffic(8, share=3), small=Traffic(8))
    # From the start, since a tenant later makes up for the first burst that it was allowed.
    assert both.tokens("large") / both.tokens("small") == approx(3, rel=0.1)
    large, small = both.tokens("large", 10), both.tokens("small", 10)
    assert large + small > 0.95 * Contest(40, auto=auto, one=Traffic(16)).tokens("one", 10)


@MODES
def test_an_idle_tenants_share_goes_to_the_other_and_is_not_saved_up(auto):
    late = Traffic(8, 100, 100, start=20)
    contest = Contest(55, auto=auto, early=Traffic(8), late=late)
    assert contest.tokens("early", 25) == approx(contest.tokens("late", 25), rel=0.1)
    assert contest.tokens("early", 5, 20) > 1.6 * contest.tokens("early", 25, 40)


def test_a_tenant_that_comes_back_owes_nothing_for_what_it_had_alone():
    rig = Rig()
    node = rig.join("d0", max_num_seqs=1)
    rig.finish(rig.ask(tenant="day"), output=[9] * 100_000)
    jobs = [rig.ask(tenant=tenant) for tenant in ["night"] * 8 + ["day"] * 3]
    assert jobs[8].job.favoured
    while running := [each for each in jobs if each.attempt]:
        rig.finish(running[0])
    assert started(node)[-1].tenant == "night"


def test_a_prompt_counts_as_it_was_computed_not_as_the_router_expected():
    rig = Rig()
    node = rig.join("d0")
    for cached in (0, 0, 96):
        tracked = rig.ask(range(100), tenant="a")
        party = rig.dispatcher.queue.shares.present["a"]
        before = party.count
        node.serve(cached_tokens=cached)
        rig.dispatcher.release(tracked, rig.now)
        assert party.count - before == 100 - cached


def started(node):
    return [message.job for message in node.sent if hasattr(message, "job")]


def test_a_flood_does_not_fill_the_queue_for_another_tenant():
    rig = Rig(max_queued_requests=6)
    rig.join("d0", max_num_seqs=1)
    flood = [rig.ask(tenant="flood") for _ in range(9)]
    other = [rig.ask(tenant="other") for _ in range(5)]
    assert [bool(each.failure) for each in flood] == [False] * 8 + [True]
    assert [bool(each.failure) for each in other] == [False] * 4 + [True]
    assert [each.job.favoured for each in other] == [True] + [False] * 4
    for tracked in (*flood, *other):
        rig.dispatcher.release(tracked, rig.now)
    assert not (len(rig.dispatcher.queue) or rig.dispatcher.queue.shares.present)


def test_a_light_tenant_stays_favoured_through_a_burst_past_its_share_of_the_slots():
    rig = Rig()
    rig.join("d0", max_num_seqs=4)
    for _ in range(20):
        rig.ask(tenant="flood")
    burst = [rig.ask(tenant="light") for _ in range(4)]
    assert [each.job.favoured for each in burst] == [True] * 3 + [False]
    for tracked in burst[:2]:
        rig.finish(tracked)
    assert burst[3].job.favoured


def test_priority_orders_one_tenants_jobs_and_takes_no_turn_from_another():
    rig = Rig()
    node = rig.join("d0", max_num_seqs=1)
    jobs = [rig.ask(tenant="a", priority=p) for p in (0, 0, -5, -9, -7)]
    jobs += [rig.ask(tenant="b", priority=p) for p in (0, 8, 6)]
    while running := [each for each in jobs if each.attempt]:
        rig.finish(running[0])
    priorities = [job.priority for job in started(node)[3:]]
    assert [p for p in priorities if p < 0] == [-9, -7, -5]
    assert priorities.index(6) < priorities.index(8) and priorities.index(6) < priorities.index(-7)


def test_a_job_that_no_node_can_take_holds_up_no_other_tenant():
    rig = Rig()
    rig.join("d0", max_num_seqs=1, max_model_len=200)
    stranded = rig.ask(tenant="a", max_tokens=500)
    first, second = rig.ask(tenant="b"), rig.ask(tenant="b")
    rig.finish(first)
    assert second.attempt and not stranded.attempt
