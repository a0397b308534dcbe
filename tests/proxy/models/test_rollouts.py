"""Whole proxies, with nodes whose every token tells which weights wrote it."""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack

import pytest
from typer.testing import CliRunner

from api.model.files import ModelFiles
from api.settings import ServiceSettings
from benchmarks.servers import free_port
from kvrelay.cli import app
from protocol import wire
from protocol.rollout import Rule
from proxy.models import catalog
from proxy.models.version import version_id
from tests.support.checkpoints import tiny_model
from tests.support.cluster import Metrics
from tests.support.front import SECRET, proxy, until
from tests.support.scripted_node import ScriptedNodes

OLD, NEW, OTHER = 70, 71, 72
OPERATOR = {"Authorization": f"Bearer {SECRET}"}
PATIENT = {"peer_timeout": 30, "node_wait_timeout": 60}


@pytest.fixture
async def nodes(monkeypatch):
    monkeypatch.setattr(wire, "REFUSED_RETRY_SECONDS", 0.05)
    async with ScriptedNodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    """A model with another tokenizer and another template than `tiny_model()`."""
    folder = shutil.copytree(tiny_model(vocab_size=640), tmp_path_factory.mktemp("m") / "unlike")
    (folder / "chat_template.jinja").write_text("<new>{{ messages[-1].content }}")
    return folder


def text_of(folder, prompt):
    return ModelFiles.load(ServiceSettings(model=str(folder))).tokenizer.decode(prompt)


async def seen(front, condition):
    """Wait for /cluster to be as wanted, and return what `condition` makes of it."""
    async with asyncio.timeout(60):
        while not (found := condition((await front.http.get("/cluster", headers=OPERATOR)).json())):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return found


async def ready(front, *ids):
    def are_ready(cluster):
        states = {node["id"]: node for node in cluster["nodes"] if node["state"] == "ready"}
        return set(ids) <= states.keys() and states[ids[-1]]["version"]

    return await seen(front, are_ready)


async def refused(front, id):
    return await seen(front, lambda c: next((n for n in c["refused"] if n["id"] == id), None))


def shares(cluster):
    return {each["id"]: each["share"] for each in cluster["models"][0]["versions"]}


async def order(front, version, verb, **body):
    return await front.http.post(f"/cluster/versions/{version}/{verb}", json=body, headers=OPERATOR)


async def command(front, *words):
    options = ["--url", front.url, "--cluster-secret", SECRET]
    result = await asyncio.to_thread(CliRunner().invoke, app, [*words, *options])
    return str(result.exception) if result.exception else result.output


async def chat(front, *turns, model="m", **fields):
    """The token that answered, and the version in the account."""
    messages = [{"role": "user", "content": turn} for turn in turns or ["Hi"]]
    body = {"model": model, "messages": messages, "max_tokens": 2, "return_token_ids": True}
    reply = (await front.http.post("/v1/chat/completions", json=body | fields)).json()
    if "error" in reply:
        return reply["error"]["code"], reply["error"]["message"]
    [token] = set(reply["choices"][0]["token_ids"])
    return token, reply["kvrelay"]["version"]


async def respond(front, **body):
    reply = await front.http.post("/v1/responses", json={"max_output_tokens": 2} | body)
    return reply.json()


