"""Both ends of one hand-off, as state machines. They touch no memory, socket or clock."""

from bisect import bisect_right
from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto

from engine.errors import LoadFailure
from protocol.peers import Chunk
from transfer.inbox import Inbox


class Phase(Enum):
    OPEN = auto()
    ENDED = auto()
    """The receiver wants no more, but the sender may still be writing."""
    CLOSED = auto()
    """The sender is done, but the receiver may still be unpacking."""
    OVER = auto()


class Event(Enum):
    CHUNK = auto()
    END = auto()
    CLOSE = auto()


TRANSITIONS = {
    (Phase.OPEN, Event.CHUNK): Phase.OPEN,
    (Phase.OPEN, Event.END): Phase.ENDED,
    (Phase.OPEN, Event.CLOSE): Phase.CLOSED,
    (Phase.ENDED, Event.CHUNK): Phase.ENDED,
    (Phase.ENDED, Event.CLOSE): Phase.OVER,
    (Phase.CLOSED, Event.END): Phase.OVER,
}


@dataclass
class BlockBatch:
    """Blocks from `start` on in the hand-off's list, ready to be fetched and verified."""

    start: int
    checksums: list[list[int]]
    places: list[int]
    """Our inbox slots after a push; the sender's blocks for a pull."""


class Receiver:
    """Checks what the sender announces, and owns the inbox slots of a push."""

    def __init__(self, inbox: Inbox, blocks: int, kv_heads: int, push: bool) -> None:
        self.phase = Phase.OPEN
        self.slots = inbox.reserve_for_push(blocks) if push else None
        """None makes it a pull, whether by choice or because the inbox is full."""
        self.batches: deque[BlockBatch] = deque()
        self._inbox = inbox
        self._blocks = blocks
        self._kv_heads = kv_heads
        self._announced = 0
        self._released = 0

    @property
    def awaits_writes(self) -> bool:
        """Whether the sender has slots that it has not announced as written."""
        return self.slots is not None and self._announced < self._blocks

    def chunk(self, chunk: Chunk) -> None:
        self._move(Event.CHUNK)
        start, end = self._announced, self._announced + chunk.count
        places = chunk.blocks if self.slots is None else self.slots[start:end]
        shape = [len(sums) for sums in chunk.checksums]
        if (
            not start < end <= self._blocks
            or places is None
            or len(places) != chunk.count
            or shape != [chunk.count] * self._kv_heads
            or not all(0 <= total < 2**64 for sums in chunk.checksums for total in sums)
        ):
            raise LoadFailure("protocol", "the peer announced blocks that were not asked for")
        if self.phase is Phase.OPEN:
            self._announced = end
            self.batches.append(BlockBatch(start, chunk.checksums, places))

    def unpacked(self, end: int) -> None:
        """Release the slots of the blocks before `end`, which have been copied out."""
        if self.slots is not None:
            self._inbox.release(self.slots[self._released : end])
        self._released = end

    def end(self) -> None:
        self._move(Event.END)
        self.batches.clear()
        self.unpacked(self._announced)
        if self.phase is Phase.OVER:
            self.unpacked(self._blocks)
        elif self.slots is not None:
            self._inbox.set_aside(self.slots[self._announced :])

    def close(self) -> None:
        """The sender has said that it writes no more, or is known to be dead."""
        self._move(Event.CLOSE)
        if self.phase is Phase.OVER:
            self.unpacked(self._blocks)

    def _move(self, event: Event) -> None:
        phase = TRANSITIONS.get((self.phase, event))
        if phase is None:
            raise LoadFailure("protocol", f"{event.name} in a hand-off that is {self.phase.name}")
        self.phase = phase


class Sender:
    """Chooses the blocks to send, in order, as the prompt's KV appears."""

    # Small batches keep other transfers from waiting long, and let the receiver unpack meanwhile.
    MAX_BATCH = 64

    def __init__(self, complete_at: list[int], joined: Container[int] = ()) -> None:
        """`complete_at` has, for each block, how many computed tokens make it final.

        The blocks at `joined` must be in one batch with the block before.
        """
        self._joined = joined
        self._complete_at = complete_at
        self._sent = 0

    @property
    def waits_for(self) -> int | None:
        """How many computed tokens the next block needs. None when all have been sent."""
        return self._complete_at[self._sent] if self._sent < len(self._complete_at) else None

    def next_batch(self, ready_tokens: int) -> slice:
        start = self._sent
        self._sent = min(bisect_right(self._complete_at, ready_tokens), start + self.MAX_BATCH)
        while self._sent in self._joined:
            self._sent += 1
        return slice(start, self._sent)
