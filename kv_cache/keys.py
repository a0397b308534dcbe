"""Names for blocks, derived from their content and the same in every process.

Routing knows a sequence by its *marks*: the blocks at fixed depths, which thin out to 16 for each
doubling of the length. So a match is found to within a sixteenth, and a prompt of a million
tokens has about 200 marks.
"""

import json
from array import array
from collections.abc import Mapping, Sequence
from hashlib import sha256

from msgspec import Struct

from protocol.jobs import Salt, TenantSalt

KEY_BYTES = 16
_BLOCKS_AT_ONCE = 1024
"""How many blocks are packed in one call, during which no other thread runs."""


class BlockRef(Struct, frozen=True, array_like=True, gc=False):
    """A block of the paged cache, and the content that it holds or is meant to hold."""

    key: bytes
    group: int
    """Its layer group. The blocks of a recurrent state take the numbers after those."""
    depth: int
    """How many blocks come before it in its sequence. A state has that of its last token."""
    tokens: int
    """Fewer than the block size only in the last block of a hand-off."""
    block: int


def fingerprint(layout: Mapping[str, object]) -> bytes:
    """One digest for a `KVLayout`, given as the plain values in which it travels."""
    return sha256(json.dumps(layout, sort_keys=True).encode()).digest()[:KEY_BYTES]


def root_key(model_fingerprint: bytes, cache_salt: Salt) -> bytes:
    """The parent of a sequence's first block."""
    if isinstance(cache_salt, TenantSalt):
        salt = b"\x02" + json.dumps([cache_salt.cache, cache_salt.salt]).encode()
    else:
        salt = b"" if cache_salt is None else b"\x01" + cache_salt.encode(errors="surrogatepass")
    return sha256(b"root" + model_fingerprint + salt).digest()[:KEY_BYTES]


def child_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The key of the block, full or partial, that holds `tokens` after `parent`."""
    return sha256(parent + array("I", tokens).tobytes()).digest()[:KEY_BYTES]


def block_keys(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """The keys of the full blocks of `tokens`, which follow `parent`."""
    keys, width, step = [], 4 * block_size, _BLOCKS_AT_ONCE * block_size
    for start in range(0, len(tokens), step):
        data = array("I", tokens[start : start + step]).tobytes()
        for end in range(width, len(data) + 1, width):
            parent = sha256(parent + data[end - width : end]).digest()[:KEY_BYTES]
            keys.append(parent)
    return keys


def mark_stride(depth: int) -> int:
    """How many blocks apart the marks are around this depth."""
    return 1 << max(0, depth.bit_length() - 5)


def is_mark(depth: int) -> bool:
    return (depth + 1) % mark_stride(depth) == 0


def mark_before(depth: int) -> int:
    """The depth of the last mark up to this one."""
    return depth - (depth + 1) % mark_stride(depth)


def mark_depths(start: int, end: int) -> list[int]:
    """The depths in `range(start, end)` that are marks."""
    depths: list[int] = []
    while start < end:
        stride = mark_stride(start)
        depths += range(start | stride - 1, min(end, 32 * stride), stride)
        start = 32 * stride
    return depths
