"""Routing and admission under the default targets: 2 s to the first token, and gaps of 100 ms."""

import pytest
from msgspec.structs import replace

from protocol import wire
from protocol.errors import Failure
from protocol.jobs import Targets
from proxy.routing import POLICIES
from proxy.routing.auto import AutoRoutes
from proxy.routing.policy import Demand
from proxy.settings import ProxySettings
from tests.support.scheduled import COST, fleet, new_prompt, nodes_of, report, status

HANDOFF, AT_DECODE, AT_PREFILL = ("p0", "d0"), (None, "d0"), (None, "p0")


def test_auto_is_the_default():
    settings = ProxySettings(model="m")
    assert (settings.disaggregate, settings.targets) == ("auto", Targets(2.0, 0.1))


@pytest.mark.parametrize(("mode", "targets"), [("auto", Targets(0.5, 0.02)), ("always", None)])
def test_only_auto_gives_nodes_targets(mode, targets):
    rig = fleet("d0", disaggregate=mode, ttft_target=500, itl_target=20)
    rig.ask()
    assert rig.nodes["d0"].job.targets == targets


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("tokens", "prefill", "decode", "route"),
    [
        pytest.param(3, {}, {}, HANDOFF, id="short, all idle"),
        pytest.param(700, {}, {}, HANDOFF, id="long, all idle"),
        pytest.param(200, {"on_time": 0.8}, {}, HANDOFF, id="a short queue"),
        pytest.param(200, {"on_time": 1.8}, {"streams": 2}, AT_DECODE, id="a long queue"),
        pytest.param(200, {"late": 9.0}, {"streams": 2}, AT_DECODE, id="late prompts wait"),
        pytest.param(200, {"on_time": 1.2}, {"streams": 15}, HANDOFF, id="no time beside streams"),
        pytest.param(200, {}, {"streams": 20}, AT_PREFILL, id="no room for a stream"),
        pytest.param(4000, {}, {"streams": 1}, HANDOFF, id="too long for any node"),
    ],
)
def test_the_hand_off_is_left_only_as_load_demands(policy, tokens, prefill, decode, route):
    rig = fleet("p0", "d0", routing_policy=policy)
    report(rig, "p0", **prefill), report(rig, "d0", **decode)
    assert nodes_of(rig.ask(new_prompt(tokens))) == route


@pytest.mark.parametrize(("added", "route"), [(5, AT_DECODE), (100, HANDOFF)])
def test_a_few_uncached_tokens_stay_on_the_decode_node(added, route):
    rig, chat = fleet("p0", "d0"), new_prompt(256)
    rig.finish(rig.ask(chat))
    assert nodes_of(rig.ask(chat + new_prompt(added))) == route


def test_a_route_with_time_to_spare_beats_a_hand_off_that_has_none():
    rig = fleet("p0", "d0", info={"computes_ranges": False})
    report(rig, "p0", on_time=0.3)
    assert nodes_of(rig.ask(new_prompt(700))) == AT_DECODE


def test_a_chat_waits_for_the_node_that_holds_it_while_that_is_in_time():
    rig, chat = fleet("d0", "d1"), new_prompt(160)
    _, holder = nodes_of(first := rig.ask(chat))
    rig.finish(first)
    report(rig, holder, on_time=1.1)
    assert nodes_of(rig.ask(chat + new_prompt(100))) == (None, holder)


def test_a_holder_without_room_for_a_stream_hands_its_chat_off():
    rig, chat = fleet("d0"), new_prompt(800)
    rig.finish(rig.ask(chat))
    for name in ("p0", "d1"):
        rig.join(name, status(), follows_targets=True, max_num_seqs=64)
    report(rig, "d0", streams=17)
    assert nodes_of(rig.ask(chat + new_prompt(10), max_tokens=2000)) == ("d0", "d1")


def test_a_prefill_node_that_is_far_too_slow_is_passed_over_but_not_for_ever():
    rig = fleet("p0", "d0")
    report(rig, "p0", cost=COST.scaled(20))
    tracked = rig.ask(new_prompt(200))
    assert nodes_of(tracked) == AT_DECODE
    rig.finish(tracked)
    rig.wait(120)
    assert nodes_of(rig.ask(new_prompt(200))) == HANDOFF


