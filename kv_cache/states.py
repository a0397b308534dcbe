"""The manager of recurrent states, which stands beside those of the attention types.

A state sums up all tokens so far in a fixed number of blocks, and a step advances it in place. So a
sequence can resume only from a snapshot, and a state that others may read is *shared*: the sequence
copies it before it goes on. That one rule covers hits, loads and the taking of snapshots. Drafts
advance a copy too, so that the sequence can fall back if one of them is rejected.
"""

from array import array
from collections.abc import Callable, Sequence
from itertools import chain, count, takewhile

from kv_cache.attention_types import NO_BLOCK
from kv_cache.holdings import Holdings
from kv_cache.keys import BlockRef, mark_before
from kv_cache.layout import KVLayout
from kv_cache.pool import BlockPool
from kv_cache.snapshots import Snapshots

REWRITTEN_TOKENS = 8
"""A chat template may drop a prompt's last tokens, such as `<think>`, in the next turn."""
STRIDE_TOKENS = 64
"""An answer's snapshots are this far apart."""


def snapshot_stride(block_size: int) -> int:
    return -(-STRIDE_TOKENS // block_size) * block_size


class StateTable:
    """One sequence's state, and its *stops*: the positions at which it leaves a snapshot."""

    def __init__(self, tokens: list[int], stops: list[int], stride: int) -> None:
        self.blocks = array("i")
        """Empty before the first token."""
        self.shared = False
        self.due: dict[int, array[int]] = {}
        """By position, the blocks that become a snapshot when a step in flight has ended."""
        self.origin = array("i")
        """The shared blocks that the last row's state was copied from, if it was."""
        self.fallback = array("i")
        """While a step verifies drafts, the state from before that step."""
        self.prompt_len = len(tokens)
        self.last_in_answer: int | None = None
        """The depth of its answer's latest snapshot."""
        self.junction = 0
        self._tokens = tokens
        self._stops = stops
        self._stride = stride

    def next_stop(self, start: int) -> int | None:
        """The first stop after `start` that its known tokens, or the next one, reach."""
        if ahead := [stop for stop in (*self._stops, self.junction) if stop > start]:
            return min(ahead)
        # A sequence that computes its answer again stops only once, near the end.
        stop = max(len(self._tokens), start + 1) // self._stride * self._stride
        return stop if stop > max(start, self.prompt_len) else None

    def tokens_to_stop(self, position: int) -> int:
        """How far a row of its answer may go on from here."""
        return -position % self._stride

    def note_match(self, hit: int, reach: int) -> None:
        """Attention's blocks are there up to `reach`, but the last snapshot is at `hit`.

        Another prompt parts from this one there, as after a system prompt, and more may do so.
        """
        if reach - hit > min(hit, self._stride) and reach < self._stops[-1]:
            self.junction = max(self.junction, reach)


class StateManager:
    """`keys` are always those of a sequence's full blocks, as far as `position`."""

    def __init__(self, layout: KVLayout, pool: BlockPool, holdings: Holdings | None) -> None:
        self.size = layout.state_blocks
        self.groups = range(len(layout.groups), len(layout.groups) + self.size)
        """Each block of a state counts as a group of its own."""
        self.snapshots = Snapshots(pool, self.groups, holdings)
        self._pool = pool
        self._holdings = holdings
        self._block_size = layout.block_size

    def open(self, tokens: list[int]) -> StateTable:
        """A prompt stops near its end, and at depths that double, once its KV outweighs a state."""
        size, stride = self._block_size, snapshot_stride(self._block_size)
        last = max(0, len(tokens) - REWRITTEN_TOKENS) // size * size
        first = max(stride // size, self.size // self.groups.start)
        doubling = (size << power for power in count((first - 1).bit_length()))
        stops = [*takewhile(lambda stop: stop + stride < last, doubling), last]
        return StateTable(tokens, stops, stride)

    def free(self, table: StateTable) -> None:
        self._pool.release(self.held(table))
        table.blocks, table.shared, table.due, table.junction = array("i"), False, {}, 0
        table.fallback = array("i")

    def held(self, table: StateTable) -> list[int]:
        return [*chain(*table.due.values(), table.fallback, table.blocks)]

    def refs(self, key: bytes, depth: int, blocks: Sequence[int] = ()) -> list[BlockRef]:
        """The state after the block, full or partial, with this key. All its bytes count."""
        places = zip(self.groups, blocks or [NO_BLOCK] * self.size, strict=True)
        return [BlockRef(key, group, depth, self._block_size, block) for group, block in places]

    # Computing.

    def blocks_to_come(self, table: StateTable, position: int) -> int:
        """Until its prompt is computed, a sequence is sure of room for one copy."""
        copies = table.shared or position < table.prompt_len - 1
        return self.size * ((not table.blocks) + copies)

    def blocks_needed(self, table: StateTable) -> int:
        return self.size if table.shared or not table.blocks else 0

    def advance(
        self, table: StateTable, start: int, end: int, spare_blocks: Callable[[], int]
    ) -> list[tuple[int, int]]:
        """Make ready for a row, for which `blocks_needed` are free.

        Returns the (from, to) blocks to copy before it. The caller must then release each `from`.
        """
        table.origin = table.blocks if table.shared else array("i")
        copies = self._copy(table.blocks, table) if self.blocks_needed(table) else []
        self._stop_at(table, start, end, spare_blocks)
        return copies

    def branch(self, table: StateTable) -> list[tuple[int, int]]:
        """After `advance`, keep the state as it is before the row. A state's blocks must be free.

        Returns the (from, to) blocks to copy before the row.
        """
        if table.origin:  # The row has a copy already.
            self._pool.hold(table.origin)
            table.fallback = table.origin
            return []
        table.fallback = table.blocks
        return self._copy(table.blocks, table)

    def keep(self, table: StateTable, end: int, spare_blocks: Callable[[], int]) -> None:
        """All drafts since `branch` were accepted, and have brought the state to `end`."""
        self._pool.release(table.fallback)
        table.fallback = array("i")
        self._stop_at(table, end - 1, end, spare_blocks)

    def fall_back(self, table: StateTable) -> None:
        self._pool.release(table.blocks)
        table.blocks, table.shared, table.fallback = table.fallback, bool(table.origin), array("i")

    def _stop_at(
        self, table: StateTable, start: int, end: int, spare_blocks: Callable[[], int]
    ) -> None:
        # An answer's snapshot is not worth a preemption.
        if end == table.next_stop(start) and (
            end < table.prompt_len or spare_blocks() >= self.size
        ):
            self._pool.hold(table.blocks)
            table.due[end], table.shared = table.blocks, True

    def computed(self, table: StateTable, keys: list[bytes], position: int) -> list[BlockRef]:
        """A step has brought the state to `position`. Returns the blocks that are worth storing."""
        if (blocks := table.due.pop(position, None)) is None:
            return []
        depth, in_answer = position // self._block_size - 1, position > table.prompt_len
        if in_answer:
            if table.last_in_answer is not None:
                self.snapshots.demote(keys[table.last_in_answer])
            table.last_in_answer = depth
        self.snapshots.add(keys, depth, blocks)
        self._pool.release(blocks)
        return [] if in_answer else self._for_tiers(keys, depth)

    def last_of_answer(self, table: StateTable, keys: list[bytes]) -> list[BlockRef]:
        """Of an answer's snapshots only the last is worth storing. It is given once."""
        depth, table.last_in_answer = table.last_in_answer, None
        if depth is None or keys[depth] not in self.snapshots:
            return []
        return self._for_tiers(keys, depth)

    # Reusing and loading.

    def resume(self, table: StateTable, keys: list[bytes], position: int) -> list[BlockRef]:
        """Take the snapshot at `position` as the state. Returns its blocks."""
        refs = self._for_tiers(keys, position // self._block_size - 1)
        self._replace(table, [ref.block for ref in refs], shared=True)
        return refs

    def loaded(
        self, table: StateTable, keys: list[bytes], position: int, blocks: list[int]
    ) -> list[BlockRef]:
        """Take a state that has arrived. Returns its blocks if it makes a snapshot."""
        if position % self._block_size:
            self._replace(table, blocks, shared=False)
            return []
        self.snapshots.add(keys, position // self._block_size - 1, blocks)
        return self.resume(table, keys, position)

    def blocks_to_fork(self, parent: StateTable, position: int) -> int:
        """Only an export is forked at its very end. It goes no further, so its state is shared."""
        return len(parent.blocks) if position < parent.prompt_len else 0

    def fork(self, parent: StateTable, child: StateTable, position: int) -> list[tuple[int, int]]:
        """Returns the (from, to) blocks to copy. `blocks_to_fork` must be free."""
        if self.blocks_to_fork(parent, position):
            return self._copy(parent.blocks, child)
        self._replace(child, list(parent.blocks), shared=True)
        return []

    def _copy(self, sources: Sequence[int], table: StateTable) -> list[tuple[int, int]]:
        """Give the table new blocks. There are no `sources` before the first token."""
        table.blocks = array("i", (self._pool.take() for _ in range(self.size)))
        table.shared = False
        return list(zip(sources, table.blocks, strict=False))

    def _replace(self, table: StateTable, blocks: list[int], shared: bool) -> None:
        self._pool.hold(blocks)
        self._pool.release(table.blocks)
        table.blocks, table.shared = array("i", blocks), shared

    def _for_tiers(self, keys: list[bytes], depth: int) -> list[BlockRef]:
        if self._holdings:
            mark = mark_before(depth)
            self._holdings.store_snapshot(keys[mark], mark)
        return self.refs(keys[depth], depth, self.snapshots.use(keys[depth]))
