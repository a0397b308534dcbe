"""Real NIXL against a peer in another process."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from kv_cache.shares import Share
from tests.support.transports import ONLY_TCP

ROOT = Path(__file__).parents[2]
CAUSES = {"frozen": "timeout", "killed": "transport", "outside": "protocol"}


@pytest.fixture(scope="module")
def seen():
    # UCX takes its settings once per process. Over TCP, a frozen peer stalls a transfer.
    settings = {"UCX_NET_DEVICES": "lo", "UCX_TLS": ONLY_TCP, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | settings, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()
    return dict(zip(CAUSES, done.stdout.splitlines()[-len(CAUSES) :], strict=True))


@pytest.mark.parametrize("trouble", CAUSES)
def test_a_transfer_with_a_bad_peer_ends_and_holds_up_no_other(seen, trouble):
    expected = {"cause": CAUSES[trouble], "verified": 2, "transport": ["tcp/lo"]}
    assert msgspec.json.decode(seen[trouble]) == expected


def meet_trouble(trouble):
    from kv_cache.keys import BlockRef
    from kv_cache.memory import BlockMemory
    from tests.support.scheduling import layout_of
    from transfer.commands import Connect, Measure, Seal, Unpack
    from transfer.mover import Mover

    layout = layout_of([None] * 4, block_size=16, width=64)
    refs = [BlockRef(bytes([block]) * 16, 0, block, 16, block) for block in range(2)]

    def mover():
        cache, inbox = (BlockMemory(Share(layout, range(2)), 4) for _ in range(2))
        cache.data[:] = os.getpid() % 250 + 1
        return Mover(cache, inbox, timeout=3)

    def peer(pipe):
        theirs = mover()
        pipe.send((theirs.endpoint, theirs.handle(Seal(refs)).result().checksums))
        pipe.recv()

    def read(slots, peers, blocks):
        return ours.handle(Measure("read", slots, peers, blocks, watch=False))

    pipes = [multiprocessing.Pipe() for _ in range(2)]
    fork = multiprocessing.get_context("fork")
    peers = [fork.Process(target=peer, args=(theirs,), daemon=True) for _, theirs in pipes]
    for process in peers:
        process.start()
    try:
        ours = mover()
        (bad, _), (good, sums) = (pipe.recv() for pipe, _ in pipes)
        transport = ours.handle(Connect([good])).result().transports
        assert not ours.handle(Connect([bad])).result().cause
        assert not read([2], [bad], [0]).result().cause
        if trouble != "outside":
            os.kill(peers[0].pid, signal.SIGSTOP if trouble == "frozen" else signal.SIGKILL)
            os.waitid(os.P_PID, peers[0].pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        gate, descriptors = threading.Event(), len(os.listdir("/proc/self/fd"))
        ours._worker.submit(gate.wait() for _ in range(1))
        doomed = read([2], [bad], [4 if trouble == "outside" else 0])
        queued = [read([3], [bad], [1]) for _ in range(20 if trouble == "killed" else 0)]
        gate.set()
        assert not read([0, 1], [good], [0, 1]).result().cause
        assert trouble != "frozen" or not doomed.done()
        assert all(each.result().cause == "transport" for each in queued)
        assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
        verified = ours.handle(Unpack(refs, [0, 1], sums)).result().count
        outcome = {"cause": doomed.result().cause, "verified": verified, "transport": transport}
        print(msgspec.json.encode(outcome).decode(), flush=True)
    finally:
        for process in peers:
            process.kill()
    os._exit(0)


if __name__ == "__main__":
    import torch  # noqa: F401  NIXL imports it, and once is enough for all processes

    import tests.support.scheduling  # noqa: F401

    for trouble in CAUSES:
        process = multiprocessing.get_context("fork").Process(target=meet_trouble, args=[trouble])
        process.start()
        process.join()
        assert process.exitcode == 0, trouble
