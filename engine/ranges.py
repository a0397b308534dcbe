"""An engine's ranges of split prompts: it gives them blocks, and puts their slices into steps."""

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from math import ceil
from typing import NamedTuple

from engine.live_request import LiveRequest
from engine.own_range import OwnRange
from engine.parcels import Parcel, layer_places
from engine.plan import NO_BLOCK, LayerSlice, Row
from engine.range_claim import FEWEST_SLICE_TOKENS, RangeClaim, RangeLeft, claim_of
from engine.request import Load
from engine.settings import EngineSettings
from engine.step_timer import StepTimer
from kv_cache.attention_types import manager_for
from kv_cache.layout import KVLayout
from kv_cache.pool import BlockPool


class ScheduledSlice(NamedTuple):
    request: LiveRequest
    owner: OwnRange
    plan: LayerSlice
    seconds: float
    """What it is expected to add to its step."""


class Ranges:
    """`borrow` lends a home's spare blocks, or raises LoadFailure. `changed` wakes the loop."""

    def __init__(
        self,
        settings: EngineSettings,
        layout: KVLayout,
        hidden_bytes: int,
        pool: BlockPool,
        timer: StepTimer,
        borrow: Callable[[int, int], AbstractContextManager[list[int]]],
        changed: Callable[[], None],
    ) -> None:
        self._timer = timer
        self._layers = len(layer_places(layout))
        self._pool = pool
        self._groups = [manager_for(group, pool, layout.block_size) for group in layout.groups]
        self._hidden_bytes = hidden_bytes
        heads = layout.heads_of(0, settings.tensor_parallel_size)
        self._block_bytes = len(heads) * layout.unit_bytes
        self._max_slice_tokens = settings.max_num_batched_tokens
        self._borrow = borrow
        self._changed = changed
        self._open: dict[OwnRange, LiveRequest] = {}
        self._in_flight: deque[list[ScheduledSlice]] = deque()

    @contextmanager
    def open(self, load: Load[LiveRequest], start: int, parcels: int) -> Iterator[OwnRange]:
        """The range of a load from `start` on, with room for so many parcels."""
        request, tables = load.request, self._tables(load)
        # A load has no blocks for what has left a window by its end, but the range passes through
        # them. Each is needed for one layer at a time, so all groups share one for each depth.
        gaps = [
            (table, depth)
            for group, table in zip(self._groups, tables, strict=True)
            for depth in range(group.first_needed(start), len(table))
            if table[depth] == NO_BLOCK
        ]
        depths = sorted({depth for _, depth in gaps})
        hidden = -(-(load.end - start) * self._hidden_bytes // self._block_bytes)
        with self._borrow(hidden + parcels + len(depths), request.sequence.home) as spare:
            stand_ins = dict(zip(depths, spare[hidden + parcels :], strict=True))
            for table, depth in gaps:
                table[depth] = stand_ins[depth]
            own = request.own_range = OwnRange(
                tokens=request.sequence.tokens,
                start=start,
                end=load.end,
                layers=self._layers,
                tables=tables,
                hidden=spare[:hidden],
                for_parcels=spare[hidden : hidden + parcels],
            )
            self._pool.hold(own.blocks)
        self._open[own] = request
        try:
            yield own
        finally:
            del self._open[own]
            if request.own_range is own:  # After a preemption, it may have opened another.
                request.own_range = None
            self._release_if_unused(own)

    def add_layer(self, own: OwnRange, parcels: list[Parcel]) -> None:
        """Let the range's next layer be computed, with the KV before it in these parcels."""
        own.ready.append(parcels)
        self._changed()

    @property
    def tokens_left(self) -> int:
        return sum(ceil(own.share_left * (own.end - own.start)) for own in self._open)

    def claim(self, now: float) -> RangeClaim:
        return claim_of(map(self._left_of, self._open), now)

    def _left_of(self, own: OwnRange) -> RangeLeft:
        seconds = own.share_left * self._timer.cost.of_row(own.start, own.end - own.start)
        return RangeLeft(self._open[own].deadline, seconds, bool(own.ready))

    @property
    def holds_blocks(self) -> bool:
        return bool(self._open or self._in_flight)

    @property
    def oldest_step(self) -> list[ScheduledSlice] | None:
        """The slices in flight that have to end next."""
        return self._in_flight[0] if self._in_flight else None

    def plan(self, seconds: float) -> list[ScheduledSlice]:
        """Slices worth about `seconds`, the oldest range first. There must be work.

        A step takes no range past the end of a layer, because the next node waits for that layer.
        """
        cost, most = self._timer.cost, self._max_slice_tokens
        least, slices = min(FEWEST_SLICE_TOKENS, most), list[ScheduledSlice]()
        for own, request in self._open.items():
            layer = own.layer
            while own.ready and own.layer == layer:
                position = own.start + own.offset
                fitting = cost.tokens_within(seconds * self._layers - cost.step, position, most)
                if slices and fitting < least:
                    break
                piece = own.next_slice(max(least, fitting))
                expected = self._timer.expected_seconds([piece.row]) / self._layers
                slices.append(ScheduledSlice(request, own, piece, expected))
                seconds -= expected
        self._in_flight.append(slices)
        return slices

    def step_ended(
        self, slices: list[ScheduledSlice], slowness: float
    ) -> list[tuple[LiveRequest, Row]]:
        """The step took `slowness` times its estimate. Returns the tokens that it completed."""
        assert slices is self._in_flight[0]
        self._in_flight.popleft()
        for _, own, piece, expected in slices:
            own.computed(piece, slowness * expected)
        for own, request in {each.owner: each.request for each in slices}.items():
            if own.layers_done == own.layers:
                # Layers differ in cost, so the timer learns from the range as one long step.
                self._timer.add(
                    [Row(own.tokens[own.start : own.end], own.start, [], 0)], own.seconds
                )
            request.owner.on_progress()
            self._release_if_unused(own)
        last = self._layers - 1
        return [(each.request, each.plan.row) for each in slices if each.plan.layer == last]

    def _tables(self, load: Load[LiveRequest]) -> list["array[int]"]:
        """The request's blocks, and after them those of its load."""
        tables = []
        for group, table in zip(self._groups, load.request.sequence.tables, strict=True):
            missing = group.blocks_for(load.end) - len(table.blocks)
            tables.append(table.blocks + array("i", [NO_BLOCK]) * missing)
        for ref in load.refs:
            tables[ref.group][ref.depth] = ref.block
        return tables

    def _release_if_unused(self, own: OwnRange) -> None:
        in_a_step = any(each.owner is own for step in self._in_flight for each in step)
        if own not in self._open and not in_a_step:
            self._pool.release(own.blocks)
            self._changed()
