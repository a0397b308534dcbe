"""Queues of work on a device. On the CPU, work ends as it is asked for, so they do nothing."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor


class Stream:
    """Its work runs in order, beside that of other streams. No stream waits for another."""

    def __init__(self, device: torch.device, urgent: bool = False) -> None:
        self.device = device
        self._cuda: Any = torch.cuda  # its streams and events are untyped
        self._stream = None
        if device.type == "cuda":
            self._stream = self._cuda.Stream(device, priority=-1 if urgent else 0)

    @classmethod
    def current(cls, device: torch.device) -> Self:
        """The calling thread's stream."""
        stream = cls(torch.device("cpu"))
        if device.type == "cuda":
            stream.device, stream._stream = device, stream._cuda.current_stream(device)
        return stream

    def enter(self) -> None:
        """Make it the calling thread's stream from now on.

        A `with` block would go back to a new thread's device, GPU 0, and open a context there.
        """
        if self._stream is not None:
            self._cuda.set_device(self.device)
            self._cuda.set_stream(self._stream)

    def mark(self) -> Callable[[], None]:
        """A function that any thread can call to sleep until the work so far has ended."""
        if self._stream is None:
            return lambda: None
        event = self._cuda.Event(blocking=True)
        event.record(self._stream)

        def wait() -> None:
            self._cuda.set_device(self.device)
            event.synchronize()

        return wait

    def finish(self) -> None:
        self.mark()()


def pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that the device copies by itself. torch reuses it only after those copies."""
    return torch.empty(tuple(shape), dtype=dtype, pin_memory=device.type == "cuda")


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers as a tensor on the device. A copy from ordinary memory would wait for the stream."""
    host = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, which may be read once the current stream has got this far."""
    return pinned(tensor.shape, tensor.dtype, tensor.device).copy_(tensor, non_blocking=True)


def take_rows(tensor: Tensor, rows: list[int]) -> Tensor:
    """Ascending rows; the tensor itself for all. Indexing by a list would wait for the device."""
    if len(rows) == len(tensor):
        return tensor
    return tensor.index_select(0, upload(rows, torch.int64, tensor.device)) if rows else tensor[:0]