@pytest.mark.parametrize(("gap", "is_late"), [(50, False), (100, True)])
def test_a_hand_off_is_late_if_its_prefill_node_would_take_it_for_late(gap, is_late):
    """The prefill node would be done after 1.85 s, and the decode node's steps are quick."""
    rig = fleet("p0", "d0", itl_target=gap)
    report(rig, "d0", on_time=3.0), report(rig, "p0", on_time=0.8)
    prefill, decode = (rig.nodes[name].member for name in HANDOFF)
    routes = AutoRoutes(Demand(490, 10, 1, {}, True), Targets(2, gap / 1000), 2, rig.now, False)
    route = routes.best([decode], [prefill], [], eager=True)
    assert (route.prefill, route.late) == (prefill, is_late)


def test_a_queue_is_taken_to_shrink_between_reports():
    rig = fleet("p0", "d0")
    assert nodes_of(rig.ask(new_prompt(900))) == HANDOFF
    rig.now += 1.5
    assert nodes_of(rig.ask(new_prompt(500))) == HANDOFF
    assert nodes_of(rig.ask(new_prompt(400))) == AT_DECODE


def meet_a_queue(rig, jobs=3):
    for _ in range(jobs):
        report(rig, "p0", on_time=1.2)
        rig.finish(rig.ask(new_prompt(20)))


@pytest.mark.parametrize(
    ("jobs", "later", "queue", "route"),
    [
        pytest.param(3, 9, 0.1, AT_DECODE, id="strained"),
        pytest.param(2, 9, 0.1, HANDOFF, id="too few met the queue"),
        pytest.param(3, 11, 0.1, HANDOFF, id="too long ago"),
        pytest.param(3, 9, 0.0, HANDOFF, id="the prefill node is idle"),
    ],
)
def test_under_strain_an_idle_decode_node_shares_even_a_short_queue(jobs, later, queue, route):
    rig = fleet("p0", "d0")
    meet_a_queue(rig, jobs)
    rig.now += later
    report(rig, "d0"), report(rig, "p0", on_time=queue)
    assert nodes_of(rig.ask(new_prompt(200))) == route


def test_under_strain_a_few_uncached_tokens_still_stay_on_the_decode_node():
    rig, chat = fleet("p0", "d0"), new_prompt(256)
    rig.finish(rig.ask(chat))
    meet_a_queue(rig)
    report(rig, "d0", streams=1, on_time=0.2), report(rig, "p0")
    assert nodes_of(rig.ask(chat + new_prompt(5))) == AT_DECODE


@pytest.mark.parametrize(("output", "least", "most"), [(2, 0.65, 0.75), (500, 0.4, 0.55)])
def test_answers_that_are_yet_to_begin_slow_prompts_only_if_they_last(output, least, most):
    rig = fleet("p0", "d0")
    jobs = [rig.ask(new_prompt(20), max_tokens=output) for _ in range(10)]
    assert {nodes_of(tracked) for tracked in jobs} == {HANDOFF}
    assert least < jobs[0].attempt.decode.forecast.prompt_speed() < most


def test_half_of_a_prefill_nodes_batch_is_left_to_hand_offs():
    rig = fleet("p0", "d0", info={"max_num_seqs": 4})
    report(rig, "d0", streams=4)
    jobs = [rig.ask(new_prompt(20), max_tokens=20) for _ in range(3)]
    assert [nodes_of(tracked) for tracked in jobs] == [AT_PREFILL, AT_PREFILL, HANDOFF]


def test_what_failed_on_the_prefill_node_is_retried_elsewhere_and_goes_first():
    rig = fleet("p0", "d0")
    report(rig, "d0", streams=40)
    tracked = rig.ask(new_prompt(20))
    rig.nodes["p0"].say(failed=[(rig.nodes["p0"].job.id, Failure(500, "broken"))])
    assert nodes_of(tracked)[1] == "d0" and rig.nodes["d0"].job.targets.resumed


def test_nodes_that_do_not_pace_their_steps_get_no_prompt_beside_streams_and_no_job_waits():
    rig = fleet("p0", "d0", info={"follows_targets": False, "computes_ranges": False})
    report(rig, "p0", on_time=60.0), report(rig, "d0", streams=40)
    assert [nodes_of(rig.ask(new_prompt(500))) for _ in range(5)] == [HANDOFF] * 5


def overloaded(**settings):
    rig = fleet("d0", **settings)
    report(rig, "d0", on_time=1.5)
    return rig


def test_a_late_job_waits_until_a_node_has_room_and_others_pass_it():
    rig = overloaded()
    late, quick = rig.ask(new_prompt(500)), rig.ask(new_prompt(20))
    assert quick.attempt and not late.attempt and rig.metric("late_requests_total") == 1
    rig.now += 3
    report(rig, "d0", streams=1)
    assert late.attempt.job.targets.waited == pytest.approx(3.05)


