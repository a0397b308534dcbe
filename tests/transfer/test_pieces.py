"""A pull from a peer of two ranks, and a push by it, whole and in pieces, over real NIXL."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec

from kv_cache.shares import Share
from tests.support.transports import ONLY_TCP

ROOT = Path(__file__).parents[2]
BLOCKS = 7


def test_a_transfer_gives_the_same_blocks_and_finds_the_same_faults_whole_or_in_pieces():
    # Over TCP a read ends some time after it is posted, so a piece that is unpacked early shows.
    settings = {"UCX_NET_DEVICES": "lo", "UCX_TLS": ONLY_TCP, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | settings, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()
    alike = {"good": BLOCKS, "same": True, "good_before_fault": [*range(BLOCKS)]}
    alike |= {"outside": "protocol", "pushed": [True, BLOCKS, True]}
    assert msgspec.json.decode(done.stdout.splitlines()[-1]) == {
        "whole": alike | {"slots_written": BLOCKS},
        "pieces": alike | {"slots_written": 3},
    }


def move_both_ways():
    import numpy as np

    from kv_cache.keys import BlockRef
    from kv_cache.memory import BlockMemory
    from tests.support.scheduling import layout_of
    from transfer import connections, mover
    from transfer.commands import Connect, Fill, Pull, Unpack, Write

    layout = layout_of([None] * 4, block_size=16, width=64)
    tokens = [16] * (BLOCKS - 1) + [5]
    ours, theirs = [*range(BLOCKS)], [3, 6, 0, 5, 1, 4, 2]

    def refs(blocks):
        return [BlockRef(bytes([at]) * 16, 0, at, tokens[at], b) for at, b in enumerate(blocks)]

    def rank(heads):
        cache, inbox = (BlockMemory(Share(layout, heads), BLOCKS) for _ in range(2))
        return mover.Mover(cache, inbox, timeout=30), cache.data, inbox.data

    senders = [rank(range(head, head + 1)) for head in range(2)]
    sums = [sender.handle(Fill(refs(theirs))).result().checksums[0] for sender, _, _ in senders]
    sent = np.concatenate([cache[theirs] for _, cache, _ in senders], axis=1)
    peers = [sender.endpoint for sender, _, _ in senders]
    receiver, cache, inbox = rank(range(2))

    def pull(blocks=theirs):
        mover._PIECE_BYTES = 3 * cache[0].nbytes
        return receiver.handle(Pull(refs(ours), ours, peers, blocks, sums)).result()

    def with_fault_in(index):
        unit = senders[index % 2][1][theirs[index], 0]
        unit[0] ^= 1
        result = pull()
        unit[0] ^= 1
        return result.cause or result.count

    def push():
        """The second piece has no block to seal, and the last has another request's bytes."""
        cache[:] = inbox[:] = 0
        fresh, mover._PIECE_BYTES = [0, 2, 6], 3 * layout.unit_bytes
        write = Write([refs(theirs)[at] for at in fresh], theirs, [receiver.endpoint], ours)
        for _, data, _ in senders:
            data[theirs[-1], 0, -1] = 1
        sealed = [sender.handle(write).result().checksums[0] for sender, _, _ in senders]
        good = receiver.handle(Unpack(refs(ours), ours, sums)).result().count
        expected = [[head[at] for at in fresh] for head in sums]
        return [sealed == expected, good, bool((cache == sent).all())]

    outcomes, transport = {}, receiver.handle(Connect(peers)).result().transports[0]
    for way, connections._OWN_COPY in (("whole", "another"), ("pieces", transport)):
        cache[:] = inbox[:] = 0
        outcomes[way] = {
            "good": pull().count,
            "same": bool((cache == sent).all()),
            "slots_written": int(inbox.any(axis=(1, 2)).sum()),
            "good_before_fault": [with_fault_in(index) for index in range(BLOCKS)],
            "outside": pull([*theirs[:-1], BLOCKS]).cause,
            "pushed": push(),
        }
    print(msgspec.json.encode(outcomes).decode(), flush=True)
    os._exit(0)


if __name__ == "__main__":
    move_both_ways()
