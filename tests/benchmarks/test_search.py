"""The search and the races, against servers that are simulated here in virtual time."""

import asyncio
from contextlib import nullcontext
from itertools import count, groupby
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec import structs

from benchmarks.errors import BenchError
from benchmarks.load import search, workloads
from benchmarks.load.client import Sample
from benchmarks.load.generator import Run
from benchmarks.load.search import Ladder, highest
from benchmarks.options import Workload
from benchmarks.peers import Contender, Peers
from benchmarks.report.results import Report
from benchmarks.suites import compare, goodput, race
from benchmarks.suites.compare import verdict
from benchmarks.suites.race import Best, Race, Setups

TARGETS = {"ttft": 2000, "itl": 100}
EVEN = Workload(burstiness=float("inf"))


@pytest.mark.parametrize("start", [-30, -10, 0, 3, 10])
async def test_the_search_finds_the_highest_passing_rung_from_any_start(start):
    for limit in range(-12, 13):

        async def passes(rung, limit=limit):
            return rung <= limit

        expected = min(limit, 10) if limit >= -10 else None
        assert await highest(passes, start, 2, -10, 10) == expected


def server(capacity, gap=0.01, tires_after=None):
    """It takes `capacity` requests a second in order, and half as many once it is tired."""
    return SimpleNamespace(capacity=capacity, gap=gap, tires_after=tires_after, trials=[])


@pytest.fixture(autouse=True)
def virtual_play(monkeypatch):
    async def play(client, sessions, watch=None, **options):
        free, samples = 0, []
        for session in sessions:
            tired = client.tires_after and session.at > client.tires_after
            free = max(free, session.at) + (2 if tired else 1) / client.capacity
            times = [free, free + client.gap]
            samples.append(Sample(planned=session.at, times=times, ended=times[1], counted=True))
        run = Run(requests=len(sessions))
        for run.end in count(1):
            run.seconds = run.end
            run.samples = [each for each in samples if each.ended <= run.end]
            run.in_flight = {
                index: structs.replace(each, times=[], ended=0)
                for index, each in enumerate(samples)
                if each.planned <= run.end < each.ended
            }
            if len(run.samples) == len(samples) or (watch and watch(run)):
                break
        if watch:
            client.trials.append(run)
        return run

    monkeypatch.setattr(search, "play", play)


def ladder_of(client):
    return Ladder(Report(benchmark="test"), "server", client, workloads.source(EVEN), steps=2)


def whole(client):
    return [run for run in client.trials if len(run.samples) == run.requests]


def guessing(ladder, rung):
    """With None, it guesses from a burst, as it does in use."""
    if rung is not None:
        ladder._burst = AsyncMock(return_value=rung)
    return ladder


@pytest.mark.parametrize("guess", [None, -2, 4, 9])
async def test_a_search_from_a_guess_runs_only_its_result_in_full(guess):
    ladder = guessing(ladder_of(client := server(4.5)), guess)
    assert ladder.rate(await ladder.goodput(TARGETS)) == 4
    [run] = whole(client)
    assert run.requests == 161 and run.seconds >= 40
    assert all(
        len(other.started) < other.requests / 2 for other in client.trials if other is not run
    )


async def test_a_probe_that_began_well_is_not_a_result():
    ladder = guessing(ladder_of(server(4.5, tires_after=20)), 0)
    assert ladder.rate(await ladder.goodput(TARGETS)) == 2
    assert [each["rate"] for each in ladder.report.data["trials"] if each["passed"]] == [2]


async def test_a_search_from_an_earlier_result_is_not_led_astray_by_an_easy_beginning():
    ladder = ladder_of(client := server(4.5, tires_after=20))
    assert await ladder.goodput(TARGETS, start=2) == 2 and len(client.trials) == 2


async def test_a_rate_just_above_the_capacity_fails_for_its_queue():
    ladder = ladder_of(server(7.7))
    assert await ladder.goodput(TARGETS, beat=5) is None
    entry = ladder.report.data["trials"][-1]
    assert (entry["missed"], entry["failure"]) == (0, "the queue grew")


