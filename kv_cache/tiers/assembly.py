"""Whole units on a node with stages. The disk and remote tiers store nothing smaller.

Each rank of the last stage is the only one to use those tiers for its heads. It has a socket to its
like in every earlier stage, which a thread of that rank serves. So no step waits for these bytes,
and the other stages' machines need not reach the store.
"""

import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
from msgspec import Struct

from kv_cache.checksum import Bytes, Part, Unit
from kv_cache.keys import BlockRef
from kv_cache.memory import Memory
from kv_cache.parts import FamilyRef, add, padding_sums, parts_of, totals
from kv_cache.shares import Share
from kv_cache.tiers.channel import receive, send
from sandbox.frames import fill

logger = logging.getLogger(__name__)

BATCH_BYTES = 4 * 2**20
"""The most that one exchange carries, so that a load waits little behind a long store."""


class _Request(Struct):
    parts: list[Part]
    writes: bool
    """If set, the parts' bytes follow. Otherwise they follow the answer."""


class _Sums(Struct):
    sums: list[int]


class Assembler:
    """The tiers' `Units`. Their refs must be those of `with_families`."""

    def __init__(self, memory: Memory, earlier: Sequence[tuple[Share, socket.socket]]) -> None:
        self.layout, self.heads = memory.share.layout, memory.heads
        self.block_bytes = len(self.heads) * self.layout.unit_bytes
        self._memory = memory
        self._shares = [memory.share, *(share for share, _ in earlier)]
        self._channels = [channel for _, channel in earlier]
        self._lock = threading.Lock()

    def copy_out(self, units: Sequence[Unit]) -> list[int]:
        padding = self.layout.padding
        for unit in units:
            unit.data[padding.get(unit.ref.group, len(unit.data)) :] = 0
        return self._copy(units, writes=False)

    def copy_in(self, units: Sequence[Unit]) -> list[int]:
        return self._copy(units, writes=True)

    def _copy(self, units: Sequence[Unit], writes: bool) -> list[int]:
        """Each stage sums its parts where it keeps them, so the checksums cover the whole way."""
        size, sums = max(1, BATCH_BYTES // self.layout.unit_bytes), list[int]()
        for start in range(0, len(units), size):
            batch = units[start : start + size]
            by_stage = [[_parts(share, unit) for unit in batch] for share in self._shares]
            answers = self._exchange([_Work(batch, by_unit) for by_unit in by_stage], writes)
            of_padding = padding_sums(self.layout, [unit[:3] for unit in batch])
            sums += add(of_padding, *map(totals, by_stage, answers))
        return sums

    def _exchange(self, works: list["_Work"], writes: bool) -> list[list[int]]:
        """Returns the sums of each stage's parts. All stages work at once."""
        own, *others = works
        with self._in_step():
            for channel, work in zip(self._channels, others, strict=True):
                send(channel, _Request(work.parts, writes), work.data if writes else ())
            answers = [_copy_parts(self._memory, own.parts, own.data, writes)]
            for channel, work in zip(self._channels, others, strict=True):
                answers.append(receive(channel, _Sums).sums)
                if not writes:
                    _receive_into(channel, work.data)
        return answers

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException:  # Part of a message may be left in a channel.
                for channel in self._channels:
                    channel.close()
                raise


class _Work:
    """One stage's parts of some units, and for each part its bytes in the unit."""

    def __init__(self, units: Sequence[Unit], by_unit: list[list[Part]]) -> None:
        self.parts = list(chain.from_iterable(by_unit))
        self.data = [
            unit.data[part.start : part.start + part.size]
            for unit, parts in zip(units, by_unit, strict=True)
            for part in parts
        ]


def serve_parts(memory: Memory, channel: socket.socket) -> None:
    """An earlier stage's end. It returns when the assembler has gone."""
    with channel:
        try:
            while True:
                request = receive(channel, _Request)
                data = [np.empty(part.size, np.uint8) for part in request.parts]
                if request.writes:
                    _receive_into(channel, data)
                sums = _copy_parts(memory, request.parts, data, request.writes)
                send(channel, _Sums(sums), () if request.writes else data)
        except ConnectionError:
            return
        except Exception:
            logger.exception("This stage can no longer store or load its part of the blocks.")


def _parts(share: Share, unit: Unit) -> list[Part]:
    assert isinstance(unit.ref, FamilyRef)
    return parts_of(share, unit.ref, unit.head)


def _copy_parts(memory: Memory, parts: list[Part], data: list[Bytes], writes: bool) -> list[int]:
    if not writes:
        memory.read_parts(parts, data)
        return memory.sum_parts(parts)
    memory.write_parts(parts, data)
    # No checksum covers the rest of a partial block.
    written = {(part.ref.tokens, part.at // memory.block_bytes) for part in parts}
    memory.clear_unheld([BlockRef(b"", 0, 0, tokens, block) for tokens, block in written])
    return memory.sum_parts(parts)


def _receive_into(channel: socket.socket, data: list[Bytes]) -> None:
    for each in data:
        fill(channel, each.data)
