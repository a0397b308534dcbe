"""A real proxy and real nodes. Most run on the test's loop, so that faults can go inside them."""

import asyncio
import json
import os
import signal
import socket
from contextlib import AsyncExitStack

import httpx
import pytest
from msgspec.structs import replace

from api.model.files import ModelFiles
from benchmarks.servers import free_port
from benchmarks.stand_in import node_info
from decode_node import link_probe
from kv_cache.tiers.admin import cache_stats
from kvrelay.doctor.cluster import check_cluster
from kvrelay.proxy_client import ProxyClient
from kvrelay.settings import ControlSettings
from node.membership import stay_joined
from protocol.link import Dialled, LinkError
from protocol.wire import FromPeer
from proxy.fleet import orders
from proxy.main import Proxy
from proxy.settings import ProxySettings
from tests.support.answers import prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import kvrelay, service
from tests.support.local_nodes import local_node, until
from tests.support.stand_in import StandIn
from tests.support.transports import ONLY_TCP
from transfer import ucx
from transfer.commands import Measure, Unpack
from transfer.probe import PROBE_PATH

SECRET, KEY = "the-secret-of-this-test", "the-key-of-this-test"


class Cluster(AsyncExitStack):
    def __init__(self, **options):
        super().__init__()
        settings = ProxySettings(
            model=str(tiny_model()), cluster_secret=SECRET, api_key=KEY, **options
        )
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.files = ModelFiles.load(settings)
        proxy = Proxy(settings, self.files, listener)
        self.members = proxy.catalog.own.versions[0].fleet.members
        serving = asyncio.create_task(proxy.serve())
        self.push_async_callback(asyncio.wait_for, serving, 60)
        self.callback(proxy.stop)

    async def join(self, name, advertised=None, **options):
        local = await self.enter_async_context(local_node(name, cluster_secret=SECRET, **options))
        local.node.role.name = "prefill" if name.startswith("p") else "decode"
        local.core.info = replace(local.core.info, url=advertised or local.core.info.url)
        self.callback(asyncio.create_task(stay_joined(local.node, self.url)).cancel)
        await until(lambda: name in self.members)
        return local

    async def stand_in(self, name, **info):
        """It ignores probes."""
        node = StandIn(node_info(name, tokenizer=self.files.digest, **info), "decode", 0.0)
        self.callback(asyncio.create_task(node.serve(self.url, SECRET)).cancel)
        await until(lambda: name in self.members)

    async def findings(self, *only, **control):
        proxy = ProxyClient(ControlSettings(url=self.url, **control or {"cluster_secret": SECRET}))
        found = await asyncio.to_thread(lambda: [*check_cluster(proxy, proxy.cluster(), only)])
        assert all(finding.advice for finding in found if finding.status != "ok")
        return found

    async def transfers(self, *only, **control):
        return [each for each in await self.findings(*only, **control) if each.check == "transfer"]


def outcomes(findings):
    return [
        (f.status, f.data["sender"], f.data["receiver"], f.data.get("way") or f.data.get("cause"))
        for f in findings
    ]


def intercept(local, change):
    ask = local.ranks.ask
    local.ranks.ask = lambda command: ask(change(command) or command)


