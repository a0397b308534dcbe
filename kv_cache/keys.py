"""Names for blocks, derived from their content and the same in every process."""

import json
from array import array
from collections.abc import Mapping, Sequence
from hashlib import sha256

from msgspec import Struct

KEY_BYTES = 16


class BlockRef(Struct, frozen=True, array_like=True, gc=False):
    """A block of the paged cache, and the content that it holds or is meant to hold."""

    key: bytes
    group: int
    depth: int
    """How many blocks come before it in its sequence."""
    tokens: int
    """Fewer than the block size only in the last block of a hand-off."""
    block: int


def fingerprint(layout: Mapping[str, object]) -> bytes:
    """One digest for a `KVLayout`, given as the plain values in which it travels."""
    return sha256(json.dumps(layout, sort_keys=True).encode()).digest()[:KEY_BYTES]


def root_key(model_fingerprint: bytes, cache_salt: str | None) -> bytes:
    """The parent of a sequence's first block."""
    salt = b"" if cache_salt is None else b"\x01" + cache_salt.encode(errors="surrogatepass")
    return sha256(b"root" + model_fingerprint + salt).digest()[:KEY_BYTES]


def child_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The key of the block, full or partial, that holds `tokens` after `parent`."""
    return sha256(parent + array("I", tokens).tobytes()).digest()[:KEY_BYTES]


def block_keys(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """The keys of the full blocks of `tokens`, which follow `parent`."""
    keys = []
    for end in range(block_size, len(tokens) + 1, block_size):
        parent = child_key(parent, tokens[end - block_size : end])
        keys.append(parent)
    return keys
