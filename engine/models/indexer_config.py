"""The settings of sparse attention, whose indexer picks the tokens that a query sees."""

from msgspec import Struct


class IndexerConfig(Struct, frozen=True, kw_only=True):
    heads: int
    width: int
    top_k: int
