"""The whole proxy over real sockets, in front of stand-in nodes."""

import asyncio
import subprocess
import sys

import pytest
from typer.testing import CliRunner
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from api.replies.output import Output
from benchmarks.stand_in import RefusedError
from kvrelay import fleet
from protocol import wire
from protocol.errors import ApiError, Failure
from tests.support.cluster import Metrics
from tests.support.front import PROMPT, SECRET, proxy, until
from tests.support.scheduled import status as scheduled
from tests.support.stand_in import answer


def token_ids(events):
    return [t for event in events for c in event.get("choices", []) for t in c["token_ids"] or []]


@pytest.mark.parametrize(
    ("transfer", "source"), [("push", "pushed"), ("pull", "pulled"), ("store", "offloaded")]
)
async def test_a_request_is_answered_accounted_for_and_counted(transfer, source):
    async with proxy(transfer=transfer) as front:
        await front.join("prefill-0", tiers=["disk"])
        await front.join("decode-0", tiers=["disk"])
        reply = (await front.complete()).json()
        assert reply["choices"][0]["token_ids"] == answer(PROMPT, 1, 0, 5)
        assert reply["kvrelay"]["prefill_node"] == "prefill-0"
        assert reply["kvrelay"]["prompt_tokens"][source] == 3
        metrics = Metrics((await front.http.get("/metrics")).text)
        assert metrics("kvrelay_prompt_tokens_total", source=source) == 3
        assert metrics("kvrelay_requests_total", outcome="ok") == 1
        assert metrics("kvrelay_output_tokens_total") == 5
        assert metrics("kvrelay_first_token_seconds_count") == 1
        assert metrics("kvrelay_nodes", state="ready") == 2
        assert not front.dispatcher.jobs


async def test_a_prompt_that_is_hashed_off_the_loop_is_still_routed_to_its_cache():
    async with proxy() as front:
        await front.join("decode-0"), await front.join("decode-1")
        replies = [(await front.complete(prompt=[9] * 40_000)).json() for _ in range(2)]
        assert replies[0]["kvrelay"]["decode_node"] == replies[1]["kvrelay"]["decode_node"]


async def test_health_waits_for_every_expected_node_but_only_at_the_start():
    async with proxy(expect_nodes="prefill-0, decode-0") as front:
        decode = await front.join("decode-0")
        assert (await front.http.get("/health")).status_code == 503
        assert (await front.nodes())["prefill-0"]["state"] == "starting"
        for node, health in ((await front.join("prefill-0"), 200), (decode, 503)):
            assert (await front.http.get("/health")).status_code == 200
            front.links[node].cancel()
            await until(lambda n=node: not front.dispatcher.fleet.members[n.info.id].linked)
            assert (await front.http.get("/health")).status_code == health
        assert {node["state"] for node in (await front.nodes()).values()} == {"down"}


@pytest.mark.parametrize(
    ("info", "how", "reason"),
    [
        ({}, {"protocol": 99}, "protocol is 99 on the node but 2 on the proxy"),
        ({"tokenizer": "other"}, {}, "tokenizer is other on decode-1 but"),
        ({"layout": {"block_size": 8}}, {}, "block_size is 8 on decode-1 but 16 on decode-0"),
        ({"kv_blocks": "many"}, {}, "not a valid Join"),
    ],
)
async def test_a_node_that_does_not_fit_is_told_why(info, how, reason):
    async with proxy() as front:
        await front.join("decode-0")
        with pytest.raises(RefusedError, match=reason):
            await front.stand_in("decode-1", **info).serve(front.url, **{"secret": SECRET} | how)
        assert list(await front.nodes()) == ["decode-0"]


async def test_a_web_page_or_a_gateways_client_cannot_open_a_link():
    async with proxy(cluster_secret=None) as front:
        with pytest.raises(InvalidStatus, match="403"):
            await connect(f"ws{front.url[4:]}{wire.LINK_PATH}", proxy=None)


@pytest.mark.parametrize("fault", ["kill", "freeze", "drain", "unhealthy", "garbage"])
async def test_a_stream_is_unchanged_by_the_loss_of_its_node(fault):
    async with proxy(peer_timeout=1.5) as front:
        node = await front.join("decode-0", step_seconds=0.02)
        stream = front.events(max_tokens=2000)
        events = [await anext(stream)]
        await front.join("decode-1")
        match fault:
            case "kill":
                front.links[node].cancel()
            case "freeze":
                node.awake.clear()
            case "drain":
                assert (await front.control("decode-0/drain")).json()["state"] == "draining"
                await front.links[node]
            case "unhealthy":
                node.report(unhealthy="stuck")
            case "garbage":
                node.report(running="many")
        events += [event async for event in stream]
        assert token_ids(events) == answer(PROMPT, 1, 0, 2000)
        assert events[-1]["usage"]["completion_tokens"] == 2000
        assert events[-1]["kvrelay"]["failovers"] == 1
        if fault == "freeze":
            node.awake.set()
            await until(lambda: len(front.dispatcher.fleet.ready) == 2 and not node.running)


