"""A multi-token head on a rank.

Its entry at a position needs the served model's hidden state there, and the next token. So entries
are written after the model has run, and the states of each row's last tokens wait in a ring until a
later step brings the token that follows them.
"""

from functools import partial

import torch
from torch import Tensor

from engine.draft_checkpoint import HeadCheckpoint
from engine.draft_plan import NOT_KEPT, DraftPlan, HeadRow, ring_size
from engine.kernels.batch import Batch, paged_cache
from engine.kernels.interface import Kernels
from engine.plan import Row, StepPlan
from engine.ranks.drafter import Pass, RankDrafter
from engine.ranks.runner import Runner
from engine.streams import upload


class DraftHead(RankDrafter):
    def __init__(self, head: HeadCheckpoint, served: Runner, kernels: Kernels) -> None:
        model, parallel = served.layout, served.parallel
        self._head, loader = head.load(model, kernels, parallel, served.max_model_len)
        super().__init__(head.shape(model), loader.kv_heads, served, kernels)
        self.weight_bytes = loader.bytes
        self._lazy_ropes = loader.lazy_ropes
        self._model = served.model

    def rehearse(self, tokens: int, per_row: int) -> None:
        kv, device = self._layout.kv, self._served.device
        scratch = torch.zeros(1, len(self._heads), kv.unit_bytes, dtype=torch.uint8, device=device)
        table = bytes(4 * -(-per_row // kv.block_size))
        counts = [min(per_row, tokens - done) for done in range(0, tokens, per_row)]
        batch = Batch.of([Row([0] * n, 0, [table], 0) for n in counts], paged_cache(kv, scratch))
        hidden = self._model.normed(torch.zeros(tokens, self._served.hidden_size, device=device))
        run = self._forward if per_row == 1 else self._write_kv
        run(hidden, self._kernels.prepare(batch, None))

    def _attach(self, data: Tensor, max_rows: int) -> None:
        served = self._served
        self._cache = paged_cache(self._layout.kv, data)
        # Final hidden states, after their norm.
        self._ring = torch.zeros(ring_size(max_rows), served.hidden_size, device=served.device)
        self._graph_input = torch.zeros(max_rows, served.hidden_size, device=served.device)
        self._graphs = self._kernels.capture_decode(
            partial(self._forward, self._graph_input),
            self._cache,
            1,
            0,
            max_rows,
            served.max_model_len,
        )

    def _first_pass(self, rows: list[Row], plan: DraftPlan) -> Pass | None:
        anchors = {at: own.anchor for at, own in enumerate(plan.head_rows) if rows[at].draw}
        if not (drafting := [at for at, anchor in anchors.items() if anchor != NOT_KEPT]):
            return None
        last_known = [
            Row([row.tokens[-1 - row.drafts]], row.first_draft - 1, row.tables[:1], 1)
            for row in (rows[at] for at in drafting)
        ]
        hidden = self._ring.index_select(0, self._index([anchors[at] for at in drafting]))
        return Pass(drafting, *self._next_pass(last_known, hidden, None))

    def _next_pass(
        self, rows: list[Row], hidden: Tensor | None, tokens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert hidden is not None
        # A token's entry lies at the position before it, with the hidden state that it joins.
        batch = self._batch([Row(row.tokens, row.start - 1, row.tables, 1) for row in rows])
        if self._graphs is not None and self._graphs.covers(batch):
            self._graph_input[: len(hidden)] = hidden
            result = self._graphs.run(batch, tokens)
        else:
            result = self._forward(hidden, self._kernels.prepare(batch, tokens))
        norm = self._head.norm
        return self._model.logits(result, norm), self._kernels.rms_norm(result, norm).float()

    def _verify(self, plan: StepPlan, own: DraftPlan, previous: Tensor | None) -> Tensor:
        if not own.head_rows:
            return self._served.run(plan, previous)
        follow = partial(self._follow, plan.rows, own.head_rows, previous)
        return self._served.run(plan, previous, follow)

    def _follow(
        self, rows: list[Row], heads: list[HeadRow], previous: Tensor | None, hidden: Tensor
    ) -> None:
        """Write every entry whose next token is at hand, and keep the states of the rows' ends."""
        kept_before = [own.before for own in heads if own.before != NOT_KEPT]
        hidden = self._model.normed(hidden)
        entries, sources, tails, places = [], list[int](), list[int](), list[int]()
        first, from_ring = 0, len(hidden)
        for row, own in zip(rows, heads, strict=True):
            end = first + len(row.tokens)
            start, tokens, states = row.start, row.tokens[1:], list(range(first, end - 1))
            if own.before != NOT_KEPT:
                start, tokens, states = start - 1, row.tokens, [from_ring, *states]
                from_ring += 1
            if own.following is not None:
                tokens, states = [*tokens, own.following], [*states, end - 1]
            if tokens:
                entries.append(Row(tokens, start, row.tables[:1], 0))
                sources += states
            keep = own.keep[: 1 + row.drafts]  # The row may have got fewer drafts than planned.
            tails += range(end - len(keep), end)
            places += keep
            first = end
        if entries:
            at_hand = torch.cat([hidden, self._ring.index_select(0, self._index(kept_before))])
            batch = self._kernels.prepare(self._batch(entries), previous)
            self._write_kv(at_hand.index_select(0, self._index(sources)), batch)
        if places:
            ends = hidden.index_select(0, self._index(tails))
            self._ring.index_copy_(0, self._index(places), ends)

    def _forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """For a graph, `hidden` is a buffer that may be longer than the batch."""
        embedded = self._model.embed(batch)
        return self._head.forward(embedded, hidden[: len(embedded)], batch)

    def _write_kv(self, hidden: Tensor, batch: Batch) -> None:
        self._head.write_kv(self._model.embed(batch), hidden, batch)

    def _batch(self, rows: list[Row]) -> Batch:
        for table in self._lazy_ropes:
            for row in rows:
                table.fill(row.start, row.start + len(row.tokens))
        return Batch.of(rows, self._cache, self._served.parallel.home)

    def _index(self, values: list[int]) -> Tensor:
        return upload(values, torch.int64, self._served.device)