async def test_each_pair_reports_its_own_transport_and_a_frozen_node_is_a_finding():
    async with Cluster() as cluster:
        joining = {"proxy": cluster.url, "cluster_secret": SECRET, "wait": False}
        others = {
            "ranks": {"tensor_parallel_size": 2},
            "tcp": {"env": {"UCX_TLS": ONLY_TCP}, "kernels": "portable"},
        }
        for name, options in others.items():
            cluster.enter_context(
                service("prefill", tiny_model(), node_id=name, **joining, **options)
            )
        local = await cluster.join("d")
        await until(lambda: len(cluster.members) == 3)

        words = ["doctor", "--only", "cluster", "--url", cluster.url, "--json", "--strict"]
        done = await asyncio.to_thread(kvrelay, *words, env={"KVRELAY_CLUSTER_SECRET": SECRET})
        findings = json.loads(done.stdout)["findings"]
        [warning] = [finding for finding in findings if finding["status"] != "ok"]
        assert (done.returncode, warning["check"]) == (1, "kernel-sets")
        assert warning["data"]["portable"] == ["tcp"] and SECRET not in done.stdout + done.stderr
        moved = [finding["data"] for finding in findings if finding["check"] == "transfer"]
        assert len({(m["sender"], m["receiver"], m["way"]) for m in moved}) == 12
        # UCX logs nothing about these second connections, whose kinds it has seen.
        moved += [finding.data for finding in await cluster.transfers("d")]
        for each in moved:
            forced = "tcp" in (each["sender"], each["receiver"])
            [used] = each["transports"]
            assert used.split()[0] == ("tcp/lo" if forced else "cma/memory"), each
            assert each["bytes"] > 0 and each["bytes_per_second"] > 0

        frozen = cluster.members["tcp"].info

        def freeze(command):
            if isinstance(command, Unpack):
                os.kill(frozen.pid, signal.SIGSTOP)

        intercept(local, freeze)
        timed_out = (await cluster.transfers("tcp"))[-2:]  # the pairs with "d" come last
        assert timed_out[0].status == "fail" and "timeout" in timed_out[0].detail
        assert local.node.decode.inbox.aside > 0 == local.node.status().kv_blocks_in_use
        await until(lambda: cluster.members["tcp"].state == "down")
        [node] = [each for each in await cluster.findings("tcp") if each.check == "node"]
        assert (node.status, node.detail) == ("fail", "tcp is down: no heartbeat for 3 s")
        os.kill(frozen.pid, signal.SIGCONT)
        await until(lambda: local.holds_nothing)
        await until(lambda: not any(m.status.kv_blocks_in_use for m in cluster.members.values()))


async def test_probes_leave_nothing_behind():
    async with Cluster() as cluster:
        prefill, decode = await cluster.join("p"), await cluster.join("d")
        await decode.ask(prompt_of(200), prefill.source)
        pool = decode.scheduler.cache.pool
        cached = dict(pool._cached)
        assert {finding.status for finding in await cluster.findings()} == {"ok"}
        assert pool._cached == cached
        await until(lambda: prefill.holds_nothing and decode.holds_nothing)


async def test_probes_and_requests_do_not_disturb_each_other():
    async with Cluster() as cluster:
        # A probe reads its transport from UCX's log, and a process has only one. So each node
        # needs its own process here, or one's hand-off would show in the other's probe.
        joining = {"proxy": cluster.url, "cluster_secret": SECRET, "wait": False}
        cluster.enter_context(service("prefill", tiny_model(), node_id="p", **joining))
        decode = await cluster.join("d")
        await until(lambda: "p" in cluster.members)
        source = FromPeer(id="p", url=cluster.members["p"].info.url, transfer="push")
        prompt = prompt_of(200)
        await (alone := decode.ask(prompt, source, max_tokens=8))

        probing = asyncio.create_task(cluster.transfers())
        while not probing.done():
            account = await (beside := decode.ask(prompt, source, max_tokens=8))
            assert (account.prompt_tokens.computed, account.load_failures) == (1, 0)
            assert beside.tokens == alone.tokens
        assert [finding.status for finding in probing.result()] == ["ok"] * 4, probing.result()


@pytest.mark.parametrize("way", ["push", "pull"])
async def test_blocks_that_change_on_the_way_are_reported(way):
    async with Cluster() as cluster:
        prefill, decode = await cluster.join("p"), await cluster.join("d")

        def misplace(command):
            if isinstance(command, Measure) and (command.direction == "write") == (way == "push"):
                return replace(command, theirs=command.theirs[::-1])
            return None

        intercept(prefill if way == "push" else decode, misplace)
        [failure] = [each for each in await cluster.transfers() if each.status != "ok"]
        assert outcomes([failure]) == [("fail", "p", "d", "corrupt")]
        assert f"in a {way} failed its checksum" in failure.detail


async def test_an_unreachable_peer_fails_where_hand_offs_need_it_and_hides_no_other_pair():
    async with Cluster() as cluster:
        await cluster.join("p1", advertised=f"http://127.0.0.1:{free_port()}")
        await cluster.join("p2")
        await cluster.join("d")
        found = outcomes(await cluster.transfers("p1"))
        assert found[:2] == [
            ("warn", "p1", "p2", "unreachable"),
            ("fail", "p1", "d", "unreachable"),
        ]
        assert [status for status, *_ in found[2:]] == ["ok"] * 4