def test_late_jobs_get_a_tenth_of_the_prompt_tokens():
    rig = overloaded()
    late, passed = rig.ask(new_prompt(400)), 0
    while not late.attempt:
        rig.finish(rig.ask(new_prompt(50)))
        report(rig, "d0", on_time=1.5)
        passed += 50
    assert passed == 4000


def test_one_late_job_starts_in_every_five_targets_whatever_the_load():
    rig = fleet("d0")
    report(rig, "d0", streams=60)
    jobs = [rig.ask(new_prompt(20)) for _ in range(3)]
    started = []
    for _ in range(3):
        rig.wait(9.5)
        started.append(sum(bool(tracked.attempt) for tracked in jobs))
        rig.wait(0.5)
    assert started == [0, 1, 2] and not jobs[2].attempt.job.targets.resumed


def test_a_late_job_does_not_wait_behind_all_prompts_of_another_request():
    rig = overloaded()
    batch = [rig.ask(new_prompt(500), group="batch") for _ in range(50)]
    rig.now += 0.1
    other = rig.ask(new_prompt(500))
    while not other.attempt:
        report(rig, "d0")
    assert sum(bool(tracked.attempt) for tracked in batch) <= 2


@pytest.mark.parametrize("late", [False, True])
def test_a_request_of_many_long_answers_does_not_shut_another_out(late):
    rig = fleet("p0", "d0")
    batch = [rig.ask(new_prompt(10), group="batch", max_tokens=2000) for _ in range(100)]
    assert 20 <= sum(bool(tracked.attempt) for tracked in batch) <= 32
    for tracked in filter(lambda each: each.attempt, batch):
        rig.node_of(tracked).serve(tracked.attempt.job)
    rig.now += 1
    other = rig.ask(new_prompt(1500 if late else 20))
    rig.wait(0.25)
    assert other.attempt


def test_streams_that_share_a_prefix_need_its_blocks_only_once():
    rig = fleet("d0", info={"kv_blocks": 1000}, ttft_target=60_000)
    rig.nodes["d0"].report(kv_blocks_free=1000)
    system = new_prompt(4000)
    assert all(rig.ask(system + new_prompt(10)).attempt for _ in range(12))
    assert rig.nodes["d0"].member.free_tokens > 10_000


def test_an_answer_of_one_token_needs_no_room_for_a_stream():
    rig = fleet("d0")
    report(rig, "d0", streams=16)
    assert rig.ask(new_prompt(3), max_tokens=1).attempt
    assert not rig.ask(new_prompt(3), max_tokens=2000).attempt


def ranges_of(rig, tracked):
    handoff = rig.node_of(tracked).got(wire.Submit)[-1].handoff
    if isinstance(handoff, wire.FromRanges):
        return [(each.id, each.end) for each in handoff.ranges]
    return None


def test_idle_nodes_share_a_long_prompt_and_end_together():
    cost = replace(COST, pair=1e-6)
    rig = fleet("p0", "d0", cost=cost)
    [(node, end)] = ranges_of(rig, rig.ask(new_prompt(4096)))
    assert node == "p0" and end % 16 == 0 and rig.metric("routes_total", kind="split") == 1
    assert cost.of_row(0, end) == pytest.approx(cost.of_row(end, 4095 - end), rel=0.02)


@pytest.mark.parametrize(("slowdown", "end"), [(1, 1440), (2, 960), (19, 144)])
def test_a_slower_node_gets_a_shorter_range(slowdown, end):
    rig = fleet("p0", "d0")
    report(rig, "p0", cost=COST.scaled(slowdown))
    assert ranges_of(rig, rig.ask(new_prompt(2881))) == [("p0", end)]


@pytest.mark.parametrize(("tokens", "helpers"), [(900, 1), (1500, 1), (3000, 3), (50_000, 7)])
def test_a_prompt_takes_the_fewest_nodes_that_meet_its_target(tokens, helpers):
    rig = fleet(*(f"p{n}" for n in range(12)), "d0", info={"max_model_len": 10**5})
    assert len(ranges_of(rig, rig.ask(new_prompt(tokens)))) == helpers


def test_a_decode_node_with_streams_takes_no_range():
    rig = fleet("p0", "p1", "d0")
    report(rig, "d0", streams=1)
    assert ranges_of(rig, rig.ask(new_prompt(1601))) == [("p0", 800), ("p1", 1600)]


