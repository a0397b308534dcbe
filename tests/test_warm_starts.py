"""The tests' warm starts really fork, and give processes that behave like others."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from benchmarks import machine, servers
from tests.support.checkpoints import tiny_model
from tests.support.cluster import is_alive, kvrelay, serve, wait_until
from tests.support.stacks import all_stacks


@pytest.fixture(autouse=True)
def _unless_turned_off(request):
    if request.config.option.cold_starts:
        pytest.skip("--cold-starts forks nothing")


def place_of_torch(process):
    maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return next((line.partition("-")[0] for line in maps if "libtorch_cpu" in line), None)


def test_a_whole_cluster_is_forked_and_shows_its_stacks_and_dies_with_its_launcher():
    with serve(tiny_model(), prefill=0, tensor_parallel_size=2) as cluster:
        launcher, ours = psutil.Process(cluster.pid), cluster.services_and_ranks()
        assert launcher.ppid() == os.getpid() and len(ours) == 3
        assert {*map(place_of_torch, ours)} == {place_of_torch(launcher)} != {None}
        node = all_stacks().partition(f"process {cluster.pid_of('decode-0')},")[2]
        assert "kvrelay.service decode-0" in node and " in _drain\n" in node
        family = cluster.descendants()
        for process in family:
            process.suspend()
        launcher.kill()
        assert cluster.process.wait() == -signal.SIGKILL
        wait_until(lambda: not any(is_alive(process.pid) for process in family))


def test_a_program_gets_its_cores_and_its_session():
    command = servers.python("kvrelay", "proxy", tiny_model(), "--port", 0)
    with servers.process("proxy", command, machine.cores(1)) as proxy:
        process = psutil.Process(proxy.handle.pid)
        assert place_of_torch(process) and os.getsid(process.pid) == process.pid
        assert process.cpu_affinity() == machine.cores(1)


def test_a_variable_that_libraries_read_on_import_makes_the_start_cold():
    done = kvrelay("--version", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and " kvrelay.cli\n" in done.stderr
