"""The blocks of the paged cache: who holds them, what they hold, and which is evicted next."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Shadow(NamedTuple):
    """What a block's shadow holds of a drafter's KV. `kv_cache.shadows` tells of them."""

    entries: int
    next_token: int | None
    """The token after them, on which a head's last entry depends."""


class BlockPool:
    """Each block is in one of three states: held, cached and evictable, or empty.

    Blocks are taken, found and evicted within one home (`kv_cache.homes`), so several homes may
    each have a block with the same key.
    """

    def __init__(
        self, size: int, evicted: Callable[[bytes, int], None] | None = None, homes: int = 1
    ) -> None:
        """`evicted` is given the key and the group of each cached block that is given up."""
        self.size = size
        self._evicted = evicted
        self.homes = homes
        self._evictions = [0] * homes
        self._holders = [0] * size
        self._names: list[tuple[bytes, int] | None] = [None] * size
        self._cached: dict[tuple[bytes, int, int], int] = {}
        """By key, group and home."""
        self._checksums: dict[int, Sequence[int]] = {}
        self.shadows: dict[int, Shadow] = {}
        """By block, until that block is taken again."""
        # A stack, so that pages that were already touched are used before fresh ones.
        self._empty = [list(reversed(range(home, size, homes))) for home in range(homes)]
        self._evictable = [OrderedDict[int, None]() for _ in range(homes)]

    @property
    def free(self) -> int:
        return sum(map(self.free_in, range(self.homes)))

    def free_in(self, home: int) -> int:
        return len(self._empty[home]) + len(self._evictable[home])

    def empty_in(self, home: int) -> int:
        return len(self._empty[home])

    @property
    def in_use(self) -> int:
        return self.size - self.free

    @property
    def evictions(self) -> int:
        return sum(self._evictions)

    def turnover(self, home: int) -> int:
        """How many blocks a home has filled: those that it has now, and those that it evicted."""
        return self.size // self.homes - len(self._empty[home]) + self._evictions[home]

    def take(self, home: int = 0) -> int:
        """Allocate a block, evicting one if none is empty. The caller must check `free_in`."""
        if self._empty[home]:
            block = self._empty[home].pop()
        else:
            block, _ = self._evictable[home].popitem(last=False)
            name, self._names[block] = self._names[block], None
            assert name is not None
            del self._cached[*name, home]
            self._checksums.pop(block, None)
            self._evictions[home] += 1
            if self._evicted:
                self._evicted(*name)
        self._holders[block] = 1
        self.shadows.pop(block, None)
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are held or cached."""
        for block in blocks:
            if self._holders[block] == 0:
                del self._evictable[block % self.homes][block]
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Cached blocks are evicted in the order of their release."""
        for block in blocks:
            assert self._holders[block] > 0, f"block {block} was released twice"
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if self._names[block] is None:
                self._empty[block % self.homes].append(block)
            else:
                self._evictable[block % self.homes][block] = None

    def publish(self, block: int, key: bytes, group: int) -> int:
        """Make a full block findable. If its home has the key already, return that block."""
        first = self._cached.setdefault((key, group, block % self.homes), block)
        self._names[first] = (key, group)
        return first

    def forget(self, blocks: Iterable[int]) -> None:
        """Undo `publish`. Each block is then empty as soon as nobody holds it."""
        for block in blocks:
            if name := self._names[block]:
                home, self._names[block] = block % self.homes, None
                del self._cached[*name, home]
                self._checksums.pop(block, None)
                if not self._holders[block]:
                    del self._evictable[home][block]
                    self._empty[home].append(block)

    def forget_all(self) -> None:
        """Give up every key, as if its block were evicted. Those who hold a block keep it."""
        for block in list(self._cached.values()):
            if name := self._names[block]:  # A snapshot's blocks go together, with the first.
                self.forget([block])
                if self._evicted:
                    self._evicted(*name)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def find(self, key: bytes, group: int, home: int = 0) -> int | None:
        return self._cached.get((key, group, home))

    def find_anywhere(self, key: bytes, group: int) -> int | None:
        for home in range(self.homes):
            if (block := self._cached.get((key, group, home))) is not None:
                return block
        return None

    def keep_checksums(self, block: int, key: bytes, group: int, sums: Sequence[int]) -> None:
        """Remember a checksum for each head, if the block is published and so cannot change."""
        if self._names[block] == (key, group):
            self._checksums[block] = sums

    def checksums(self, block: int) -> Sequence[int] | None:
        return self._checksums.get(block)
