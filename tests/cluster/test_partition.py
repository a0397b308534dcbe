"""Proxy, prefill node and decode node on three hosts, with the link between the nodes cut.

The scenario runs as a program in a network namespace of its own, which is the proxy's host and
holds the bridge. So it neither needs nor changes the machine's network.
"""

import signal
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny_model
from tests.support.cluster import KVRELAY, run, service, wait_until
from tests.support.namespaces import cut, new_bridge, new_host, open_ports
from tests.support.stacks import all_stacks
from tests.support.transports import ONLY_TCP

PROXY, PREFILL, DECODE = "10.77.0.1", "10.77.0.2", "10.77.0.3"
LENGTH = 200
KV_PORTS = "5600-5603"
DEVICES = {"nixl": "eth0", "tls": None}
"""The --nixl-devices with which each carries KV."""


def scenario(model, carrier):
    new_bridge(PROXY)
    shared = {"cluster_secret": "only-for-this-test", "max_model_len": 2048, "wait": False}
    with ExitStack() as stack:
        enter = stack.enter_context
        proxy = enter(service("proxy", model, host=PROXY, expect_nodes="prefill,decode", **shared))
        hosts = {}
        for role, address in (("prefill", PREFILL), ("decode", DECODE)):
            hosts[role] = enter(new_host(role, address))
            node = {"host": address, "proxy": proxy.url, "node_id": role}
            node |= {"nixl_devices": DEVICES[carrier], "nixl_ports": KV_PORTS}
            # With NIXL, shared memory would carry KV past the cut.
            env = {"UCX_TLS": ONLY_TCP} if carrier == "nixl" else {}
            how = {"program": (*hosts[role], *KVRELAY), "env": env}
            enter(service(role, model, **node, **how, **shared))
        proxy.wait_healthy()
        salts = count()

        def ask(**fields):
            return proxy.client.completions.create(
                model=proxy.model,
                prompt=list(range(10, 10 + LENGTH)),
                seed=3,
                extra_body={"ignore_eos": True, "cache_salt": f"cold-{next(salts)}"},
                **{"max_tokens": 20} | fields,
            )

        def transferred(reply):
            assert reply.choices[0].text == expected.choices[0].text
            sources = reply.kvrelay["prompt_tokens"]
            return sources["pushed"] + sources["pulled"]

        expected = ask()
        assert transferred(expected) == LENGTH - 1
        assert expected.kvrelay["transport"] == carrier

        with cut(hosts["prefill"], DECODE):
            assert transferred(ask()) == 0
            assert {node["state"] for node in proxy.nodes().values()} == {"ready"}
        wait_until(lambda: transferred(ask()) == LENGTH - 1, what="transfers to resume")

        if carrier == "tls":
            # One is the node's own, and the other is the encrypted link's. Neither is NIXL's.
            assert [len(open_ports(host)) for host in hosts.values()] == [2, 2]
            wait_until(lambda: proxy.node("decode")["links"] == {"prefill": "tls"})
            with cut(hosts["prefill"], DECODE, only=f"tcp dport {KV_PORTS}"):
                assert transferred(ask()) == 0
            wait_until(lambda: transferred(ask()) == LENGTH - 1, what="the firewall to open")
            return

        whole = ask(max_tokens=1500).choices[0].text
        chunks = [next(stream := ask(max_tokens=1500, stream=True))]
        with cut(hosts["decode"], PROXY):
            chunks += stream
        assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices) == whole
        assert chunks[-1].kvrelay["decode_node"] == "prefill"
        proxy.wait_ready("decode")
        wait_until(lambda: transferred(ask()) == LENGTH - 1, what="the decode node to serve again")
        proxy.wait_idle()
        assert "tcp" in proxy.node("decode")["links"]["prefill"]


@pytest.mark.parametrize("carrier", DEVICES)
def test_a_cut_link_costs_only_time_and_transfers_resume_when_it_is_back(carrier):
    # With its own PID namespace, nothing that the scenario started can outlive it.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    program = [sys.executable, "-m", "tests.cluster.test_partition", tiny_model(), carrier]
    root = Path(__file__).parents[2]
    run([*isolated, *program], 400, cwd=root, stdout=None, stderr=None).check_returncode()


def give_up(*_):
    # No library takes this for an error of its own, as it might a TimeoutError.
    raise SystemExit(f"the scenario hangs\n{all_stacks()}")


if __name__ == "__main__":
    # This comes before the test's time-out, so that the services end in order and show their logs.
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(240)
    scenario(*sys.argv[1:])