async def test_a_rollout_and_a_rollback_across_two_proxies_and_a_restart(nodes, unlike):
    options = {"model": tiny_model(), "served_model_name": "m", "port": free_port(), **PATIENT}
    async with proxy(**options | {"port": 0}) as front, AsyncExitStack() as restarting:
        second = await restarting.enter_async_context(proxy(**options))
        old_node = nodes.start([front, second], "decode-0", tiny_model(), OLD, "m")
        old = await ready(front, "decode-0")
        await ready(second, "decode-0")
        new_node = nodes.start([front, second], "decode-1", unlike, NEW, "m")

        new = (await refused(front, "decode-1"))["version"]
        table, reason = (await command(front, "status")).split("decode-1 is refused: ")
        assert table.splitlines()[2].split()[:3] == ["decode-1", "decode", "refused"]
        assert "weights is 71 on decode-1 but 70 on decode-0" in reason and f"allow {new}" in reason
        assert "is not allowed" in await command(front, "rollout", "shift", new, "10")
        assert (await front.http.post(f"/cluster/versions/{new}/allow")).status_code == 401

        assert f"{new}  standby  0%" in await command(front, "rollout", "allow", new)
        assert {await chat(front, str(n)) for n in range(8)} == {(OLD, old)}
        said = await command(front, "rollout", "shift", new, "50%", "--steps=2", "--interval=0")
        assert f"{new} gets 25%" in said and f"{new}  serving  50%" in said

        # The other proxy was never told, and its successor starts with nothing.
        await seen(second, lambda cluster: shares(cluster) == {old: 0.5, new: 0.5})
        await restarting.aclose()
        second = await restarting.enter_async_context(proxy(**options))
        await seen(second, lambda cluster: shares(cluster) == {old: 0.5, new: 0.5})
        firsts = [await chat(front, str(n)) for n in range(16)]
        assert set(firsts) == {(OLD, old), (NEW, new)}
        assert [await chat(second, str(n), "And?") for n in range(16)] == firsts
        assert text_of(unlike, new_node.prompts[-1]).startswith("<new>")
        assert "<new>" not in text_of(tiny_model(), old_node.prompts[-1])
        for n, (_, version) in enumerate(firsts[:6]):
            turn = await respond(front, input=str(n))
            for _ in range(2):
                turn = await respond(front, input="And?", previous_response_id=turn["id"])
                assert turn["kvrelay"]["version"] == version

        assert "still has a share" in await command(front, "rollout", "remove", new)
        assert (await order(second, new, "shift", share=1.5)).status_code == 400
        await order(second, new, "shift", share=0)
        await seen(front, lambda cluster: shares(cluster) == {old: 1, new: 0})
        assert {await chat(front, str(n)) for n in range(8)} == {(OLD, old)}
        metrics = Metrics((await front.http.get("/metrics")).text)
        assert metrics("kvrelay_version_share", model="m", version=old) == 1
        by_version = [metrics("kvrelay_version_requests_total", version=v) for v in (old, new)]
        assert min(by_version) > 0 and sum(by_version) == metrics("kvrelay_requests_total")

        await order(front, new, "remove")
        for each in (front, second):
            assert "is not allowed" in (await refused(each, "decode-1"))["reason"]
        assert "only version" in await command(front, "rollout", "shift", old, "50")
        assert "No node has the version" in await command(front, "rollout", "allow", "other")


async def test_a_node_that_was_refused_cannot_take_over_a_proxy_that_has_just_started(nodes):
    async with proxy(model=tiny_model(), **PATIENT) as front:
        front.proxy.joining._started = float("inf")  # However slow this test is.
        nodes.start([front], "decode-1", tiny_model(), NEW).standing.was_refused = True
        assert "just started" in (await refused(front, "decode-1"))["reason"]
        nodes.start([front], "decode-0", tiny_model(), OLD)
        await ready(front, "decode-0")
        assert (await chat(front, model=None))[0] == OLD


async def test_a_proxy_that_restarts_after_a_rollback_gives_no_request_to_the_new_version(nodes):
    async with proxy(model=tiny_model(), served_model_name="m", **PATIENT) as front:
        early = asyncio.create_task(chat(front))
        await until(lambda: front.dispatcher.queue)
        old_node, new_node = (
            nodes.start([], f"decode-{token}", tiny_model(), token, "m") for token in (OLD, NEW)
        )
        old, new = (version_id("m", node.core.info) for node in (old_node, new_node))
        new_node.standing.hear({"m": Rule(1, {old: 1.0, new: 0.0})})
        new_node.dial(front)
        await ready(front, f"decode-{NEW}")
        assert (await front.http.get("/health")).status_code == 503
        later = asyncio.create_task(chat(front))
        old_node.dial(front)
        assert await asyncio.gather(early, later) == [(OLD, old)] * 2


