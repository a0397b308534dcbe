"""A draft model on a rank: a second runner, whose paged cache is the shadows."""

from torch import Tensor

from engine.draft_checkpoint import DraftModelCheckpoint
from engine.draft_plan import DraftPlan
from engine.kernels.interface import Kernels
from engine.parallel import Parallel
from engine.plan import Row, StepPlan
from engine.ranks.drafter import Pass, RankDrafter
from engine.ranks.runner import Runner


class DraftModel(RankDrafter):
    def __init__(self, draft: DraftModelCheckpoint, served: Runner, kernels: Kernels) -> None:
        layout = draft.shape(served.layout)
        place = served.parallel
        if not draft.is_sharded(place.ranks, place.home.homes):
            place = Parallel.single()
        group = place.by_heads
        super().__init__(layout, layout.kv.heads_of(group.rank, group.ranks), served, kernels)
        self._runner = Runner(draft.checkpoint, layout.kv, kernels, place, served.max_model_len)
        self.weight_bytes = self._runner.weight_bytes

    def rehearse(self, tokens: int, per_row: int) -> None:
        self._runner.rehearse(tokens, per_row)

    def _attach(self, data: Tensor, max_rows: int) -> None:
        self._runner.attach(data, max_rows)

    def _first_pass(self, rows: list[Row], plan: DraftPlan) -> Pass | None:
        if not plan.model_rows:
            return None
        vocab_size, own = self._runner.vocab_size, []
        for each in plan.model_rows:
            # The served model's embedding may be padded further.
            tokens = [token if token < vocab_size else 0 for token in each.tokens]
            own.append(Row(tokens, each.start, rows[each.row].tables[:1], int(each.drafts)))
        logits = self._runner.run(StepPlan(own))
        drafting = [each.row for each in plan.model_rows if each.drafts]
        return Pass(drafting, logits) if drafting else None

    def _next_pass(
        self, rows: list[Row], hidden: Tensor | None, tokens: Tensor
    ) -> tuple[Tensor, None]:
        return self._runner.run(StepPlan(rows), tokens), None

    def _verify(self, plan: StepPlan, own: DraftPlan, previous: Tensor | None) -> Tensor:
        return self._served.run(plan, previous)
