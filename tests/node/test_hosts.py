"""How a node's hosts find, check and watch each other, on one event loop and without ranks."""

import asyncio
from contextlib import asynccontextmanager

import psutil
import pytest
from pydantic import ValidationError

from benchmarks.servers import free_port
from engine.errors import StartupError
from engine.ranks.pipe import RankLost
from engine.sizing import MemoryPlan
from engine.topology import Topology
from node.host_plan import HostPlan
from node.hosts import follower
from node.hosts.follower import Follower, join
from node.hosts.leader import Followers
from node.hosts.link import Attach, Join
from node.hosts.terms import difference, terms_of
from node.settings import NodeSettings
from tests.support.checkpoints import tiny_model
from tests.support.local_nodes import until

TERMS, MEMORY = {"--block-size": "16"}, MemoryPlan(100, 10)


@pytest.fixture
def settings_of(monkeypatch):
    monkeypatch.setattr(follower, "_RETRY_SECONDS", 0.01)
    usual = {"model": "m", "master_port": free_port(), "cluster_secret": "ours", "peer_timeout": 60}

    def settings_of(host, hosts=2, **options):
        sizes = {"nnodes": hosts, "pipeline_parallel_size": hosts, "node_rank": host}
        return NodeSettings(**usual | sizes | options)

    return settings_of


@asynccontextmanager
async def leading(settings):
    followers, hosts = Followers(settings), settings.nnodes
    topology = Topology(tuple(range(hosts + 1)), hosts=hosts)
    gathering = asyncio.create_task(followers.gather(topology, TERMS, MEMORY))
    try:
        yield followers, gathering
    finally:
        gathering.cancel()
        for rank in followers._ranks.values():
            rank.kill()
        for link, _ in followers._joined.values():
            link.close()


@asynccontextmanager
async def whole_node(leader_settings, settings):
    """Yields the leader's duty, its `draining` and its link; then the follower and its link."""
    async with leading(leader_settings) as (followers, gathering):
        link, _ = await join(settings, Join(1, TERMS, MEMORY))
        (pipe := await follower._dial(settings)).send(Attach(1))
        await gathering
        draining = asyncio.Event()
        duty = asyncio.create_task(followers.lead(draining))
        try:
            yield duty, draining, followers._joined[1][0], Follower(settings, link), link
        finally:
            duty.cancel()
            link.close()
            pipe.close()


async def test_hosts_start_in_any_order_may_come_again_and_get_what_fits_on_all(settings_of):
    early = asyncio.create_task(join(settings_of(2, 3), Join(2, TERMS, MemoryPlan(60, 20))))
    await asyncio.sleep(0.05)
    async with leading(settings_of(0, 3)) as (followers, _):
        await until(lambda: 2 in followers._joined)
        with pytest.raises(StartupError, match=r"--node-rank 2 is taken, by host 2 at 127\.0"):
            await join(settings_of(2, 3), Join(2, TERMS, MEMORY))
        first_link = followers._joined[2][0]
        first_link.close()
        await until(lambda: followers._joined.get(2, [first_link])[0] is not first_link)
        joined = await asyncio.gather(early, join(settings_of(1, 3), Join(1, TERMS, MEMORY)))
        for link, welcome in joined:
            link.close()
            assert welcome.memory == MemoryPlan(60, 10)
        ports = [each.laddr for each in psutil.Process().net_connections() if not each.raddr]
        assert [ip for ip, port in ports if port == welcome.store_port] == ["127.0.0.1"]


async def test_a_host_with_other_terms_or_another_secret_is_refused_and_the_leader_waits(
    settings_of,
):
    async with leading(settings_of(0)) as (_, gathering):
        with pytest.raises(StartupError, match="--block-size is 32 on host 1, but 16 on host 0"):
            await join(settings_of(1), Join(1, {"--block-size": "32"}, MEMORY))
        with pytest.raises(StartupError, match="does not hold this cluster secret"):
            await join(settings_of(1, cluster_secret="theirs"), Join(1, TERMS, MEMORY))
        assert not gathering.done()


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ({}, {"threads": 2, "kv_cache_tokens": 512, "port": 1}, None),
        ({"seed": 1}, {}, "the digest of the weights is"),
        ({"rope_theta": 50.0}, {}, "the digest of the model's config is"),
        ({}, {"tensor_parallel_size": 2}, "--tensor-parallel-size is 2 on host 1, but 1 on"),
        ({}, {"kernels": "torch"}, "--kernels is torch on host 1"),
        ({}, {"gpu_tuning_seconds": 0}, "--gpu-tuning-seconds is 0.0 on host 1"),
        ({}, {"cpu_cache": "1MiB"}, "cache tiers is ['host'] on host 1"),
    ],
)
def test_hosts_must_agree_on_all_that_shapes_the_arithmetic(settings_of, model, options, cause):
    def terms(host, folder, **own):
        own = {"model": str(folder), "kv_cache_tokens": 256} | own
        return terms_of(HostPlan(settings_of(host, **own), 64))

    reason = difference(terms(0, tiny_model()), terms(1, tiny_model(**model), **options), 1)
    assert cause in reason if cause else reason is None


async def test_a_follower_that_is_told_to_stop_has_the_whole_node_drain(settings_of):
    async with whole_node(settings_of(0), settings_of(1)) as (_, draining, leader, host, _):
        listening = asyncio.create_task(host.listen())
        await host.serving.wait()
        assert (await host.health(None)).status_code == 200
        host.ask_to_drain()
        await until(lambda: host.state == "draining")
        assert draining.is_set() and (await host.health(None)).status_code == 503
        leader.close()
        with pytest.raises(RankLost, match="host 0 has gone"):
            await listening


async def test_the_leader_notices_at_once_that_a_host_has_gone(settings_of):
    async with whole_node(settings_of(0), settings_of(1)) as (duty, *_, link):
        link.close()
        with pytest.raises(RankLost, match=r"host 1 at 127\.0\.0\.1 has gone"):
            await duty


@pytest.mark.parametrize(
    ("address", "cause"),
    [("0.0.0.0", "to every network"), ("192.0.2.1", "needs a cluster secret")],
)
async def test_the_leader_refuses_to_listen_unsafely(settings_of, address, cause):
    async with leading(settings_of(0, master_addr=address, cluster_secret=None)) as (_, gathering):
        with pytest.raises(StartupError, match=cause):
            await gathering


async def test_a_follower_without_a_secret_dials_only_loopback(settings_of, monkeypatch):
    monkeypatch.delattr(asyncio, "open_connection")
    settings = settings_of(1, master_addr="192.0.2.1", cluster_secret=None)
    with pytest.raises(StartupError, match="needs a cluster secret"):
        await join(settings, Join(1, TERMS, MEMORY))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"node_rank": 2}, "--node-rank 2 must be below --nnodes 2"),
        ({"pipeline_parallel_size": 3}, "--nnodes 2 must divide the node's 3 rank"),
    ],
)
def test_sizes_that_do_not_fit_the_hosts_are_refused(settings_of, options, cause):
    with pytest.raises(ValidationError, match=cause):
        settings_of(0, **options)