async def test_a_node_with_another_template_is_not_taken_for_its_models_version(
    nodes, unlike, tmp_path
):
    edited = shutil.copytree(unlike, tmp_path / "edited")
    (edited / "chat_template.jinja").write_text("<edited>{{ messages[-1].content }}")
    async with proxy(model=tiny_model(), other_models="b", **PATIENT) as front:
        nodes.start([front], "decode-0", unlike, NEW, "b")
        version = await ready(front, "decode-0")
        nodes.start([front], "decode-1", edited, NEW, "b")
        refusal = await refused(front, "decode-1")
        assert "chat template" in refusal["reason"] and refusal["version"] != version


async def test_models_are_added_routed_to_on_every_endpoint_and_removed(nodes, unlike, tmp_path):
    tenants = tmp_path / "tenants.yaml"
    tenants.write_text("tenants: {all: {keys: [sk-all]}, few: {keys: [sk-few], models: [bee]}}")
    async with proxy(
        model=tiny_model(), served_model_name="a", tenants=tenants, **PATIENT
    ) as front:
        front.http.headers["Authorization"] = "Bearer sk-all"
        # It has the first model's tokenizer and comes first, and still is not taken for that.
        nodes.start([front], "decode-2", tiny_model(seed=1), OTHER, "c")
        assert "does not serve the model 'c'" in (await refused(front, "decode-2"))["reason"]
        nodes.start([front], "decode-0", tiny_model(), OLD, "a")
        await ready(front, "decode-0")
        b_node = nodes.start([front], "decode-1", unlike, NEW, "b,bee", max_model_len=99)
        b = (await refused(front, "decode-1"))["version"]
        assert (await chat(front, model="b"))[0] == "model_not_found"
        await order(front, b, "allow")
        await ready(front, "decode-1")

        listed = (await front.http.get("/v1/models")).json()["data"]
        assert [each["id"] for each in listed] == ["a", "b", "bee"]
        assert (listed[1]["root"], listed[1]["max_model_len"]) == (str(unlike), 99)
        assert (await front.http.get("/health")).json()["models_ready"] == 2
        answers = [(await chat(front, model=name))[0] for name in ("a", None, "b", "bee")]
        assert answers == [OLD, OLD, NEW, NEW]
        assert await chat(front, model="b", padding="x" * 2**20) == (NEW, b)
        assert (await chat(front, model="c"))[1].endswith("This server has 'a', 'b'.")
        hello = {"model": "b", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert (await front.http.post("/v1/messages", json=hello)).json()["model"] == "b"
        tokens = (await front.http.post("/tokenize", json=hello)).json()["tokens"]
        assert tokens == b_node.prompts[-1] and text_of(unlike, tokens) == "<new>Hi"
        first = await respond(front, model="b", input="Hi", background=True)
        path = f"/v1/responses/{first['id']}"
        assert "response.incomplete" in (await front.http.get(f"{path}?stream=true")).text
        later = await respond(front, input="And?", previous_response_id=first["id"])
        assert (later["model"], later["kvrelay"]["version"]) == ("b", b)

        front.http.headers["Authorization"] = "Bearer sk-few"
        assert (await chat(front, model=None))[0] == NEW
        assert (await chat(front, model="a"))[1].endswith("This server has 'b'.")
        cluster = (await front.http.get("/cluster")).json()
        assert [node["id"] for node in cluster["nodes"]] == ["decode-1"] and not cluster["refused"]

        b_node.may_finish.clear()
        running = asyncio.create_task(chat(front, model="b"))
        await until(lambda: b_node.jobs)
        await order(front, b, "remove")
        assert (await chat(front, model="b"))[0] == "model_not_found"
        await asyncio.sleep(0.6)  # Two ticks, in which its node must not be dismissed.
        b_node.may_finish.set()
        assert await running == (NEW, b)
        await refused(front, "decode-1")


async def test_under_auto_traffic_follows_the_nodes_and_no_request_is_left_behind(
    nodes, unlike, monkeypatch
):
    options = {"served_model_name": "m", "rollout": "auto", "other_models": "late", **PATIENT}
    # The proxy has the new model already, as it does after an upgrade has replaced it first.
    async with proxy(model=unlike, disaggregate="always", **options) as front:
        early = asyncio.create_task(chat(front, model="late"))
        old_node = nodes.start([front], "decode-0", tiny_model(), OLD, "m", max_num_seqs=1)
        old = await ready(front, "decode-0")
        assert "Under --rollout auto" in await command(front, "rollout", "shift", old, "100")

        old_node.may_finish.clear()
        running = [asyncio.create_task(chat(front)) for _ in range(2)]
        await until(lambda: len(old_node.jobs) == 2)
        body = {"input": "Hi", "max_output_tokens": 2}
        queued = [
            asyncio.create_task(call)
            for call in (
                chat(front),
                front.http.post("/v1/responses", json=body | {"stream": True}),
                respond(front, background=True, **body),
            )
        ]
        await seen(front, lambda cluster: cluster["queued_requests"] == 3)
        new_nodes = [nodes.start([front], f"decode-{n}", unlike, NEW, "m") for n in (1, 2, 3)]
        new = await ready(front, "decode-1", "decode-2", "decode-3")
        assert await seen(front, shares) == {old: 0.25, new: 0.75}

        # What has no token starts over with the new template. What has, ends where it began.
        old_node.draining.set()
        answer, stream, background = await asyncio.gather(*queued)
        last = json.loads(stream.text.split("data: ")[-1])["response"]
        stored = (await front.http.get(f"/v1/responses/{last['id']}")).json()
        assert answer == (NEW, new) and stored["kvrelay"]["version"] == new
        prompts = [text_of(unlike, prompt) for node in new_nodes for prompt in node.prompts]
        assert prompts == ["<new>Hi"] * 2
        old_node.may_finish.set()
        assert await asyncio.gather(*running) == [(OLD, old)] * 2
        # A background response has only its token ids, which this version cannot read.
        events = await front.http.get(f"/v1/responses/{background['id']}?stream=true")
        assert "response.failed" in events.text and "has no node left" in events.text

        # A stream whose version has lost its last node fails, rather than go on with other weights.
        monkeypatch.setattr(catalog, "FORGET_SECONDS", 0)
        await old_node.kill()
        await seen(front, lambda cluster: shares(cluster) == {new: 1})
        for node in new_nodes:
            node.may_finish.clear()
        doomed = asyncio.create_task(chat(front))
        await until(lambda: any(job.output_tokens for job in front.dispatcher.jobs))
        nodes.start([front], "decode-4", unlike, OTHER, "late")
        nodes.start([front], "decode-5", unlike, OLD, "m")
        await ready(front, "decode-4", "decode-5")
        assert (await early)[0] == OTHER
        front.proxy._settings.node_wait_timeout = 0
        await asyncio.gather(*(node.kill() for node in new_nodes))
        assert (await doomed)[0] == "no_node"


async def test_draining_nodes_finish_their_streams_and_a_queued_background_response_moves(nodes):
    options = {"served_model_name": "m", "rollout": "auto", **PATIENT}
    async with proxy(model=tiny_model(), disaggregate="always", **options) as front:
        old_node = nodes.start([front], "decode-0", tiny_model(), OLD, "m", max_num_seqs=1)
        old = await ready(front, "decode-0")
        old_node.may_finish.clear()
        started = [await respond(front, input="Hi", background=True) for _ in range(3)]
        nodes.start([front], "decode-1", tiny_model(), NEW, "m")
        new = await ready(front, "decode-1")
        old_node.draining.set()

        async def version_of(response):
            path = f"/v1/responses/{response['id']}"
            await front.http.get(f"{path}?stream=true")
            return (await front.http.get(path)).json()["kvrelay"]["version"]

        assert await version_of(started[2]) == new
        old_node.may_finish.set()
        assert [await version_of(each) for each in started[:2]] == [old, old]

        # The version's last two nodes drain at once, so a stream is moved to one that is draining.
        pair = [nodes.start([front], f"decode-{n}", tiny_model(), OTHER, "c") for n in (2, 3)]
        other = await ready(front, "decode-2", "decode-3")
        for node in pair:
            node.may_finish.clear()
        stream = asyncio.create_task(chat(front, model="c"))
        await until(lambda: any(node.jobs for node in pair))
        for node in sorted(pair, key=lambda node: not node.jobs):
            node.draining.set()
        await seen(front, lambda cluster: not cluster["models"][1]["ready"])
        for node in pair:
            node.may_finish.set()
        assert await stream == (OTHER, other)
