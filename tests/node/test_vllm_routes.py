"""What vLLM's operators rely on, with real nodes behind a real proxy."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import pytest_asyncio
from typer.testing import CliRunner

from kv_cache.tiers.admin import cache_stats
from kvrelay.cli import app
from node.membership import stay_joined
from proxy.routing.prefixes import marks_of
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import Metrics
from tests.support.front import SECRET, proxy
from tests.support.local_nodes import local_node, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(65)
RESET, OPERATOR = "/reset_prefix_cache", {"Authorization": f"Bearer {SECRET}"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    shared = {"disk_cache": tmp_path_factory.mktemp("disk"), "cluster_secret": SECRET}
    own = {"cpu_cache": "8MiB", "api_key": "key", "served_model_name": 'a "b",c', "max_num_seqs": 1}
    async with AsyncExitStack() as stack:
        front = await stack.enter_async_context(proxy(model=tiny_model()))
        first = await stack.enter_async_context(local_node("first", **shared, **own))
        second = await stack.enter_async_context(local_node("second", lean=True, **shared))
        for each in (first, second):
            stack.callback(asyncio.create_task(stay_joined(each.node, front.url)).cancel)
        await until(lambda: len(front.dispatcher.fleet.ready) == 2)
        yield SimpleNamespace(front=front, first=first, second=second)


async def sources(node, salt):
    counts = (await node.ask(PROMPT, salt=salt)).prompt_tokens
    await until(lambda: node.holds_nothing)
    return counts.local, counts.offloaded


def routed(rig, salt):
    """How many of the prompt's tokens the proxy expects on each node."""
    prefixes = rig.front.dispatcher.router.prefixes
    held = prefixes.held(marks_of(PROMPT, salt, prefixes.naming))
    return {node.id: tokens for node, tokens in held.items()}


async def test_a_reset_empties_every_paged_cache_and_on_request_every_tier(rig):
    for node in (rig.first, rig.second):
        await sources(node, "fleet")
        assert await sources(node, "fleet") == (64, 0)
    answer = (await rig.front.http.post(RESET, headers=OPERATOR)).json()
    assert answer["success"] and sorted(answer["nodes"]) == ["first", "second"]
    # The second node has no host tier, so only the disk tier speaks for it now.
    await until(lambda: routed(rig, "fleet") == {"first": 64, "second": 56})
    assert [await sources(node, "fleet") for node in (rig.first, rig.second)] == [(0, 64)] * 2

    words = ["cache", "reset", "--tiers", "--url", rig.front.url, "--cluster-secret", SECRET]
    done = await asyncio.to_thread(CliRunner().invoke, app, words)
    assert done.exit_code == 0 and "second" in done.stdout
    assert cache_stats(rig.first.core.settings)[0].entries == 0
    await until(lambda: not routed(rig, "fleet"))
    assert await sources(rig.first, "fleet") == (0, 0)


async def test_only_an_operator_may_reset_and_a_node_resets_only_itself(rig):
    for node in (rig.first, rig.second):
        await sources(node, "alone")
    for http in (rig.front.http, rig.first.http):
        assert (await http.post(RESET, headers={"Authorization": "Bearer key"})).status_code == 401
    assert await sources(rig.first, "alone") == (64, 0)
    assert (await rig.first.http.post(RESET, headers=OPERATOR)).json()["nodes"] == ["first"]
    assert [await sources(node, "alone") for node in (rig.first, rig.second)] == [(0, 64), (64, 0)]


async def test_resets_during_hand_offs_and_shared_prefixes_change_no_token(rig):
    prompt, nodes = prompt_of(200), (rig.first, rig.second)
    await (alone := rig.second.ask(prompt, max_tokens=24))
    source = rig.first.source
    asked = [rig.second.ask(prompt, source, salt="busy", max_tokens=24) for _ in range(3)]
    while any(each.running in rig.second.node.jobs for each in asked):
        for node in nodes:
            node.core.engine.forget_cached()
        await asyncio.sleep(0.001)
    accounts = [await each for each in asked]
    assert [each.tokens for each in asked] == [alone.tokens] * 3
    assert any(account.prompt_tokens.pushed for account in accounts)
    assert not any(account.load_failures for account in accounts)
    await until(lambda: all(node.holds_nothing for node in nodes))


async def test_a_node_reports_its_load_under_vllms_names(rig):
    node = rig.first
    node.stepping.clear()
    asked = [node.ask(PROMPT) for _ in range(3)]
    await until(lambda: node.node.status().kv_blocks_in_use)
    metrics = Metrics((await node.http.get("/metrics")).text)
    node.stepping.set()
    labels = {"model_name": 'a "b"', "engine": "0"}
    assert metrics("vllm:num_requests_running", **labels) == 1
    assert metrics("vllm:num_requests_waiting", **labels) == 2
    assert metrics("vllm:kv_cache_usage_perc", **labels) == 5 / 128
    assert metrics("vllm:cache_config_info", block_size="16", num_gpu_blocks="128") == 1
    for each in asked:
        await each
