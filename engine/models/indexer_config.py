"""The settings of sparse attention, whose indexer picks the tokens that a query sees."""

from msgspec import Struct


class IndexerConfig(Struct, frozen=True, kw_only=True):
    heads: int
    width: int
    top_k: int
    interleaved: bool
    """How the indexer's rope pairs values, which may differ from the attention's."""
    shared: tuple[int, ...] = ()
    """The layers that have no indexer, and reuse the choice of the last one that has."""