async def test_trials_are_judged_again_under_a_tighter_gap_target():
    ladder = ladder_of(client := server(4.5, gap=0.07))
    rung = await ladder.goodput({"ttft": 2000, "itl": 200})
    played = len(client.trials)
    assert await ladder.goodput(TARGETS, start=rung) == rung and len(client.trials) == played
    assert await ladder.goodput({"ttft": 2000, "itl": 50}, start=rung) is None


async def test_a_trial_that_gave_up_is_not_taken_to_fail_looser_targets():
    ladder = ladder_of(server(4.5, gap=0.15))
    assert await ladder.goodput(TARGETS, start=4) is None
    assert await ladder.goodput({"ttft": 2000, "itl": 200}, start=4) == 4


async def test_a_set_up_that_cannot_beat_the_best_costs_part_of_one_trial():
    assert await ladder_of(client := server(4.5)).goodput(TARGETS, beat=4) is None
    assert len(client.trials) == 1 and not whole(client)


async def test_an_overload_is_played_to_its_last_arrival_but_not_through_its_backlog():
    """The first 16 requests of 321 are good, before the queue is 2 s long."""
    good = await ladder_of(client := server(4)).good_rate(8, TARGETS)
    assert good == pytest.approx(8 * 16 / 321, rel=0.1) and 40 <= client.trials[0].seconds <= 43


@pytest.fixture
def fleet(monkeypatch):
    """Servers by chunk size, or else by `disaggregate`. It notes the options of each start."""
    fleet = SimpleNamespace(servers={}, starts=[])

    def ours(family, setting, model, cores, *words, **options):
        def start():
            fleet.starts.append(options)
            key = options.get("max_num_batched_tokens", options.get("disaggregate"))
            return nullcontext(fleet.servers[key])

        return Contender(family, setting, start)

    monkeypatch.setattr(race, "ours", ours)
    monkeypatch.setattr(goodput.standard, "sessions", lambda _, n, **__: workloads.source(EVEN)(n))
    return fleet


def setups(**options):
    return Setups(cores=2, colocated_nodes="2", search_steps=1, **options)


@pytest.mark.parametrize(
    ("default", "words", "result"), [(5, "Use the default", "met"), (1.5, "Stay coloc", "MISSED")]
)
async def test_compare_tells_the_default_only_its_targets_and_rates_it(
    fleet, default, words, result
):
    fleet.servers = {None: server(default), 32: server(5), "always": server(1.5)}
    report = Report(benchmark="compare")
    await compare.run(report, EVEN, setups(chunks="32"), Peers(), gap_targets="40")
    nodes = {"prefill": 1, "decode": 1, "ttft_target": 2000}
    assert fleet.starts[:2] == [nodes | {"itl_target": 100}, nodes | {"itl_target": 40}]
    assert [each["disaggregate"] for each in fleet.starts[2:]] == ["always"] * 2
    assert report.data["goodput"]["colocated"] == [4, 4] and report.verdict.startswith(words)
    assert report.targets[0][-1] == result and len(report.plots[-1].series) == 3


async def test_the_standard_workloads_are_each_held_against_their_best_fixed_set_up(fleet):
    fleet.servers = {None: server(5), 64: server(9, gap=0.07), 32: server(3), "always": server(1.5)}
    report = Report(benchmark="goodput")
    options = {"workloads": "short,flip", "gap_targets": "50,100"}
    await goodput.run(report, setups(chunks="64,32", overload=True), Peers(), **options)
    assert [row[:6] for row in report.tables[0].rows[2:]] == [
        ["flip", 100, 4, 8, "colocated (2 nodes, chunks of 64)", 0.5],
        ["flip", 50, 4, 2, "colocated (2 nodes, chunks of 32)", 2],
    ]
    assert [row[1] for row in report.targets[:2]] == ["0.500x", "1.00x"]
    assert report.targets[2][-1] == "MISSED"  # a queue in order collapses under overload
    assert len(fleet.starts) == 8 and not whole(fleet.servers["always"])


