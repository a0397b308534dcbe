import os
import sys
import threading
import time
from pathlib import Path

import torch

from engine.kernels.library import Library
from engine.kernels.native import NativeKernels
from engine.kernels.probes import peak_arithmetic, read_bandwidth
from engine.kernels.select import available_kernels

BEST = available_kernels()[0]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_python_runs_while_a_kernel_does():
    library, released, seen = Library(BEST, 1), threading.Event(), []
    kernels = NativeKernels(library)
    records = []
    run = library.run
    library.run = lambda *arguments: records.append(arguments)
    matrix, x = kernels.pack(torch.ones(512, 512)), torch.ones(256, 512)
    y = kernels.linear(x, matrix)  # only noted, so that below nothing else can release the GIL
    watcher = threading.Thread(target=lambda: seen.append(released.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the interpreter itself never hands over
    try:
        watcher.start()
        released.set()
        deadline = time.monotonic() + 30
        while not seen and time.monotonic() < deadline:
            run(*records[0])
        assert seen
    finally:
        sys.setswitchinterval(interval)
        watcher.join()
    assert (y == 512).all()


def test_threads_are_as_many_as_asked_sleep_when_idle_and_end_with_the_kernels():
    before = set(os.listdir("/proc/self/task"))
    kernels = NativeKernels(Library(BEST, 4))
    tasks = [Path("/proc/self/task", new) for new in set(os.listdir("/proc/self/task")) - before]
    assert len(tasks) == 3
    kernels.linear(torch.ones(64, 64), kernels.pack(torch.ones(640, 64)))

    def states():
        return [(task / "status").read_text() for task in tasks]

    def asleep():
        first = [[line for line in s.splitlines() if "ctxt" in line] for s in states()]
        time.sleep(0.2)
        return all(
            "(sleeping)" in state and all(n in state for n in switches)
            for state, switches in zip(states(), first, strict=True)
        )

    eventually(asleep)
    del kernels
    eventually(lambda: not any(task.exists() for task in tasks))


def test_more_threads_than_cores_lose_no_task():
    kernels = NativeKernels(Library(BEST, 4 * len(os.sched_getaffinity(0))))
    matrix = kernels.pack(torch.ones(640, 64))
    for value in range(3000):
        assert (
            kernels.linear(torch.full((1, 64), value % 251.0), matrix) == value % 251 * 64
        ).all()


def test_the_probes_count_their_work():
    library = Library("portable", 2)
    assert library.spin(10, int8=False) == 2 * 10 * 12 * 4 * 2  # threads, rounds, sums, lanes
    memory = torch.ones(1 << 20, dtype=torch.uint8)
    assert 0.99 * len(memory) < library.read(memory.data_ptr(), len(memory), 4, 1024) <= len(memory)
    for rate in (peak_arithmetic("auto", 1, int8=True), read_bandwidth(1, 1 << 20)):
        assert 1e6 < rate < 1e13
