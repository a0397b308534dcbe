"""Keeps requests from each computing or loading the prefix that they share.

A block becomes a hit only when its step or its load has ended. Until then, a request that needs it
sits out. It waits for rows that are already planned, never for a prompt in the queue. And it waits
for at most one load.
"""

from bisect import bisect_left
from collections.abc import Iterable

from engine.request import Awaited, Load, R, Request
from kv_cache.manager import CacheManager

WORTH_WAITING_BLOCKS = 4
"""Sitting out can cost two steps, which fewer shared blocks would not repay."""
SHARED_PART = 3 / 4
"""A load is awaited only if the prefix is this much of it, and of what the request lacks."""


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


def load_to_await(request: R, active: Iterable[R], cache: CacheManager) -> Awaited[R] | None:
    """Another request's load that is much the same as this one's own would be, and due no later."""
    # Another node waits for an export. With a recurrent state, a load leaves no hit for others.
    if not request.may_await or request.export or request.sequence.state:
        return None
    for other in active:
        if (load := other.load) and load.refs and _goes_first(other, request):
            awaited = Awaited(load, _shared_tokens(load, request, cache.block_size))
            if _is_worth_awaiting(awaited, request, cache):
                return awaited
    return None


def _goes_first(other: Request, request: Request) -> bool:
    return other.precedence == request.precedence and other.deadline <= request.deadline


def _shared_tokens(load: Load[R], request: R, block_size: int) -> int:
    """Keys are chained, so once two differ, all later ones do."""
    ours, theirs = request.sequence.keys, load.request.sequence.keys
    most = min(len(ours), len(theirs), min(request.reusable, load.end) // block_size)
    return block_size * bisect_left(range(most), True, key=lambda at: ours[at] != theirs[at])


def _is_worth_awaiting(awaited: Awaited[R], request: R, cache: CacheManager) -> bool:
    load, sequence, start = awaited.load, request.sequence, request.planned
    longer = max(load.end - load.start, request.reusable - start)
    enough = max(WORTH_WAITING_BLOCKS * cache.block_size, SHARED_PART * longer)
    if awaited.until - start < enough or sequence.home != load.request.sequence.home:
        return False
    # Of a layer with a sliding window, a load brings only the last window.
    arriving = {(ref.group, ref.key) for ref in load.refs}
    needed = cache.lacking(sequence, start, awaited.until)
    return all((ref.group, ref.key) in arriving for ref in needed)
