"""A batch as the device sees it: one int32 array, uploaded in one copy."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.batch import ELSEWHERE, Batch
from engine.kernels.cuda.launch import ceil_div, launch, upload

PADDING = ELSEWHERE
"""The position of a token that only fills a bucket. It reads and writes no KV and no state."""


class LongRow(NamedTuple):
    tokens: slice
    start: int
    end: int
    """The positions of its first token, and of the one after its last."""
    table: Tensor
    """Its block table, which runs on into the next."""


@dataclass(frozen=True, eq=False)
class DeviceBatch(Batch):
    """The ops read only these device arrays, so a replayed graph sees each new batch."""

    ids: Tensor
    positions: Tensor
    owners: Tensor
    """These three are per token. An owner is an index into `records`."""
    records: Tensor
    """`rows`, `table_starts` and `states` side by side, with the shortest rows first."""
    runs: Tensor
    """The records that a recurrent state goes through, each row's tokens one after another."""
    blocks: Tensor
    """`tables`. In a fixed buffer, it runs on to that buffer's end."""
    singles: int
    """How many rows have one token."""
    longest: int
    """The most tokens in a row."""

    def long_rows(self, limit: int, group: int) -> list[LongRow]:
        """The rows of more than `limit` tokens, in the batch's order."""
        if self.longest <= limit:
            return []
        long = self.rows[:, 2] > limit
        rows = zip(self.rows[long].tolist(), self.table_starts[long, group].tolist(), strict=True)
        return [
            LongRow(slice(first, first + count), start, start + count, self.blocks[table:])
            for (first, start, count), table in rows
        ]

    def short_rows(self, limit: int) -> "DeviceBatch":
        """The batch without its `long_rows`' records. Every token keeps its place."""
        counts = self.rows[self.rows[:, 2] <= limit, 2]
        longest = int(counts.max(initial=0))
        return replace(self, records=self.records[: len(counts)], longest=longest)


def buffer_size(rows: int, groups: int, state_blocks: int, blocks_per_table: int) -> int:
    """The length of a buffer that holds any batch of this many tokens."""
    record = 3 + groups + state_blocks
    return _sections(rows, rows, record, state_blocks > 0)[-1] + rows * groups * blocks_per_table


def to_device(
    batch: Batch, previous: Tensor | None = None, pad_to: int = 0, into: Tensor | None = None
) -> DeviceBatch:
    """Upload a batch, with rows added up to `pad_to` tokens. A token t < 0 is `previous[-1 - t]`.

    In `into`, every token has a record of its own, so that one graph serves for rows of any
    lengths. Where each array lies there depends only on the count of tokens.
    """
    real, given = len(batch.tokens), np.hstack([batch.rows, batch.table_starts, batch.states])
    if is_taken_apart := into is not None and real > len(batch.rows):
        given = given.repeat(batch.rows[:, 2], axis=0)
        given[:, 1] += (np.arange(real) - given[:, 0]) * (given[:, 1] != ELSEWHERE)
        given[:, 0], given[:, 2] = np.arange(real), 1
    extra = max(0, pad_to - real)
    tokens, rows = real + extra, len(given) + extra
    records = np.zeros((rows, given.shape[1]), np.int32)
    records[: rows - extra] = given
    records[rows - extra :, 0] = np.arange(real, tokens)
    records[rows - extra :, 1:3] = PADDING, 1
    firsts, starts, counts = records[:, :3].T
    order = np.argsort(counts, kind="stable")

    has_runs = into is not None and batch.states.shape[1] > 0
    at = _sections(tokens, *records.shape, has_runs)
    packed = np.zeros(at[-1] + len(batch.tables), np.int32)
    packed[:real] = batch.tokens
    packed[at[0] :][:tokens] = np.arange(tokens) + np.repeat(starts - firsts, counts)
    packed[at[1] :][:tokens] = np.repeat(np.argsort(order), counts)
    packed[at[2] :][: records.size] = records[order].ravel()
    if has_runs:
        runs = records.copy()
        if is_taken_apart:  # A row's first record stands for all of it.
            runs[:real, 1:3] = PADDING, 0
            runs[batch.rows[:, 0], 1:3] = batch.rows[:, 1:]
        packed[at[3] :][: runs.size] = runs.ravel()
    packed[at[4] :] = batch.tables
    array = upload(packed, batch.cache.device, into)
    if into is not None:
        array = into

    if (needed := -int(batch.tokens.min(initial=0))) > 0:
        if previous is None or len(previous) < needed or previous.device != array.device:
            raise ValueError(f"the step needs {needed} earlier samples on {array.device}")
        launch(_fill_in, (ceil_div(real, 256),), array, previous.contiguous(), real, TILE=256)
    return DeviceBatch(
        batch.cache,
        batch.tokens,
        batch.rows,
        batch.tables,
        batch.table_starts,
        batch.states,
        ids=array[:tokens],
        positions=array[at[0] :][:tokens],
        owners=array[at[1] :][:tokens],
        records=array[at[2] :][: records.size].view(records.shape),
        runs=array[at[3 if has_runs else 2] :][: records.size].view(records.shape),
        blocks=array[at[4] :],
        singles=int((counts == 1).sum()),
        longest=int(counts.max()),
    )


def _sections(tokens: int, rows: int, record: int, has_runs: bool) -> list[int]:
    """Where each later array begins. All are 16-byte aligned, as Triton compiles per alignment."""
    sizes = np.array([tokens, tokens, tokens, rows * record, has_runs * rows * record])
    return [int(end) for end in np.cumsum((sizes + 3) // 4 * 4)]


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["previous"])
def _fill_in(ids, previous, count, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = tl.load(ids + at, at < count, 0)
    sample = tl.load(previous + (-1 - token), token < 0, 0)
    tl.store(ids + at, sample.to(tl.int32), token < 0)
