"""A rank's stage, and its link to the ranks that have the same place in the other stages.

Every rank of a stage ends a step with the same hidden states, so each passes its own copy on. They
travel as they are, in fp32, and the next stage computes what one stage would have.
"""

from typing import Any

import torch
from torch import Tensor

from engine.parallel import Parallel


class Stage:
    def __init__(self, layers: range, link: Parallel, device: torch.device) -> None:
        """The ranks of `link` are the stages, in order."""
        self.layers = layers
        self.is_first = link.rank == 0
        self.is_last = link.rank == link.ranks - 1
        self._link = link
        self._device = device
        self._sending: list[Any] = []
        # NCCL takes memory for two ranks at their first send, which must precede the sizing.
        self.receive(1, 1)
        if not self.is_last:
            self.pass_on(torch.zeros(1, 1, device=device))

    def receive(self, tokens: int, width: int) -> Tensor | None:
        """A step's hidden states, from the stage before. None in the first stage."""
        if self.is_first:
            return None
        hidden = torch.empty(tokens, width, device=self._device)
        self._link.receive([hidden], self._link.rank - 1)
        return hidden

    def pass_on(self, hidden: Tensor) -> None:
        """It waits only for the last step's send, so a stage can be a step ahead of the next."""
        self._link.wait(self._sending)
        # A replayed pass will overwrite its result.
        copy = hidden.clone(memory_format=torch.contiguous_format)
        self._sending = [self._link.start_send(copy, self._link.rank + 1)]

    def bytes_in_flight(self, tokens: int, width: int) -> int:
        """The most that `receive` and `pass_on` hold, since every step in flight has its own."""
        neighbours = (not self.is_first) + (not self.is_last)
        return (self._link.ranks + 1) * neighbours * tokens * width * torch.float32.itemsize

    def exchange(self, data: bytes) -> list[bytes]:
        """What each stage gives, in order. All of them must call it, and only while they start."""
        if self._link.ranks == 1:
            return [data]
        sizes = self._link.gather_all(torch.tensor([len(data)], device=self._device))
        padded = data.ljust(1 + max(map(int, sizes)))  # An empty tensor cannot be sent.
        parts = self._link.gather_all(torch.tensor(list(padded), device=self._device))
        return [bytes(part[:size].tolist()) for part, size in zip(parts, sizes, strict=True)]