@pytest.mark.parametrize(
    ("tokens", "answer", "queue", "is_split"),
    [
        pytest.param(1200, 5, 0.2, True, id="both are nearly done"),
        pytest.param(1200, 500, 0.0, False, id="a lasting stream"),
        pytest.param(1200, 5, 0.9, False, id="a long queue"),
        pytest.param(850, 5, 0.0, False, id="the prefill node is just in time"),
        pytest.param(4000, 5, 0.2, True, id="late all the same, but sooner"),
    ],
)
def test_nodes_that_will_soon_be_idle_share_only_a_late_prompt(tokens, answer, queue, is_split):
    rig = fleet("p0", "d0")
    rig.ask(new_prompt(3), max_tokens=answer)
    report(rig, "p0", on_time=queue)
    tracked = rig.ask(new_prompt(tokens))
    assert bool(tracked.attempt and ranges_of(rig, tracked)) == is_split


def test_a_split_does_not_put_a_job_on_time_whose_answer_has_no_room():
    rig = fleet("p0", "p1", "d0", info={"max_num_seqs": 1})
    report(rig, "d0", streams=16)
    assert not rig.ask(new_prompt(1200), max_tokens=2000).attempt


def test_a_long_prompt_is_split_although_the_last_one_is_still_in_a_report():
    rig = fleet("p0", "d0")
    first = rig.ask(new_prompt(4000), max_tokens=1)
    report(rig, "d0", late=0.3)
    rig.finish(first)
    assert ranges_of(rig, rig.ask(new_prompt(4000), max_tokens=1))


def test_each_node_of_a_split_carries_its_range_until_the_prompt_is_done():
    rig = fleet("p0", "p1", "d0")
    members = [rig.nodes[name].member for name in ("p0", "p1", "d0")]
    tracked = rig.ask(new_prompt(4800), max_tokens=1)
    assert [member.queued for member in members] == [1600, 1600, 1600]
    rig.finish(tracked)
    assert [(m.queued, m.forecast.backlog(rig.now)) for m in members] == [(0, (0, 0))] * 3


@pytest.mark.parametrize(
    ("lost", "expected"), [("p0", {"p1": 3200, "d0": 1600}), ("p1", {"p0": 0, "d0": 4800})]
)
def test_the_next_node_of_a_split_carries_the_tokens_up_to_a_lost_one(lost, expected):
    rig = fleet("p0", "p1", "d0")
    members = {name: rig.nodes[name].member for name in ("p0", "p1", "d0")}
    tracked = rig.ask(new_prompt(4800), max_tokens=1)
    rig.nodes[lost].die()
    assert {name: each.queued for name, each in members.items()} == expected | {lost: 0}
    assert tracked.log.nodes_lost == 1
    rig.finish(tracked)
    assert [(m.queued, m.forecast.backlog(rig.now)) for m in members.values()] == [(0, (0, 0))] * 3


def test_a_node_that_begins_later_gets_a_shorter_range():
    rig = fleet("p0", "d0")
    report(rig, "d0", on_time=0.384)
    assert ranges_of(rig, rig.ask(new_prompt(1201))) == [("p0", 704)]


def test_a_chat_that_only_the_decode_node_holds_is_handed_off_and_not_split():
    rig, chat = fleet("p0", "d0", info={"max_model_len": 10**5}), new_prompt(8000)
    first = rig.ask(chat)
    assert ranges_of(rig, first)
    rig.finish(first)
    report(rig, "p0"), report(rig, "d0")
    assert not ranges_of(rig, rig.ask(chat + new_prompt(1500)))


def test_a_deep_model_is_not_split_towards_a_decode_node_whose_streams_would_slow_it():
    layout = {"block_size": 16, "groups": [{"layers": list(range(200))}]}
    rig = fleet("p0", "p1", "d0", info={"layout": layout})
    report(rig, "d0", streams=1)
    assert not ranges_of(rig, rig.ask(new_prompt(1601)))


def test_colocated_nodes_share_a_long_prompt_too():
    rig = fleet("d0", "d1")
    assert ranges_of(rig, rig.ask(new_prompt(1601))) == [("d1", 800)]


@pytest.mark.parametrize(
    "how",
    [{"transfer": "store", "info": {"tiers": ["disk"]}}, {"info": {"computes_ranges": False}}],
)
def test_a_prompt_is_not_split_without_the_means(how):
    rig = fleet("p0", "d0", **how)
    tracked = rig.ask(new_prompt(4000))
    assert nodes_of(tracked) == HANDOFF and not rig.metric("routes_total", kind="split")
