"""What the dashboard is told, from the real dispatcher under a virtual clock."""

import gc
import random
import weakref

import msgspec
import pytest
from pytest import approx

from api.errors import Failure
from api.jobs import PromptTokens, Seconds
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
        ticket = super().ask(*args, **kwargs)
        self.entries[ticket] = self.history.open(ticket, unix_time=1e9 + self.now)
        return ticket

    def emit(self, ticket, *, at, finish=None):
        self.now = at
        self.node_of(ticket).emit(9, job=ticket.attempt.job, finish=finish)
        self.entries[ticket].note_unread()
        ticket.read()

    def close(self, ticket):
        self.history.close(self.entries.pop(ticket), self.now)
        self.dispatcher.release(ticket, self.now)

    def answer(self, **account):
        ticket = self.ask()
        self.node_of(ticket).serve(**account)
        self.emit(ticket, at=self.now, finish="length")
        self.close(ticket)

    def shown(self, window=60):
        self.history.tick(self.now)
        return msgspec.json.decode(msgspec.json.encode(self.history.describe(window, self.now)))

    def request(self):
        (request,) = self.shown()["requests"]
        return request


def handoff(**sources):
    tokens = PromptTokens(computed=1, **sources)
    return {"prefill_node": "p", "transport": "nixl", "prompt_tokens": tokens}


def test_a_request_is_followed_from_the_queue_to_its_last_token():
    rig = Watched()
    ticket = rig.ask(range(10))
    rig.now = 1
    assert rig.request()["spans"] == [["queue", 0, 1]]
    node = rig.join("d")
    rig.now = 2
    assert rig.request()["spans"] == [["queue", 0, 1], ["prompt", 1, 2]]
    node.serve(cached_tokens=4, seconds=Seconds(0.5, 2, 0.25), **handoff(local=4, pushed=5))
    rig.emit(ticket, at=4)
    assert rig.request()["outcome"] == "running"
    rig.emit(ticket, at=6, finish="length")
    rig.now = 8
    rig.close(ticket)

    request, shown = rig.request(), rig.shown()
    assert request["spans"] == [
        ["queue", 0, 1.5],
        ["prefill", 1.5, 3.5],
        ["transfer", 3.5, 3.75],
        ["decode", 4, 6],
    ]
    assert (request["outcome"], request["seconds"], request["nodes"]) == ("ok", 6, ["p", "d"])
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
    ticket = rig.ask()
    second = rig.join("d1")
    first.serve(load_failures=1, **handoff(pushed=2))
    rig.emit(ticket, at=1)
    rig.emit(ticket, at=2)
    first.die()
    rig.now = 3
    assert rig.request()["spans"][-1] == ["stall", 2, 3]
    second.serve(**handoff(pulled=4))
    rig.emit(ticket, at=5)
    rig.emit(ticket, at=6, finish="length")
    rig.close(ticket)

    request, shown = rig.request(), rig.shown()
    assert request["spans"] == [["decode", 1, 6], ["stall", 2, 5]]
    assert request["incidents"] == [
        {"kind": "load_failure", "at": 1},
        {"kind": "failover", "at": 2, "node": "d0", "cause": "link_closed"},
    ]
    counts = shown["total"]["counts"]
    assert (counts["prompt"], counts["failovers"], counts["load_failures"]) == (3, 1, 1)
    flows = [(flow["to"], flow["tokens"], flow["load_failures"]) for flow in shown["flows"]]
    assert flows == [("d1", 4, 0), ("d0", 2, 1)]


def test_attempts_that_gave_no_token_show_as_lost_and_count_although_the_request_fails():
    rig = Watched(max_retries=2)
    node = rig.join("d")
    ticket = rig.ask()
    for rig.now in (1, 3, 4):
        node.say(failed=[(node.job.id, Failure(500, "broken"))])
    rig.close(ticket)
    request = rig.request()
    assert request["spans"][-2:] == [["stall", 0, 1], ["stall", 1, 3]]
    assert request["outcome"] == "failed"
    assert request["failure"]["message"] == "broken (gave up after 3 tries)"
    assert rig.shown()["total"]["counts"]["failovers"] == 2


def test_a_client_that_leaves_is_counted_once_as_cancelled():
    rig = Watched()
    rig.join("d")
    ticket = rig.ask()
    rig.history.close(rig.entries[ticket], rig.now)
    rig.close(ticket)
    assert (rig.request()["outcome"], rig.request()["nodes"]) == ("cancelled", ["d"])
    assert rig.shown()["total"]["counts"]["cancelled"] == 1


def test_nothing_that_a_client_wrote_outlives_its_request():
    rig = Watched()
    node = rig.join("d")
    ticket = rig.ask([424242] * 3, salt="private salt")
    node.say(failed=[(node.job.id, Failure(400, "The grammar 'private' is wrong.", "bad"))])
    rig.close(ticket)
    assert rig.request()["failure"]["code"] == "bad"
    assert "private" not in str(rig.shown())
    assert "424242" not in str(rig.shown())
    kept = weakref.ref(ticket)
    del ticket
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
    assert (requests[-1]["number"], requests[-1]["account"]["load_failures"]) == (0, 1)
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
