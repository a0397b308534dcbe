import random
from statistics import fmean, median, pstdev

import pytest
from pytest import approx

from benchmarks.errors import BenchError
from benchmarks.load.workloads import Piece, Session, Turn, uniform
from engine.scheduler import Scheduler
from planner.node import REPORT_PAUSE_SECONDS, SimulatedNode
from planner.simulation import MissLimit, Simulation, Topology, simulate
from planner.unshared import KeysNeeded, share_nothing
from tests.support.profiles import profile_of


def ask(name, prompt, output, at=0.0, turns=1):
    each = [Turn((Piece(name + 1000 * turn, prompt),), output) for turn in range(turns)]
    return Session(tuple(each), at=at)


def play(topology, *sessions, **profile):
    return Simulation(profile_of(**profile), topology).play(list(sessions))


def test_a_lone_request_takes_the_sum_of_its_steps():
    [sample] = play(Topology(0, 1, 64), ask(1, 100, 20))
    assert sample.ttft == approx(0.005 + 0.074 + 0.046)
    assert sample.gaps == approx([0.011] * 19) and sample.output_tokens == 20


def test_a_hand_off_hides_all_but_its_last_chunk_and_recomputes_one_token():
    [sample] = play(Topology(1, 1, 64), ask(1, 101, 2))
    assert sample.ttft == approx(0.005 + 0.074 + 0.046 + 36e-5 + 0.002 + 0.011)


def test_a_slow_link_sends_one_chunk_at_a_time():
    [sample] = play(Topology(1, 1, 64), ask(1, 101, 2), transfer_seconds_per_token=0.01)
    assert sample.ttft == approx(0.005 + 0.074 + 1.0 + 0.002 + 0.011)


def test_a_long_prompt_stalls_a_stream_by_its_chunk_unless_it_is_handed_off():
    def worst_gap(topology):
        return max(play(topology, ask(1, 8, 200), ask(2, 1000, 1, at=0.1))[0].gaps)

    assert worst_gap(Topology(0, 1, 512)) == approx(0.522)
    assert worst_gap(Topology(0, 1, 32)) == approx(0.042)
    assert worst_gap(Topology(1, 1, 512)) == approx(0.012)


@pytest.mark.parametrize("source", ["measured", "data sheet"], ids=["cpu", "gpu"])
def test_a_first_token_is_on_time_although_its_step_is_planned_behind_a_long_one(source):
    for tokens in range(1500, 1800, 20):
        pair = (ask(1, tokens, 1), ask(2, 900, 1, at=0.9))
        first, _ = play(Topology(0, 1, 512, auto=True), *pair, source=source)
        assert first.ttft <= 2


def test_a_gpu_plans_late_in_a_long_step_so_that_a_new_prompt_gets_into_the_next():
    pair = (ask(1, 2000, 1), ask(2, 10, 1, at=0.3))
    _, short = play(Topology(0, 1, 512), *pair, source="data sheet")
    assert short.planned + short.ttft == approx(0.005 + 2 * 0.522, abs=0.01)


def test_steps_grow_with_the_context_up_to_the_window():
    [full] = play(Topology(0, 1, 512), ask(1, 100, 50), per_context=1e-4)
    [slid] = play(Topology(0, 1, 512), ask(1, 100, 50), per_context=1e-4, windows=[32])
    assert full.gaps == approx([0.011 + 1e-4 * context for context in range(101, 150)])
    assert slid.gaps == approx([0.011 + 32e-4] * 49)


def test_a_chat_returns_to_the_node_that_has_its_last_turn_cached():
    first, second = play(Topology(0, 4, 512), ask(1, 300, 21, turns=2))
    assert second.account == first.account and second.prompt_tokens == 621
    assert second.ttft == approx(0.005 + 0.010 + (621 - 320) / 1000)


def test_nodes_of_one_machine_slow_each_other():
    pair = (ask(1, 8, 20), ask(2, 8, 40))
    _, sample = play(Topology(0, 2, 512, one_machine=True), *pair, crowding=0.5)
    assert (sample.gaps[0], sample.gaps[-1]) == approx((0.0165, 0.011))


def test_a_chunk_is_slowed_by_its_own_share():
    pair = (ask(1, 8, 200), ask(2, 100, 1, at=0.1))
    _, sample = play(Topology(0, 2, 512, one_machine=True), *pair, crowding=9, prompt_crowding=0.5)
    assert sample.ttft == approx(0.005 + 1.5 * 0.110)


