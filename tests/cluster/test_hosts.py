"""A decode node on two hosts, in network namespaces, beside a proxy and a prefill node.

Each of its hosts also has an address that the node was not given.
"""

import json
import sys
from contextlib import ExitStack

import pytest

from tests.support.answers import SEEDED, arguments, ask, prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import KVRELAY, service, wait_until
from tests.support.namespaces import cut, new_bridge, new_host, open_ports, run_isolated, sh

PROXY, HOSTS = "10.76.0.1", ["10.76.0.2", "10.76.0.3"]
PROMPT = prompt_of(200)


@pytest.fixture(scope="module")
def seen():
    return run_isolated(__name__, tiny_model())


def test_it_takes_a_hand_off_and_answers_as_a_node_of_one_rank_does(seen):
    assert seen["answer"] == seen["expected"]
    assert seen["sources"] == {"pushed": len(PROMPT) - 1, "computed": 1}
    assert seen["listed"]["hosts"] == seen["listed"]["pipeline_parallel_size"] == 2


def test_each_host_listens_only_on_its_own_address(seen):
    for address, listening in zip(HOSTS, seen["listening"], strict=True):
        assert {each.rpartition(":")[0] for each in listening} == {address}


def test_a_follower_answers_health_checks(seen):
    assert seen["health"] == {"status": "ok", "host": 1}


def test_hosts_that_stop_hearing_each_other_both_end_and_the_stream_goes_on_elsewhere(seen):
    assert seen["statuses"] == [1, 1]
    assert all("has been silent" in log for log in seen["logs"])
    assert seen["streamed"] == seen["whole"] and seen["finished on"] == "prefill"


def scenario(model, enter):
    new_bridge(PROXY)
    shared = {"cluster_secret": "only-for-this-test", "api_key": "a-key", "wait": False}
    shared |= {"max_model_len": 2048}
    proxy = enter(service("proxy", model, host=PROXY, expect_nodes="prefill,decode", **shared))
    shared |= {"proxy": proxy.url, "nixl_devices": None}
    prefill = enter(service("prefill", model, host=PROXY, node_id="prefill", **shared))
    shared |= {"nnodes": 2, "master_addr": HOSTS[0], "pipeline_parallel_size": 2}
    hosts, processes = [], []
    for rank, address in enumerate(HOSTS):
        hosts.append(host := enter(new_host(f"host{rank}", address)))
        sh("ip link add public type veth; ip link set public up", host)
        sh(f"ip address add 10.75.{rank}.1/24 dev public", host)
        own = {"host": address, "node_rank": rank, "program": (*host, *KVRELAY)}
        processes.append(enter(service("decode", model, node_id="decode", **own, **shared)))
    for each in (*processes, proxy):
        each.wait_healthy()

    proxy.http.headers["Authorization"] = "Bearer a-key"  # The secret counts only over HTTPS.
    answer = ask(proxy, PROMPT, sampling=SEEDED)
    seen = {
        "answer": answer.tokens,
        "sources": answer.sources,
        "expected": ask(prefill, PROMPT, sampling=SEEDED).tokens,
        "listed": proxy.node("decode"),
        "listening": [open_ports(host) for host in hosts],
        "health": processes[1].http.get("/health").json(),
        "whole": ask(prefill, PROMPT, max_tokens=1000, sampling=SEEDED).tokens,
    }
    long = arguments(proxy, PROMPT, max_tokens=1000, sampling=SEEDED)
    chunks = [next(stream := proxy.client.completions.create(stream=True, **long))]
    with cut(hosts[1], HOSTS[0]):
        chunks += stream
        wait_until(lambda: all(each.process.poll() is not None for each in processes))
    return seen | {
        "streamed": [t for chunk in chunks for each in chunk.choices for t in each.token_ids],
        "finished on": chunks[-1].kvrelay["decode_node"],
        "statuses": [each.process.returncode for each in processes],
        "logs": [each.log for each in processes],
    }


if __name__ == "__main__":
    with ExitStack() as stack:
        result = scenario(sys.argv[1], stack.enter_context)
    print(json.dumps(result))
