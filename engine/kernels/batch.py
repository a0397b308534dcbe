"""What the ops need to know about one batch: its tokens, and where their KV lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.plan import Row
from kv_cache.layout import KVLayout


def paged_cache(layout: KVLayout, data: Tensor) -> Tensor:
    """The same bytes as bf16 `[blocks, kv_heads, layers_per_group, planes, block_size, width]`."""
    unit = (layout.layers_per_group, layout.planes, layout.block_size, layout.width)
    return data.view(torch.bfloat16).view(*data.shape[:2], *unit)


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

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """The addresses of the five arrays, in order."""
        arrays = self.tokens, self.rows, self.tables, self.table_starts, self.states
        return tuple(array.ctypes.data for array in arrays)

    @classmethod
    def of(cls, rows: Sequence[Row], cache: Tensor) -> "Batch":
        block_size = cache.shape[4]
        tokens: list[int] = []
        spans, tables, starts = [], [], []
        entries = 0
        for row in rows:
            spans.append((len(tokens), row.start, len(row.tokens)))
            tokens += row.tokens
            needed = -(-(row.start + len(row.tokens)) // block_size)
            for table in row.tables:
                if len(table) < 4 * needed:
                    raise ValueError(f"a row needs {needed} blocks but has {len(table) // 4}")
                tables.append(table[: 4 * needed])
                starts.append(entries)
                entries += needed
        return cls(
            cache,
            np.array(tokens, np.int32),
            np.array(spans, np.int64),
            np.frombuffer(b"".join(tables), np.int32),
            np.array(starts, np.int64).reshape(len(rows), -1),
            np.frombuffer(b"".join(row.state for row in rows), np.int32).reshape(len(rows), -1),
        )
