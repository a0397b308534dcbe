"""What every back end has beside its ops: its device, its memory, and how it replays a step."""

from abc import ABC
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.streams import upload
from kv_cache.memory import BlockMemory, Memory
from kv_cache.shares import Share


@dataclass(frozen=True, eq=False)
class Norm:
    """x / sqrt(mean(x^2) + eps) * weight."""

    weight: Tensor  # float32 [width], contiguous
    eps: float


class Graphs(Protocol):
    """Recorded forward passes for batches of certain shapes."""

    def covers(self, batch: Batch) -> bool: ...

    def run(self, batch: Batch, previous: Tensor | None) -> Tensor:
        """Like `forward(prepare(batch, previous))`. The result is valid until the next call."""


class Backend(ABC):
    """A back end: all that differs between devices. One thread uses it at a time.

    The methods that are not abstract do what suits the CPU.
    """

    name: str
    device = torch.device("cpu")
    asynchronous = False
    """Whether an op is only enqueued, and ends on the device after the call has returned."""

    def allocate(self, share: Share, blocks: int) -> Memory:
        """Zeroed blocks on the device, for a paged cache or an inbox."""
        return BlockMemory(share, blocks)

    def prepare(self, batch: Batch, previous: Tensor | None) -> Batch:
        """The batch as the ops take it. A token t < 0 becomes `previous[-1 - t]`."""
        if previous is None:
            return batch
        samples = previous.tolist()
        tokens = [samples[-1 - token] if token < 0 else token for token in batch.tokens.tolist()]
        return replace(batch, tokens=np.array(tokens, np.int32))

    def on_own_rows(
        self, mix: Callable[[Tensor, Batch], Tensor], hidden: Tensor, batch: Batch
    ) -> Tensor:
        """`mix(hidden, batch)` for the rows whose blocks are in this home, and zeros for others."""
        if "own rows" not in batch.carried:
            own, places = batch.own_rows()
            index = upload(places, torch.int64, self.device)
            batch.carried["own rows"] = self.prepare(own, None) if places else None, index
        own, index = batch.carried["own rows"]
        result = torch.zeros_like(hidden)
        if own is not None:
            result.index_copy_(0, index, mix(hidden.index_select(0, index), own))
        return result

    def take_in(self, buffer: Tensor, batch: Batch) -> Tensor:
        """A buffer's leading rows, as the batch's activations. A replay reads the buffer anew."""
        return buffer[: len(batch.tokens)]

    def capture(
        self, forward: Callable[[Batch], Tensor], max_tokens: int
    ) -> Callable[[Batch], Tensor]:
        """An equivalent function, which a back end may record once and replay without Python.

        `forward` must run the same ops on every batch, and do nothing to activations but pass them,
        or column slices of them, to ops. A result is valid until the next call.
        """
        return forward

    def capture_decode(
        self,
        forward: Callable[[Batch], Tensor],
        cache: Tensor,
        groups: int,
        state_blocks: int,
        rows: int,
        length: int,
    ) -> Graphs | None:
        """Graphs for up to `rows` tokens in short rows, in contexts of up to `length` tokens."""
        return None
