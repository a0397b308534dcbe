"""Tenants on a real cluster."""

import asyncio
import json
from contextlib import AsyncExitStack

import httpx
import pytest

from benchmarks.load.client import connect
from benchmarks.report.results import Report
from benchmarks.suites import tenants as suite
from tests.support.checkpoints import tiny_model
from tests.support.cluster import PLAIN_HTTP, serve

PROMPT = list(range(10, 110))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    tenants = {name: {"keys": [name], "share": share} for name, share in suite.SHARES.items()}
    tenants["friend"] = {"keys": ["friend"], "cache": "light"}
    (folder / "tenants.yaml").write_text(json.dumps({"tenants": tenants}))
    options = {"tenants": folder / "tenants.yaml", "api_key": "plain", "max_num_seqs": 2}
    with serve(tiny_model(vocab_size=10240), cpu_cache="16MiB", **options) as cluster:
        yield cluster


def ask(url, key, **fields):
    body = {"prompt": PROMPT, "max_tokens": 2} | fields
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.post(
        f"{url}/v1/completions", json=body, headers=headers, timeout=120, **PLAIN_HTTP
    )


def test_only_its_own_cache_gives_a_tenant_hits_in_memory_and_in_a_tier(cluster):
    def hits(key, **fields):
        usage = ask(cluster.url, key, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [hits(key) for key in ("light", "light", "friend")] == [False, True, True]
    assert [hits("large"), hits("plain"), hits("plain", cache_salt="light")] == [False] * 3
    assert cluster.http.post("/reset_prefix_cache").json()["success"]
    assert [hits("small"), hits("light")] == [False, True]
    assert cluster.metrics()("kvrelay_tenant_cached_tokens_total", tenant="friend") >= 96


def test_a_node_takes_no_clients_key(cluster):
    url = cluster.node("decode-0")["url"]
    statuses = [ask(url, key).status_code for key in ("light", "plain", cluster.secret)]
    assert statuses == [401, 401, 200]


async def clients_of(cluster, stack):
    clients = {}
    for name in suite.SHARES:
        connecting = connect(cluster.url, {"Authorization": f"Bearer {name}"})
        clients[name] = await stack.enter_async_context(connecting)
    return clients


async def test_a_light_tenant_passes_answers_that_fill_the_nodes_and_changes_no_token(cluster):
    async with AsyncExitStack() as stack:
        clients, length = await clients_of(cluster, stack), 400
        flood = [asyncio.create_task(clients["flooder"].must(PROMPT, length)) for _ in range(5)]
        while cluster.metrics()("kvrelay_tenant_prompt_tokens_total", tenant="flooder") < 200:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        light = await clients["light"].must(PROMPT, 8)
        samples = await asyncio.gather(*flood)
    assert light.ended < max(sample.times[0] for sample in samples)
    assert all(sample.token_ids == samples[0].token_ids for sample in samples)
    assert light.token_ids == samples[0].token_ids[:8]


async def test_the_benchmark_judges_both_targets(cluster, monkeypatch):
    monkeypatch.setattr(suite, "WARM_UP", 0)
    monkeypatch.setattr(suite, "FLOOD", 1)
    report = Report(benchmark="tenants")
    async with AsyncExitStack() as stack:
        load = suite.Load(2, 64, 16, max_num_seqs=2)
        await suite.measure(report, await clients_of(cluster, stack), load)
    assert [row[0] for row in report.tables[0].rows] == list(suite.SHARES)
    assert len(report.targets) == 2
