"""Sends ranges of a rank's memory over a channel as records, and receives them into it."""

from collections.abc import Iterable, Iterator

import torch

from engine.streams import Stream, pinned
from kv_cache.memory import Memory
from transfer.tls.channel import RECORD_BYTES, Channel

Range = tuple[int, int]
"""Address and length."""


def holds(memory: Memory, ranges: Iterable[Range]) -> bool:
    start, end = memory.address, memory.address + memory.nbytes
    return all(start <= address <= address + length <= end for address, length in ranges)


def cut(memory: Memory, ranges: Iterable[Range]) -> Iterator[list[slice]]:
    """For each record, the parts of the memory that it carries. Neighbours make one part.

    All records but the last are full, so the two ends agree on them whatever their ranges are.
    """
    base, room = memory.address, RECORD_BYTES
    parts: list[slice] = []
    for address, length in ranges:
        start, end = address - base, address - base + length
        while start < end:
            stop = min(end, start + room)
            joined = bool(parts) and parts[-1].stop == start
            parts.append(slice(parts.pop().start if joined else start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield parts
                parts, room = [], RECORD_BYTES
    if parts:
        yield parts


def _packed(parts: list[slice]) -> list[tuple[slice, slice]]:
    """Each part, with its place in the record."""
    places, at = [], 0
    for part in parts:
        places.append((part, slice(at, at := at + part.stop - part.start)))
    return places


class HostRecords:
    """A record of one part is encrypted from the memory, or decrypted into it, with no copy."""

    def __init__(self, cache: Memory, inbox: Memory) -> None:
        self._cache, self._inbox = cache, inbox
        self._staged = memoryview(bytearray(RECORD_BYTES))

    def send(self, channel: Channel, ranges: list[Range]) -> None:
        cache = memoryview(self._cache.data).cast("B")
        for parts in cut(self._cache, ranges):
            if len(parts) == 1:
                channel.send(cache[parts[0]])
                continue
            for part, place in _packed(parts):
                self._staged[place] = cache[part]
            channel.send(self._staged[: place.stop])

    def receive(self, channel: Channel, ranges: list[Range]) -> None:
        inbox = memoryview(self._inbox.data).cast("B")
        for parts in cut(self._inbox, ranges):
            if len(parts) == 1:
                channel.receive(inbox[parts[0]])
                continue
            places = _packed(parts)
            channel.receive(self._staged[: places[-1][1].stop])
            for part, place in places:
                inbox[part] = self._staged[place]


class DeviceRecords:
    """Each record passes through pinned memory, on a stream that waits for no step."""

    def __init__(self, cache: Memory, inbox: Memory) -> None:
        self._cache, self._inbox = cache, inbox
        self._stream = Stream(cache.data.device, urgent=True)
        self._stream.enter()
        self._staged = pinned([RECORD_BYTES], torch.uint8, cache.data.device)
        self._record = self._staged.numpy().data

    def send(self, channel: Channel, ranges: list[Range]) -> None:
        cache = self._cache.data.view(-1)
        for parts in cut(self._cache, ranges):
            for part, place in _packed(parts):
                self._staged[place].copy_(cache[part], non_blocking=True)
            self._stream.finish()
            channel.send(self._record[: place.stop])

    def receive(self, channel: Channel, ranges: list[Range]) -> None:
        inbox = self._inbox.data.view(-1)
        for parts in cut(self._inbox, ranges):
            places = _packed(parts)
            channel.receive(self._record[: places[-1][1].stop])
            for part, place in places:
                inbox[part].copy_(self._staged[place], non_blocking=True)
            self._stream.finish()


def records_of(cache: Memory, inbox: Memory) -> HostRecords | DeviceRecords:
    """For the calling thread. Bytes always leave the cache, and land in the inbox."""
    return (DeviceRecords if isinstance(cache.data, torch.Tensor) else HostRecords)(cache, inbox)
