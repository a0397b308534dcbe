"""Decode steps as CUDA graphs: one per bucket of batch sizes, all reading one fixed buffer."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.batch import buffer_size, to_device
from engine.speculation.config import MOST_DRAFTS

T = TypeVar("T")

_LONGEST_ROW = 1 + MOST_DRAFTS
"""Each of a row's tokens reads its context again, so a long row is quicker without a graph."""


def buckets(max_rows: int) -> list[int]:
    """1, 2, 4, then steps of 8 that widen with the size, and `max_rows` itself."""
    sizes = [1]
    while (size := sizes[-1]) < max_rows:
        sizes.append(min(max_rows, size + min(size, max(8, size // 64 * 16))))
    return sizes


class DecodeGraphs:
    """Runs batches of streams. Each token, a draft too, is computed as a row of its own.

    Triton's interpreter records nothing. To behave like a graph there, `forward` is always given
    the batch that it was captured with, and sees later batches only through the buffer.
    """

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        cache: Tensor,
        groups: int,
        state_blocks: int,
        max_rows: int,
        max_model_len: int,
    ) -> None:
        self.sizes = buckets(max_rows)
        size = buffer_size(max_rows, groups, state_blocks, -(-max_model_len // cache.shape[4]))
        self._buffer = cache.new_zeros(size, dtype=torch.int32)
        self._replays: dict[int, Callable[[], Tensor]] = {}
        nothing = np.empty(0, np.int32)
        empty = Batch(
            cache,
            nothing,
            np.empty((0, 3), np.int64),
            nothing,
            np.empty((0, groups), np.int64),
            np.empty((0, state_blocks), np.int32),
        )
        record = Recorder(cache.device) if cache.is_cuda else partial
        # The largest first, so that the others fit into the memory that it leaves in the pool.
        for rows in reversed(self.sizes):
            padding = to_device(empty, pad_to=rows, into=self._buffer)
            self._replays[rows] = record(forward, padding)

    def covers(self, batch: Batch) -> bool:
        return len(batch.tokens) <= self.sizes[-1] and bool(batch.rows[:, 2].max() <= _LONGEST_ROW)

    def run(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """The tokens' hidden states, valid until the next call."""
        rows = self.sizes[bisect_left(self.sizes, len(batch.tokens))]
        to_device(batch, previous, pad_to=rows, into=self._buffer)
        return self._replays[rows]()[: len(batch.tokens)]


class Recorder:
    """Its graphs share one pool of memory, since only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, forward: Callable[[T], Tensor], argument: T) -> Callable[[], Tensor]:
        with torch.cuda.device(self._device):
            # A first run compiles and loads the kernels, and gives cuBLAS its workspace for this
            # stream. None of that may happen while recording.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                forward(argument)
            graph = torch.cuda.CUDAGraph()
            # Entering waits for the device. Other threads, such as NCCL's, may go on using CUDA.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                hidden = forward(argument)

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return hidden

        return replay
