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
    """Each block is in one of three states: held, cached and evictable, or empty."""

    def __init__(self, size: int, evicted: Callable[[bytes, int], None] | None = None) -> None:
        """`evicted` is given the key and the group of each cached block that is given up."""
        self.size = size
        self._evicted = evicted
        self.evictions = 0
        self._holders = [0] * size
        self._names: list[tuple[bytes, int] | None] = [None] * size
        self._cached: dict[tuple[bytes, int], int] = {}
        self._checksums: dict[int, Sequence[int]] = {}
        self.shadows: dict[int, Shadow] = {}
        """By block, until that block is taken again."""
        # A stack, so that pages that were already touched are used before fresh ones.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def in_use(self) -> int:
        return self.size - self.free

    def take(self) -> int:
        """Allocate a block, evicting one if none is empty. The caller must check `free` first."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            name, self._names[block] = self._names[block], None
            assert name is not None
            del self._cached[name]
            self._checksums.pop(block, None)
            self.evictions += 1
            if self._evicted:
                self._evicted(*name)
        self._holders[block] = 1
        self.shadows.pop(block, None)
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are held or cached."""
        for block in blocks:
            if self._holders[block] == 0:
                del self._evictable[block]
            self._holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Cached blocks are evicted in the order of their release."""
        for block in blocks:
            assert self._holders[block] > 0, f"block {block} was released twice"
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if self._names[block] is None:
                self._empty.append(block)
            else:
                self._evictable[block] = None

    def publish(self, block: int, key: bytes, group: int) -> int:
        """Make a full block findable. If its key is already cached, return that earlier block."""
        first = self._cached.setdefault((key, group), block)
        self._names[first] = (key, group)
        return first

    def forget(self, blocks: Iterable[int]) -> None:
        """Undo `publish`. Each block is then empty as soon as nobody holds it."""
        for block in blocks:
            if name := self._names[block]:
                self._names[block] = None
                del self._cached[name]
                self._checksums.pop(block, None)
                if not self._holders[block]:
                    del self._evictable[block]
                    self._empty.append(block)

    def forget_all(self) -> None:
        """Give up every key, as if its block were evicted. Those who hold a block keep it."""
        for name, block in list(self._cached.items()):
            if self._names[block]:  # A snapshot's blocks go together, with the first of them.
                self.forget([block])
                if self._evicted:
                    self._evicted(*name)

    def is_held(self, block: int) -> bool:
        return self._holders[block] > 0

    def find(self, key: bytes, group: int) -> int | None:
        return self._cached.get((key, group))

    def keep_checksums(self, block: int, key: bytes, group: int, sums: Sequence[int]) -> None:
        """Remember a checksum for each head, if the block is published and so cannot change."""
        if self._names[block] == (key, group):
            self._checksums[block] = sums

    def checksums(self, block: int) -> Sequence[int] | None:
        return self._checksums.get(block)
