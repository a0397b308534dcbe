"""Which marks a node's paged cache and tiers hold, and what each proxy has yet to hear of that."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

from kv_cache.attention_types import NO_BLOCK
from kv_cache.keys import BlockRef, is_mark, mark_depths, mark_stride
from kv_cache.layout import KVLayout
from protocol.wire import OWN_STORE, Changes

PAGED = "paged"
MAX_TIER_MARKS = 2**16
"""The most marks of one tier that a node remembers. It forgets the least recently used."""
PIECE = 512
"""The marks of one store in a report, unless changes come faster than such reports carry them."""


def place_of(tier: str, home: int) -> str:
    """Each home has a host tier of its own, and a block in any of them is a hit for the node."""
    return f"host {home}" if tier == "host" and home else tier


class Holdings:
    """A *place* is the paged cache or a tier. A *store* is what proxies see of one or more places:
    the node's own memory, or a tier that it may share with other nodes.

    With a recurrent state, a mark in the node's own memory also needs a snapshot, at or after it
    and before the next. A shared tier is taken to have one, since any node may have stored it.
    """

    def __init__(
        self,
        layout: KVLayout,
        tiers: Sequence[str] = (),
        homes: int = 1,
        shared_blocks: Mapping[str, int] = {},
    ) -> None:
        """`shared_blocks` are the sizes of shared tiers. A node does not see what others evict from
        one, so it forgets the marks for which the tier has no room."""
        self._layout = layout
        self._most = {tier: min(n + PIECE, MAX_TIER_MARKS) for tier, n in shared_blocks.items()}
        self._own_places = (PAGED, *(place_of("host", home) for home in range(homes)))
        places = (*self._own_places, *tiers)
        self._places: dict[str, dict[bytes, tuple[int, int]]] = {place: {} for place in places}
        """For each mark, least recently used first: a bit for each group there, and its depth."""
        self._doubts: dict[str, list[bytes]] = {tier: [] for tier in tiers}
        self._stores = dict.fromkeys(self._own_places, OWN_STORE)
        """The store of each place that can be read now."""
        self._needed: dict[int, int] = {}
        self._snapshot = len(layout.groups) + layout.state_blocks
        """The group that stands for a whole snapshot. No block has it."""
        self._snapshot_bit = 1 << self._snapshot if layout.state_blocks else 0
        self._has_host_tier = "host" in tiers
        self._feeds: list[Feed] = []

    def gain(self, place: str, key: bytes, group: int, depth: int) -> None:
        if not self._counts(place, group, depth):
            return
        marks = self._places[place]
        groups, _ = marks.pop(key, (0, depth))
        marks[key] = groups | 1 << group, depth
        if self._is_whole(place, key):
            self._changed(place, key)
        if place != PAGED and len(marks) > self._most.get(place, MAX_TIER_MARKS):
            for oldest in list(islice(marks, PIECE)):  # finding a dict's first key can be slow
                del marks[oldest]
                # Other nodes can still vouch for a shared tier's mark.
                if place in self._own_places:
                    self._changed(place, oldest)

    def drop(self, place: str, key: bytes, group: int) -> None:
        marks = self._places[place]
        groups, depth = marks.get(key, (0, 0))
        if not groups >> group & 1:
            return
        was_whole = self._is_whole(place, key)
        # The host tier evicts a snapshot before the blocks that lead up to it.
        if (rest := groups ^ 1 << group) and (place == PAGED or rest != self._snapshot_bit):
            marks[key] = rest, depth
        else:
            del marks[key]
        if was_whole and not self.holds(self._stores.get(place), key):
            self._changed(place, key)

    def gain_snapshot(self, mark: bytes, depth: int) -> None:
        self.gain(PAGED, mark, self._snapshot, depth)

    def drop_snapshot(self, mark: bytes) -> None:
        self.drop(PAGED, mark, self._snapshot)

    def store_snapshot(self, mark: bytes, depth: int) -> None:
        """A snapshot goes to the tiers, which cannot tell from its name which mark it covers."""
        if self._has_host_tier:
            self.gain("host", mark, self._snapshot, depth)

    def miss(self, tier: str, key: bytes, group: int, depth: int) -> None:
        """A tier lacks a block. If it is shared, proxies may have heard otherwise from any node."""
        self.drop(tier, key, group)
        if tier not in self._own_places and self._counts(tier, group, depth):
            self._changed(tier, key)

    def lose_all(self, tier: str) -> None:
        """A shared tier was emptied."""
        marks, self._places[tier] = self._places[tier], {}
        for key in marks:
            self._changed(tier, key)

    def release(self, keys: Sequence[bytes]) -> None:
        """A sequence has let go of its blocks, which the paged cache will evict last, tail first.

        Reporting them again gives that order to proxies that have room for only some marks.
        """
        marks = self._places[PAGED]
        for depth in reversed(mark_depths(0, len(keys))):
            if self._is_whole(PAGED, key := keys[depth]):
                marks[key] = marks.pop(key)
                self._changed(PAGED, key)

    def share(self, stores: Mapping[str, str]) -> None:
        """Say which shared tiers can be read now, each with the name of its store."""
        stores = dict.fromkeys(self._own_places, OWN_STORE) | dict(stores)
        if stores != self._stores:
            self._stores = stores
            for feed in self._feeds:
                feed.follow(stores.values())

    def holds(self, store: str | None, key: bytes) -> bool:
        for place, name in self._stores.items():
            if name == store and self._is_whole(place, key):
                return True
        return False

    def latest(self, store: str, most: int) -> list[bytes]:
        """Up to `most` keys from each of a store's places, the most recently used first."""
        keys: list[bytes] = []
        for place, name in self._stores.items():
            if name == store:
                keys += islice(reversed(self._places[place]), most)
        return keys

    def doubts(self, tier: str, most: int) -> list[BlockRef]:
        """The next blocks to look for in a shared tier, since other nodes may have evicted them."""
        keys, marks, size = self._doubts[tier], self._places[tier], self._layout.block_size
        refs: list[BlockRef] = []
        for _ in range(min(most, len(keys))):
            if mark := marks.get(key := keys.pop()):
                groups, depth = mark
                refs.append(BlockRef(key, groups.bit_length() - 1, depth, size, NO_BLOCK))
        return refs

    @contextmanager
    def feed(self, most: int, wake: Callable[[], None]) -> Iterator["Feed"]:
        # Earlier proxies heard of other nodes' evictions from those nodes, but this one has not.
        for place, store in self._stores.items():
            if store != OWN_STORE:
                self._doubts[place] = self.latest(store, most)
        feed = Feed(self, most, wake)
        feed.follow(self._stores.values())
        self._feeds.append(feed)
        try:
            yield feed
        finally:
            self._feeds.remove(feed)

    def _changed(self, place: str, key: bytes) -> None:
        if (store := self._stores.get(place)) is not None:
            for feed in self._feeds:
                feed.add(store, key)

    def _is_whole(self, place: str, key: bytes) -> bool:
        mark = self._places[place].get(key)
        return mark is not None and mark[0] == self._groups_needed(place, mark[1])

    def _counts(self, place: str, group: int, depth: int) -> bool:
        return is_mark(depth) and bool(self._groups_needed(place, depth) >> group & 1)

    def _groups_needed(self, place: str, depth: int) -> int:
        """A bit for each group that must have the block at a mark, for the mark to be held.

        A node may have only the last window of a sequence. Where that can fall between two marks,
        full attention alone decides, if the model has any.
        """
        gap = mark_stride(depth) * self._layout.block_size
        if gap not in self._needed:
            windows = [group.window for group in self._layout.groups]
            wide = [at for at, window in enumerate(windows) if window is None or window > gap]
            self._needed[gap] = sum(1 << at for at in wide or range(len(windows)))
        return self._needed[gap] | (self._snapshot_bit if place in self._own_places else 0)


