"""The proxy's picture of which node has which prefix cached. Being wrong costs only time.

A sequence is known by its marks (`kv_cache.keys`). Nodes report the marks that they and their
tiers gain and drop. What this proxy has just sent to a node is *expected* there until a report
confirms it or it expires. For a node that reports nothing, what was sent there is all there is
to go by.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_cache.keys import block_keys, fingerprint, mark_depths, root_key
from protocol.jobs import Salt
from protocol.wire import OWN_STORE, Changes, WatchHoldings
from proxy.fleet.member import Member

Mark = tuple[bytes, int]
"""A key, and how many tokens it covers from the start of the sequence."""

EXPECTED_SECONDS = 1.0
"""An expectation outlasts its prompt's wait by between one and two of these."""
SHARED_WORTH = 7 / 8
"""What a token in a shared tier counts for. It has to be loaded, so a node's own memory wins."""


class Naming(NamedTuple):
    """How a fleet derives its keys. Any will do while no node reports."""

    fingerprint: bytes = b""
    block_size: int = 16


_ANY_NAMING = Naming()


def marks_of(prompt: Sequence[int], salt: Salt, naming: Naming = _ANY_NAMING) -> list[Mark]:
    return extended([], prompt, (), salt, naming)


def extended(
    marks: list[Mark],
    prompt: Sequence[int],
    output: Sequence[int],
    salt: Salt,
    naming: Naming = _ANY_NAMING,
) -> list[Mark]:
    """The marks of prompt plus output, given those of a prefix of the prompt."""
    key, start = marks[-1] if marks else (root_key(naming.fingerprint, salt), 0)
    rest = [*prompt[start:], *output] if start or output else prompt
    size = naming.block_size
    keys, first = block_keys(key, rest, size), start // size
    depths = mark_depths(first, first + len(keys))
    return marks + [(keys[depth - first], (depth + 1) * size) for depth in depths]


@dataclass(slots=True)
class _Cache:
    """A node's own memory, or a store that nodes share."""

    bit: int
    """A set of caches is one integer, so a common prefix costs no extra time."""
    recent: OrderedDict[bytes, int] = field(default_factory=OrderedDict)
    """Oldest first: a key, and for a guess the tokens that it adds to its parent."""
    tokens: int = 0
    expected: dict[bytes, int] = field(default_factory=dict)
    """The keys of `recent` that no report has confirmed, each with the round that renewed it."""
    stores: frozenset[str] = frozenset()
    """For a node, the shared stores that it reads."""
    readers: int = 0
    """For a shared store, the nodes that read it."""


@dataclass(slots=True, eq=False)
class _Held(Mapping[Member, int]):
    """The result of `Prefixes.held`. It is valid until the picture changes."""

    levels: list[tuple[int, int]]
    """Longest first: the nodes that have exactly so many tokens."""
    caches: dict[Member | str, _Cache]
    nodes: dict[int, Member]

    def __getitem__(self, node: Member) -> int:
        bit = self.caches[node].bit
        for holders, tokens in self.levels:
            if holders & bit:
                return tokens
        raise KeyError(node)

    def __iter__(self) -> Iterator[Member]:
        for holders, _ in self.levels:
            for place in _places(holders):
                yield self.nodes[place]

    def __len__(self) -> int:
        return sum(holders.bit_count() for holders, _ in self.levels)


