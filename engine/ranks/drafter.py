"""What a draft model and a head share on a rank: a step that drafts first, and then verifies.

On a GPU nothing here waits for the device. Drafts reach the next pass as negative tokens.
"""

from abc import ABC, abstractmethod
from itertools import count
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.draft_plan import DraftPlan
from engine.kernels.interface import Kernels
from engine.plan import Draw, Row, StepPlan
from engine.ranks.runner import Runner
from engine.ranks.shadow_memory import ShadowMemory
from engine.sampling.drafts import Drafted, draw_drafts, draw_drafts_with_chances
from engine.streams import take_rows, upload
from kv_cache.shadows import ShadowLayout
from kv_cache.shares import Share

_NEXT_CHANCE = 0.7
"""What a draft that is not made yet is taken to be worth. Once made, its own probability is a close
estimate of its chance."""


class Pass(NamedTuple):
    """One run of a drafter, with one draft's logits for each of `rows`, which index the plan's."""

    rows: list[int]
    logits: Tensor
    hidden: Tensor | None = None
    """A head's input for the next pass."""


class RankDrafter(ABC):
    """Create it, `attach` it once the served model has its cache, and then `run` all plans."""

    weight_bytes: int

    def __init__(
        self, layout: ShadowLayout, heads: range, served: Runner, kernels: Kernels
    ) -> None:
        self.shadow_bytes = len(heads) * layout.kv.unit_bytes
        self._layout = layout
        self._heads = heads
        self._served = served
        self._kernels = kernels

    def attach(self, max_rows: int) -> None:
        self._memory = self._kernels.allocate(
            Share(self._layout.kv, self._heads), len(self._served.blocks)
        )
        data = torch.as_tensor(self._memory.data)
        self.shadows = ShadowMemory(self._layout, data, self._served)
        self._attach(data, max_rows)

    def run(self, plan: StepPlan, previous: Tensor | None) -> tuple[Tensor, Drafted | None]:
        """The served model's logits, and the drafts of the rows that have a `draw`."""
        own, rows = plan.drafter or DraftPlan(), list(plan.rows)
        self.shadows.prepare(own)
        first = self._first_pass(rows, own)
        places: dict[int, list[int]] = {at: [] for at, row in enumerate(rows) if row.draw}
        drafts = torch.empty(0, dtype=torch.int64, device=self._served.device)
        if first:
            previous = drafts = self._draft(rows, first, places)
        for at, made in places.items():
            row = rows[at]
            tokens = row.tokens[: -row.drafts] + [-1 - place for place in made]
            rows[at] = replace(row, tokens=tokens, logits=1 + len(made), drafts=len(made))
        logits = self._verify(replace(plan, rows=rows), own, previous)
        if not places:
            return logits, None
        order = upload([p for made in places.values() for p in made], torch.int64, drafts.device)
        return logits, Drafted([len(made) for made in places.values()], drafts[order])

    def trial_pass(self) -> None:
        """A pass of one token, to be timed. It writes in the first block's shadow."""
        device = self._served.device
        hidden = torch.zeros(1, self._served.hidden_size, device=device)
        token = torch.zeros(1, dtype=torch.int64, device=device)
        self._next_pass([Row([-1], 1, [bytes(8)], 1)], hidden, token)

    @abstractmethod
    def rehearse(self, tokens: int, per_row: int) -> None:
        """Run what a step of this shape would, on scratch memory."""

    @abstractmethod
    def _attach(self, data: Tensor, max_rows: int) -> None: ...

    @abstractmethod
    def _first_pass(self, rows: list[Row], plan: DraftPlan) -> Pass | None:
        """None if no row can have drafts."""

    @abstractmethod
    def _next_pass(
        self, rows: list[Row], hidden: Tensor | None, tokens: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The logits and the hidden states after each row's one draft, which is among `tokens`."""

    @abstractmethod
    def _verify(self, plan: StepPlan, own: DraftPlan, previous: Tensor | None) -> Tensor:
        """Run the served model."""

    def _draft(self, rows: list[Row], first: Pass, places: dict[int, list[int]]) -> Tensor:
        """Returns the drafts of all passes end to end, and adds each row's to its `places`."""
        going, logits, hidden = first
        chances = dict.fromkeys(going, 1.0)
        passes: list[Tensor] = []
        for depth in count():
            for place, at in enumerate(going, sum(map(len, passes))):
                places[at].append(place)
            draws = {at: draw for at in going if (draw := rows[at].draw)}
            tokens, hopeful = self._draw(logits, draws, depth, chances)
            passes.append(tokens)
            kept = [i for i, at in enumerate(going) if hopeful[i] and depth + 1 < rows[at].drafts]
            if not kept:
                break
            going = [going[i] for i in kept]
            singles = [
                Row([-1 - i], rows[at].first_draft + depth, rows[at].tables[:1], 1)
                for i, at in zip(kept, going, strict=True)
            ]
            hidden = None if hidden is None else take_rows(hidden, kept)
            logits, hidden = self._next_pass(singles, hidden, tokens)
        return torch.cat(passes)

    def _draw(
        self, logits: Tensor, draws: dict[int, Draw], depth: int, chances: dict[int, float]
    ) -> tuple[Tensor, list[bool]]:
        """Each row's draft, and whether one more is likely to pay. All ranks learn the first's.

        `chances` has, by row, the chance that all its drafts so far are accepted.
        """
        parallel, each = self._served.parallel, list(draws.values())
        logits = logits[:, : self._served.vocab_size]
        if self._kernels.asynchronous:  # To stop early, the host would have to wait for the device.
            tokens = torch.empty(len(each), dtype=torch.int64, device=logits.device)
            if parallel.rank == 0:
                tokens = draw_drafts(logits, each, depth)
            return parallel.broadcast(tokens), [True] * len(each)
        both = torch.empty(2, len(each), dtype=torch.int64)
        if parallel.rank == 0:
            drawn, likely = draw_drafts_with_chances(logits, each, depth)
            for at, chance in zip(draws, likely, strict=True):
                chances[at] *= chance
            hopeful = [
                chances[at] * _NEXT_CHANCE >= draw.least_chance for at, draw in draws.items()
            ]
            both = torch.tensor([drawn, hopeful], dtype=torch.int64)
        tokens, go_on = parallel.broadcast(both)
        return tokens, go_on.bool().tolist()
