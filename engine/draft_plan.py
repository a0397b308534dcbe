"""What a step asks of a draft model or a head on the ranks. It is plain data."""

from msgspec import Struct

NOT_KEPT = -1


class Bundle(Struct, array_like=True):
    """The shadows of a run of blocks, and the spare blocks that carry them."""

    carriers: list[int]
    blocks: list[int]
    entries: list[int]
    """How many leading entries of each shadow are packed. One with none is not unpacked either."""


class ModelRow(Struct, array_like=True, gc=False):
    """Tokens that a draft model computes before the step. It may be behind the model."""

    row: int
    """The sequence's place among the step's rows."""
    start: int
    tokens: list[int]
    drafts: bool
    """Whether it then makes that row's drafts."""


class HeadRow(Struct, array_like=True, gc=False):
    """What a head needs beside one of the step's rows. The ranks keep hidden states in a ring."""

    before: int
    """The place in the ring of the hidden state just before the row, or NOT_KEPT."""
    anchor: int
    """That of the state before the row's last known token. Drafts begin from it."""
    following: int | None
    """The token after the row, if it is known."""
    keep: list[int]
    """The places for the states of the row's last tokens."""


class DraftPlan(Struct, array_like=True):
    """A rank first unpacks, then copies, then blanks, and then computes."""

    bundles: list[Bundle] = []
    copies: list[tuple[int, int]] = []
    blanks: list[tuple[int, int]] = []
    """Each is a block, and the first of its shadow's entries to blank."""
    model_rows: list[ModelRow] = []
    head_rows: list[HeadRow] = []
    """With a head, there is one for each row."""


def ring_size(most_stream_tokens: int) -> int:
    """A stream that sits out a few full steps still finds its hidden states."""
    return 4 * most_stream_tokens
