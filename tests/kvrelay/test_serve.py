"""The launcher, with real services."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from benchmarks.servers import free_port
from kvrelay.secret import saved_for
from kvrelay.supervisor import next_delay
from tests.support.checkpoints import tiny_model
from tests.support.cluster import is_alive, kvrelay, serve, wait_until
from tests.support.warm.starts import cold_starts

PROMPT = list(range(10, 80))


def ask(cluster, salt, max_tokens=4, **more):
    extra = {"ignore_eos": True, "return_token_ids": True, "cache_salt": salt}
    return cluster.client.completions.create(
        model=cluster.model,
        prompt=PROMPT,
        max_tokens=max_tokens,
        temperature=0,
        extra_body=extra,
        **more,
    )


def command(cluster, *words, **how):
    return kvrelay(*words, "--url", cluster.url, **how)


def all_end(processes):
    wait_until(lambda: not any(is_alive(p.pid) for p in processes), what=f"{processes} to end")


@pytest.fixture(scope="class")
def cluster(tmp_path_factory):
    disk = tmp_path_factory.mktemp("kv")
    # With drafts, a random model's greedy answer would end before a test could interrupt it.
    options = {"disk_cache": disk, "restart_timeout": 3, "speculation": False}
    with serve(tiny_model(), api_key="key-4711", **options) as cluster:
        cluster.disk = disk
        yield cluster


class TestOneClusterThroughItsLife:
    """Each test leaves the cluster serving, until the last ends it."""

    def test_start_up_ends_with_a_command_that_works(self, cluster):
        printed = wait_until(lambda: re.search(r"curl (\S+) .*\n +-d '(.*)'", cluster.log))
        headers = {"Authorization": "Bearer key-4711"}
        answer = cluster.http.post(printed[1], json=json.loads(printed[2]), headers=headers).json()
        assert answer["kvrelay"]["prefill_node"] == "prefill-0"
        assert answer["kvrelay"]["prompt_tokens"]["pushed"] == answer["usage"]["prompt_tokens"] - 1

    def test_secrets_stay_off_command_lines_and_logs(self, cluster):
        visible = cluster.log + str([process.cmdline() for process in cluster.descendants()])
        assert cluster.secret not in visible
        assert "key-4711" not in visible
        assert saved_for(cluster.port).stat().st_mode & 0o777 == 0o600

    def test_no_shared_memory_is_open_to_other_users(self, cluster):
        pids = {node["pid"] for node in cluster.nodes().values()}
        segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
        modes = [int(segment[2], 8) for segment in segments if int(segment[4]) in pids]
        assert not [mode for mode in modes if mode & 0o077]

    def test_each_node_has_cores_of_its_own(self, cluster):
        prefill, decode = (os.sched_getaffinity(n["pid"]) for n in cluster.nodes().values())
        assert prefill.isdisjoint(decode) == (len(os.sched_getaffinity(0)) > 1)

    def test_status_shows_the_fleet_as_a_table_or_as_json(self, cluster):
        rows = [line.split()[:3] for line in command(cluster, "status").stdout.splitlines()]
        assert rows[1:] == [["prefill-0", "prefill", "ready"], ["decode-0", "decode", "ready"]]
        nodes = json.loads(command(cluster, "status", "--json").stdout)["nodes"]
        assert nodes[1]["pid"] == cluster.pid_of("decode-0")

    def test_a_wrong_secret_or_name_changes_nothing(self, cluster):
        refused = command(cluster, "drain", "decode-0", env={"KVRELAY_CLUSTER_SECRET": "key-4711"})
        assert (refused.returncode, "does not hold this cluster secret" in refused.stderr) == (
            1,
            True,
        )
        assert "No node named 'decode-9'" in command(cluster, "drain", "decode-9").stderr
        assert {node["state"] for node in cluster.nodes().values()} == {"ready"}

    def test_cache_commands_count_and_remove_only_our_entries(self, cluster):
        def cache(*words):
            return kvrelay("cache", *words, "--disk-cache", cluster.disk).stdout

        (cluster.disk / "notes.txt").write_text("mine")
        ask(cluster, "stored")
        wait_until(lambda: json.loads(cache("stats", "--json"))[0]["entries"])
        assert re.search(r"REMOVED.*\ndisk +[1-9]", cache("clear"))
        wait_until(lambda: json.loads(cache("clear", "--json"))[0]["entries"] == 0)
        assert (cluster.disk / "notes.txt").read_text() == "mine"

    def test_a_killed_node_comes_back_in_its_switched_role_and_moves_kv_again(self, cluster):
        before = ask(cluster, "before")
        pid = cluster.pid_of("decode-0")
        assert command(cluster, "switch", "decode-0", "prefill").returncode == 0
        assert command(cluster, "switch", "prefill-0", "decode").returncode == 0
        assert cluster.pid_of("decode-0") == pid
        os.kill(pid, signal.SIGKILL)
        cluster.wait_ready("decode-0", other_than=[pid])
        after = ask(cluster, "after")
        assert after.kvrelay["prefill_node"] == "decode-0"
        assert after.kvrelay["prompt_tokens"]["pushed"] == len(PROMPT) - 1
        assert after.choices[0].token_ids == before.choices[0].token_ids

    def test_a_frozen_node_is_replaced(self, cluster):
        pid = cluster.pid_of("decode-0")
        os.kill(pid, signal.SIGSTOP)
        cluster.wait_ready("decode-0", other_than=[pid])
        assert not is_alive(pid)
        assert "decode-0 did not answer for 3 s, and was killed; starting it" in cluster.log
        assert cluster.log.count("was killed") == 1

    def test_a_drained_node_stays_gone(self, cluster):
        assert "decode-0 has gone" in command(cluster, "drain", "decode-0").stdout
        wait_until(lambda: "decode-0 was drained, and stays gone" in cluster.log)
        assert ask(cluster, "alone").kvrelay["prefill_node"] is None

    def test_a_killed_proxy_comes_back_on_its_port_and_the_remaining_node_finds_it(self, cluster):
        pid = cluster.pid_of("prefill-0")
        proxy = psutil.Process(cluster.proxy_pid)
        proxy.kill()
        all_end([proxy])
        wait_until(lambda: "Lost the proxy" in cluster.log)
        cluster.wait_healthy()
        assert [node["pid"] for node in cluster.nodes().values()] == [pid]

    def test_sigterm_lets_a_running_stream_finish_and_then_leaves_nothing(self, cluster):
        family = cluster.descendants()
        node = psutil.Process(cluster.pid_of("prefill-0"))
        stream = ask(cluster, "last", max_tokens=400, stream=True)
        tokens = list(next(stream).choices[0].token_ids)
        node.suspend()  # so that the stream is certain to be unfinished
        cluster.process.terminate()
        wait_until(lambda: "Finishing the requests in flight" in cluster.log)
        node.resume()
        tokens += [token for chunk in stream for c in chunk.choices for token in c.token_ids]
        assert len(tokens) == 400
        assert cluster.process.wait(60) == 0
        assert not any(is_alive(process.pid) for process in family)
        assert not saved_for(cluster.port).exists()
        farewell = cluster.log.partition("Finishing the requests in flight")[2]
        assert "prefill-0 has left" in farewell and "has shut down" in farewell
        assert not re.search("WARNING|is down|Lost the proxy|Waiting for the proxy", farewell)


@cold_starts()
def test_each_side_has_its_own_ranks_and_a_killed_launcher_leaves_none_even_frozen():
    with serve(tiny_model(), tensor_parallel_size=2, prefill_tensor_parallel_size=1) as cluster:
        sizes = {name: node["tensor_parallel_size"] for name, node in cluster.nodes().items()}
        assert sizes == {"prefill-0": 1, "decode-0": 2}
        assert ask(cluster, "s").kvrelay["prompt_tokens"]["pushed"] == len(PROMPT) - 1
        family = cluster.descendants()
        assert len(cluster.services_and_ranks()) == 4
        for process in family:
            process.suspend()
        cluster.process.kill()
        all_end(family)


def test_ctrl_c_ends_a_colocated_cluster_whose_node_is_frozen():
    with serve(tiny_model(), prefill=0, log_format="json") as cluster:
        assert ask(cluster, "s").kvrelay["prefill_node"] is None
        family = cluster.descendants()
        os.kill(cluster.pid_of("decode-0"), signal.SIGSTOP)
        cluster.process.send_signal(signal.SIGINT)
        assert cluster.process.wait(60) == 0
        assert not any(is_alive(process.pid) for process in family)
        services = {json.loads(line)["service"] for line in cluster.log.splitlines()}
        assert services == {"serve", "proxy", "decode-0"}


def test_services_that_die_the_moment_the_cluster_is_healthy_are_restarted():
    with serve(tiny_model(), prefill=0, wait=False) as cluster:
        wait_until(lambda: len(cluster.services_and_ranks()) == 2)
        launcher = psutil.Process(cluster.pid)
        launcher.suspend()  # so that we see the cluster healthy before it does
        wait_until(cluster.healthy, 180)
        node = psutil.Process(cluster.pid_of("decode-0"))
        proxy = psutil.Process(cluster.proxy_pid)
        node.kill()
        proxy.kill()
        all_end([node, proxy])
        launcher.resume()
        cluster.wait_healthy()
        cluster.wait_ready("decode-0", other_than=[node.pid])


@cold_starts()
def test_ctrl_c_during_start_up_is_quiet():
    with serve(tiny_model(), wait=False) as cluster:
        wait_until(lambda: len(cluster.services_and_ranks()) == 3)
        family = cluster.descendants()
        cluster.process.send_signal(signal.SIGINT)
        assert cluster.process.wait(60) == 0
        assert not any(is_alive(process.pid) for process in family)
        assert "Traceback" not in cluster.log


def last_words(*words):
    result = kvrelay("serve", *words, "--prefill", 0, "--port", free_port())
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    return result.stderr.splitlines()[-1]


def test_what_keeps_a_node_from_starting_ends_everything_with_its_message():
    line = last_words(tiny_model(), "--kv-cache-tokens", 64)
    assert re.search(r"decode-0 could not start: .*--max-model-len 64 would fit", line)


def test_an_unknown_architecture_is_refused_before_its_weights_are_needed(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "m", ignore=lambda *_: ["model.safetensors"])
    config = json.loads((model / "config.json").read_text())
    config |= {"architectures": ["MambaForCausalLM"], "model_type": "mamba"}
    (model / "config.json").write_text(json.dumps(config))
    assert "mamba" in last_words(model).lower()


def test_restarts_back_off_until_a_node_has_lived_a_while():
    delays = [0.0]
    for _ in range(8):
        delays.append(next_delay(delays[-1], lived=3))
    assert delays[1:] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    assert next_delay(30, lived=600) == 0.5
