"""A probe moves random blocks the way a hand-off moves KV, to show that a link works.

    receiver                       sender
    Hello            <-->          Hello
    Want              -->                       any number of times
                     <--           Sent
    Enough            -->                       the sender then closes the link

It has a link of its own, on the hand-offs' port and under their secret, and shares their ranks'
connections. Where a node's ranks hold different blocks, it uses those of the first home.
"""

from collections.abc import Sequence
from hashlib import sha256
from itertools import cycle, islice

import numpy as np

from kv_cache.checksum import Unit
from kv_cache.keys import KEY_BYTES, BlockRef
from kv_cache.layout import KVLayout
from kv_cache.memory import Memory
from protocol.peers import Count, Hello
from protocol.wire import Beat, Message

PROBE_PATH = "/cluster/probe"


class Want(Message):
    """Fill up to `count` blocks anew and, given slots, write them there."""

    seed: str
    count: Count
    slots: list[Count] | None
    watch: bool


class Sent(Message):
    blocks: list[Count] = []
    checksums: list[list[int]] = []
    """[head][block]"""
    seconds: float = 0.0
    transports: list[str] = []
    rdma_devices: list[str] = []
    cause: str | None = None
    detail: str = ""


class Enough(Message):
    pass


ToProbed = Hello | Beat | Want | Enough
ToProber = Hello | Beat | Sent


def probe_step(layout: KVLayout) -> int:
    """A probe moves multiples of this many blocks: whole families, as stages need them."""
    return len(layout.families[0])


def probe_groups(layout: KVLayout, count: int) -> list[int]:
    return list(islice(cycle(layout.families[0]), count))


def probe_refs(layout: KVLayout, seed: str, blocks: Sequence[int]) -> list[BlockRef]:
    """Blocks whose keys follow from no tokens, so that no request can ask for them."""
    refs = []
    for at, group in enumerate(probe_groups(layout, len(blocks))):
        key = sha256(f"probe {seed} {at}".encode()).digest()[:KEY_BYTES]
        refs.append(BlockRef(key, group, 0, layout.block_size, blocks[at]))
    return refs


def whole_steps(layout: KVLayout, blocks: list[int]) -> list[int]:
    return blocks[: len(blocks) - len(blocks) % probe_step(layout)]


def fill_with_noise(memory: Memory, refs: Sequence[BlockRef]) -> None:
    """Each unit gets other bytes, so that one in the wrong place fails its checksum."""
    size, stride = memory.layout.unit_bytes, 64
    places = [(ref, head) for ref in refs for head in memory.heads]
    # Bytes below 64 make finite numbers: a kernel may multiply a block's unused rows by zero.
    noise = np.random.default_rng().integers(64, size=size + stride * len(places), dtype=np.uint8)
    memory.copy_in([Unit(*place, noise[at * stride :][:size]) for at, place in enumerate(places)])
