"""Carries out step plans on one rank: its share of the weights, over its paged cache.

On a GPU a step is only enqueued, so nothing here may read a value back from the device.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from api.garbage import return_freed_memory
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.kernels.batch import ELSEWHERE, Batch, paged_cache
from engine.kernels.interface import Kernels
from engine.models.decoder import Decoder
from engine.models.loader import Loader
from engine.parallel import Parallel
from engine.parcels import Parcel
from engine.plan import LayerSlice, Row, StepPlan
from engine.ranks.home_copies import copy_across
from engine.ranks.spare_blocks import HiddenStates, pack, unpack
from engine.ranks.stage import Stage
from engine.streams import take_rows
from kv_cache.layout import KVLayout

Forward = Callable[[Batch, Tensor | None], Tensor]
"""Is given a batch, and its hidden states from the stage before."""
Follow = Callable[[Tensor], None]
"""Is given the final hidden states of all the rows' tokens."""


class Runner:
    """Create it, `attach` a cache, and then `run` plans. Every rank makes each of these calls.

    The cache comes after the weights because a GPU's cache gets the memory that they leave.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layout: KVLayout,
        kernels: Kernels,
        parallel: Parallel,
        max_model_len: int,
        stage: Stage | None = None,
    ) -> None:
        """`layout` is that of the rank's own memory. Without a `stage`, it has all layers."""
        if parallel.home.homes == 1:
            checkpoint.check_parallel(parallel.ranks)
        self.layout = layout
        self.parallel = parallel
        self.device = kernels.device
        self.max_model_len = max_model_len
        self.vocab_size = checkpoint.vocab_size
        self.hidden_size = checkpoint.config.hidden_size
        self._kernels = kernels
        config, tensors = checkpoint.config, checkpoint.tensors
        stage = stage or Stage(range(len(config.windows)), Parallel.single(), self.device)
        self.stage = stage
        loader = Loader(config, tensors, layout, kernels, parallel, max_model_len, stage.layers)
        try:
            self.model = Decoder(loader, checkpoint.build_layer)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"The weights do not fit into the free memory of {self.device}, which ran out "
                f"after {loader.bytes / 2**30:.1f} GiB. Raise --tensor-parallel-size or "
                "--pipeline-parallel-size."
            ) from error
        return_freed_memory()
        self.weight_bytes = loader.bytes
        """The bytes of this rank's share of the weights."""
        self._lazy_ropes = loader.lazy_ropes
        # A recurrent layer takes each token only once, and a shared top-k passes between layers.
        ends_recurrent = config.delta and len(config.windows) - 1 in config.delta.layers
        shares_top_k = config.indexer and config.indexer.shared
        self._runs_tails = stage.is_last and not (ends_recurrent or shares_top_k)
        self._block_shape = (len(loader.kv_heads), layout.unit_bytes)
        self._forward: Forward = self.model.forward
        self._forward_but_last: Forward = self.model.forward_but_last
        # A sum across ranks is not a kernel op, so it cannot be replayed. A GPU has its graphs.
        if parallel.ranks == 1 and not kernels.asynchronous:
            self._forward = _Captured(kernels, self._forward)
            self._forward_but_last = _Captured(kernels, self._forward_but_last)

    @property
    def kernels(self) -> Kernels:
        return self._kernels

    def attach(self, data: Tensor, max_rows: int) -> None:
        """Take the cache, uint8 `[blocks, local heads, unit_bytes]`, and capture decode graphs."""
        fits = data.shape[1:] == self._block_shape and data.dtype == torch.uint8
        if not fits or data.device != self.device or not data.is_contiguous():
            raise ValueError(f"the cache must be blocks of {self._block_shape} on {self.device}")
        self.blocks, self._cache = data, paged_cache(self.layout, data)
        groups, state_blocks = len(self.layout.groups), self.layout.state_blocks
        self._graph_input = self._blank_input(max_rows)
        forward = partial(self.model.forward, entering=self._graph_input)
        self._graphs = self._kernels.capture_decode(
            forward, self._cache, groups, state_blocks, max_rows, self.max_model_len
        )

    def run(
        self, plan: StepPlan, previous: Tensor | None = None, follow: Follow | None = None
    ) -> Tensor:
        """On the node's rank 0, a new fp32 [logits that the rows ask for, vocab] on the device.

        A token t < 0 stands for `previous[-1 - t]`, which the host need not know yet.
        """
        if plan.shares:
            self.share([self.blocks[block] for block in plan.shares])
        if plan.copies:
            self._copy(plan.copies)
        for piece in plan.slices:
            self._compute_slice(piece)
        rows = [row for row in plan.rows if row.tokens]
        hidden = self._compute(rows, previous, follow) if rows else None
        if hidden is None:
            return torch.empty(0, self.vocab_size, device=self.device)
        return self.model.logits(hidden)

    def pack(self, parcels: list[Parcel]) -> None:
        """Only one rank of those with the same heads need call it, and any thread may."""
        pack(self._cache, parcels, self.parallel.home)

    def share(self, tensors: list[Tensor]) -> None:
        """Copy tensors from the rank that owns this rank's KV heads to its replicas."""
        if self.parallel.home.homes > 1:  # Homes have no replicas.
            return
        owner, *replicas = self.layout.replicas_of(self.parallel.rank, self.parallel.ranks)
        if self.parallel.rank == owner:
            self.parallel.send(tensors, replicas)
        else:
            self.parallel.receive(tensors, owner)

    def rehearse(self, tokens: int, per_row: int) -> Tensor:
        """Run a step with logits for all its tokens. It needs no cache: its KV goes to scratch."""
        blocks = 1 + self.layout.state_blocks
        scratch = torch.zeros(blocks, *self._block_shape, dtype=torch.uint8, device=self.device)
        tables = [bytes(4 * -(-per_row // self.layout.block_size))] * len(self.layout.groups)
        state = np.arange(1, blocks, dtype=np.int32).tobytes()
        counts = [min(per_row, tokens - done) for done in range(0, tokens, per_row)]
        # The tokens name an earlier sample, so that the kernel that fills them in is compiled too.
        rows = [Row([-1] * count, 0, tables, count, state) for count in counts]
        batch = Batch.of(rows, paged_cache(self.layout, scratch))
        batch = self._kernels.prepare(batch, scratch.new_zeros(1, dtype=torch.int64))
        hidden = self.model.forward(batch, self._blank_input(tokens))
        return self.model.logits(hidden) if self.stage.is_last else hidden

    def _blank_input(self, tokens: int) -> Tensor | None:
        if self.stage.is_first:
            return None
        return torch.zeros(tokens, self.hidden_size, device=self.device)

    def _copy(self, copies: list[tuple[int, int]]) -> None:
        copies = copy_across(self.blocks, copies, self.parallel)
        if copies and self._kernels.asynchronous:  # A state is hundreds of blocks: launch once.
            from engine.kernels.cuda.blocks import copy_blocks  # it imports Triton, an extra

            sources, targets = zip(*copies, strict=True)
            copy_blocks(self.blocks, sources, self.blocks, targets)
        else:
            for source, target in copies:
                self.blocks[target].copy_(self.blocks[source])

    def _compute_slice(self, piece: LayerSlice) -> None:
        home = self.parallel.home
        if piece.parcels:
            self.share([self.blocks[home.place(parcel.ref.block)] for parcel in piece.parcels])
            unpack(self._cache, piece.parcels, home)
        if not piece.row.tokens:
            return
        batch = self._kernels.prepare(self._batch([piece.row]), None)
        rows = range(piece.offset, piece.offset + len(piece.row.tokens))
        states = HiddenStates(self.blocks, piece.hidden, rows, self.hidden_size, self.parallel)
        hidden = states.read() if piece.layer else self.model.embed(batch)
        if (result := self.model.forward_layer(piece.layer, hidden, batch)) is not None:
            states.write(result)

    def _batch(self, rows: list[Row]) -> Batch:
        for row in rows:
            end = row.start + len(row.tokens)
            if end > self.max_model_len:
                raise ValueError(f"a row ends at {end}, past the {self.max_model_len} positions")
            for table in self._lazy_ropes:
                table.fill(row.start, end)
        batch = Batch.of(rows, self._cache, self.parallel.home)
        if self._kernels.asynchronous:
            self._check(batch)
        return batch

    def _compute(
        self, rows: list[Row], previous: Tensor | None, follow: Follow | None
    ) -> Tensor | None:
        """Write all rows' KV, and return the final hidden states of the tokens that need logits.

        A stage before the last passes all hidden states on, and returns none.
        """
        batch, prepare, layer = self._batch(rows), self._kernels.prepare, self.model.last_layer
        entering = self.stage.receive(sum(len(row.tokens) for row in rows), self.hidden_size)
        wants_all = all(row.logits == len(row.tokens) for row in rows)
        graphs = self._graphs if all(row.logits for row in rows) else None
        graphs = graphs if graphs and graphs.covers(batch) else None
        # A token without logits needs only its KV from the last layer. So write every token's KV,
        # and run the whole layer only on the tails: each row's tokens that do need logits.
        runs_tails = self._runs_tails and not (wants_all or graphs or follow)
        if graphs:
            if entering is not None and self._graph_input is not None:
                self._graph_input[: len(entering)] = entering
            hidden = graphs.run(batch, previous)
        elif runs_tails:
            hidden = self._forward_but_last(batch := prepare(batch, previous), entering)
            layer.attention.write_kv(hidden, batch)
        else:
            hidden = self._forward(prepare(batch, previous), entering)
        if not self.stage.is_last:
            self.stage.pass_on(hidden)
            return None
        if follow:
            follow(hidden)
        if wants_all:
            return hidden

        tails = []
        for row in rows:
            if row.logits:  # a layer reads no token ids, so zeros stand in for them
                start = row.start + len(row.tokens) - row.logits
                tails.append(Row([0] * row.logits, start, row.tables, row.logits, row.state))
        if not tails:
            return None
        hidden = take_rows(hidden, _with_logits(rows))
        if not runs_tails:
            return hidden
        return layer(hidden, prepare(Batch.of(tails, self._cache, self.parallel.home), None))

    def _check(self, batch: Batch) -> None:
        """A GPU's kernel cannot raise an error, and would follow a wrong plan into any memory."""
        if (token := batch.tokens.max()) >= self.vocab_size:
            raise ValueError(f"token {token} is not among the model's {self.vocab_size}")
        if batch.states.shape[1] != self.layout.state_blocks:
            raise ValueError(f"a row's state must lie in {self.layout.state_blocks} blocks")
        if ((batch.states < 0) | (batch.states >= len(self._cache))).any():
            raise ValueError("a row's state is not in the cache")
        size, is_own = self.layout.block_size, batch.rows[:, 1] != ELSEWHERE
        starts = batch.rows[is_own, 1]
        ends = starts + batch.rows[is_own, 2]
        # For each entry of the block tables, how many earlier entries name no block of the cache.
        wrong = np.append(0, np.cumsum((batch.tables < 0) | (batch.tables >= len(self._cache))))
        for group, tables in zip(self.layout.groups, batch.table_starts[is_own].T, strict=True):
            oldest = np.maximum(starts + 1 - (group.window or self.max_model_len), 0)
            if (wrong[tables + oldest // size] != wrong[tables + (ends - 1) // size + 1]).any():
                raise ValueError("a row needs a block that is not in the cache")


class _Captured:
    """A forward pass that the kernels replay. It is captured anew when a batch outgrows it."""

    def __init__(self, kernels: Kernels, forward: Forward) -> None:
        self._kernels = kernels
        self._forward = forward
        self._capacity = 0

    def __call__(self, batch: Batch, entering: Tensor | None) -> Tensor:
        if (tokens := len(batch.tokens)) > self._capacity:
            self._capture(max(64, 1 << (tokens - 1).bit_length()), entering)
        if entering is not None and self._input is not None:
            self._input[: len(entering)] = entering
        return self._replay(batch)

    def _capture(self, capacity: int, entering: Tensor | None) -> None:
        buffer = None if entering is None else entering.new_empty(capacity, entering.shape[1])
        self._capacity, self._input, forward = capacity, buffer, self._forward
        self._replay = self._kernels.capture(lambda batch: forward(batch, buffer), capacity)


def _with_logits(rows: list[Row]) -> list[int]:
    """Where the tokens that need logits are in the batch."""
    ends = zip(rows, accumulate(len(row.tokens) for row in rows), strict=True)
    return [place for row, end in ends for place in range(end - row.logits, end)]
