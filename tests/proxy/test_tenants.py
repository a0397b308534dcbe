"""Tenants at a whole proxy's routes."""

from itertools import product

import pytest
import pytest_asyncio
from msgspec import msgpack

from api.tenants.tenant import Tenant
from kv_cache.keys import root_key
from protocol import wire
from protocol.jobs import Salt
from proxy.vllm.protocol import worker_salt
from tests.support.cluster import Metrics
from tests.support.front import SECRET, proxy, until

on_shared_loop = pytest.mark.asyncio(loop_scope="module")

FILE = """
tenants:
  a: {keys: [a1, a2], share: 3}
  b: {keys: [b]}
  'few "requests"': {keys: [few], requests_per_minute: 1}
  short: {keys: [short], tokens_per_minute: 5}
  elsewhere: {keys: [elsewhere], models: [another]}
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def front(tmp_path_factory):
    file = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    file.write_text(FILE)
    async with proxy(tenants=file, api_key='["one", "t,wo"]') as front:
        front.file, front.node = file, await front.join("decode-0")
        yield front


def call(front, key, path="/v1/completions", method="POST", **fields):
    body = front.body(**fields) if method == "POST" else None
    headers = {"Authorization": f"Bearer {key}", "X-Request-Id": f"of-{key}"}
    return front.http.request(method, path, json=body, headers=headers)


@on_shared_loop
async def test_a_job_has_its_tenant_whatever_the_body_says(front):
    for key in ("a2", "one", "t,wo"):
        fields = {"tenant": "b", "share": 9, "favoured": True, "priority": -2, "cache_salt": "s"}
        assert (await call(front, key, **fields)).status_code == 200
    jobs = [each.job for each in front.node.received if isinstance(each, wire.Submit)][-3:]
    assert [(j.tenant, j.share, j.priority, j.favoured, j.cache_salt) for j in jobs] == [
        ("a", 3, -2, False, Tenant("a").salt("s")),
        *[("(default)", 1, -2, False, "s")] * 2,
    ]
    assert [(await call(front, key)).status_code for key in ("t", SECRET)] == [401, 401]
    assert (await call(front, "b", cache_salt=["a", None])).status_code == 400


@on_shared_loop
async def test_past_its_requests_a_tenant_gets_429_in_each_routes_shape(front):
    first, second = await call(front, "few", stream=True), await call(front, "few")
    assert (first.status_code, second.status_code) == (200, 429)
    for response in (first, second):
        assert response.headers["x-ratelimit-limit-requests"] == "1"
        assert response.headers["x-ratelimit-remaining-requests"] == "0"
        assert "x-ratelimit-limit-tokens" not in response.headers
    assert 1 <= int(second.headers["retry-after"]) <= 60
    assert second.json()["error"]["code"] == "rate_limit_exceeded"
    third = await call(front, "few", "/v1/messages")
    assert (third.status_code, third.json()["error"]["type"]) == (429, "rate_limit_error")
    assert (await call(front, "few", "/tokenize", prompt="x")).status_code == 200
    metrics, tenant = Metrics((await front.http.get("/metrics")).text), 'few "requests"'
    names = ("requests", "limited_requests", "prompt_tokens", "output_tokens")
    assert [metrics(f"kvrelay_tenant_{n}_total", tenant=tenant) for n in names] == [1, 2, 4, 5]
    assert metrics("kvrelay_tenant_active_requests", tenant=tenant) == 0


@on_shared_loop
async def test_an_answer_is_not_cut_short_by_a_limit_but_counts_against_it(front):
    too_long = await call(front, "short", prompt=[5] * 6)
    assert too_long.status_code == 429 and "alone has 6" in too_long.text
    batch = await call(front, "short", prompt=[[5] * 3] * 2)
    assert batch.status_code == 429 and "alone has 6" in batch.text
    assert batch.headers["x-should-retry"] == "false"
    assert batch.headers["x-ratelimit-remaining-tokens"] == "5"
    answered = await call(front, "short", max_tokens=100)
    assert answered.json()["usage"]["completion_tokens"] == 100
    overdrawn = (await call(front, "short")).headers
    assert int(overdrawn["retry-after"]) > 600 and "x-should-retry" not in overdrawn


@on_shared_loop
async def test_a_model_that_a_tenant_may_not_use_does_not_exist_for_it(front):
    assert (await call(front, "elsewhere", "/v1/models", "GET")).json()["data"] == []
    assert len((await call(front, "b", "/v1/models", "GET")).json()["data"]) == 1
    for key, nodes in (("elsewhere", 0), ("b", 1)):
        assert len((await call(front, key, "/cluster", "GET")).json()["nodes"]) == nodes
        assert len((await call(front, key, "/cluster/targets", "GET")).json()) == nodes
    for path in ("/v1/completions", "/tokenize", "/v1/responses"):
        response = await call(front, "elsewhere", path, model=None)
        assert response.status_code == 404 and front.model not in response.text


@on_shared_loop
async def test_a_tenant_sees_only_its_own_requests_and_cannot_operate(front):
    async def seen(key, query=""):
        data = (await call(front, key, f"/dashboard/data{query}", "GET")).json()
        return {request["request_id"]: request["number"] for request in data["requests"]}

    for key in ("a1", "b"):
        await call(front, key)
    everything = await seen(SECRET)
    assert {"of-a1", "of-b"} <= everything.keys()
    assert (await seen("b", f"?follow={everything['of-a1']}")).keys() == {"of-b"}
    assert "of-a1" in await seen("a2")
    paths = ("/reset_prefix_cache", "/cluster/nodes/decode-0/drain")
    for key, path in product(("a1", "one"), paths):
        assert (await call(front, key, path)).status_code == 401


@on_shared_loop
async def test_a_new_key_works_without_a_restart_and_reaches_its_tenants_responses(front):
    made = await front.http.post(
        "/v1/responses", json={"input": "x", "max_output_tokens": 2}, headers={"x-api-key": "a1"}
    )
    path = f"/v1/responses/{made.json()['id']}"
    front.file.write_text(FILE.replace("a2", "a2, a3"))
    await until(lambda: front.proxy._tenants.find(b"a3"))
    statuses = [(await call(front, key, path, "GET")).status_code for key in ("a3", "b", "one")]
    assert statuses == [200, 404, 404]


async def test_without_a_secret_nobody_operates_a_proxy_that_has_tenants(tmp_path):
    (file := tmp_path / "tenants.yaml").write_text(FILE)
    async with proxy(tenants=file, api_key="one", cluster_secret=None) as front:
        for key in ("a1", "one", "none"):
            assert (await call(front, key, "/reset_prefix_cache")).status_code == 401


def test_no_salt_reaches_another_tenants_cache():
    own = Tenant("a").salt(None)
    guesses = [None, "a", "b", '["a", null]', '\x02["a", null]', worker_salt(own)]
    salts = [Tenant(name).salt(guess) for name in ("(default)", "a", "ab") for guess in guesses]
    sent = [msgpack.decode(msgpack.encode(salt), type=Salt) for salt in salts]
    assert len({root_key(b"m", salt) for salt in sent}) == len(salts)
    assert len(set(map(worker_salt, salts))) == len(salts)
    assert Tenant("b", cache="a").salt(None) == own
    assert Tenant("b", cache="(default)").salt("s") == Tenant().salt("s") == "s"
