"""What the ops need to know about one batch: its tokens, and where their KV lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.plan import Row
from kv_cache.homes import ONLY_HOME, Home
from kv_cache.layout import KVLayout, vector_bytes

ELSEWHERE = -1
"""The position of a row whose blocks are in another home. It has no block tables."""


def paged_cache(layout: KVLayout, data: Tensor) -> Tensor:
    """The same bytes as `[blocks, kv_heads, layers_per_group, planes, block_size, row]`.

    They are typed as bf16, or for fp8 as uint8, since its rows hold scales too.
    """
    unit = (layout.layers_per_group, layout.planes, layout.block_size, -1)
    return data.view(torch.uint8 if layout.fp8 else torch.bfloat16).view(*data.shape[:2], *unit)


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of a plan as flat arrays. Activations hold the rows' tokens one after another."""

    cache: Tensor
    tokens: NDArray[np.int32]
    rows: NDArray[np.int64]
    """[rows, 3]: the index of the row's first token in the batch, its position, and the count."""
    tables: NDArray[np.int32]
    """All block tables, end to end."""
    table_starts: NDArray[np.int64]
    """[rows, groups]: where each table begins in `tables`."""
    states: NDArray[np.int32]
    """[rows, the layout's state_blocks]: the blocks that hold each row's recurrent state."""

    @property
    def fp8(self) -> bool:
        return self.cache.dtype == torch.uint8

    @property
    def row_bytes(self) -> int:
        return self.cache.shape[-1] * self.cache.itemsize

    @property
    def units(self) -> Tensor:
        """The cache as uint8 `[blocks, kv_heads, unit_bytes]`."""
        return self.cache.flatten(2).view(torch.uint8)

    def index_start(self, width: int) -> int:
        """The column of the cache at which an indexer's key of this width begins."""
        return (self.row_bytes - vector_bytes(width, self.fp8)) // self.cache.itemsize

    @cached_property
    def carried(self) -> dict[str, Any]:
        """What a layer leaves for later ones, beside the hidden states."""
        return {}

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """The addresses of the five arrays, in order."""
        arrays = self.tokens, self.rows, self.tables, self.table_starts, self.states
        return tuple(array.ctypes.data for array in arrays)

    def own_rows(self) -> tuple["Batch", list[int]]:
        """The rows that are not ELSEWHERE, without token ids, and where their tokens are here."""
        is_own = self.rows[:, 1] != ELSEWHERE
        places = np.flatnonzero(is_own.repeat(self.rows[:, 2])).tolist()
        rows, tokens = self.rows[is_own], np.zeros(len(places), np.int32)
        rows[:, 0] = rows[:, 2].cumsum() - rows[:, 2]
        starts, states = self.table_starts[is_own], self.states[is_own]
        return Batch(self.cache, tokens, rows, self.tables, starts, states), places

    @classmethod
    def of(cls, rows: Sequence[Row], cache: Tensor, home: Home = ONLY_HOME) -> "Batch":
        """`cache` is this home's, and the rows name blocks by their numbers in the node."""
        block_size = cache.shape[4]
        tokens: list[int] = []
        spans, tables, starts = [], [], []
        entries = 0
        for row in rows:
            start, needed = row.start, -(-(row.start + len(row.tokens)) // block_size)
            if home.homes > 1 and not home.holds(memoryview(row.tables[0]).cast("i")[needed - 1]):
                start, needed = ELSEWHERE, 0
            spans.append((len(tokens), start, len(row.tokens)))
            tokens += row.tokens
            for table in row.tables:
                if len(table) < 4 * needed:
                    raise ValueError(f"a row needs {needed} blocks but has {len(table) // 4}")
                tables.append(table[: 4 * needed])
                starts.append(entries)
                entries += needed
        blocks = np.frombuffer(b"".join(tables), np.int32)
        return cls(
            cache,
            np.array(tokens, np.int32),
            np.array(spans, np.int64),
            blocks // home.homes if home.homes > 1 else blocks,
            np.array(starts, np.int64).reshape(len(rows), -1),
            np.frombuffer(b"".join(row.state for row in rows), np.int32).reshape(len(rows), -1),
        )
