import os
import signal
from pathlib import Path

import psutil
import pytest

from sandbox.workers import HandlerError, Sandbox, WorkerEnded
from tests.support.cluster import is_alive, wait_until


@pytest.fixture
def sandbox(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    sandbox = Sandbox("tests.support.sandboxed", b"")
    yield sandbox
    sandbox.close()


def call(worker, name):
    worker.send(name.encode())
    return worker.receive().decode()


def once(sandbox, name):
    worker = sandbox.take()
    try:
        return call(worker, name)
    finally:
        sandbox.give_back(worker)


def overrun_of(worker):
    with pytest.raises(WorkerEnded) as ended:
        worker.receive()
    worker.close()
    return ended.value.overrun


def test_a_worker_that_passes_a_limit_ends_alone_and_the_limit_is_named(sandbox):
    bystander = sandbox.take()
    pid = call(bystander, "pid")
    for name, cause in {
        "spin_in_native_code": "took more than its limit of 0.2 s of processor time",
        "spin_after_an_inner_limit": "took more than its limit of 0.2 s of processor time",
        "allocate": "needed more than its limit of 64 MiB of memory",
        "abort": "needed more than its limit of 64 MiB of memory",
        "segfault": "passed the limit of the stack",
    }.items():
        worker = sandbox.take()
        worker.send(name.encode())
        overrun = overrun_of(worker)
        assert overrun.message.startswith(f"The test's work {cause}")
        assert (overrun.status, overrun.param) == (400, "field")
    assert call(bystander, "pid") == pid


def test_time_without_the_processor_does_not_count(sandbox):
    assert once(sandbox, "sleep") == "None"


def test_a_worker_is_used_again_unless_it_failed_or_grew(sandbox, caplog):
    first = once(sandbox, "pid")
    assert once(sandbox, "grow") == first
    second = once(sandbox, "pid")
    with pytest.raises(HandlerError):
        once(sandbox, "fail")
    assert "in fail" in caplog.text and "a secret" not in caplog.text
    assert len({first, second, once(sandbox, "pid")}) == 3
    wait_until(lambda: not (is_alive(int(first)) or is_alive(int(second))))


def test_giving_back_a_busy_worker_stops_its_work(sandbox):
    worker = sandbox.take()
    pid = int(call(worker, "pid"))
    os.kill(pid, signal.SIGSTOP)
    worker.send(b"pid")
    sandbox.give_back(worker)
    wait_until(lambda: not is_alive(pid))


def test_workers_that_each_keep_their_limit_cannot_together_fill_the_memory(sandbox):
    small, *hoarders = (sandbox.take() for _ in range(4))
    call(small, "pid")
    for worker in hoarders:
        worker.send(b"hoard")
    for worker in hoarders[:2]:
        worker.has_news(60)

    def ended(worker):
        try:
            while worker.has_news():
                worker.receive()
        except WorkerEnded as error:
            return error.overrun

    [overrun] = wait_until(lambda: [each for each in map(ended, hoarders) if each])
    assert overrun.status == 429 and "limit of 512 MiB" in overrun.message
    assert call(small, "pid")


def test_a_killed_worker_or_fork_server_is_not_the_clients_fault_and_is_replaced(sandbox, caplog):
    idle = int(once(sandbox, "pid"))
    server = psutil.Process(idle).parent()
    os.kill(idle, signal.SIGKILL)
    wait_until(lambda: not is_alive(idle))
    first, second = sandbox.take(), sandbox.take()
    call(second, "pid")
    os.kill(int(call(first, "pid")), signal.SIGKILL)
    assert overrun_of(first).status == 503
    server.kill()
    assert overrun_of(second).status == 503
    wait_until(lambda: not psutil.pid_exists(server.pid))
    assert psutil.Process(int(once(sandbox, "pid"))).parent() != server
    assert "starting another" in caplog.text


def test_closing_ends_every_process(sandbox):
    worker = psutil.Process(int(call(held := sandbox.take(), "pid")))
    server = worker.parent()
    worker.suspend()
    sandbox.close()
    wait_until(lambda: not (is_alive(worker.pid) or is_alive(server.pid)))
    held.close()


def test_spare_workers_are_kept_while_they_are_needed_and_then_killed(sandbox):
    def use(count):
        workers = [sandbox.take() for _ in range(count)]
        pids = {int(call(worker, "pid")) for worker in workers}
        for worker in workers:
            sandbox.give_back(worker, until_trimmed=True)
        return pids

    pids = use(4)
    assert sandbox.trim() and use(4) == pids
    assert sandbox.trim() and not sandbox.trim()
    wait_until(lambda: sum(map(is_alive, pids)) == 2)
