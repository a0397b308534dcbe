"""One rank's paged cache or inbox in a device's memory, sealed and verified there.

Its copies run on streams of their own, beside the steps. The streams need no events between them.
The scheduler offers a block only after the step that wrote it has ended on the device. A step reads
a loaded block only after the call that filled it has returned, and that call waits for its stream.
"""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from engine.kernels.cuda import blocks as ops
from engine.streams import Stream, download, pinned
from kv_cache.checksum import Bytes, Part, Unit
from kv_cache.keys import BlockRef
from kv_cache.memory import Memory
from kv_cache.shares import Share

BATCH_BYTES = 16 * 2**20
"""The most that one thread stages at a time, in pinned memory and again on the device."""


class DeviceMemory(Memory):
    def __init__(self, share: Share, blocks: int, device: torch.device) -> None:
        super().__init__(share, blocks)
        self.gpu = device.index if device.type == "cuda" else None
        self._moves = Stream(device, urgent=True)  # a request waits for these
        self._offloads = Stream(device)
        # [blocks, local heads, unit_bytes]
        shape = (blocks, len(self.heads), self.layout.unit_bytes)
        self.data: Tensor = torch.zeros(shape, dtype=torch.uint8, device=device)
        if self.gpu is not None:
            torch.cuda.synchronize(device)  # else the zeroing could overwrite a later copy
        self._units = self.data.view(-1, 1, self.layout.unit_bytes)

    @property
    def address(self) -> int:
        return self.data.data_ptr()

    def bind_thread(self) -> None:
        self._moves.enter()
        self._moves.finish()  # any CUDA call binds the context to the calling thread

    def clear_unheld(self, refs: Sequence[BlockRef]) -> None:
        self._moves.enter()
        ops.clear_unheld(self.layout, self.data, refs)

    def seal(self, refs: Sequence[BlockRef]) -> list[int]:
        self.clear_unheld(refs)
        self._clear_padding(refs, (ref.block for ref in refs))
        return self._sums(refs, self._moves)

    def copy_blocks(self, inbox: Self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        self._moves.enter()
        ops.copy_blocks(inbox.data, slots, self.data, blocks)
        self._moves.finish()

    def unpack(self, inbox: Self, refs: Sequence[BlockRef], slots: Sequence[int]) -> list[int]:
        self._moves.enter()
        inbox._clear_padding(refs, slots)
        ops.copy_blocks(inbox.data, slots, self.data, [ref.block for ref in refs])
        return self._sums(refs, self._moves)

    def copy_out(self, units: Sequence[Unit]) -> list[int]:
        self._offloads.enter()
        sums = []
        for batch in self._batches(units):
            refs = _refs_of(batch)
            self._clear_padding(refs, (ref.block for ref in refs))
            staged = download(ops.gather(self._units, self._places(batch)))
            sums += self._unit_sums(batch, self._offloads)
            for unit, row in zip(batch, staged.numpy(), strict=True):
                unit.data[:] = row[0]
        return sums

    def copy_in(self, units: Sequence[Unit]) -> list[int]:
        self._moves.enter()
        device, sums = self.data.device, []
        for batch in self._batches(units):
            staged = pinned((len(batch), 1, self.layout.unit_bytes), torch.uint8, device)
            for unit, row in zip(batch, staged.numpy(), strict=True):
                row[0] = unit.data
            ops.scatter(self._units, self._places(batch), staged.to(device, non_blocking=True))
            ops.clear_unheld(self.layout, self.data, _refs_of(batch))
            sums += self._unit_sums(batch, self._moves)
        return sums

    def sum_parts(self, parts: Sequence[Part]) -> list[int]:
        self._check_parts(parts)
        self._moves.enter()
        sums = download(ops.sum_parts(self.layout, self.data, parts))
        self._moves.finish()
        return ops.unsigned(sums)

    def read_parts(self, parts: Sequence[Part], into: Sequence[Bytes]) -> None:
        self._offloads.enter()
        staged = [download(self._bytes_of(part)) for part in parts]
        self._offloads.finish()
        for room, copy in zip(into, staged, strict=True):
            room[:] = copy.numpy()

    def write_parts(self, parts: Sequence[Part], data: Sequence[Bytes]) -> None:
        self._moves.enter()
        for part, values in zip(parts, data, strict=True):
            staged = pinned((part.size,), torch.uint8, self.data.device)
            staged.numpy()[:] = values
            self._bytes_of(part).copy_(staged, non_blocking=True)
        self._moves.finish()

    def _bytes_of(self, part: Part) -> Tensor:
        return self.data.view(-1)[part.at : part.at + part.size]

    def _batches(self, units: Sequence[Unit]) -> Iterator[Sequence[Unit]]:
        size = max(1, BATCH_BYTES // self.layout.unit_bytes)
        return (units[start : start + size] for start in range(0, len(units), size))

    def _places(self, units: Sequence[Unit]) -> list[int]:
        return [unit.ref.block * len(self.heads) + unit.head - self.heads.start for unit in units]

    def _unit_sums(self, units: Sequence[Unit], stream: Stream) -> list[int]:
        refs = _refs_of(units)
        names = ((ref, head) for ref in refs for head in self.heads)
        sums = dict(zip(names, self._sums(refs, stream), strict=True))
        return [sums[unit.ref, unit.head] for unit in units]

    def _sums(self, refs: Sequence[BlockRef], stream: Stream) -> list[int]:
        """The blocks' checksums. It also waits for everything enqueued on the stream before."""
        if not refs:
            return []
        sums: Tensor = download(ops.checksums(self.layout, self.data, self.heads, refs))
        stream.finish()
        return ops.unsigned(sums)


def _refs_of(units: Sequence[Unit]) -> list[BlockRef]:
    return list(dict.fromkeys(unit.ref for unit in units))
