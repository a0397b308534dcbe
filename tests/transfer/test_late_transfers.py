"""Real NIXL over TCP: a transfer that timed out can still land, and the mover knows until when."""

import json
import mmap
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

from kv_cache.shares import Share
from tests.support.namespaces import run_isolated, sh
from tests.support.transports import ONLY_TCP
from transfer.commands import Connect, Disconnect, Measure, Settle, Write

WAYS, ENDS = ["read", "write"], ["thawed", "killed", "cut off"]


@pytest.fixture(scope="module")
def seen():
    # Short, so that the connection to a host that is cut off fails in seconds.
    quick = {"UCX_TCP_USER_TIMEOUT": "2s", "UCX_TCP_KEEPIDLE": "1s", "UCX_TCP_KEEPINTVL": "1s"}
    return run_isolated(__name__, env={"UCX_TLS": ONLY_TCP} | quick)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_transfer_with_a_frozen_peer_is_open_until_it_lands_or_fails(seen, way, end):
    assert seen[f"{way}, {end}"] == {
        "failure": ["timeout", True],
        "the next": ["timeout", False],
        "settled while frozen": False,
        "landed when settled": end == "thawed",
        "works again": end == "thawed" or (way, end) == ("write", "cut off"),
    }


def failure_of(transfer):
    return [transfer.result().cause, transfer.result().may_land]


class Peer:
    """A rank in a process of its own, whose inbox this process can see."""

    def __init__(self):
        self.inbox = np.frombuffer(mmap.mmap(-1, 2**16), np.uint8)
        self._pipe, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            mover = new_mover(self.inbox)
            theirs.send(mover.endpoint)
            theirs.recv()
        self.pid = pid

    def greet(self):
        self.ranks = [self._pipe.recv()]

    def signal(self, number):
        os.kill(self.pid, number)
        if number == signal.SIGSTOP:
            os.waitpid(self.pid, os.WUNTRACED)


def new_mover(inbox_bytes):
    from kv_cache.memory import BlockMemory
    from tests.support.scheduling import layout_of
    from transfer import ucx_settings
    from transfer.mover import Mover

    ucx_settings.configure(ucx_settings.LOOPBACK)
    layout = layout_of([None] * 4, block_size=16, width=64)
    cache, inbox = (BlockMemory(Share(layout, range(2)), 2) for _ in range(2))
    cache.data[:] = 7
    inbox.data = inbox_bytes.reshape(inbox.data.shape)
    return Mover(cache, inbox, timeout=30)


def meet_trouble():
    import torch  # noqa: F401  NIXL imports it, and once is enough for all processes

    import tests.support.scheduling  # noqa: F401

    peers = {(way, end): Peer() for way in WAYS for end in ENDS}
    our_inbox, seen = np.zeros(2**16, np.uint8), {}
    ours = new_mover(our_inbox)

    def move(way, peer):
        if way == "read":
            return ours.handle(Measure("read", [1], peer.ranks, [0], watch=False))
        return ours.handle(Write([], [0], peer.ranks, [1]))

    for (way, end), peer in peers.items():
        inbox = (our_inbox if way == "read" else peer.inbox).reshape(2, -1)
        peer.greet()
        ours.handle(Connect(peer.ranks)).result()
        assert not move(way, peer).result().cause
        inbox[:] = 0
        peer.signal(signal.SIGSTOP)
        ours._connections._timeout = 0.05
        outcome = {"failure": failure_of(move(way, peer)), "the next": failure_of(move(way, peer))}
        ours._connections._timeout = 30
        ours.handle(Disconnect(peer.ranks)).result()  # as when the link ends
        settled = ours.handle(Settle(peer.ranks))
        time.sleep(0.1)
        outcome["settled while frozen"] = settled.done()
        if end == "cut off":
            rule = "type filter hook input priority 0; policy drop;"
            sh(f"nft 'table ip cut {{ chain incoming {{ {rule} }}; }}'")
        else:
            peer.signal(signal.SIGCONT if end == "thawed" else signal.SIGKILL)
        settled.result(60)
        outcome["landed when settled"] = bool((inbox[1] == 7).all())
        if end == "cut off":
            sh("nft delete table ip cut")
            # UCX aborts a process that wakes up to a read from a connection that has since failed.
            peer.signal(signal.SIGCONT if way == "write" else signal.SIGKILL)
        outcome["works again"] = move(way, peer).result().cause is None
        seen[f"{way}, {end}"] = outcome
        peer.signal(signal.SIGKILL)
    print(json.dumps(seen), flush=True)
    os._exit(0)


if __name__ == "__main__":
    meet_trouble()