def test_a_request_holds_up_the_step_under_way_once_however_many_chunks_it_has():
    stream, _ = play(Topology(0, 1, 11), ask(1, 8, 30), ask(2, 30, 1, at=0.1), intake_seconds=0.004)
    slow = [gap for gap in stream.gaps if gap > 0.0111]
    assert slow == approx([0.015, 0.021, 0.021, 0.021])


def test_a_node_that_has_the_whole_machine_does_not_pay_for_the_proxy_twice():
    costs = {"front_cpu_per_step": 0.001, "front_cpu_per_request": 0.04}
    pair = (ask(1, 8, 30), ask(2, 9, 1, at=0.1))
    stream, _ = play(Topology(0, 1, 512, one_machine=True), *pair, **costs)
    assert sorted(stream.gaps) == approx([0.011] * 28 + [0.021])


def test_jitter_keeps_the_mean_step_and_has_the_profiles_deviation():
    [sample] = play(Topology(0, 1, 512), ask(1, 8, 2000), jitter=0.01)
    assert fmean(sample.gaps) == approx(0.011, rel=0.01) and median(sample.gaps) < 0.0108
    assert pstdev(sample.gaps) == approx(0.01 * 0.011**0.5, rel=0.1)
    [wild] = play(Topology(0, 1, 512), ask(1, 8, 200), jitter=50.0)
    assert min(wild.gaps) > 0


def test_the_proxy_takes_cpu_time_from_nodes_only_while_none_is_idle():
    costs = {"front_cpu_per_token": 0.001, "front_cpu_per_request": 0.04}
    sessions = (ask(1, 8, 20), ask(2, 8, 90), ask(3, 8, 1, at=0.1))
    _, sample, _ = play(Topology(0, 2, 512, one_machine=True), *sessions, **costs)
    assert (sample.gaps[0], max(sample.gaps), sample.gaps[-1]) == approx((0.012, 0.032, 0.011))


def test_what_a_server_would_refuse_fails():
    too_long, following = play(Topology(1, 1, 512), ask(1, 2048, 1, turns=2))
    assert "max-model-len" in too_long.error and following.error
    crowd = simulate(profile_of(), Topology(0, 1, 512), uniform(4096 + 32 + 5, 1, 1))
    assert [sample.error for sample in crowd if sample.error] == ["HTTP 429"] * 5
    with pytest.raises(BenchError, match="cannot hold one request"):
        play(Topology(0, 1, 512), ask(1, 1, 1), kv_blocks=100)


def test_only_lone_turns_that_start_differently_share_nothing():
    assert share_nothing([ask(1, 8, 1), ask(2, 8, 1)])
    assert not share_nothing([ask(1, 8, 1), ask(1, 9, 1)])
    assert not share_nothing([ask(1, 8, 1, turns=2)])


def auto(prefill, decode, gap=100, first_token=2000):
    return Topology(prefill, decode, 512, True, itl_target=gap, ttft_target=first_token)


def test_a_prefill_node_borrows_a_chats_last_answer():
    _, second = play(Topology(1, 1, 512), ask(1, 160, 321, turns=2))
    assert second.prompt_tokens == 641 and second.ttft < 0.005 + 0.010 + 0.161 + 0.025


def test_a_request_that_comes_late_in_a_step_misses_the_next_one_too():
    def first_token(at):
        """The long prompt's steps take 0.11 s each, and begin at 0.005 s."""
        _, short = play(Topology(0, 1, 100), ask(1, 1000, 1), ask(2, 10, 1, at=at))
        return short.times[0]

    assert first_token(0.33 + 0.07) == approx(0.005 + 5 * 0.11)
    assert first_token(0.33 + 0.10) == approx(0.005 + 6 * 0.11)


@pytest.mark.parametrize(("nodes", "most"), [(2, 1.12), (4, 0.8)])
def test_idle_nodes_share_a_long_prompt_layer_by_layer(nodes, most):
    fleet = auto(1, nodes - 1, first_token=800)
    [sample] = play(fleet, ask(1, 2000, 2), windows=[None] * 30)
    assert 2.0 / nodes < sample.ttft < most


def test_agents_that_follow_a_split_prompt_do_not_compute_its_prefix_again():
    def last_first_token(agents):
        turns = [Turn((Piece(1, 3000), Piece(2 + n, 16)), 2) for n in range(agents)]
        sessions = [Session((turn,), at=0.1 * n) for n, turn in enumerate(turns)]
        samples = play(Topology(1, 1, 512, True), *sessions, max_model_len=4096, kv_blocks=2048)
        return max(each.times[0] for each in samples)

    assert last_first_token(5) < last_first_token(1) + 0.2


