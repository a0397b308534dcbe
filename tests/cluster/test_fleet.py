"""Real nodes that die, freeze, drain and change role under streams that must not notice."""

import os
import signal
from contextlib import ExitStack, contextmanager, suppress

import pytest

from benchmarks.servers import free_port
from tests.support.checkpoints import tiny_model
from tests.support.cluster import is_alive, serve, service, wait_until

PROMPT = list(range(10, 110))
TOKENS = 1500
SAMPLED = {"temperature": 1.0, "top_p": 0.9, "seed": 7, "frequency_penalty": 0.2}
NODES = ("prefill-0", "decode-0", "decode-1")
IN_TURN = {"routing_policy": "round-robin"}
"""So that two streams are on two nodes, whatever speeds the nodes have measured."""


class Answer:
    """A stream that is known to have begun."""

    def __init__(self, front, **fields):
        self._stream = front.client.completions.create(
            model=front.model,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "return_token_ids": True},
            **{"prompt": PROMPT, "max_tokens": TOKENS} | SAMPLED | fields,
        )
        self._chunks = [next(self._stream)]

    def finish(self):
        self._chunks += self._stream
        self.account, usage = self._chunks[-1].kvrelay, self._chunks[-1].usage
        assert sum(self.account["prompt_tokens"].values()) == usage.prompt_tokens
        ids, texts = {}, {}
        for choice in (choice for chunk in self._chunks for choice in chunk.choices):
            ids.setdefault(choice.index, []).extend(choice.token_ids or [])
            texts[choice.index] = texts.get(choice.index, "") + choice.text
        self.content = ids, texts, usage.completion_tokens
        return self


@pytest.fixture(scope="module")
def running():
    with serve(tiny_model(), decode=2, max_model_len=2048, **IN_TURN) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.wait_ready(*NODES)
    yield running
    running.wait_idle()


@contextmanager
def two_streams(front, other=None, *, stays_frozen=None, **fields):
    """Streams that are far from their end, and get no further until the block is left.

    Their nodes are paused first. If that came too late, as on a loaded machine, it starts over.
    """
    fronts = [front, other or front]
    decoders = [node for node in front.nodes().values() if node["role"] == "decode"]
    pids = {node["pid"] for node in decoders if node["state"] == "ready"}

    def received():
        return sum(each.metrics()("kvrelay_output_tokens_total") for each in set(fronts))

    for _ in range(20):
        before = received()
        answers = [Answer(each, **fields) for each in fronts]
        try:
            send(signal.SIGSTOP, pids)
            if received() - before < TOKENS * 0.8:
                pids -= {stays_frozen}
                yield answers
                return
        finally:
            send(signal.SIGCONT, pids)
        for answer in answers:
            answer.finish()
    pytest.fail("the streams always ended too soon")


