"""The slots of the inbox: the only memory of a node in which a transfer ever writes."""

from collections.abc import Iterable


class Inbox:
    """A slot is free, in use, or set aside because a write to it may still be under way."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Pushes wait for a whole prefill, so they leave some slots for pulls to pass through.
        self.pull_reserve = max(1, size // 4)
        self._free = list(reversed(range(size)))
        self._in_use: set[int] = set()
        self._aside: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._in_use)

    @property
    def aside(self) -> int:
        return len(self._aside)

    def reserve_for_push(self, count: int) -> list[int] | None:
        return self._take(count) if count <= self.free - self.pull_reserve else None

    def reserve_for_pull(self, count: int) -> list[int]:
        """Up to `count` slots, and never so many that one frozen peer could tie up the reserve."""
        return self._take(min(count, self.free, max(1, self.pull_reserve // 2)))

    def set_aside(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._in_use.remove(slot)
            self._aside.add(slot)

    def release(self, slots: Iterable[int]) -> None:
        for slot in sorted(slots, reverse=True):
            (self._aside if slot in self._aside else self._in_use).remove(slot)
            self._free.append(slot)

    def _take(self, count: int) -> list[int]:
        slots = [self._free.pop() for _ in range(count)]
        self._in_use.update(slots)
        return slots
