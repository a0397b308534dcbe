"""What the dashboard is told, from the real dispatcher under a virtual clock."""

import gc
import random
import weakref

import msgspec
import pytest
from pytest import approx

from protocol.errors import Failure
from protocol.jobs import PromptTokens, Seconds, Speculation
from proxy.dashboard.history import MAX_REQUESTS, MAX_RUNNING_SHOWN, POINTS, WINDOWS, History
from proxy.dashboard.series import Latencies
from tests.support.dispatch import Rig


class Watched(Rig):
    """It reads and closes requests as the proxy's streams do."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.history = History(self.now)
        self.entries = {}

    def ask(self, *args, **kwargs):
        tracked = super().ask(*args, **kwargs)
        self.entries[tracked] = self.history.open(tracked, unix_time=1e9 + self.now)
        return tracked

    def emit(self, tracked, *, at, finish=None):
        self.now = at
        self.node_of(tracked).emit(9, job=tracked.attempt.job, finish=finish)
        self.entries[tracked].note_unread()
        tracked.read()

    def close(self, tracked):
        self.history.close(self.entries.pop(tracked), self.now)
        self.dispatcher.release(tracked, self.now)

    def answer(self, **account):
        tracked = self.ask()
        self.node_of(tracked).serve(**account)
        self.emit(tracked, at=self.now, finish="length")
        self.close(tracked)

    def shown(self, window=60, follow=()):
        self.history.tick(self.now)
        described = self.history.describe(window, self.now, follow)
        return msgspec.json.decode(msgspec.json.encode(described))

    def request(self):
        (request,) = self.shown()["requests"]
        return request


def handoff(prefill_node="p", **sources):
    tokens = PromptTokens(computed=1, **sources)
    return {"prefill_node": prefill_node, "transport": "nixl", "prompt_tokens": tokens}


def of_attempts(request, name):
    return [attempt[name] for attempt in request["attempts"]]


def test_a_request_is_followed_from_the_queue_to_its_last_token():
    rig = Watched()
    tracked = rig.ask(range(10))
    rig.now = 1
    assert rig.request()["spans"] == [["queue", 0, 1]]
    node = rig.join("d")
    rig.now = 2
    assert rig.request()["spans"] == [["queue", 0, 1], ["prompt", 1, 2]]
    node.serve(cached_tokens=4, seconds=Seconds(0.5, 2, 0.25), **handoff(local=4, pushed=5))
    rig.emit(tracked, at=4)
    assert rig.request()["outcome"] == "running"
    rig.emit(tracked, at=6, finish="length")
    rig.now = 8
    rig.close(tracked)

    request, shown = rig.request(), rig.shown()
    assert request["spans"] == [
        ["queue", 0, 1],
        ["queue", 1, 1.5],
        ["prefill", 1.5, 3.5],
        ["transfer", 3.5, 3.75],
        ["decode", 4, 6],
    ]
    assert (request["outcome"], request["seconds"], request["first_token"]) == ("ok", 6, 4)
    assert of_attempts(request, "nodes") == [["p", "d"]]
    counts = {name: count for name, count in shown["total"]["counts"].items() if count}
    assert counts == {
        "ok": 1,
        "prompt": 10,
        "cached": 4,
        "local": 4,
        "pushed": 5,
        "computed": 1,
        "output": 2,
    }
    assert shown["total"]["seconds"] == 8
    assert shown["total"]["first_token"]["p50"] == approx(4, rel=0.021)
    assert shown["total"]["token_gap"]["p99"] == approx(2, rel=0.021)


def test_a_failover_shows_as_the_silence_that_it_caused_and_the_prompt_counts_once():
    rig = Watched()
    first = rig.join("d0")
    tracked = rig.ask()
    second = rig.join("d1")
    first.serve(load_failures=1, **handoff(pushed=2))
    rig.emit(tracked, at=1)
    rig.emit(tracked, at=2)
    first.die()
    rig.now = 3
    assert rig.request()["spans"][-1] == ["stall", 2, 3]
    second.serve(**handoff(pulled=4))
    rig.emit(tracked, at=5)
    rig.emit(tracked, at=6, finish="length")
    rig.close(tracked)

    request, shown = rig.request(), rig.shown()
    assert request["spans"] == [["decode", 1, 2], ["decode", 5, 6], ["stall", 2, 5]]
    assert of_attempts(request, "incidents") == [
        [
            {"kind": "load_failure", "at": 1, "node": "d0"},
            {"kind": "failover", "at": 2, "node": "d0", "cause": "link_closed"},
        ],
        [],
    ]
    counts = shown["total"]["counts"]
    assert (counts["prompt"], counts["failovers"], counts["load_failures"]) == (3, 1, 1)
    flows = [(flow["to"], flow["tokens"], flow["load_failures"]) for flow in shown["flows"]]
    assert flows == [("d1", 4, 0), ("d0", 2, 1)]


def test_each_attempt_keeps_its_own_nodes_sources_and_times():
    rig = Watched()
    first = rig.join("d0")
    tracked = rig.ask()
    second = rig.join("d1")
    first.serve(load_failures=1, seconds=Seconds(0, 0.5, 0.25), **handoff("p0", pushed=2))
    rig.emit(tracked, at=1)
    rig.emit(tracked, at=2)
    rig.now = 4
    first.die()
    second.serve(cached_tokens=2, seconds=Seconds(1, 2, 0), **handoff("p1", local=2))
    rig.emit(tracked, at=7, finish="length")
    rig.close(tracked)

    request = rig.request()
    assert (request["first_token"], request["cached_tokens"]) == (1, 0)
    assert of_attempts(request, "nodes") == [["p0", "d0"], ["p1", "d1"]]
    assert of_attempts(request, "output_tokens") == [2, 1]
    assert of_attempts(request, "cached_tokens") == [0, 2]
    assert of_attempts(request, "spans") == [
        [["prefill", 0, 0.5], ["transfer", 0.5, 0.75], ["decode", 1, 2]],
        [["queue", 4, 5], ["prefill", 5, 7]],
    ]
    early, late = of_attempts(request, "account")
    assert early["seconds"] == {"queue": 0, "prefill": 0.5, "transfer": 0.25, "first_token": 1}
    assert late["seconds"] == {"queue": 1, "prefill": 2, "transfer": 0, "first_token": 3}
    assert (early["prompt_tokens"]["pushed"], late["prompt_tokens"]["local"]) == (2, 2)
    assert (early["load_failures"], late["load_failures"]) == (1, 0)


def test_a_stream_that_loses_two_nodes_in_a_row_has_one_silence():
    rig = Watched()
    rig.join("d0").serve(rig.ask().attempt.job)
    (tracked,) = rig.entries
    for name in ("d1", "d2", "d3"):
        rig.join(name)
    rig.emit(tracked, at=1)
    for rig.now in (2, 3):
        rig.node_of(tracked).die()
    rig.node_of(tracked).serve()
    rig.emit(tracked, at=5)
    assert [span for span in rig.request()["spans"] if span[0] == "stall"] == [["stall", 1, 5]]


@pytest.mark.parametrize("fault", ["decode", "prefill", "load"])
def test_a_troubled_request_is_listed_and_counted_while_it_runs_behind_many_newer_ones(fault):
    rig = Watched()
    prefill, decode = rig.join("p"), rig.join("d0")
    tracked = rig.ask(range(100))
    if fault == "load":
        decode.serve(load_failures=1)
        rig.emit(tracked, at=1)
    else:
        (decode if fault == "decode" else prefill).die()
    rig.join("d1")
    for _ in range(2 * MAX_RUNNING_SHOWN):
        rig.ask()
    shown = rig.shown()
    (troubled,) = (request for request in shown["requests"] if request["troubled"])
    assert (troubled["number"], troubled["outcome"]) == (0, "running")
    (incident,) = troubled["attempts"][0]["incidents"]
    kinds = {"decode": "failover", "prefill": "prefill_lost", "load": "load_failure"}
    assert incident["kind"] == kinds[fault]
    assert shown["total"]["counts"]["failovers"] == (fault == "decode")


def test_a_row_that_a_page_follows_is_reported_to_its_end_however_many_come_after():
    rig = Watched()
    node = rig.join("d")
    tracked = rig.ask()
    node.serve()
    assert rig.request()["outcome"] == "running"

    def outcomes(**how):
        return [r["outcome"] for r in rig.shown(**how)["requests"] if r["number"] == 0]

    for _ in range(MAX_RUNNING_SHOWN):
        rig.ask()
    assert (outcomes(), outcomes(follow={0})) == ([], ["running"])
    rig.emit(tracked, at=1, finish="length")
    rig.close(tracked)
    for _ in range(MAX_REQUESTS):
        rig.answer()
    assert (outcomes(), outcomes(follow={0})) == ([], ["ok"])


def test_attempts_that_gave_no_token_show_as_lost_and_count_although_the_request_fails():
    rig = Watched(max_retries=2)
    node = rig.join("d")
    tracked = rig.ask()
    for rig.now in (1, 3, 4):
        node.say(failed=[(node.job.id, Failure(500, "broken"))])
    rig.close(tracked)
    request = rig.request()
    assert request["spans"][-3:] == [["stall", 0, 1], ["stall", 1, 3], ["stall", 3, 4]]
    kinds = [incident["kind"] for (incident,) in of_attempts(request, "incidents")]
    assert kinds == ["failover", "failover", "gave_up"]
    assert request["outcome"] == "failed"
    assert request["failure"]["message"] == "broken (gave up after 3 tries)"
    assert rig.shown()["total"]["counts"]["failovers"] == 2


def test_a_client_that_leaves_is_counted_once_as_cancelled():
    rig = Watched()
    rig.join("d")
    tracked = rig.ask()
    rig.history.close(rig.entries[tracked], rig.now)
    rig.close(tracked)
    assert (rig.request()["outcome"], of_attempts(rig.request(), "nodes")) == ("cancelled", [["d"]])
    assert rig.shown()["total"]["counts"]["cancelled"] == 1


def test_nothing_that_a_client_wrote_outlives_its_request():
    rig = Watched()
    node = rig.join("d")
    tracked = rig.ask([424242] * 3, salt="private salt")
    node.say(failed=[(node.job.id, Failure(400, "The grammar 'private' is wrong.", "bad"))])
    rig.close(tracked)
    assert rig.request()["failure"]["code"] == "bad"
    assert "private" not in str(rig.shown())
    assert "424242" not in str(rig.shown())
    kept = weakref.ref(tracked)
    del tracked
    gc.collect()
    assert kept() is None


def test_the_history_is_bounded_and_trouble_is_not_pushed_out_by_what_went_well():
    rig = Watched()
    rig.join("d")
    rig.answer(load_failures=1)
    for _ in range(3 * MAX_REQUESTS):
        rig.now += 40
        rig.answer()
        rig.history.tick(rig.now)
    for _ in range(2 * MAX_REQUESTS):
        rig.ask()
    requests = rig.shown()["requests"]
    assert len(requests) == MAX_RUNNING_SHOWN + MAX_REQUESTS + 1
    assert (requests[-1]["number"], requests[-1]["troubled"]) == (0, True)
    for window in WINDOWS:
        shown = rig.shown(window)
        assert 0 < len(shown["plots"]["points"]) <= POINTS
        assert shown["total"]["counts"]["ok"] == approx(window / 40, abs=1)


@pytest.mark.parametrize(("transport", "tokens"), [("nixl", 5), ("store", 7)])
def test_a_flow_counts_what_its_transport_moved_and_fades_after_a_minute(transport, tokens):
    rig = Watched()
    rig.join("d")
    rig.answer(**handoff(local=11, pushed=2, pulled=3, offloaded=7) | {"transport": transport})
    seen = []
    for rig.now in (1, 30, 61):
        seen.append([(flow["tokens"], flow["active"]) for flow in rig.shown()["flows"]])
    assert seen == [[(tokens, True)], [(tokens, False)], []]


def test_percentiles_are_within_two_percent_at_any_scale():
    draw = random.Random(1)
    for scale in (1e-3, 1, 1e3):
        values = sorted(scale * draw.lognormvariate(0, 1) for _ in range(1000))
        latencies = Latencies()
        for value in values:
            latencies.add(value)
        assert latencies.describe() == approx({"p50": values[499], "p99": values[989]}, rel=0.022)
    assert Latencies().describe() == {"p50": None, "p99": None}


def test_drafts_count_for_their_attempt_and_for_the_whole_request():
    rig = Watched()
    rig.join("d0"), rig.join("d1")
    tracked = rig.ask()
    for counts, finish in ((Speculation(5, 2), None), (Speculation(4, 4), "length")):
        node, job = rig.node_of(tracked), tracked.attempt.job
        node.serve(job)
        node.say(drafts=[(job.id, counts), ("another job", counts)])
        rig.emit(tracked, at=rig.now + 1, finish=finish)
        if not finish:
            node.die()
    assert tracked.served.account.speculation == Speculation(9, 6)
    shown = rig.shown()
    assert [shown["total"]["counts"][name] for name in ("drafted", "accepted")] == [9, 6]
    attempts = shown["requests"][0]["attempts"]
    assert [each["account"]["speculation"]["accepted"] for each in attempts] == [2, 4]
