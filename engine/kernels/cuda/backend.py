"""A GPU's memory, batches and graphs, which all its ops share."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.batch import PADDING, DeviceBatch, to_device
from engine.kernels.cuda.graphs import DecodeGraphs
from engine.kernels.cuda.memory import DeviceMemory
from engine.kernels.cuda.tiles import Tuning
from engine.kernels.interface import Kernels
from kv_cache.shares import Share


class TritonBackend(Kernels):
    """Norms, biases and rope tables must be on `device`, and batches come from `prepare`."""

    name = "triton"
    asynchronous = True

    def __init__(self, device: torch.device, batch_invariant: bool = False) -> None:
        self.device = device
        self.tuning = Tuning.of(device, batch_invariant)

    def allocate(self, share: Share, blocks: int) -> DeviceMemory:
        return DeviceMemory(share, blocks, self.device)

    def prepare(self, batch: Batch, previous: Tensor | None) -> DeviceBatch:
        return to_device(batch, previous)

    def on_own_rows(
        self, mix: Callable[[Tensor, Batch], Tensor], hidden: Tensor, batch: Batch
    ) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        if len(batch.ids) == len(batch.tokens):
            return super().on_own_rows(mix, hidden, batch)
        # A graph's shapes are fixed, so other homes' tokens stay in its padded batch as padding.
        return torch.where(batch.positions[:, None] == PADDING, 0.0, mix(hidden, batch))

    def take_in(self, buffer: Tensor, batch: Batch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        return buffer[: len(batch.ids)]

    def capture_decode(
        self,
        forward: Callable[[Batch], Tensor],
        cache: Tensor,
        groups: int,
        state_blocks: int,
        rows: int,
        length: int,
    ) -> DecodeGraphs:
        return DecodeGraphs(forward, cache, groups, state_blocks, rows, length)
