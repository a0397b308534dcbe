"""Keeps requests that arrive together from each computing the prefix that they share.

A block becomes a hit only when its step has ended. Until then, a request that needs it sits out.
It waits only for rows that are already planned, never for a request that may not get its turn.
"""

from collections.abc import Iterable

from engine.request import Request

WORTH_WAITING_BLOCKS = 4
"""Sitting out can cost two steps, which fewer shared blocks would not repay."""


class BlocksUnderWay:
    """The blocks of prompts that the steps in flight, and the one being planned, are computing."""

    def __init__(self, block_size: int, requests: Iterable[Request]) -> None:
        self._size = block_size
        self._owners: dict[tuple[int, bytes], Request] = {}
        """By home and key."""
        for request in requests:
            self.add(request)

    def add(self, request: Request) -> None:
        sequence = request.sequence
        # With a recurrent state, a block is no hit unless a snapshot follows it.
        if request.is_in_a_step and not sequence.state:
            first, end = sequence.computed_tokens // self._size, -(-request.planned // self._size)
            self._owners |= {(sequence.home, key): request for key in sequence.keys[first:end]}

    def hold_up(self, request: Request) -> bool:
        """Whether another request is computing its next block, and shares enough of the rest."""
        keys, depth = request.sequence.keys, request.planned // self._size
        last = depth + WORTH_WAITING_BLOCKS - 1
        if request.is_in_a_step or last >= min(len(keys), request.reusable // self._size):
            return False
        owner = self._owners.get((request.sequence.home, keys[depth]))
        return owner is not None and owner.sequence.keys[last : last + 1] == [keys[last]]