@pytest.mark.parametrize("chunks", ["32", ""])
async def test_the_default_takes_turns_with_the_first_fixed_set_up_or_else_peer(
    fleet, monkeypatch, chunks
):
    async def play(client, *given, **options):
        order.append(client.capacity)
        await asyncio.sleep(0)
        assert order[-1] == client.capacity, "two trials ran at once"
        return await virtual(client, *given, **options)

    virtual, order, fleet.servers = search.play, [], {None: server(5), 32: server(3)}
    monkeypatch.setattr(search, "play", play)
    peer = Contender("peer", "", lambda: nullcontext(server(2)))
    monkeypatch.setattr(Peers, "contenders", lambda *_: [peer])
    report, options = Report(benchmark="g"), {"workloads": "short", "gap_targets": "100"}
    await goodput.run(report, setups(chunks=chunks, always=False), Peers(), **options)
    assert len(list(groupby(order))) >= 6


async def test_a_set_up_that_won_while_the_machine_was_quicker_is_raced_again(fleet, monkeypatch):
    async def play(client, *given, **options):
        if client is fleet.servers[64]:  # From now on, every server is twice as quick.
            fleet.servers[None].capacity = 10
        return await virtual(client, *given, **options)

    virtual, fleet.servers = search.play, {None: server(5), 32: server(3), 64: server(10)}
    monkeypatch.setattr(search, "play", play)
    report, options = Report(benchmark="g"), {"workloads": "short", "gap_targets": "100"}
    await goodput.run(report, setups(chunks="32,64", always=False), Peers(), **options)
    assert report.tables[0].rows[0][2:6] == [8, 8, "colocated (2 nodes, chunks of 64)", 1]


async def test_an_interrupted_run_keeps_the_second_races_that_have_ended(fleet, monkeypatch):
    async def until_interrupted(race, heats, *rivals):
        if heats[0] in race.heats:
            return await run_default(race, heats, *rivals)
        fleet.servers[None].capacity = 10
        await run_default(race, heats[:1], *rivals)
        raise BenchError("interrupted")

    run_default, fleet.servers = Race.run_default, {None: server(5), 32: server(3), 64: server(10)}
    monkeypatch.setattr(Race, "run_default", until_interrupted)
    report, options = Report(benchmark="g"), {"workloads": "short", "gap_targets": "100,200"}
    with pytest.raises(BenchError, match="interrupted"):
        await goodput.run(report, setups(chunks="32,64", always=False), Peers(), **options)
    assert [row[5] for row in report.tables[0].rows] == [1, 0.5]
    [warning] = report.warnings
    assert "itl 100 ms" in warning and "did not take turns" in warning


async def test_an_overload_that_the_server_holds_is_not_passed_off_as_one(fleet, monkeypatch):
    async def after_a_busy_spell(ladder, *given):
        fleet.servers[None].capacity = 50
        return await good_rate(ladder, *given)

    good_rate, fleet.servers = Ladder.good_rate, {None: server(3)}
    monkeypatch.setattr(Ladder, "good_rate", after_a_busy_spell)
    report = Report(benchmark="compare")
    await compare.run(report, EVEN, setups(chunks="", always=False, overload=True), Peers())
    assert "no overload" in report.warnings[0]


async def test_fixed_set_ups_far_below_the_default_are_measured_last(fleet):
    fleet.servers = {None: server(9), "always": server(1.5)}
    report = Report(benchmark="goodput")
    await goodput.run(report, setups(chunks=""), Peers(), workloads="short", gap_targets="100")
    assert report.tables[0].rows[0][2:6] == [8, 1, "disaggregated (1+1 nodes)", 8]


@pytest.mark.parametrize(
    ("apart", "together", "words"),
    [
        ([4, 4], [2, 2], "Disaggregate. "),
        ([2, 2], [4, 4], "Stay colocated. "),
        ([2, 2], [2.3, 2.3], "Too close to call. "),
        ([0, 0], [0, 0], "no topology"),
        ([2, 2], [4, 1], "crosses 1 between gap targets of 50 and 100 ms; disaggregated leads"),
    ],
)
def test_the_verdict_is_plain(apart, together, words):
    apart, together = ([Best(0, rate, "x") for rate in rates] for rates in (apart, together))
    assert words in verdict(apart, together, [{"itl": 100}, {"itl": 50}], 0, 2**0.25)