class Prefixes:
    """Keeps `limit` (cache, mark) pairs. Each node, and each shared store, gets an equal share."""

    def __init__(self, limit: int) -> None:
        self.naming = _ANY_NAMING
        self._limit = limit
        self._size = 0
        self._holders: dict[bytes, int] = {}
        self._caches: dict[Member | str, _Cache] = {}
        self._nodes: dict[int, Member] = {}
        self._stores: dict[int, _Cache] = {}
        """Both by the position of their bit."""
        self._store_bits = 0
        self._oversized: list[Member | str] = []
        """Caches that may be over their share, which shrank when the latest one was added."""
        self._round = 0
        self._next_round = 0.0

    def __len__(self) -> int:
        return self._size

    def held(self, marks: list[Mark]) -> Mapping[Member, int]:
        """For each node that has any of the sequence, how many tokens; the longest first.

        The deepest mark decides, since with a sliding window a hit needs no earlier one.
        """
        levels, found = [], 0
        for key, tokens in reversed(marks):
            if key in self._holders and (more := found | self._holders[key]) != found:
                levels.append((more ^ found, tokens))
                found = more
        if found & self._store_bits:
            levels = self._with_stores_as_readers(levels)
        # A plain dict is much quicker to look every node up in.
        return _Held(levels, self._caches, self._nodes) if levels else {}

    def record(self, node: Member, marks: list[Mark]) -> None:
        """Note that the sequence was sent to `node`."""
        cache = self._caches.get(node) or self._add(node)
        recent, holders, bit = cache.recent, self._holders, cache.bit
        expected = cache.expected if node.info.reports_holdings else {}
        self._size -= len(recent)
        # Nodes evict the tail first. Make it the oldest here too, so that a prefix remains.
        for depth in reversed(range(min(len(marks), self._share))):
            key, tokens = marks[depth]
            if key in recent:
                recent.move_to_end(key)
                if key in expected:
                    expected[key] = self._round
            else:
                recent[key] = added = tokens - (marks[depth - 1][1] if depth else 0)
                cache.tokens += added
                expected[key] = self._round
                holders[key] = holders[key] | bit if key in holders else bit
        self._size += len(recent)
        self._keep_limit(node)

    def watch(self, node: Member) -> None:
        """Ask a node that has joined for its reports, if it gives any."""
        if node.info.reports_holdings and self._limit:
            self.naming = Naming(fingerprint(node.info.layout), node.block_size)
            self._add(node)
            node.link.send(WatchHoldings(self._share))

    def report(self, node: Member, stores: Mapping[str, Changes]) -> None:
        own = self._caches.get(node) or self._add(node)
        if (shared := stores.keys() - {OWN_STORE}) != own.stores:
            self._set_stores(own, frozenset(shared))
        for store, changes in stores.items():
            owner = node if store == OWN_STORE else store
            cache = self._caches[owner]
            self._remove(cache, changes.dropped)
            recent, holders, bit = cache.recent, self._holders, cache.bit
            self._size -= len(recent)
            for key in changes.held:
                if key in recent:
                    recent.move_to_end(key)
                    cache.expected.pop(key, None)
                else:
                    recent[key] = 0
                    holders[key] = holders[key] | bit if key in holders else bit
            self._size += len(recent)
            self._keep_limit(owner)

    def expire(self, now: float, under_way: Iterable[tuple[Member, list[Mark]]]) -> None:
        """Give up old expectations, except for the prompts that nodes have yet to finish."""
        if now < self._next_round:
            return
        self._next_round = now + EXPECTED_SECONDS
        for node, marks in under_way:
            if (cache := self._caches.get(node)) and (expected := cache.expected):
                expected.update({key: self._round for key, _ in marks if key in expected})
        for cache in self._caches.values():
            if cache.expected:
                self._remove(cache, [key for key, at in cache.expected.items() if at < self._round])
        self._round += 1

    def forget(self, node: Member) -> None:
        if cache := self._caches.get(node):
            self._set_stores(cache, frozenset())
            self._discard(node)

    @property
    def _share(self) -> int:
        return self._limit // len(self._caches)

    def _with_stores_as_readers(self, levels: list[tuple[int, int]]) -> list[tuple[int, int]]:
        offers = [(holders & ~self._store_bits, tokens) for holders, tokens in levels]
        for holders, tokens in levels:
            for place in _places(holders & self._store_bits):
                offers.append((self._stores[place].readers, int(tokens * SHARED_WORTH)))
        best, found = [], 0
        for nodes, tokens in sorted(offers, key=lambda offer: -offer[1]):
            if new := nodes & ~found:
                best.append((new, tokens))
                found |= new
        return best

    def _set_stores(self, reader: _Cache, stores: frozenset[str]) -> None:
        for store in stores ^ reader.stores:
            cache = self._caches.get(store) or self._add(store)
            cache.readers ^= reader.bit
            if not cache.readers:
                self._discard(store)
        reader.stores = stores

    def _add(self, owner: Member | str) -> _Cache:
        places = (len(self._caches), *range(len(self._caches)))
        place = next(at for at in places if at not in self._nodes and at not in self._stores)
        self._oversized = list(self._caches)
        cache = self._caches[owner] = _Cache(1 << place)
        if isinstance(owner, Member):
            self._nodes[place] = owner
        else:
            self._stores[place] = cache
            self._store_bits |= cache.bit
        return cache

    def _discard(self, owner: Member | str) -> None:
        cache = self._caches.pop(owner)
        self._remove(cache, list(cache.recent))
        place = cache.bit.bit_length() - 1
        self._nodes.pop(place, None)
        self._stores.pop(place, None)
        self._store_bits &= ~cache.bit

    def _keep_limit(self, grown: Member | str) -> None:
        self._trim(grown)
        # Trim only as many others as needed, so that no one decision pays for the whole fleet.
        while self._size > self._limit:
            if (other := self._oversized.pop()) in self._caches:
                self._trim(other)

    def _trim(self, owner: Member | str) -> None:
        cache = self._caches[owner]
        excess_marks, excess_tokens = len(cache.recent) - self._share, 0
        # A guess is also held to the paged cache's size.
        if isinstance(owner, Member) and not owner.info.reports_holdings:
            excess_tokens = cache.tokens - owner.kv_tokens
        oldest: list[bytes] = []
        for key, tokens in cache.recent.items():
            if len(oldest) >= excess_marks and excess_tokens <= 0:
                break
            oldest.append(key)
            excess_tokens -= tokens
        self._remove(cache, oldest)

    def _remove(self, cache: _Cache, keys: Iterable[bytes]) -> None:
        recent, holders, bit = cache.recent, self._holders, cache.bit
        self._size -= len(recent)
        for key in keys:
            if key in recent:
                cache.tokens -= recent.pop(key)
                cache.expected.pop(key, None)
                if others := holders.pop(key) ^ bit:
                    holders[key] = others
        self._size += len(recent)


def _places(bits: int) -> Iterator[int]:
    while bits:
        place = bits.bit_length() - 1
        bits ^= 1 << place
        yield place
