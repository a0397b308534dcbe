"""The settings of gated delta layers, and the size of their recurrent state."""

from msgspec import Struct

from kv_cache.layout import StateLayout


class DeltaConfig(Struct, frozen=True, kw_only=True):
    layers: tuple[int, ...]
    """These layers have no KV, and their entries in `windows` and `ropes` are not read."""

    def state(self, kv_heads: int) -> StateLayout:
        raise NotImplementedError
