"""A rank's share of the KV cache: its heads, its stage's part of each unit, and its blocks.

Groups with the same window are one *family*, and so are the blocks of a recurrent state. A
family's blocks of one depth are always taken, loaded and sent together. Laid end to end, their
units hold the family's layers in order, so a stage's bytes are one run of them.

That run may cover some groups wholly and miss others. A stage spreads it evenly over all of the
family's blocks, so that each of them is as small as can be:

    the units of three groups   | 0 1 2 3 | 4 5 6 7 | 8 9 - - |     layers, and padding
    the blocks of stage 0       | 0 1 |     2 3 |     4 - |
    the blocks of stage 1       | 5 6 |     7 8 |     9 - |
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import replace

from kv_cache.homes import ONLY_HOME, Home
from kv_cache.keys import BlockRef
from kv_cache.layout import KVLayout, LayerGroup, StateLayout

NO_LAYER = -1


class Stage(NamedTuple):
    """Layers `first` up to `stop`, of a model that has `total`."""

    first: int
    stop: int
    total: int


class Piece(NamedTuple):
    """Bytes that are contiguous both in a unit and in one of the stage's blocks."""

    start: int
    """Where it begins in the unit."""
    size: int
    neighbour: int
    """The group of the block that holds it, minus the unit's own group."""
    offset: int
    """Where it begins in that block, for each head."""


class _Run(NamedTuple):
    """A stage's items of one family. An item is a layer's KV in a block, or a line of a state."""

    groups: range
    items: range
    item_bytes: int


@dataclass(frozen=True)
class Share:
    layout: KVLayout
    """The whole model's."""
    heads: range
    stage: Stage | None = None
    """None if the rank has all layers."""
    home: Home = ONLY_HOME
    """Which of the node's blocks it holds."""

    @property
    def block_bytes(self) -> int:
        return len(self.heads) * self.local.unit_bytes

    @cached_property
    def local(self) -> KVLayout:
        """The layout of the rank's own memory, which is all that its kernels know.

        It has as many groups and state blocks as the model's, so the same block tables serve.
        """
        layout = self.layout
        if self.stage is None:
            return layout
        needs = (
            max(1, -(-len(run.items) // len(run.groups))) * run.item_bytes for run in self._runs
        )
        size = -(-max(needs) // layout.layer_bytes)
        groups = []
        for run in self._runs[: len(layout.families)]:
            layers = [layer for group in run.groups for layer in layout.groups[group].layers]
            own = layers[run.items.start : run.items.stop] + [NO_LAYER] * size * len(run.groups)
            for index, group in enumerate(run.groups):
                held = tuple(own[index * size : (index + 1) * size])
                groups.append(LayerGroup(held, layout.groups[group].window))
        local = replace(layout, groups=tuple(groups))
        if layout.state is UNSET:
            return local
        lines = layout.state_blocks * (local.unit_bytes // layout.state.line_bytes)
        return replace(local, state=StateLayout(lines, layout.state.line_bytes))

    def placed(self, refs: Sequence[BlockRef]) -> Sequence[BlockRef]:
        """Those of the node's blocks that lie here, each under its place in the rank's memory."""
        home = self.home
        if home.homes == 1:
            return refs
        return [replace(ref, block=home.place(ref.block)) for ref in refs if home.holds(ref.block)]

    def pieces(self, group: int) -> list[Piece]:
        """What the rank holds of a unit of this group, in order. A stage holds no padding."""
        if self.stage is None:
            return [Piece(0, self.layout.unit_bytes, 0, 0)]
        return self._pieces[group]

    @cached_property
    def _pieces(self) -> list[list[Piece]]:
        pieces: list[list[Piece]] = []
        for groups, items, size in self._runs:
            of_family: list[list[Piece]] = [[] for _ in groups]
            per_unit, per_block = self.layout.unit_bytes // size, self.local.unit_bytes // size
            item = items.start
            while item < items.stop:
                unit, start = divmod(item, per_unit)
                block, offset = divmod(item - items.start, per_block)
                count = min(per_unit - start, per_block - offset, items.stop - item)
                of_family[unit].append(
                    Piece(start * size, count * size, block - unit, offset * size)
                )
                item += count
            pieces += of_family
        return pieces

    @cached_property
    def _runs(self) -> list[_Run]:
        """One for each family."""
        layout, stage = self.layout, self.stage
        assert stage is not None
        runs = []
        for family in layout.families:
            layers = [layer for group in family for layer in layout.groups[group].layers]
            runs.append(_Run(family, _among(layers, stage), layout.layer_bytes))
        attending = {layer for group in layout.groups for layer in group.layers}
        recurrent = [layer for layer in range(stage.total) if layer not in attending]
        if max(attending) >= stage.total or bool(recurrent) != bool(layout.state):
            raise ValueError(f"the model does not have {stage.total} layers")
        if layout.state is not UNSET:
            if layout.block_size * layout.row_bytes % 8:  # The checksum's words would span stages.
                raise ValueError("stages of this model need a --block-size that is a multiple of 4")
            own, each = _among(recurrent, stage), layout.state.lines // len(recurrent)
            lines = range(own.start * each, own.stop * each)
            runs.append(_Run(layout.state_groups, lines, layout.state.line_bytes))
        return runs


def _among(layers: list[int], stage: Stage) -> range:
    """The stage's part of a sorted list of layers."""
    return range(bisect_left(layers, stage.first), bisect_left(layers, stage.stop))
