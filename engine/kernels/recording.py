"""Records a forward pass once, so that each later step is one native call."""

import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.packing import Arena


class Recording:
    """The ops' records, and activations at fixed addresses with room for the largest step.

    A buffer is reused as soon as the forward pass drops its last view of it, so all layers share
    a few buffers, which stay in the processor's cache.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.program = bytearray()
        self._arena = Arena()
        self._buffers: dict[int, NDArray[np.float32]] = {}
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._constants: list[object] = []

    def new(self, width: int) -> Tensor:
        free = self._free[width]
        if free:
            buffer = free.pop()
        else:
            buffer = self._arena.take(self.max_tokens * width * 4).view(np.float32)
            self._buffers[buffer.ctypes.data] = buffer
        lease = buffer.reshape(self.max_tokens, width)
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease)

    def adopt(self, buffer: Tensor) -> Tensor:
        """An input that the caller fills before each replay."""
        rows = self._buffers[buffer.data_ptr()] = buffer.numpy()
        return torch.from_numpy(rows)  # a new tensor, which has never been changed

    def check(self, x: Tensor) -> None:
        """Refuse an activation that torch computed or changed: a replay would not repeat that."""
        if x.untyped_storage().data_ptr() not in self._buffers or x._version:
            raise ValueError("a captured function may only pass activations from op to op")

    def add(self, record: bytes, constants: object) -> None:
        """`constants` owns the memory that the record points to."""
        self.program += record
        self._constants.append(constants)