def send(number, pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def disturbed(front, fault, *, stays_frozen=None, **fields):
    """Calls `fault` under two streams, which must both equal an undisturbed one."""
    expected = Answer(front, **fields).finish()
    assert expected.account["failovers"] == 0
    with two_streams(front, stays_frozen=stays_frozen, **fields) as answers:
        fault()
    for answer in answers:
        assert answer.finish().content == expected.content
    return [answer.account for answer in answers]


def moved(accounts):
    return [account for account in accounts if account["failovers"]]


def test_a_frozen_node_loses_its_streams_and_serves_again_when_it_wakes(cluster):
    pid = cluster.pid_of("decode-0")
    try:
        accounts = disturbed(cluster, lambda: None, stays_frozen=pid, n=2)
        assert cluster.node("decode-0")["state"] == "down"
    finally:
        os.kill(pid, signal.SIGCONT)
    assert {account["decode_node"] for account in moved(accounts)} == {"decode-1"}
    cluster.wait_ready("decode-0")
    assert cluster.pid_of("decode-0") == pid


def test_a_node_changes_role_under_its_streams_and_keeps_its_process(cluster):
    def switch(name, role):
        cluster.http.post(f"/cluster/nodes/{name}/role", json={"role": role}).raise_for_status()

    def swap():
        send(signal.SIGCONT, pids)  # A node must confirm its role.
        switch("decode-0", "prefill"), switch("decode-1", "prefill"), switch("prefill-0", "decode")

    pids = [cluster.pid_of(name) for name in NODES]
    try:
        assert not moved(disturbed(cluster, swap, temperature=0))
        account = Answer(cluster, prompt=PROMPT[::-1], max_tokens=2).finish().account
    finally:
        for name in NODES:
            switch(name, name.partition("-")[0])
    assert (account["decode_node"], account["prompt_tokens"]["pushed"]) == ("prefill-0", 99)
    assert [cluster.pid_of(name) for name in NODES] == pids


def test_with_every_decode_node_killed_streams_go_on_and_the_nodes_come_back(cluster):
    pids = [cluster.pid_of(name) for name in NODES[1:]]
    accounts = disturbed(cluster, lambda: send(signal.SIGKILL, pids))
    assert "prefill-0" in {account["decode_node"] for account in moved(accounts)}
    cluster.wait_ready(*NODES, other_than=pids)
    account = Answer(cluster, prompt=PROMPT[1:], max_tokens=2).finish().account
    assert (account["prompt_tokens"]["computed"], account["load_failures"]) == (1, 0)


def test_with_no_prefill_node_a_decode_node_does_it_all_until_one_is_back(cluster):
    pid = cluster.pid_of("prefill-0")
    with cluster.restarts_held_back():
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: cluster.node("prefill-0")["state"] == "down")
        alone = Answer(cluster, prompt=PROMPT[2:], max_tokens=2).finish().account
    assert (alone["prefill_node"], alone["prompt_tokens"]["computed"]) == (None, 98)
    cluster.wait_ready("prefill-0", other_than=[pid])
    helped = Answer(cluster, prompt=PROMPT[3:], max_tokens=2).finish().account
    assert (helped["prefill_node"], helped["prompt_tokens"]["pushed"]) == ("prefill-0", 96)


def test_a_drained_node_hands_over_its_streams_and_ends(cluster):
    """It stays away, so this comes last."""
    pid = cluster.pid_of("decode-0")
    accounts = disturbed(cluster, lambda: cluster.http.post("/cluster/nodes/decode-0/drain"))
    assert {account["decode_node"] for account in moved(accounts)} == {"decode-1"}
    wait_until(lambda: not is_alive(pid), what="the node to end")


def test_services_started_by_hand_find_each_other_and_leave_in_good_order():
    model, ports = tiny_model(), [free_port(), free_port()]
    shared = {"cluster_secret": "only-for-this-test", "max_model_len": 2048, "wait": False}
    urls = ",".join(f"http://127.0.0.1:{port}" for port in ports)
    with ExitStack() as stack:

        def start(command, **options):
            return stack.enter_context(service(command, model, **shared, **options))

        nodes = [start("decode", proxy=urls, node_id=name) for name in NODES[1:]]
        first, second = (start("proxy", port=p, expect_nodes=",".join(NODES[1:])) for p in ports)
        first.wait_healthy(), second.wait_healthy()
        expected = Answer(first).finish().content

        # Two proxies share the fleet, and one that is asked to end finishes its streams first.
        with two_streams(first, second) as answers:
            first.process.terminate()
        assert [answer.finish().content for answer in answers] == [expected] * 2
        assert first.process.wait(30) == 0

        # What a killed proxy had sent is released, and its successor finds the fleet.
        with two_streams(second) as orphans:
            second.process.kill()
        for orphan in orphans:
            with pytest.raises(Exception, match=r"(?i)connection|closed"):
                orphan.finish()
        again = start("proxy", port=ports[0], expect_nodes=",".join(NODES[1:]), **IN_TURN)
        again.wait_healthy()
        again.wait_idle()

        accounts = disturbed(again, nodes[0].process.terminate)
        assert {account["decode_node"] for account in moved(accounts)} == {"decode-1"}
        assert nodes[0].process.wait(30) == 0
        again.wait_idle()
