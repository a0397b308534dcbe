"""What the scheduler asks of every rank for one step. It is plain data, so it can cross a pipe."""

from array import array

from msgspec import Struct

from engine.draft_plan import DraftPlan
from engine.parcels import Parcel
from kv_cache.attention_types import NO_BLOCK
from kv_cache.layout import KVLayout

__all__ = ["NO_BLOCK", "Draw", "LayerSlice", "Row", "StepPlan", "trial_plan"]


class Draw(Struct, array_like=True, gc=False):
    """How the ranks draw a row's drafts: with the same numbers as the draws that verify them."""

    seed: int
    choice: int
    position: int
    """Of the first draft, among the choice's output tokens."""
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    least_chance: float = 0.0
    """A further draft pays only if it, and all before it, are accepted at least this often."""


class Row(Struct, array_like=True, gc=False):
    """Consecutive tokens of one sequence, whose KV this step computes."""

    tokens: list[int]
    """A negative t stands for sample number -1 - t of the step before, which is not yet known."""
    start: int
    """The position of the first of them. The KV of all earlier positions is in the cache."""
    tables: list[bytes]
    """Per layer group, int32 block ids from position 0 on; NO_BLOCK where one left the window."""
    logits: int
    """For how many of the last tokens the step returns logits."""
    state: bytes = b""
    """The int32 ids of the blocks with the recurrent state at `start`, which the step advances."""
    drafts: int = 0
    """How many of the last tokens are only guesses. The logits before each one verify it."""
    draw: Draw | None = None
    """If set, the ranks make the drafts, and `tokens` has zeros in their place."""
    fell_back: bool = False
    """It is a stream's, whose recurrent state takes accepted tokens again after a rejection."""

    @property
    def is_prompt(self) -> bool:
        return len(self.tokens) - self.drafts > 1 and not self.fell_back

    @property
    def first_draft(self) -> int:
        """The position after its known tokens."""
        return self.start + len(self.tokens) - self.drafts


class LayerSlice(Struct, array_like=True):
    """Tokens of a split prompt, on their way through one layer."""

    layer: int
    parcels: list[Parcel]
    """Unpacked first. They hold the layer's KV from before this node's range."""
    row: Row
    hidden: list[int]
    """The blocks that hold the range's hidden states between layers."""
    offset: int
    """How many tokens of the range come before these."""


class StepPlan(Struct, array_like=True):
    """A rank first shares, then copies, then computes the slices and the rows. Any may be empty."""

    rows: list[Row]
    shares: list[int] = []
    """Newly loaded blocks, which the ranks that loaded them pass to their replicas."""
    copies: list[tuple[int, int]] = []
    """(from, to) blocks. No block is both."""
    slices: list[LayerSlice] = []
    drafter: DraftPlan | None = None


def trial_plan(layout: KVLayout, tokens: int) -> StepPlan:
    """A step to time. It writes in the cache's first blocks, so no request may hold any yet."""
    blocks = -(-tokens // layout.block_size)
    tables = [array("i", [group] * blocks).tobytes() for group in range(len(layout.groups))]
    state = array("i", range(len(tables), len(tables) + layout.state_blocks)).tobytes()
    return StepPlan([Row([0] * tokens, 0, tables, 1, state)])
