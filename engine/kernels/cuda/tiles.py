"""Tile sizes: those that follow from shapes and the GPU, and those that `tuner.py` has timed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor

from engine.kernels.cuda.launch import ceil_div, padded
from engine.kernels.interface import Matrix

MOST_SPLITS = 32
MOST_DEPTH = 256
SCRATCH_BYTES = 256 << 20
"""The most that attention holds at a time of what grows with a context's length."""


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    """How deep loads are pipelined. Each stage costs shared memory."""
    depth: int = 0
    """For a matmul: how many inputs a turn of its loop takes."""
    split: bool = False
    """For a matmul: whether each of the matrix's `parts` gets programs of its own."""

    def __str__(self) -> str:
        sides = "x".join(str(side) for side in (self.rows, self.columns, self.depth) if side)
        return f"{sides} w{self.warps} s{self.stages}" + " split" * self.split


class ExpertTiles(NamedTuple):
    gate_up: Tile
    down: Tile

    def __str__(self) -> str:
        return f"{self.gate_up} + {self.down}"


class Rival(NamedTuple):
    """Another library's kernel. It orders its sums in its own way."""

    name: str
    run: Callable[..., Tensor]

    def __str__(self) -> str:
        return self.name


Choice = Tile | ExpertTiles | Rival
Op = Literal["linear", "heads", "experts", "decode", "prompt", "expanded"]


class Shape(NamedTuple):
    """The calls for which one choice is made."""

    op: Op
    sizes: str
    rows: int
    """A power of two, which stands for all the counts that round up to it."""

    def __str__(self) -> str:
        return f"{self.op} {self.sizes} rows={self.rows}"


class Call(NamedTuple):
    """What the tuner needs to know to try choices for a shape."""

    default: Choice
    constants: tuple[Any, ...]


@dataclass(frozen=True)
class Tuning:
    """The default GPU is an H100.

    With `batch_invariant`, a default does not depend on the batch, and the tuner replaces it only
    with tiles that give its very bits.
    """

    batch_invariant: bool = False
    processors: int = 132
    shared_bytes: int = 227 * 1024
    span: int = 256
    """The keys in the shortest of the spans of `softmax.py`. Key tiles must divide it."""
    long_row: int = 256
    """A row of more tokens than this is worth launches of its own. It is a power of two."""
    chosen: dict[Shape, Choice] = field(default_factory=dict)
    seen: dict[Shape, Call] = field(default_factory=dict)

    @classmethod
    def of(cls, device: torch.device, batch_invariant: bool) -> "Tuning":
        if device.type != "cuda":
            return cls(batch_invariant, processors=2)  # the interpreter runs programs in turn
        gpu = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return cls(batch_invariant, gpu["multiprocessor_count"], gpu["max_shared_mem"])

    def choose(self, shape: Shape, default: Choice, *constants: Any) -> Choice:
        """Only a look-up, so a step or a graph's capture never times anything."""
        if shape not in self.seen:
            self.seen[shape] = Call(default, constants)
        return self.chosen.get(shape, default)

    def attention(self, width: int, sharing: int, decode: bool) -> Tile:
        """Rows are (token, head) pairs of the `sharing` heads of one KV head. Columns are keys.

        With batch invariance there are two totals to hold: a span's, and that of all before it.
        """
        stages = 3 if self._roomy else 2
        if width > 256:  # MLA, whose total of 512 values a row fills the registers
            rows = 16 if self.batch_invariant or (decode and sharing <= 16) else 32
            return Tile(rows, 32 if self._roomy else 16, 8, 2)
        keys = 64 if width <= 128 else 32
        if self.batch_invariant:
            if self._hopper and width <= 128:
                return Tile(64, keys, 4, 2)
            return Tile(32, keys, 4 if width <= 128 else 8, stages)
        if decode:
            return Tile(min(64, padded(sharing, 16)), keys, 4, stages)
        if not self._hopper:  # operands pass through registers there, and 64 keys would spill
            keys = 32
        return Tile(128 if width <= 128 else 64, keys, 8, stages)

    def splits(self, programs: int) -> int:
        """How many programs share each context in decode, to have four for each processor."""
        return min(MOST_SPLITS, ceil_div(4 * self.processors, programs))

    def matmul(self, rows: int, matrix: Matrix) -> Tile:
        """`rows` is how many tokens one matrix can expect."""
        if self.batch_invariant:
            return Tile(64, 64, 4, 4 if self._roomy else 3, 64)
        decoded = matrix.scheme is not None  # in registers, so fewer columns fit
        if rows <= 16:  # bound by reading the weights: many small programs, with long loads
            return Tile(16, 32 if decoded else 64, 4, 3 if self._roomy else 2, 128)
        columns = 64 if accumulators(matrix) > 1 and (decoded or rows > 64) else 128
        return Tile(64 if rows <= 64 else 128, columns, 8, 3 if self._roomy else 2, 64)

    @property
    def _hopper(self) -> bool:
        return self.shared_bytes >= 200 * 1024

    @property
    def _roomy(self) -> bool:
        """The data-centre GPUs have 163 KiB and more for a program; the others, 99 KiB."""
        return self.shared_bytes >= 160 * 1024


def parts(matrix: Matrix) -> int:
    """Into how many parts the inputs are cut. Each is summed alone, and then added in order.

    This fixes the order of a sum, so it follows from the matrix alone. Only a matrix with too few
    outputs to fill a GPU is cut, since large tiles have no registers for a second accumulator.
    """
    if matrix.count > 1 or matrix.activation is not None:
        return 1
    wanted = min(8, 4096 // matrix.outputs, matrix.columns // (2 * MOST_DEPTH))
    return max(1, wanted)


def accumulators(matrix: Matrix) -> int:
    """A gated matrix has the gate's and the up's. One in parts has a part's and the whole sum's."""
    return 2 if matrix.activation is not None or parts(matrix) > 1 else 1


def describe(matrix: Matrix) -> str:
    """All that the kernel for a matrix is compiled for."""
    text = f"{matrix.count}x{matrix.outputs}x{matrix.columns}"
    if scheme := matrix.scheme:
        text += f" {scheme.encoding}/{scheme.group}/{scheme.scale_type}" + " zeros" * scheme.zeros
    if matrix.activation:
        text += f" {matrix.activation}"
    return text + " bias" * (matrix.bias is not None) + " reordered" * (matrix.order is not None)
