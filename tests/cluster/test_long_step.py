"""The real model, busy with one step for longer than any heartbeat's time-out."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.answers import ask, prompt_of
from tests.support.cluster import KVRELAY, SMOL, serve

PEER_TIMEOUT = 2


def test_health_stays_green_and_the_hand_off_is_waited_for_during_one_long_step():
    options = {"max_model_len": 4096, "max_num_batched_tokens": 4096, "peer_timeout": PEER_TIMEOUT}
    # The portable kernels, on a core for each node, make the step long on any machine.
    pinned = ("taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2])), *KVRELAY)
    with serve(SMOL, program=pinned, kernels="portable", stall_timeout=600, **options) as cluster:
        urls = [cluster.url, *(node["url"] for node in cluster.nodes().values())]
        looks = 0
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(ask, cluster, prompt_of(1000), max_tokens=1)
            while not asked.done():
                assert [cluster.http.get(f"{url}/health").status_code for url in urls] == [200] * 3
                assert {node["state"] for node in cluster.nodes().values()} == {"ready"}
                looks += 1
                time.sleep(0.1)
        account = asked.result().account
        assert asked.result().sources == {"pushed": 999, "computed": 1}
        assert (account["load_failures"], account["failovers"]) == (0, 0)
        assert cluster.metrics("prefill-0")("kvrelay_step_seconds_count") == 1
        assert account["seconds"]["prefill"] > PEER_TIMEOUT, "the step is too short to show it"
        assert looks > 5