def test_short_prompts_that_follow_a_split_prompt_do_not_make_it_late():
    sessions = [ask(0, 2200, 2, at=0), *(ask(n, 150, 2, at=0.15 * n) for n in range(1, 8))]
    samples = play(Topology(1, 1, 512, True), *sessions, max_model_len=4096, kv_blocks=2048)
    assert max(each.ttft for each in samples) < 2


def test_a_stream_moves_off_a_crowded_node_without_a_long_gap():
    """In turns, one node gets all the long answers, which grow until its cache is nearly full."""
    sessions = [ask(name, 8, 5 if name % 2 else 300, at=0.02 * name) for name in range(8)]
    fleet = Topology(0, 2, 512, True, "round-robin")
    profile = profile_of(per_context=5e-5, kv_blocks=68, max_model_len=512)
    samples = Simulation(profile, fleet, frames_every_token=True).play(sessions)
    assert any(sample.account["moves"] for sample in samples)
    assert all(len(s.times) == s.output_tokens == s.max_tokens for s in samples)
    assert max(gap for sample in samples for gap in sample.gaps) < 0.07
    assert Simulation(profile, fleet, unshared=True).play(sessions) == samples


def test_nodes_switch_roles_when_the_load_is_all_prompts():
    sessions = [ask(name, 400, 2, at=0.15 * name) for name in range(80)]
    simulation = Simulation(profile_of(), auto(1, 3), unshared=True)
    simulation.play(sessions)
    assert [node.role.name for node in simulation.nodes.values()].count("prefill") > 1


def test_nodes_report_as_often_as_real_ones():
    from node.reporting import PAUSE_SECONDS

    assert REPORT_PAUSE_SECONDS == PAUSE_SECONDS


def test_a_run_ends_once_too_many_requests_have_waited_too_long():
    limit = MissLimit(lambda sample: sample.ttft < 0.3, 2, first_token=0.3)
    simulation = Simulation(profile_of(), Topology(0, 1, 512), limit)
    assert not simulation.play(uniform(5, 1000, 1)) and simulation.clock.now == approx(0.305)


def test_the_shortcuts_change_no_tokens_time_and_no_heartbeat(monkeypatch):
    """Where a request could find its own blocks again, the run starts anew with named blocks."""
    heard, plans, status, plan = [], [], SimulatedNode.status, Scheduler.plan
    monkeypatch.setattr(
        SimulatedNode, "status", lambda node: heard.append(status(node)) or heard[-1]
    )
    monkeypatch.setattr(Scheduler, "plan", lambda *given: plans.append(1) or plan(*given))
    restarts = splits = saved_plans = 0
    for seed in range(16):
        draw = random.Random(seed)
        profile = profile_of(
            per_context=draw.choice([0, 5e-5]),  # without it, many events fall at one time
            jitter=draw.choice([0, 0.02]),
            intake_seconds=draw.choice([0, 0.003]),
            source=draw.choice(["measured", "data sheet"]),
            block_size=4,
            kv_blocks=draw.choice([130, 2000, 2000]),
            max_model_len=500,
            max_num_seqs=draw.choice([2, 16, 16]),
        )
        shape = (draw.randrange(3), draw.randint(1, 3), draw.choice([8, 64]), draw.random() < 0.7)
        topology = Topology(*shape, itl_target=draw.choice([40, 100]), ttft_target=200)
        sessions = [
            ask(name, draw.randint(1, 250), draw.choice([1, 9, 30, 120]), at=0.25 * name)
            for name in range(8)
        ]
        heard.clear(), plans.clear()
        long_way = Simulation(profile, topology, frames_every_token=True)
        samples, statuses, planned = long_way.play(sessions), list(heard), len(plans)
        assert all(len(s.times) == s.output_tokens == s.max_tokens for s in samples), seed
        heard.clear(), plans.clear()
        try:
            quick = Simulation(profile, topology, unshared=True).play(sessions)
        except KeysNeeded:
            restarts += 1
            assert simulate(profile, topology, sessions) == samples, seed
        else:
            assert (quick, heard) == (samples, statuses), seed
            saved_plans += planned - len(plans)
            splits += long_way.proxy.metrics.routes["split"]._value.get()
    assert 0 < restarts < 8 and splits and saved_plans > 1000
