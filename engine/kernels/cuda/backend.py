"""A GPU's memory, batches and graphs, which all its ops share."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.batch import DeviceBatch, to_device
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
