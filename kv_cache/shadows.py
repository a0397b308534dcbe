"""A drafter's KV: where it lies, how much of it is in place, and under which names it travels.

Each block of the paged cache has a *shadow* in a second buffer, with the drafter's *entries* for
the same tokens. So a drafter needs no block tables, and the model's keys do not depend on it.
A draft model's entry depends on the tokens up to its own, and on all earlier entries. A head's
depends on the next token too, but on no other entry, so it may be left *blank*: all zeros.

Shadows leave a node in *bundles*: spare blocks that hold those of a run of blocks, and that are
sealed, sent, stored and verified like any block. Each of a bundle's entries is what its key names,
or a head's blank.
"""

from array import array
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import Struct

from kv_cache.attention_types import NO_BLOCK
from kv_cache.keys import KEY_BYTES, BlockRef, fingerprint
from kv_cache.layout import KVLayout
from kv_cache.manager import CacheManager, Sequence
from kv_cache.pool import Shadow

BUNDLE_VERSION = 1
_LONGEST_RUN = 16
"""Tiers keep only whole runs, so this bounds the blocks at a hit's end that lack their shadows."""


class ShadowLayout(Struct, frozen=True):
    """All that two nodes must agree on to exchange shadows, beside the model's own layout."""

    kv: KVLayout
    """Its one group has all of the drafter's layers."""
    is_head: bool
    version: int = BUNDLE_VERSION

    @property
    def fingerprint(self) -> bytes:
        return fingerprint(msgspec.to_builtins(self))

    def share(self, model: KVLayout, shadows: int) -> int:
        """The bytes of a bundle that each of the model's KV heads carries."""
        return -(-shadows * self.kv.kv_heads * self.kv.unit_bytes // model.kv_heads)


class Run(NamedTuple):
    """The tokens whose entries make one bundle."""

    start: int
    end: int
    refs: list[BlockRef]
    """The names of the blocks that carry it."""


class Shadows:
    """A sequence's shadows are those of its blocks in the first group, which sees all tokens."""

    def __init__(self, layout: ShadowLayout, model: KVLayout, cache: CacheManager) -> None:
        self.is_head = layout.is_head
        self.block_size = model.block_size
        self._layout = layout
        self._model = model
        self._cache = cache
        self._held = cache.pool.shadows
        self._fingerprint = layout.fingerprint
        fitting = model.kv_heads * model.unit_bytes // (layout.kv.kv_heads * layout.kv.unit_bytes)
        self.run_tokens = min(max(1, fitting), _LONGEST_RUN) * model.block_size
        # Lower numbers are those of the layer groups, of a state's blocks, and of a whole snapshot.
        self._first_group = len(model.groups) + model.state_blocks + 1

    def entries(self, block: int) -> int:
        """How many of a shadow's leading entries are in place."""
        return shadow.entries if (shadow := self._held.get(block)) else 0

    def reach(self, sequence: Sequence, start: int, limit: int) -> int:
        """How far past `start` the entries are in place without a gap, up to `limit`."""
        blocks, size = sequence.tables[0].blocks, self.block_size
        while start < limit:
            depth = start // size
            if (end := depth * size + self.entries(blocks[depth])) <= start:
                break
            start = end
        return min(start, limit)

    def describe(self, sequence: Sequence, start: int, end: int) -> Iterator[tuple[int, Shadow]]:
        """By depth, what each shadow holds once the entries from `start` to `end` are in place."""
        size = self.block_size
        for depth in range(start // size, -(-end // size)) if start < end else ():
            last = min(end, (depth + 1) * size)
            next_token = sequence.token_at(last) if self.is_head else None
            yield depth, Shadow(last - depth * size, next_token)

    def note(self, block: int, shadow: Shadow) -> None:
        if shadow.entries >= self.entries(block):
            self._held[block] = shadow

    def drop_foreign_entry(self, block: int, next_token: int | None) -> None:
        """A head's last entry in a shared block may hold a token that only another request has."""
        shadow = self._held.get(block)
        if shadow and shadow.entries == self.block_size and shadow.next_token != next_token:
            self._held[block] = Shadow(shadow.entries - 1, None)

    def copy(self, source: int, target: int) -> bool:
        """Note that a block is copied. Returns whether its shadow has anything to copy."""
        if shadow := self._held.get(source):
            self._held[target] = shadow
        return shadow is not None

    def runs(self, sequence: Sequence, start: int, end: int) -> list[Run]:
        """The runs with the entries from `start` to `end`. Only the last can be short."""
        if start >= end:
            return []
        starts = range(start - start % self.run_tokens, end, self.run_tokens)
        return [self._run(sequence, at, min(end, at + self.run_tokens)) for at in starts]

    def contents(self, sequence: Sequence, run: Run) -> list[tuple[int, int]]:
        """Each block of a run, and how many of its leading entries are what the run's key names."""
        contents = []
        for depth, wanted in self.describe(sequence, run.start, run.end):
            block = sequence.tables[0].blocks[depth]
            held = self._held.get(block, Shadow(0, None))
            # Sequences that share a block may go on with different tokens.
            differs = held.entries == wanted.entries and held.next_token != wanted.next_token
            contents.append((block, min(held.entries, wanted.entries) - differs))
        return contents

    def is_whole(self, sequence: Sequence, run: Run) -> bool:
        """A head's shadow may lack its last entry, which the next block's first token decides."""
        wanted = (shadow.entries for _, shadow in self.describe(sequence, run.start, run.end))
        pairs = zip(self.contents(sequence, run), wanted, strict=True)
        return all(entries + self.is_head >= count for (_, entries), count in pairs)

    def _run(self, sequence: Sequence, start: int, end: int) -> Run:
        size = self.block_size
        name = b"bundle" + self._fingerprint + self._cache.key_at(sequence, end)
        if self.is_head and (next_token := sequence.token_at(end)) is not None:
            name += array("I", [next_token]).tobytes()
        key, depth = sha256(name).digest()[:KEY_BYTES], (end - 1) // size
        share = self._layout.share(self._model, -(-(end - start) // size))
        parts = range(-(-share // self._model.unit_bytes))
        refs = [BlockRef(key, self._first_group + part, depth, size, NO_BLOCK) for part in parts]
        return Run(start, end, refs)
