"""Writes ops as the records that the C++ reads, and runs them or keeps them for replay."""

from collections.abc import Callable
from struct import Struct

import torch
from torch import Tensor

from engine.kernels import packing
from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels, Norm
from engine.kernels.library import Library
from engine.kernels.recording import Recording

VIEW, NORM = "2q", "2qd"
BATCH = Struct("16q")

Fields = tuple[float, ...]


class Recorder(Kernels):
    """An op is its kind in csrc/ops.h, and the struct of its fields."""

    def __init__(self, library: Library) -> None:
        self.name = library.name
        self._library = library
        self._arena = packing.Arena()
        self._recording: Recording | None = None

    def capture(
        self, forward: Callable[[Batch], Tensor], max_tokens: int
    ) -> Callable[[Batch], Tensor]:
        # Recordings are keyed by the blocks' shape: nothing else of a batch is in the records.
        recorded: dict[tuple[int, ...], tuple[bytes, Tensor, Recording]] = {}

        def replay(batch: Batch) -> Tensor:
            tokens, shape = len(batch.tokens), (*batch.cache.shape[1:], batch.fp8)
            if tokens > max_tokens:
                raise ValueError(f"a step of {tokens} tokens exceeds the captured {max_tokens}")
            if shape not in recorded:
                recorded[shape] = self._record(forward, batch, max_tokens)
            program, result, _ = recorded[shape]
            self._library.run(program, tokens, _batch_record(batch))
            return result[:tokens]

        return replay

    def take_in(self, buffer: Tensor, batch: Batch) -> Tensor:
        return self._recording.adopt(buffer) if self._recording else super().take_in(buffer, batch)

    def _record(
        self, forward: Callable[[Batch], Tensor], batch: Batch, max_tokens: int
    ) -> tuple[bytes, Tensor, Recording]:
        self._recording = recording = Recording(max_tokens)
        try:
            with torch.inference_mode(False):  # inference tensors do not count in-place changes
                result = forward(batch)
        finally:
            self._recording = None
        recording.check(result)
        return bytes(recording.program), result, recording

    def _run(
        self,
        op: tuple[int, Struct],
        tokens: int,
        width: int,
        fields: Fields,
        constants: object,
        batch: Batch | None = None,
    ) -> Tensor:
        kind, layout = op
        recording = self._recording
        y = recording.new(width) if recording else torch.empty(tokens, width, dtype=torch.float32)
        record = layout.pack(kind, y.data_ptr(), width, *fields)
        if recording:
            require(tokens == recording.max_tokens, "every token's row in a captured function")
            recording.add(record, constants)
        else:
            self._library.run(record, tokens, None if batch is None else _batch_record(batch))
        return y

    def _tokens(self, batch: Batch) -> int:
        return self._recording.max_tokens if self._recording else len(batch.tokens)

    def _view(self, x: Tensor | None, tokens: int, width: int) -> Fields:
        if x is None:
            return 0, 0
        strides = x.stride()
        if (
            x.shape != (tokens, width)
            or x.dtype != torch.float32
            or (width > 1 and strides[1] != 1)
        ):
            raise ValueError(
                f"expected float32 [{tokens}, {width}] with contiguous rows, "
                f"not {x.dtype} {list(x.shape)} with strides {strides}"
            )
        if self._recording:
            self._recording.check(x)
        return x.data_ptr(), strides[0]


def require(condition: bool, expected: str) -> None:
    if not condition:
        raise ValueError(f"expected {expected}")


def address(x: Tensor | None) -> int:
    if x is None:
        return 0
    require(x.dtype == torch.float32 and x.is_contiguous(), "contiguous float32 constants")
    return x.data_ptr()


def norm_fields(norm: Norm | None, least: int, most: int) -> Fields:
    if norm is None:
        return 0, 0, 0
    width = norm.weight.numel()
    require(least <= width <= most, "a norm as wide as what it covers")
    return address(norm.weight), width, norm.eps


def _batch_record(batch: Batch) -> bytes:
    cache = batch.cache
    known = cache.dtype == torch.bfloat16 or batch.fp8
    require(known and cache.is_contiguous(), "a contiguous cache of bf16 or fp8")
    shape = *cache.shape[:-1], batch.row_bytes, batch.fp8
    sizes = *batch.table_starts.shape, batch.states.shape[1]
    return BATCH.pack(cache.data_ptr(), *shape, *batch.addresses, *sizes)
