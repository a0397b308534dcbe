"""Wanted sizes and switches, under a virtual clock, with nodes that report a given load."""

import logging
import random
from collections import Counter
from math import ceil

import pytest
from msgspec.structs import replace

from node.role import CurrentRole
from protocol.wire import BEAT_SECONDS, Switch
from proxy.dispatch.dispatcher import TICK_SECONDS
from proxy.fleet.pools import wanted_sizes
from tests.support.dispatch import Rig
from tests.support.scheduled import COST, new_prompt, status

PROMPT_SHARE = 1 - 0.02 / 0.5
STREAM_SHARE = 1 - 0.02 / (0.95 * 0.09)
"""The share of its time that a full node spends on rows, with `COST` and the default targets."""


class Node:
    """It has the real role, and a link to each proxy."""

    def __init__(self, rigs, name, **info):
        self.role = CurrentRole("prefill" if name[0] == "p" else "decode", rigs[0].now)
        self.on_prompts = self.on_streams = 0.0
        self.orders, self.context = 0, 100
        info = {"follows_targets": True} | info
        self.links = [rig.join(name, status(), **info) for rig in rigs]

    def report(self, now, cost=COST):
        for link in self.links:
            for order in link.got(Switch):
                self.orders += 1
                self.role.switch(order, now)
            link.sent.clear()
        work = status(
            cost,
            streams=1,
            context=self.context,
            spent_on_prompts=self.on_prompts,
            spent_on_streams=self.on_streams,
        )
        role = self.role
        for link in self.links:
            link.report(
                kv_blocks_free=link.member.info.kv_blocks - -(-self.context // 16),
                role=role.name,
                role_pinned=role.pinned,
                role_seconds=now - role.since,
                role_reason=role.reason,
                **work,
            )


class Cluster:
    def __init__(self, prefill, decode, proxies=1, **settings):
        self.rigs = [Rig(**{"disaggregate": "auto"} | settings) for _ in range(proxies)]
        self.rig, self.nodes = self.rigs[0], {}
        self.pools, self.changes = (
            self.rig.dispatcher.pools,
            self.rig.dispatcher.fleet.role_changes,
        )
        for name in [f"p{n}" for n in range(prefill)] + [f"d{n}" for n in range(decode)]:
            self.add(name)

    def add(self, name, **info):
        self.nodes[name] = Node(self.rigs, name, **info)

    def remove(self, name):
        for link in self.nodes.pop(name).links:
            link.die()

    @property
    def split(self):
        counts = Counter(node.role.name for node in self.nodes.values())
        return counts["prefill"], counts["decode"]

    def run(self, seconds, prompts, streams, idle=()):
        """The load is in full nodes. What a pool cannot do, the other does."""
        for _ in range(round(seconds / BEAT_SECONDS)):
            for node, share in self._shares("prefill", prompts, idle):
                node.on_prompts += share * PROMPT_SHARE * BEAT_SECONDS
            for node, share in self._shares("decode", streams, idle):
                node.on_streams += share * STREAM_SHARE * BEAT_SECONDS
            for node in self.nodes.values():
                node.report(self.rig.now)
            for rig in self.rigs:
                for _ in range(round(BEAT_SECONDS / TICK_SECONDS)):
                    rig.now += TICK_SECONDS
                    rig.dispatcher.tick(rig.now)

    def _shares(self, role, load, idle):
        nodes = [node for name, node in self.nodes.items() if name not in idle]
        own = [node for node in nodes if node.role.name == role]
        others = [node for node in nodes if node not in own]
        kept = min(load, len(own)) if others else load
        return [(n, kept / len(own)) for n in own] + [
            (n, (load - kept) / len(others)) for n in others
        ]


@pytest.mark.parametrize("size", [4, 8, 64])
def test_roles_follow_a_mix_that_flips_and_then_rest(size):
    cluster = Cluster(size // 2, size // 2)
    much, little = 0.65 * size, 0.2 * size
    for load, larger in (((much, little), 0), ((little, much), 1)):
        cluster.run(20, *load)
        assert cluster.split[larger] >= 0.6 * size
        cluster.run(30, *load)
        assert 0.7 * size <= cluster.split[larger] <= 0.8 * size
        changes = len(cluster.changes)
        cluster.run(20, *load)
        assert len(cluster.changes) == changes
    assert max(Counter(change.at for change in cluster.changes).values()) <= ceil(size / 3)
    assert len(cluster.changes) <= 0.8 * size  # No node went the wrong way.


def test_streams_that_are_still_building_up_keep_their_nodes():
    """Traffic begins, with answers of 20 s. In the end, each pool needs the nodes that it has."""
    cluster = Cluster(32, 32)
    cluster.run(15, 0, 0)
    for second in range(1, 41):
        cluster.run(1, 28, 28 * min(1, second / 20))
    assert not cluster.changes


def test_a_switch_is_logged_with_its_reason_and_counted(caplog):
    cluster = Cluster(1, 2)
    with caplog.at_level(logging.INFO):
        cluster.run(20, 1.6, 0.4)
    reason = "prompts needed 1.6 nodes and had 1, while streams needed 0.4 nodes and had 2"
    assert [change[1:] for change in cluster.changes] == [("d1", "prefill", reason)]
    assert f"d1 is now a prefill node: {reason}" in caplog.messages
    assert cluster.rig.metric("role_changes_total", role="prefill") == 1


@pytest.mark.parametrize(("prefill", "decode", "most"), [(1, 2, 7), (2, 2, 2)])
def test_a_steady_mix_with_much_noise_does_not_flap(prefill, decode, most):
    """Three nodes are the worst case, because both of their splits are equally good."""
    cluster, draw = Cluster(prefill, decode), random.Random(1)
    half = 0.4 * (prefill + decode)
    for _ in range(450):  # For half an hour, each load changes by about half every 4 s.
        cluster.run(4, *(half * draw.gammavariate(4, 1 / 4) for _ in range(2)))
    assert len(cluster.changes) <= most


def test_a_mix_that_keeps_flipping_is_followed_less_and_less():
    cluster = Cluster(2, 2)
    for _ in range(20):
        cluster.run(15, 2.6, 0.6)
        cluster.run(15, 0.6, 2.6)
    assert 0 < len(cluster.changes) <= 6


def test_two_proxies_make_the_switches_of_one():
    alone, shared = Cluster(4, 4), Cluster(4, 4, proxies=2)
    for cluster in (alone, shared):
        cluster.run(30, 5.2, 1.6)
        cluster.run(40, 1.6, 5.2)
    assert len(alone.changes) >= 6 and shared.changes == alone.changes
    assert sum(node.orders for node in shared.nodes.values()) == 2 * len(alone.changes)
    assert wanted_sizes(shared.pools) == wanted_sizes(shared.rigs[1].dispatcher.pools)


def test_a_proxy_that_starts_later_adds_no_switch():
    cluster = Cluster(2, 2)
    cluster.run(12.5, 2.6, 0.8)
    cluster.rigs.append(late := Rig(disaggregate="auto"))
    late.now = cluster.rig.now
    for name, node in cluster.nodes.items():
        node.links.append(late.join(name, follows_targets=True))
    cluster.run(60, 2.6, 0.8)
    assert cluster.split == (3, 1) and len(cluster.changes) == 1


def test_the_node_with_the_least_to_finish_switches():
    cluster = Cluster(1, 4)
    cluster.run(12, 1.5, 2.0, idle=["d1"])
    assert [change.node for change in cluster.changes] == ["d1"]


def test_a_role_that_an_operator_set_stays():
    cluster = Cluster(2, 2)
    cluster.rig.nodes["p1"].send(Switch("decode"))
    cluster.run(60, 3.5, 0.1)
    assert cluster.split == (3, 1) and cluster.nodes["p1"].role.name == "decode"
    assert cluster.nodes["p1"].orders == 1


@pytest.mark.parametrize(
    ("split", "load", "settings", "why"),
    [
        ((2, 2), (0, 0), {}, None),
        ((2, 2), (1.0, 0), {}, None),
        ((1, 1), (1.9, 0.1), {}, None),
        ((1, 1), (0.1, 1.9), {}, None),
        ((0, 3), (2.5, 0.1), {}, None),
        ((2, 2), (3.5, 0.1), {"disaggregate": "always"}, "--disaggregate is always"),
        ((2, 2), (3.5, 0.1), {"auto_switch": False}, "--no-auto-switch is set"),
    ],
)
def test_when_no_node_switches(split, load, settings, why):
    cluster = Cluster(*split, **settings)
    cluster.run(60, *load)
    assert not any(node.orders for node in cluster.nodes.values())
    assert cluster.pools.why_roles_stay() == why and wanted_sizes(cluster.pools)


@pytest.mark.parametrize(
    "info", [{"tensor_parallel_size": 2}, {"tiers": ["host"]}, {"kernels": "triton"}]
)
def test_a_node_only_joins_a_pool_that_has_its_kind(info):
    cluster = Cluster(0, 3)
    cluster.add("p0", **info)
    cluster.run(30, 3.5, 0.1)
    assert not cluster.changes
    cluster.add("d3", **info)
    cluster.run(30, 3.5, 0.1)
    assert [change.node for change in cluster.changes] == ["d3"]


def test_nothing_is_decided_while_a_node_does_not_report_its_work():
    cluster = Cluster(2, 2, peer_timeout=1000)
    cluster.run(20, 1.2, 1.2)
    worker = cluster.rig.join("d-vllm")
    cluster.run(60, 2.5, 0.5)
    assert cluster.pools.why_roles_stay() == "d-vllm does not report its work"
    assert not cluster.changes and not wanted_sizes(cluster.pools)
    worker.die()
    cluster.run(20, 2.5, 0.5)
    (change,) = cluster.changes
    assert 2 < float(change.reason.split()[2]) <= 2.5


def test_a_pool_that_loses_its_last_node_gets_back_one_that_the_load_took():
    cluster = Cluster(2, 2)
    cluster.run(30, 0.2, 3.0)
    cluster.remove("p0")
    assert cluster.split == (0, 3)
    cluster.run(10, 0.2, 2.0)
    assert cluster.changes[-1][1:] == ("p1", "prefill", "no prefill node was left")


@pytest.mark.parametrize("split", [(1, 1), (1, 7), (6, 2), (20, 20)])
def test_the_wanted_sizes_depend_on_the_load_and_not_on_the_fleet(split):
    cluster = Cluster(*split)
    assert wanted_sizes(cluster.pools) == {"prefill": 1, "decode": 1}
    cluster.run(20, 1.7, 0.2)
    assert wanted_sizes(cluster.pools) == {"prefill": 3, "decode": 1}


def test_a_model_wants_no_more_nodes_for_being_in_two_versions():
    old, new = Cluster(1, 1), Cluster(0, 1)
    for version in (old, new):
        version.run(20, 0.0, 0.2)
    assert wanted_sizes(old.pools, new.pools) == {"prefill": 1, "decode": 1}
    for version in (old, new):
        version.run(200, 0.0, 0.6)
    assert wanted_sizes(old.pools, new.pools) == {"prefill": 1, "decode": 2}


def test_a_colocated_fleet_wants_only_decode_nodes():
    cluster = Cluster(0, 4)
    cluster.run(20, 1.7, 1.4)
    assert wanted_sizes(cluster.pools) == {"prefill": 0, "decode": 4}


@pytest.mark.parametrize(
    ("settings", "info", "wanted"),
    [
        ({}, {}, 4),
        ({"itl_target": 40}, {}, 7),
        ({}, {"max_num_seqs": 2}, 11),
        ({}, {"kv_blocks": 25}, 7),  # 4 streams of 100 tokens
    ],
)
def test_gaps_batch_size_and_memory_bound_what_a_decode_node_can_do(settings, info, wanted):
    cluster = Cluster(1, 0, auto_switch=False, **settings)
    for name in ("d0", "d1", "d2", "d3"):
        cluster.add(name, **info)
    cluster.run(20, 0.1, 3.0)
    assert wanted_sizes(cluster.pools)["decode"] == wanted


def test_prompts_on_a_slow_node_count_as_what_a_prefill_node_would_need():
    cluster = Cluster(1, 1)
    for _ in range(20):
        cluster.rig.now += 1
        cluster.nodes["d0"].on_prompts += 1
        cluster.nodes["d0"].report(cluster.rig.now, replace(COST, token=4 * COST.token))
        cluster.nodes["p0"].report(cluster.rig.now)
        cluster.rig.dispatcher.tick(cluster.rig.now)
    assert wanted_sizes(cluster.pools)["prefill"] == 1


def test_a_queue_raises_the_wanted_sizes_but_at_most_doubles_them():
    cluster = Cluster(2, 2, auto_switch=False)
    for _ in range(200):
        cluster.rig.ask(new_prompt(50))
    cluster.run(10, 1.9, 1.5)
    assert len(cluster.rig.dispatcher.queue) > 100
    assert wanted_sizes(cluster.pools) == {"prefill": 5, "decode": 4}
