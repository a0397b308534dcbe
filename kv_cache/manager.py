"""The cache manager: it hashes a sequence once, and coordinates the managers of its layer groups
and of its recurrent state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import msgspec

from kv_cache.attention_types import NO_BLOCK, BlockTable, manager_for
from kv_cache.holdings import PAGED, Holdings
from kv_cache.homes import RecentHomes
from kv_cache.keys import BlockRef, block_keys, child_key, fingerprint, root_key
from kv_cache.layout import KVLayout
from kv_cache.pool import BlockPool
from kv_cache.states import StateManager, StateTable
from protocol.jobs import Salt


@dataclass
class ShadowProgress:
    """How far a drafter has got with one sequence."""

    planned: int = 0
    """Its entries before this position are in place, or will be when the steps in flight end."""
    noted: int = 0
    """The pool knows of those before this one, or will by then."""
    has_drafts: bool = False
    """Whether its last row also left entries for drafts."""
    kept: range = range(0)
    """For a head: the positions whose hidden states the ranks keep."""
    first_kept: int = 0
    """How many states the ranks had kept before those."""


class Sequence:
    """A growing list of tokens, the keys of its full blocks, and the blocks that it holds."""

    def __init__(self, tokens: list[int], root: bytes, groups: int) -> None:
        self.tokens = tokens
        self.root = root
        self.keys: list[bytes] = []
        self.tables = [BlockTable() for _ in range(groups)]
        self.home = 0
        """Of all its blocks. It changes only while the sequence has none."""
        self.state: StateTable | None = None
        self.awaiting_state: list[BlockRef] = []
        """Cached blocks past its computed tokens, which a load of the state will make usable."""
        self.duplicates: list[BlockRef] = []
        """Its blocks that were cached already, but that it computed again to reach a state."""
        self.computed_tokens = 0
        """The number of computed tokens: those whose KV is in place."""
        self.shadow = ShadowProgress()
        self.following: int | None = None
        """The token after an export's last. It is set only if the drafter's KV is wanted too."""

    def token_at(self, position: int) -> int | None:
        if position < len(self.tokens):
            return self.tokens[position]
        return self.following if position == len(self.tokens) else None

    @property
    def tokens_with_kv(self) -> int:
        last = self.awaiting_state[-1] if self.awaiting_state else None
        return (last.depth + 1) * last.tokens if last else self.computed_tokens


def blocks_to_serve(layout: KVLayout, tokens: int, chunk: int) -> int:
    """The smallest pool in which one sequence can reach this length."""
    return CacheManager(layout, 0, tokens).peak_blocks(tokens, chunk)


class CacheManager:
    def __init__(
        self,
        layout: KVLayout,
        blocks: int,
        max_model_len: int,
        holdings: Holdings | None = None,
        homes: int = 1,
    ) -> None:
        """Each of the `homes` has so many `blocks`."""
        self.pool = BlockPool(blocks * homes, self._evicted, homes)
        self._holdings = holdings
        self._recent = RecentHomes()
        self.block_size = layout.block_size
        self.max_model_len = max_model_len
        self._fingerprint = fingerprint(msgspec.to_builtins(layout))
        self._groups = [manager_for(group, self.pool, self.block_size) for group in layout.groups]
        self.states = StateManager(layout, self.pool, holdings)

    def open(self, tokens: list[int], cache_salt: Salt) -> Sequence:
        sequence = Sequence(tokens, root_key(self._fingerprint, cache_salt), len(self._groups))
        if self.states.size:
            sequence.state = self.states.open(tokens)
        return sequence

    def held(self, sequence: Sequence) -> list[int]:
        """The blocks that its steps touch, in the order in which to release them."""
        state = self.states.held(sequence.state) if sequence.state else []
        tails = (reversed(table.blocks[table.first :]) for table in sequence.tables)
        return [*state, *chain.from_iterable(tails)]

    def free(self, sequence: Sequence) -> None:
        originals = self._hold_originals(sequence)
        if sequence.state:
            self.states.free(sequence.state)
            self._stop_awaiting(sequence)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.free(table)
        self.pool.release(reversed(originals))
        keys = sequence.keys[: sequence.computed_tokens // self.block_size]
        if self._holdings:
            self._holdings.release(keys)
        if self.pool.homes > 1:
            self._recent.note(keys, sequence.home)
        sequence.computed_tokens, sequence.shadow = 0, ShadowProgress()

    # Computing.

    def peak_blocks(self, tokens: int, chunk: int) -> int:
        """A state is there twice while it is copied."""
        return self._peak_kv_blocks(tokens, chunk) + 2 * self.states.size

    def blocks_to_come(self, sequence: Sequence, tokens: int, chunk: int) -> int:
        """How many more blocks the sequence may need as it grows to `tokens`."""
        held = sum(table.held for table in sequence.tables) + len(sequence.awaiting_state)
        blocks = max(0, self._peak_kv_blocks(tokens, chunk) - held)
        if sequence.state:
            blocks += self.states.blocks_to_come(sequence.state, sequence.computed_tokens)
        return blocks

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Allocate blocks for `tokens` in all. If too few are free, take none and return False.

        A state's blocks are only made sure of. `states.advance` must take them next.
        """
        if not sequence.state and tokens <= len(sequence.tables[0].blocks) * self.block_size:
            return True
        tokens = self._clamp(tokens)
        pairs = list(zip(self._groups, sequence.tables, strict=True))
        needed = sum(group.blocks_needed(table, tokens) for group, table in pairs)
        for_state = self.states.blocks_needed(sequence.state) if sequence.state else 0
        if needed + for_state > self.pool.free_in(sequence.home):
            return False
        if needed:
            for group, table in pairs:
                group.grow(table, tokens, sequence.home)
        return True

    def shrink(self, sequence: Sequence, tokens: int) -> None:
        """Release the blocks past `tokens`, which held only drafts that were rejected."""
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.shrink(table, tokens)

    def computed(self, sequence: Sequence, tokens: int) -> list[BlockRef]:
        """Record that KV is in place up to `tokens`. Returns the blocks that this filled.

        Blocks that left a window are released here but stay cached, so the caller can still
        hold them before anything else takes from the pool.
        """
        before, sequence.computed_tokens = sequence.computed_tokens, tokens
        own = [
            self._ref(sequence, group, depth, tokens, table.blocks[depth])
            for depth in range(before // self.block_size, tokens // self.block_size)
            for group, table in enumerate(sequence.tables)
        ]
        filled = self._publish(own) if own else []
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.drop_unneeded(table, tokens)
        if sequence.state:
            sequence.duplicates += [a for a, b in zip(own, filled, strict=True) if a != b]
            filled += self.states.computed(sequence.state, sequence.keys, tokens)
        return filled

    def left_to_store(self, sequence: Sequence) -> list[BlockRef]:
        """The blocks that are worth keeping only now that the sequence has ended."""
        return self.states.last_of_answer(sequence.state, sequence.keys) if sequence.state else []

    # Reusing.

    def longest_hit(self, sequence: Sequence, limit: int, has: Callable[[int, int], bool]) -> int:
        """The longest prefix, in tokens, that attention can use. `has(group, depth)` says which
        blocks exist."""
        have, hit, accepted = (
            sequence.computed_tokens // self.block_size,
            limit // self.block_size,
            None,
        )
        while hit > have and hit != accepted:  # shorten the hit until every type accepts it
            accepted = hit
            for index, group in enumerate(self._groups):
                hit = group.longest_hit(partial(has, index), have, hit)
        return max(sequence.computed_tokens, hit * self.block_size)

    def best_homes(self, sequence: Sequence, limit: int, spare: list[int]) -> list[int]:
        """All homes, first the one with the most `spare` blocks plus blocks of the prefix.

        So a chat returns to its home, but a prefix that many share does not draw them all there.
        A prefix is not worth an eviction while another home has the empty blocks to copy it into.
        Among equals, it is the one whose cached blocks are oldest.
        """
        if len(spare) == 1:
            return [0]
        pool, size, homes = self.pool, self.block_size, range(len(spare))
        blocks = -(-len(sequence.tokens) // size)
        fits_somewhere = max(map(pool.empty_in, homes)) >= blocks

        def merit(home: int) -> tuple[int, int]:
            hit = self._hit_in(home, sequence, limit) // size
            prefix = max(hit, self._recent.blocks_in(home, sequence.keys))
            if fits_somewhere and pool.empty_in(home) < blocks - hit:
                prefix = 0
            return spare[home] + prefix, -pool.turnover(home)

        return sorted(homes, key=merit, reverse=True)

    def home_of_longest_hit(self, sequence: Sequence, limit: int) -> int:
        return max(range(self.pool.homes), key=lambda home: self._hit_in(home, sequence, limit))

    def hit_anywhere(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix, in tokens, that the blocks of all homes make up."""
        return self._hit_by(self.pool.find_anywhere, sequence, limit)

    def next_block_is_cached(self, sequence: Sequence, limit: int) -> bool:
        depth = sequence.computed_tokens // self.block_size
        return depth < limit // self.block_size and self._find(sequence, 0, depth) is not None

    def take_hit(self, sequence: Sequence, limit: int) -> list[BlockRef]:
        """Reuse the longest cached prefix, of up to `limit` tokens. Returns the blocks taken."""
        find = partial(self._find, sequence)
        longest = partial(self.longest_hit, sequence, has=lambda *place: find(*place) is not None)
        reach, have, size = longest(limit), sequence.computed_tokens, self.block_size
        if not (state := sequence.state):
            return self._skip_to(sequence, reach, find)
        key, snapshots = partial(self._key, sequence), self.states.snapshots
        ends = (end for end in range(reach, have, -size) if key(end // size - 1) in snapshots)
        hit = next((end for end in ends if longest(end) == end), have)
        if not have:  # Later on, `reach` is only how far another sequence has got.
            state.note_match(hit, reach)
        if hit == have:
            return []
        return self._skip_to(sequence, hit, find) + self.states.resume(state, sequence.keys, hit)

    def fork(self, parent: Sequence, child: Sequence) -> list[tuple[int, int]] | None:
        """Give an empty sequence the parent's KV. Returns the (from, to) blocks to copy."""
        last, partial_tokens = divmod(parent.computed_tokens, self.block_size)
        sources = [table.blocks[last] for table in parent.tables] if partial_tokens else []
        state, position = parent.state, parent.computed_tokens
        for_state = self.states.blocks_to_fork(state, position) if state else 0
        if len(sources) + for_state > self.pool.free_in(parent.home):
            return None
        copies = [self.pool.take(parent.home) for _ in sources]
        child.home, child.keys = parent.home, parent.keys[:last]
        self._skip_to(
            child,
            parent.computed_tokens,
            lambda group, depth: (
                copies[group] if depth == last else parent.tables[group].blocks[depth]
            ),
        )
        self.pool.release(copies)
        of_state = self.states.fork(state, child.state, position) if state and child.state else []
        return [*zip(sources, copies, strict=True), *of_state]

    # Loading and sending.

    def lacking(self, sequence: Sequence, have: int, tokens: int) -> list[BlockRef]:
        """The blocks needed to advance from `have` computed tokens to `tokens`, sorted by depth."""
        refs = self.lacking_kv(sequence, have, tokens)
        return refs + self.state_at(sequence, tokens) if sequence.state and tokens > have else refs

    def lacking_kv(self, sequence: Sequence, have: int, tokens: int) -> list[BlockRef]:
        places = sorted(
            (depth, index)
            for index, group in enumerate(self._groups)
            for depth in group.lacking(have, tokens)
        )
        return [self._ref(sequence, group, depth, tokens) for depth, group in places]

    def key_at(self, sequence: Sequence, tokens: int) -> bytes:
        """The key of the block, full or partial, that ends at this position."""
        return self._ref(sequence, 0, (tokens - 1) // self.block_size, tokens).key

    def state_at(self, sequence: Sequence, tokens: int) -> list[BlockRef]:
        return self.states.refs(self.key_at(sequence, tokens), (tokens - 1) // self.block_size)

    def sign_of_state(self, sequence: Sequence, tokens: int) -> BlockRef:
        """The last block of `state_at`. It is stored last, so it is the one to look for."""
        last = self._ref(sequence, 0, (tokens - 1) // self.block_size, tokens)
        return BlockRef(last.key, self.states.groups[-1], last.depth, self.block_size, NO_BLOCK)

    def candidates(self, sequence: Sequence, tokens: int) -> list[BlockRef]:
        """Every block of KV that could serve in a hit of up to `tokens`, in order of depth."""
        return [
            self._ref(sequence, group, depth, tokens)
            for depth in range(
                sequence.computed_tokens // self.block_size, -(-tokens // self.block_size)
            )
            for group in range(len(self._groups))
        ]

    def locate(self, sequence: Sequence, refs: list[BlockRef]) -> list[BlockRef]:
        """Fill in each ref's block number from this sequence's block tables."""
        tables, state = sequence.tables, sequence.state.blocks if sequence.state else ()
        return [
            _at(ref, tables[ref.group].blocks[ref.depth])
            if ref.group < len(tables)
            else _at(ref, state[ref.group - len(tables)])
            for ref in refs
        ]

    def begin_load(self, sequence: Sequence, tokens: int) -> list[BlockRef] | None:
        """Allocate blocks to load into. No other sequence can find them until `end_load`."""
        refs = self.lacking(sequence, sequence.computed_tokens, tokens)
        if sequence.state:
            refs = self._await_state(sequence, refs)
        if len(refs) > self.pool.free_in(sequence.home):
            self._stop_awaiting(sequence)
            return None
        return [_at(ref, self.pool.take(sequence.home)) for ref in refs]

    def end_load(
        self, sequence: Sequence, tokens: int, refs: list[BlockRef], verified: int
    ) -> list[BlockRef]:
        """Keep what is usable of the first `verified` blocks. Returns the full ones among them."""
        state, of_kv = sequence.state, len(refs) - self.states.size
        kv = sequence.awaiting_state + refs[: min(verified, of_kv)]
        arrived = {(ref.group, ref.depth): ref.block for ref in kv}
        if verified < len(refs):  # A state comes last, and no token can be skipped without it.
            tokens = 0 if state else self.longest_hit(sequence, tokens, lambda *at: at in arrived)
        self._skip_to(sequence, tokens, lambda *place: arrived[place])
        full = self._publish([ref for ref in kv if ref.tokens == self.block_size])
        if state and tokens:
            blocks = [ref.block for ref in refs[of_kv:]]
            full += self.states.loaded(state, sequence.keys, tokens, blocks)
        self.pool.release(ref.block for ref in reversed(refs))
        self._stop_awaiting(sequence)
        return full

    def _await_state(self, sequence: Sequence, refs: list[BlockRef]) -> list[BlockRef]:
        """Hold the leading blocks that are cached for want of a snapshot. Returns the others."""
        last, found = refs[-1].depth, [self.pool.find(ref.key, ref.group) for ref in refs]
        pairs = list(zip(refs, found, strict=True))
        depth = next((ref.depth for ref, block in pairs if block is None), last)
        held = [_at(ref, block) for ref, block in pairs if block is not None and ref.depth < depth]
        self.pool.hold(ref.block for ref in held)
        sequence.awaiting_state = held
        return refs[len(held) :]

    def _stop_awaiting(self, sequence: Sequence) -> None:
        self.pool.release(ref.block for ref in reversed(sequence.awaiting_state))
        sequence.awaiting_state = []

    def _hold_originals(self, sequence: Sequence) -> list[int]:
        """Its later blocks need those that it duplicated, so they must not be evicted first.

        A duplicate takes the place of an original that has gone already.
        """
        refs = [ref for ref in sequence.duplicates if ref.depth >= sequence.tables[ref.group].first]
        sequence.duplicates = []
        self.pool.hold(blocks := [ref.block for ref in self._publish(refs)])
        return blocks

    def _evicted(self, key: bytes, group: int) -> None:
        if group in self.states.groups:
            self.states.snapshots.drop(key)
        elif self._holdings and self.pool.find_anywhere(key, group) is None:
            self._holdings.drop(PAGED, key, group)

    def _clamp(self, tokens: int) -> int:
        return min(tokens, self.max_model_len)

    def _peak_kv_blocks(self, tokens: int, chunk: int) -> int:
        return sum(group.peak_blocks(self._clamp(tokens), chunk) for group in self._groups)

    def _skip_to(
        self, sequence: Sequence, tokens: int, block_at: Callable[[int, int], int | None]
    ) -> list[BlockRef]:
        if tokens <= sequence.computed_tokens:
            return []
        refs = []
        for ref in self.lacking_kv(sequence, sequence.computed_tokens, tokens):
            block = block_at(ref.group, ref.depth)
            assert block is not None
            refs.append(_at(ref, block))
        for index, (group, table) in enumerate(zip(self._groups, sequence.tables, strict=True)):
            blocks = [ref.block for ref in refs if ref.group == index]
            group.skip_to(table, sequence.computed_tokens, tokens, blocks)
        # Its partial block has been replaced, and so has that block's shadow.
        kept = min(sequence.shadow.planned, sequence.computed_tokens) // self.block_size
        sequence.shadow = ShadowProgress(kept * self.block_size, kept * self.block_size)
        sequence.computed_tokens = tokens
        return refs

    def _publish(self, refs: list[BlockRef]) -> list[BlockRef]:
        """Make blocks findable by key. Where a key is already cached, return that earlier block."""
        if self._holdings:
            for ref in refs:
                self._holdings.gain(PAGED, ref.key, ref.group, ref.depth)
        return [_at(ref, self.pool.publish(ref.block, ref.key, ref.group)) for ref in refs]

    def _hit_in(self, home: int, sequence: Sequence, limit: int) -> int:
        return self._hit_by(partial(self.pool.find, home=home), sequence, limit)

    def _hit_by(
        self, find: Callable[[bytes, int], int | None], sequence: Sequence, limit: int
    ) -> int:
        key = partial(self._key, sequence)
        return self.longest_hit(sequence, limit, lambda g, depth: find(key(depth), g) is not None)

    def _find(self, sequence: Sequence, group: int, depth: int) -> int | None:
        return self.pool.find(self._key(sequence, depth), group, sequence.home)

    def _ref(
        self, sequence: Sequence, group: int, depth: int, tokens: int, block: int = NO_BLOCK
    ) -> BlockRef:
        start = depth * self.block_size
        if tokens - start >= self.block_size:
            return BlockRef(self._key(sequence, depth), group, depth, self.block_size, block)
        parent = self._key(sequence, depth - 1) if depth else sequence.root
        key = child_key(parent, sequence.tokens[start:tokens])
        return BlockRef(key, group, depth, tokens - start, block)

    def _key(self, sequence: Sequence, depth: int) -> bytes:
        keys = sequence.keys
        if depth >= len(keys):
            unhashed = sequence.tokens[len(keys) * self.block_size :]
            keys += block_keys(keys[-1] if keys else sequence.root, unhashed, self.block_size)
        return keys[depth]


def _at(ref: BlockRef, block: int) -> BlockRef:
    return BlockRef(ref.key, ref.group, ref.depth, ref.tokens, block)
