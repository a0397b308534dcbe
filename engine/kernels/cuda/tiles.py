"""The tile sizes. They follow from shapes and the GPU, so nothing is timed while serving."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from engine.kernels.cuda.launch import ceil_div, padded
from engine.kernels.interface import Matrix

MOST_SPLITS = 32


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    """How deep loads are pipelined. Each stage costs shared memory."""
    depth: int = 0
    """For a matmul: how many inputs a turn of its loop takes."""


@dataclass(frozen=True)
class Tuning:
    """With `batch_invariant`, no choice depends on the batch. The default GPU is an H100."""

    batch_invariant: bool = False
    processors: int = 132
    shared_bytes: int = 227 * 1024

    @classmethod
    def of(cls, device: torch.device, batch_invariant: bool) -> "Tuning":
        if device.type != "cuda":
            return cls(batch_invariant, processors=2)  # the interpreter runs programs in turn
        gpu = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return cls(batch_invariant, gpu["multiprocessor_count"], gpu["max_shared_mem"])

    def attention(self, width: int, sharing: int, decode: bool) -> Tile:
        """Rows are (token, head) pairs of the `sharing` heads of one KV head. Columns are keys."""
        stages = 3 if self._roomy else 2
        if width > 256:  # MLA, whose accumulator of 512 values a row fills the registers
            rows = min(32, padded(sharing, 16)) if decode else 32
            return Tile(rows, 32 if self._roomy else 16, 8, 2)
        keys = 64 if width <= 128 else 32
        if decode:
            return Tile(min(64, padded(sharing, 16)), keys, 4, stages)
        if not self._hopper:  # operands pass through registers there, and 64 keys would spill
            keys = 32
        if self.batch_invariant:
            return Tile(64, keys, 4 if width <= 128 else 8, stages)
        return Tile(128 if width <= 128 else 64, keys, 8, stages)

    def splits(self, programs: int) -> int:
        """Into how many parts decode cuts each context, to have four programs per processor."""
        return min(MOST_SPLITS, max(2, ceil_div(4 * self.processors, programs)))

    def matmul(self, rows: int, matrix: Matrix) -> Tile:
        """`rows` is how many tokens one matrix can expect. A gated matrix keeps two sums."""
        if self.batch_invariant:
            return Tile(64, 64, 4, 4 if self._roomy else 3, 64)
        decoded = matrix.scheme is not None  # in registers, so fewer columns fit
        if rows <= 16:  # bound by reading the weights: many small programs, with long loads
            return Tile(16, 32 if decoded else 64, 4, 3 if self._roomy else 2, 128)
        columns = 64 if matrix.activation is not None and (decoded or rows > 64) else 128
        return Tile(64 if rows <= 64 else 128, columns, 8, 3 if self._roomy else 2, 64)

    @property
    def _hopper(self) -> bool:
        return self.shared_bytes >= 200 * 1024

    @property
    def _roomy(self) -> bool:
        """The data-centre GPUs have 163 KiB and more for a program; the others, 99 KiB."""
        return self.shared_bytes >= 160 * 1024