async def test_a_stop_string_in_the_middle_of_a_stream_ends_it_as_it_ends_a_whole_answer():
    async with proxy() as front:
        node = await front.join("decode-0", step_seconds=0.002)
        text = (await front.complete(max_tokens=30)).json()["choices"][0]["text"]
        stop = text[20:26]
        events = [event async for event in front.events(max_tokens=60_000, stop=stop)]
        choices = [choice for event in events for choice in event["choices"]]
        assert "".join(choice["text"] for choice in choices) == text.partition(stop)[0]
        assert choices[-1]["finish_reason"] == "stop" and "kvrelay" in events[-1]
        await until(lambda: not node.running and not front.dispatcher.jobs)


async def test_an_error_in_writing_a_token_ends_only_its_own_stream(monkeypatch):
    add = Output.add

    def add_or_fail(output, token):
        if output.count == 5 and token.logprob:
            raise ApiError(Failure(502, "Broken."))
        add(output, token)

    async def read(**fields):
        return [event async for event in front.events(max_tokens=20, **fields)]

    monkeypatch.setattr(Output, "add", add_or_fail)
    async with proxy() as front:
        await front.join("decode-0", step_seconds=0.005)
        broken, whole = await asyncio.gather(read(logprobs=0), read())
        assert broken[-1]["error"]["message"] == "Broken."
        assert token_ids(whole) == answer(PROMPT, 1, 0, 20)


async def test_a_client_that_stops_reading_is_dropped_and_its_work_is_stopped():
    async with proxy(slow_client_timeout=0.2, served_model_name="m" * 50_000) as front:
        node = await front.join("decode-0", step_seconds=0.001)
        stream = front.events(max_tokens=60_000, model="m" * 50_000)
        await anext(stream)
        await until(lambda: not node.running and not front.dispatcher.jobs)
        assert front.dispatcher.metrics.output_tokens._value.get() < 10_000
        await stream.aclose()


async def test_a_client_that_hangs_up_stops_the_work():
    async with proxy() as front:
        node = await front.join("decode-0", step_seconds=0.02)
        stream = front.events(max_tokens=60_000)
        await anext(stream)
        await stream.aclose()
        await until(lambda: not node.running and not front.dispatcher.jobs)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 500])
async def test_a_nodes_error_reaches_the_client_with_its_status(status, stream):
    async with proxy() as front:
        node = await front.join("decode-0")
        node.fail = lambda job: Failure(status, "the cause")
        response = await front.complete(stream=stream)
        assert response.status_code == status
        assert "the cause" in response.json()["error"]["message"]


async def test_with_no_node_a_request_gets_503_or_the_node_that_comes_in_time():
    async with proxy(node_wait_timeout=0.25, sse_keep_alive=0.01) as front:
        assert (await front.complete(stream=True)).status_code == 503
    async with proxy() as front:
        request = asyncio.create_task(front.complete())
        await until(lambda: front.dispatcher.queue)
        await front.join("decode-0")
        assert (await request).status_code == 200


async def test_overload_is_429_with_retry_after():
    async with proxy(max_queued_requests=0) as front:
        await front.join("decode-0", step_seconds=0.02, max_num_seqs=1)
        streams = [front.events(max_tokens=60_000) for _ in range(2)]
        for stream in streams:
            await anext(stream)
        response = await front.complete()
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        for stream in streams:
            await stream.aclose()


async def test_a_client_cannot_choose_a_nodes_peer():
    async with proxy() as front:
        node = await front.join("decode-0")
        await front.complete(kv_transfer_params={"remote_host": "elsewhere.invalid"})
        submit = node.received[-1]
        assert (submit.handoff, submit.job.kv_transfer_params) == (None, None)


@pytest.mark.parametrize("allowed_origins", [None, "*"])
async def test_a_web_page_cannot_change_a_fleet_that_has_no_secret(allowed_origins):
    async with proxy(cluster_secret=None, allowed_origins=allowed_origins) as front:
        await front.join("decode-0")
        path = "/cluster/nodes/decode-0/drain"
        response = await front.http.post(path, headers={"Origin": "https://site.example"})
        assert response.status_code == 403
        assert (await front.http.post(path)).status_code == 202