async def test_a_full_node_gives_up_no_block_for_a_probe():
    async with Cluster() as cluster:
        _, decode = await cluster.join("p"), await cluster.join("d")
        engine = decode.core.engine
        with engine.io.scratch(engine._cache.pool.free - 3):
            found = outcomes(await cluster.transfers())
        assert found == [("warn", "p", "d", "busy"), ("warn", "d", "p", "busy")]


@pytest.mark.parametrize(("used", "status"), [("tcp/eth0", "warn"), ("rc_mlx5/mlx5_0:1", "ok")])
async def test_tcp_between_hosts_with_rdma_is_a_warning(monkeypatch, used, status):
    monkeypatch.setattr(ucx, "rdma_devices", lambda: ["mlx5_0"])
    monkeypatch.setattr("transfer.ucx_routes.Routes.route", lambda *_: f"{used} (zero-copy)")
    monkeypatch.setattr(link_probe, "_TIMED_ROUNDS", 0)
    async with Cluster() as cluster:
        await cluster.join("d1")
        await cluster.join("d2")
        found = await cluster.transfers()
        assert [finding.status for finding in found] == [status] * 4
        assert ("d1 has mlx5_0" in found[0].detail) == (status == "warn")


async def test_a_store_is_checked_between_nodes_that_have_no_link_and_is_left_empty(tmp_path):
    async with Cluster(transfer="store") as cluster:
        nowhere = f"http://127.0.0.1:{free_port()}"
        nodes = [
            await cluster.join(name, nowhere, disk_cache=tmp_path / folder)
            for name, folder in {"p": "shared", "d1": "shared", "d2": "its-own"}.items()
        ]
        assert outcomes(await cluster.transfers("p"))[:4] == [
            ("ok", "p", "d1", "store"),
            ("ok", "p", "d1", "load"),
            ("ok", "p", "d2", "store"),
            ("fail", "p", "d2", "missing"),
        ]
        assert [cache_stats(each.core.settings)[0].entries for each in nodes] == [0, 0, 0]


async def test_what_cannot_be_probed_is_said_to_be_unchecked(monkeypatch):
    monkeypatch.setattr(orders, "ANSWER_SECONDS", 0.05)
    async with Cluster() as cluster:
        assert [(f.status, f.check) for f in await cluster.findings()] == [("fail", "cluster")]
        await cluster.stand_in("theirs", answers_probes=False)
        await cluster.stand_in("mute-1")
        worker, lone = await cluster.transfers()
        assert (worker.status, worker.detail) == ("skip", "vLLM workers were not checked: theirs")
        assert (lone.status, lone.detail) == ("skip", "one node is ready, so there is no pair")
        await cluster.stand_in("mute-2")
        _, *silent = await cluster.transfers()
        assert [(f.status, "has not answered" in f.detail) for f in silent] == [("fail", True)] * 2


async def test_a_probe_takes_the_secret_and_the_ids_of_joined_nodes():
    async with Cluster() as cluster, httpx.AsyncClient(trust_env=False, verify=False) as http:
        prefill, _ = await cluster.join("p"), await cluster.join("d")

        async def status(token, **query):
            url, headers = f"{cluster.url}/cluster/nodes/d/probe", {"Authorization": token}
            return (await http.post(url, params=query, headers=headers)).status_code

        assert await status(f"Bearer {KEY}", sender="p") == 401
        assert await status(f"Bearer {SECRET}", sender=prefill.core.info.url) == 404
        assert await status(f"Bearer {SECRET}", sender="d") == 400
        assert await status(f"Bearer {SECRET}") == 400
        [refused] = await cluster.transfers(api_key=KEY)
        assert refused.status == "fail" and "key here, and wants its cluster" in refused.detail
        with pytest.raises(LinkError, match="does not hold this cluster secret"):
            await Dialled.open(prefill.core.info.url + PROBE_PATH, None, 5)
