"""The settings of gated delta layers, and the size of their recurrent state."""

from msgspec import Struct

from engine.kernels.interface import DeltaHead
from engine.kernels.interface.recurrence import LINE_BYTES
from kv_cache.layout import StateLayout


class DeltaConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]
    """These layers have no KV, and their entries in `windows` and `ropes` are not read."""
    key_heads: int
    head: DeltaHead

    def state(self, kv_heads: int) -> StateLayout:
        lines = len(self.layers) * (self.key_heads // kv_heads) * self.head.lines
        return StateLayout(lines, LINE_BYTES)
