from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from api.stored.sealed import SealedStore
from api.stored.valkey import ValkeyStore
from protocol.cache_key import CacheKey
from tests.support.chat_families import load, write_family
from tests.support.scripted_api import scripted_api, wait_until
from tests.support.servers import Valkey


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return load(write_family(tmp_path_factory.mktemp("qwen3"), "qwen3"))


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory, files):
    failures = []

    def proxy(url):
        store = ValkeyStore(
            SecretStr(url), None, lifetime=600, timeout=2, on_failure=lambda: failures.append(1)
        )
        return scripted_api(files, store=SealedStore(store, CacheKey(bytes(32))), peer_timeout=2)

    with (
        Valkey(tmp_path_factory.mktemp("valkey"), password="a/b") as valkey,
        proxy(valkey.url) as a,
        proxy(valkey.url) as b,
    ):
        yield SimpleNamespace(
            valkey=valkey, a=a, b=b, failures=failures, another=lambda: proxy(valkey.url)
        )


@pytest.fixture
def fleet(_fleet):
    """Two proxies, `a` and `b`, that share a real Valkey and a cache key."""
    for api in (_fleet.a, _fleet.b):
        api.backend.reset()
        wait_until(lambda api=api: api.http.get(f"/v1/responses/resp_{0:024}").status_code == 404)
    _fleet.failures.clear()
    return _fleet


@pytest.fixture(scope="module")
def _alone(files):
    with scripted_api(files) as api:
        yield api


@pytest.fixture(params=["memory", "valkey"])
def pair(request):
    """Two proxies with one store. With the store in memory, they are the same proxy."""
    if request.param == "valkey":
        fleet = request.getfixturevalue("fleet")
        return fleet.a, fleet.b
    api = request.getfixturevalue("_alone")
    api.backend.reset()
    return api, api
