"""A long prompt on an idle cluster, whose first-token target no one node can meet."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.servers import free_port
from tests.support.answers import ask, prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import service, wait_until

ROLES = ("prefill", "decode")
ROOT = Path(__file__).parents[2]
STEADY = (sys.executable, "-m", "tests.support.steady_node")


@contextmanager
def steady_cluster():
    """Speeds decide where a prompt is split, and measured ones vary with the machine's load."""
    model, port = tiny_model(), free_port()
    # A frozen node must not be given up before the test has seen it take part in a split.
    shared = {"cluster_secret": "only-for-this-test", "peer_timeout": 60, "wait": False}
    with ExitStack() as stack:
        for role in ROLES:
            joining = {"proxy": f"http://127.0.0.1:{port}", "node_id": role}
            stack.enter_context(service(role, model, program=STEADY, cwd=ROOT, **joining, **shared))
        options = {"disaggregate": None, "ttft_target": 1, "expect_nodes": ",".join(ROLES)}
        with service("proxy", model, port=port, **options, **shared) as proxy:
            proxy.wait_healthy()
            yield proxy


def test_both_nodes_compute_a_range_and_the_loss_of_one_costs_only_time():
    prompt = prompt_of(961)
    with steady_cluster() as server:
        split = ask(server, prompt)
        assert split.sources == {"pushed": 480, "computed": 481}
        assert (split.account["load_failures"], split.cached) == (0, 0)
        for node, source in (("prefill", "pushed"), ("decode", "computed")):
            computed = server.metrics(node)("kvrelay_computed_tokens_total", phase="prompt")
            assert computed == split.sources[source]
        server.wait_idle()

        pid = server.pid_of("prefill")
        os.kill(pid, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask, server, prompt)
            try:
                wait_until(lambda: server.node("decode")["kv_blocks_in_use"], what="the split")
            finally:
                os.kill(pid, signal.SIGKILL)
            alone = asking.result()
        assert alone.sources == {"computed": len(prompt)}
        assert (alone.account["load_failures"], alone.tokens) == (1, split.tokens)
        assert server.metrics()("kvrelay_routes_total", kind="split") == 2
