"""The shape of a model's KV cache: what a block holds, and which rank holds which part of it.

A block holds `block_size` tokens of one group of layers. A rank keeps it as one *unit* per local
KV head, side by side. A unit is what gets checksummed, moved and stored, and its bytes are

    [layers_per_group, planes, block_size, row_bytes]

where the planes are K (after rope) and V, or MLA's one plane of latent vector and rope part.
Layers that only pad a group are sent as zeros. A row holds one token's vector of `width` values.
With sparse attention, the indexer's key follows it, or zeros in a layer that has no indexer.

A vector is little-endian bf16. In fp8 it is e4m3 codes, zeros up to a multiple of 4 bytes, and a
float32 scale that maps the largest value to 448. No code is subnormal. MLA's rope part can be far
larger than its latent, so it has a second scale. A row depends on no other token, so its bytes are
the same however a prompt was chunked.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import UNSET, Struct, UnsetType

LAYOUT_VERSION = 1
BYTES_PER_VALUE = 2


def vector_bytes(width: int, fp8: bool, latent: bool = False) -> int:
    return width + -width % 4 + (8 if latent else 4) if fp8 else width * BYTES_PER_VALUE


class LayerGroup(Struct, frozen=True):
    """Layers of one attention type that share a block table."""

    layers: tuple[int, ...]
    window: int | None = None
    """How many tokens a query sees, itself included. None is full attention."""


class StateLayout(Struct, frozen=True):
    """A sequence's recurrent state, over all layers that have one. Its size is fixed.

    Each KV head carries an equal share of it, as `lines` lines that only the kernels interpret.
    They fill that head's units of the state's blocks in order, and none spans two units.
    """

    lines: int
    line_bytes: int


class KVLayout(Struct, frozen=True, kw_only=True):
    """All that two nodes must agree on to exchange blocks. Nothing here depends on the ranks."""

    block_size: int
    kv_heads: int
    planes: int
    width: int
    groups: tuple[LayerGroup, ...]
    config: str
    """Digest of the settings that shape the model's arithmetic."""
    weights: str
    """Digest of the weight files."""
    kv_dtype: str = "bfloat16"
    """Or "fp8"."""
    quantization: str | None = None
    layout_version: int = LAYOUT_VERSION
    # An unset field is in no key, so the models that need none of these keep their stored KV.
    index_width: int | UnsetType = UNSET
    """The width of the key that a sparse attention's indexer caches for each token."""
    state: StateLayout | UnsetType = UNSET

    @property
    def layers_per_group(self) -> int:
        return max(len(group.layers) for group in self.groups)

    @property
    def fp8(self) -> bool:
        return self.kv_dtype == "fp8"

    @property
    def row_bytes(self) -> int:
        """One token's bytes in one plane."""
        index = vector_bytes(self.index_width, self.fp8) if self.index_width else 0
        return vector_bytes(self.width, self.fp8, latent=self.planes == 1) + index

    @property
    def layer_bytes(self) -> int:
        """One layer's bytes in a unit."""
        return self.planes * self.block_size * self.row_bytes

    @property
    def unit_bytes(self) -> int:
        return self.layers_per_group * self.layer_bytes

    @property
    def families(self) -> list[range]:
        """The runs of groups that have the same window."""
        counts = Counter(group.window for group in self.groups).values()
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    @property
    def state_groups(self) -> range:
        """Each block of a state counts as a group of its own."""
        return range(len(self.groups), len(self.groups) + self.state_blocks)

    def family_runs(self, groups: Sequence[int]) -> list[range]:
        """Cut a list of blocks, given their groups, into families. ValueError if one is not whole.

        A family is the blocks of one depth that have the same window, or those of one state.
        """
        families = {
            family.start: family for family in (*self.families, self.state_groups) if family
        }
        runs, start, carriers = [], 0, self.state_groups.stop
        while start < len(groups):
            group = groups[start]
            family = [group] if group >= carriers else [*families.get(group, ())]
            if not family or [*groups[start : start + len(family)]] != family:
                raise ValueError(f"a block of group {group} comes without the rest of its family")
            runs.append(range(start, start := start + len(family)))
        return runs

    def begins_family(self, group: int) -> bool:
        if group >= len(self.groups):
            return group not in self.state_groups[1:]
        return group == 0 or self.groups[group].window != self.groups[group - 1].window

    def is_alone(self, group: int) -> bool:
        """Whether a block of this group is a whole family."""
        return self.begins_family(group) and self.begins_family(group + 1)

    @property
    def padding(self) -> dict[int, int]:
        """For each group whose units end in bytes that nothing uses, where those begin."""
        used = [len(group.layers) * self.layer_bytes for group in self.groups]
        if self.state is not UNSET:
            lines, size = self.state.lines, self.state.line_bytes
            each = self.unit_bytes // size
            used += (min(each, lines - first) * size for first in range(0, lines, each))
        whole = self.unit_bytes
        return {group: size for group, size in enumerate(used) if size < whole}

    @property
    def state_blocks(self) -> int:
        """How many blocks hold one recurrent state."""
        if self.state is UNSET:
            return 0
        if self.unit_bytes < self.state.line_bytes:
            raise ValueError("--block-size is too small to hold a line of the recurrent state")
        return -(-self.state.lines // (self.unit_bytes // self.state.line_bytes))

    @property
    def state_tokens(self) -> int:
        """The tokens whose KV takes as much room as one recurrent state."""
        return self.state_blocks * self.block_size // len(self.groups)

    def homes(self, tensor_size: int, expert_parallel: bool) -> int:
        """Among how many ranks a node divides its blocks. `kv_cache.homes` tells of them."""
        return tensor_size if expert_parallel and self.planes == 1 and not self.state else 1

    def heads_of(self, rank: int, ranks: int) -> range:
        """The KV heads that a rank holds. With fewer heads than ranks, neighbours hold the same."""
        first = rank * self.kv_heads // ranks
        return range(first, first + max(1, self.kv_heads // ranks))

    def replicas_of(self, rank: int, ranks: int) -> range:
        """The ranks that hold the same heads. Only the first of them moves or stores blocks."""
        count = max(1, ranks // self.kv_heads)
        first = rank - rank % count
        return range(first, first + count)


def group_layers(
    windows: list[int | None], recurrent: tuple[int, ...] = ()
) -> tuple[LayerGroup, ...]:
    """Split layers, given each one's window, into groups of one type and (padded) equal size."""
    by_window: dict[int | None, list[int]] = {}
    for layer, window in enumerate(windows):
        if layer not in recurrent:
            by_window.setdefault(window, []).append(layer)
    size = min(len(layers) for layers in by_window.values())
    return tuple(
        LayerGroup(tuple(layers[start : start + size]), window)
        for window, layers in sorted(by_window.items(), key=lambda item: item[0] or 0)
        for start in range(0, len(layers), size)
    )