class Feed:
    """The marks that one proxy has yet to hear of: what was held when it asked, and changes since.

    Whether a mark is held is read when it is sent, so the two can be sent in any order.
    """

    def __init__(self, holdings: Holdings, most: int, wake: Callable[[], None]) -> None:
        self._holdings = holdings
        self._most = most
        self._wake = wake
        self._earlier: dict[str, list[bytes]] = {}
        self._changed: dict[str, OrderedDict[bytes, None]] = {}

    def follow(self, stores: Iterable[str]) -> None:
        self._changed = {store: self._changed.get(store, OrderedDict()) for store in stores}
        earlier, latest = self._earlier, self._holdings.latest
        self._earlier = {
            store: earlier[store] if store in earlier else latest(store, self._most)
            for store in self._changed
        }
        self._wake()

    def add(self, store: str, key: bytes) -> None:
        changed = self._changed[store]
        changed[key] = None
        changed.move_to_end(key)
        self._wake()

    def take(self) -> dict[str, Changes]:
        """The next report. If it leaves anything out, `wake` is called again."""
        report = {}
        for store, changed in self._changed.items():
            earlier, changes = self._earlier[store], Changes()
            count = min(len(changed), max(PIECE, len(changed) // 16))
            # A snapshot's mark that is not held says nothing new, and may contradict another node.
            for _ in range(min(len(earlier), PIECE - count)):
                if self._holdings.holds(store, key := earlier.pop()):
                    changes.held.append(key)
            for _ in range(count):
                key, _ = changed.popitem(last=False)
                (changes.held if self._holdings.holds(store, key) else changes.dropped).append(key)
            report[store] = changes
            if earlier or changed:
                self._wake()
        return report