async def test_the_key_opens_the_view_and_only_the_secret_changes_the_fleet():
    async with proxy(api_key="key") as front:
        await front.join("decode-0")
        for token, status in (("key", 200), (SECRET, 200), ("wrong", 401)):
            response = await front.http.get(
                "/cluster", headers={"Authorization": f"Bearer {token}"}
            )
            assert response.status_code == status
        assert (await front.http.get("/health")).status_code == 200
        assert (await front.control("decode-0/drain", "key")).status_code == 401
        assert (await front.control("decode-0/role", "key", role="prefill")).status_code == 401
        assert (await front.control("decode-9/drain")).status_code == 404
        assert (await front.control("decode-0/role", role="boss")).status_code == 400
        assert (await front.control("decode-0/role", role="prefill")).json()["role"] == "prefill"


async def test_a_draining_proxy_finishes_its_streams_and_refuses_new_ones():
    async with proxy() as front:
        node = await front.join("decode-0", step_seconds=0.02)
        stream = front.events(max_tokens=2000)
        events = [await anext(stream)]
        front.proxy.drain()
        assert (await front.http.get("/health")).status_code == 503
        refused = await front.complete()
        assert (refused.status_code, refused.headers["connection"]) == (503, "close")
        node.step_seconds = 0
        events += [event async for event in stream]
        assert token_ids(events) == answer(PROMPT, 1, 0, 2000)
        await front.serving


async def test_during_its_drain_delay_a_proxy_serves_each_connection_once_more():
    async with proxy(drain_delay=300) as front:
        await front.join("decode-0")
        assert "connection" not in (await front.complete()).headers
        front.proxy.drain()
        await until(lambda: front.proxy.catalog.is_leaving)
        last = await front.complete()
        assert (last.status_code, last.headers["connection"]) == (200, "close")
        assert (await front.http.get("/health")).status_code == 503


async def test_a_draining_proxy_closes_idle_connections_while_its_streams_go_on():
    async with proxy() as front:
        await front.join("decode-0", step_seconds=0.02)
        reader, writer = await asyncio.open_connection("127.0.0.1", front.http.base_url.port)
        writer.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await reader.readuntil(b"}")
        stream = front.events(max_tokens=60_000)
        await anext(stream)
        front.proxy.drain()
        assert await asyncio.wait_for(reader.read(), 30) == b""
        assert "error" not in await anext(stream)
        await stream.aclose()
        writer.close()


async def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event():
    async with proxy(drain_timeout=0) as front:
        await front.join("decode-0", step_seconds=0.02)
        stream = front.events(max_tokens=60_000)
        await anext(stream)
        front.proxy.drain()
        assert [event async for event in stream][-1]["error"]["code"] == "shutting_down"


def test_the_proxy_loads_neither_torch_nor_numpy():
    code = "import sys, proxy.main; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_the_wanted_sizes_and_the_role_changes_are_shown():
    async with proxy() as front:
        nodes = [await front.join(name) for name in ("prefill-0", "decode-0", "decode-1")]
        cluster = (await front.http.get("/cluster")).json()
        assert cluster["wanted_nodes"] is None
        assert cluster["why_roles_stay"] == "prefill-0 does not report its work"
        assert "kvrelay_wanted_nodes{" not in (await front.http.get("/metrics")).text

        for node in nodes:
            node.report(**scheduled())
        await until(front.dispatcher.pools.needed)
        nodes[1].report(role="prefill", role_reason="prompts needed it")
        await until(lambda: front.dispatcher.fleet.role_changes)
        assert (await front.control("prefill-0/role", role="decode")).json()["role_pinned"]
        cluster = (await front.http.get("/cluster")).json()
        assert cluster["wanted_nodes"] == {"prefill": 1, "decode": 1}
        assert [
            (each["node"], each["role"], each["reason"]) for each in cluster["role_changes"]
        ] == [
            ("prefill-0", "decode", None),
            ("decode-0", "prefill", "prompts needed it"),
        ]
        metrics = Metrics((await front.http.get("/metrics")).text)
        assert metrics("kvrelay_wanted_nodes", role="decode") == 1

        shown = await asyncio.to_thread(
            CliRunner().invoke, fleet.app, ["status", "--url", front.url]
        )
        assert len(shown.stdout.splitlines()) == 4
        assert "The load wants 1 prefill and 1 decode nodes." in shown.stderr
