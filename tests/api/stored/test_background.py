"""Background responses. tests/cluster/test_lost_proxy.py kills a real proxy."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import pytest

from api.stored.store import StoreError
from protocol.errors import ApiError, Failure
from proxy.backend import SHUTTING_DOWN
from tests.support.response_streams import ROUTE, begin, comparable, resume
from tests.support.scripted_api import wait_until

ANSWER = (
    '<think>Hm</think>Née €<tool_call>{"name": "clock__now", "arguments": {"a": 1}}</tool_call>'
    '<tool_call>{"name": "run", "arguments": {"input": "a\\n\\u00e9"}}</tool_call>'
)
CLOCK = {"type": "namespace", "name": "clock", "tools": [{"type": "function", "name": "now"}]}
REQUEST = {"tools": [CLOCK, {"type": "custom", "name": "run"}], "top_logprobs": 1}


def paused(api, tokens=3, **fields):
    """Begin a response that stops after some tokens. Gives its stream, first events and id."""
    api.backend.pause_after = tokens
    stream = begin(api.http, **fields)
    seen = list(islice(stream, 5))
    return stream, seen, seen[0]["response"]["id"]


@contextmanager
def frozen(api):
    stopped, thawed = threading.Event(), threading.Event()
    api.loop.call_soon_threadsafe(lambda: (stopped.set(), thawed.wait()))
    stopped.wait()
    try:
        yield
    finally:
        thawed.set()


def go_on(api):
    api.backend.pause_after = math.inf


@pytest.mark.parametrize("fields", [{}, {"include_reasoning": False}])
def test_events_do_not_depend_on_how_tokens_were_batched(fleet, fields):
    streams = []
    for size in (1, 3, 1000):
        fleet.a.backend.say(ANSWER, batch_size=size)
        streams.append(comparable(list(begin(fleet.a.http, **REQUEST, **fields))))
    assert streams[0] == streams[1] == streams[2]


def test_it_goes_on_without_its_client_and_can_be_streamed_from_any_event(pair):
    a, b = pair
    stream, seen, id = paused(a)
    stream.close()
    assert b.http.get(f"{ROUTE}/{id}").json()["status"] == "in_progress"
    refused = b.http.post(ROUTE, json={"previous_response_id": id}).json()
    assert "still in progress" in refused["error"]["message"]
    following = resume(b.http, id, 1)
    assert list(islice(following, 3)) == seen[2:]
    go_on(a)
    whole = seen + list(following)
    assert [event["sequence_number"] for event in whole] == list(range(len(whole)))
    assert b.http.get(f"{ROUTE}/{id}").json() == whole[-1]["response"]
    for after in (-1, 7, len(whole) - 1):
        assert list(resume(b.http, id, after)) == whole[after + 1 :]
    [error] = resume(b.http, id, len(whole))
    assert error["param"] == "starting_after"
    assert b.http.post(f"{ROUTE}/{id}/cancel").json()["status"] == "completed"


def test_a_cancel_through_any_proxy_ends_the_job_and_keeps_the_output(pair):
    a, b = pair
    stream, seen, id = paused(a, tokens=1)
    cancelled = b.http.post(f"{ROUTE}/{id}/cancel").json()
    assert (cancelled["status"], cancelled["output"][0]["content"][0]["text"]) == ("cancelled", "H")
    whole = seen + list(stream)
    assert whole[-1]["response"] == cancelled and whole == list(resume(b.http, id))
    assert a.backend.streams[0].closed
    assert a.http.post(f"{ROUTE}/{id}/cancel").json() == cancelled


def test_a_client_that_was_ahead_of_the_store_still_gets_the_end_of_a_cancel(fleet, monkeypatch):
    async def unreachable(*_):
        raise StoreError("does not answer")

    stream, _, id = paused(fleet.a, tokens=1)
    with monkeypatch.context() as patch:
        patch.setattr(fleet.a.app.state.responses.store, "append", unreachable)
        fleet.a.backend.pause_after = 11
        assert len(list(islice(stream, 10))) == 10
        cancelled = fleet.b.http.post(f"{ROUTE}/{id}/cancel").json()
    assert [event["response"] for event in stream] == [cancelled]


def test_a_delete_ends_the_job_and_its_stream_for_good(pair):
    a, b = pair
    stream, _, id = paused(a)
    assert b.http.delete(f"{ROUTE}/{id}").json()["deleted"]
    assert list(stream)[-1]["code"] == "response_not_found"
    assert a.backend.streams[0].closed and a.http.get(f"{ROUTE}/{id}").status_code == 404


def test_a_refusal_has_its_status_and_a_later_failure_is_stored(pair):
    a, b = pair
    a.backend.refusal = ApiError(Failure(429, "Full"))
    assert a.http.post(ROUTE, json={"input": "Hi", "background": True}).status_code == 429
    a.backend.reset()
    a.backend.say("Hel", then=ApiError(Failure(503, "No node is left")))
    *_, error, last = begin(a.http)
    failed = b.http.get(f"{ROUTE}/{last['response']['id']}").json()
    assert failed["error"]["message"] == error["message"] == "No node is left"
    assert (failed["status"], failed["output"][0]["content"][0]["text"]) == ("failed", "Hel")


def test_one_of_two_proxies_adopts_it_and_the_frozen_one_then_follows(fleet):
    a, b = fleet.a, fleet.b
    with fleet.another() as c, ThreadPoolExecutor(4) as clients:
        for api, batch_size in ((a, 1), (b, 4), (c, 7)):
            api.backend.say(ANSWER, batch_size=batch_size)
        expected = comparable(list(begin(a.http, **REQUEST)))
        stream, seen, id = paused(a, tokens=10, **REQUEST)  # It stops inside the euro sign.
        seen += islice(stream, 10)
        with frozen(a):
            after = seen[-1]["sequence_number"]
            rests = list(clients.map(lambda api: list(resume(api.http, id, after)), [b, c, b, c]))
        a.backend.pause_after = 30  # It writes on, and finds that the response is not its own.
        rests.append(list(stream))
        [adopted] = b.backend.streams + c.backend.streams
    assert all(rest == rests[0] for rest in rests)
    assert comparable(seen + rests[0]) == expected
    assert adopted.job.choices[0].output and adopted.job.sampling == a.backend.job.sampling
    assert rests[0][-1]["kvrelay"]["failovers"] == 1


def test_a_proxy_that_stops_leaves_it_to_one_that_is_polled_and_has_room(fleet):
    with fleet.another() as leaving:
        stream, _, id = paused(leaving)
        stream.close()
    b = fleet.b
    b.backend.refusal = ApiError(Failure(429, "Full"))
    assert b.http.get(f"{ROUTE}/{id}").json()["status"] == "in_progress"
    *_, last, error = resume(b.http, id)
    assert (error["message"], error["sequence_number"]) == ("Full", last["sequence_number"])
    b.backend.refusal = None
    wait_until(lambda: b.http.get(f"{ROUTE}/{id}").json()["status"] == "completed")
    assert b.backend.job.choices[0].output == b.backend.encode("Hel")
    [message] = b.http.get(f"{ROUTE}/{id}").json()["output"]
    assert message["content"][0]["text"] == "Hello there, world!"


def test_one_that_outlasts_a_drain_is_left_to_another_proxy_and_not_failed(fleet):
    fleet.a.backend.say("Hel", then=ApiError(SHUTTING_DOWN))
    stream, seen, id = paused(fleet.a, tokens=2)
    fleet.a.backend.refusal = ApiError(SHUTTING_DOWN)
    go_on(fleet.a)
    *rest, error = stream
    assert error["code"] == "shutting_down"
    seen += [*rest, *resume(fleet.b.http, id, error["sequence_number"])]
    assert "".join(event.get("delta", "") for event in seen) == "Hello there, world!"


def test_streams_run_on_while_the_store_is_frozen_and_say_that_they_are_not_stored(fleet, caplog):
    a = fleet.a
    background, seen, id = paused(a)
    foreground, _, _ = paused(a, background=False)
    with fleet.valkey.frozen():
        go_on(a)
        seen += background
        whole = a.http.post(ROUTE, json={"input": "Hi"}).json()
        for response in (seen[-1]["response"], list(foreground)[-1]["response"], whole):
            assert (response["status"], response["store"]) == ("completed", False)
            assert response["kvrelay"]["ignored"] == ["store: the response store does not answer"]
        for fields in ({"background": True}, {"previous_response_id": id}):
            refused = a.http.post(ROUTE, json={"input": "Hi"} | fields)
            assert refused.json()["error"]["code"] == "response_store_unavailable"
    assert fleet.failures and "no answer within 2 s" in caplog.text
    assert all(stream.closed for stream in a.backend.streams)
    # What the store missed is drawn again.
    assert list(resume(fleet.b.http, id))[:-1] == seen[:-1]


def test_a_stream_outlasts_a_restart_of_the_store(fleet):
    stream, _, _ = paused(fleet.a)
    fleet.valkey.kill()
    fleet.valkey.start()
    go_on(fleet.a)
    last = list(stream)[-1]
    assert last["type"] == "response.completed"
    assert last["kvrelay"]["ignored"] == ["store: the response store has lost or evicted it"]
