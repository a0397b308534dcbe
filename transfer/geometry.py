"""Which bytes of a rank's blocks are which bytes of a peer's rank. It touches no memory."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from kv_cache.homes import Home
from kv_cache.layout import KVLayout
from kv_cache.shares import Piece, Share, Stage
from protocol.peers import RankEndpoint
from transfer.spans import Span


class Side(NamedTuple):
    """One rank's end of a transfer."""

    share: Share
    address: int
    places: Sequence[int | None]
    """Where each of the transfer's blocks lies in that memory. Ours may leave some out."""


def share_of(peer: RankEndpoint, layout: KVLayout) -> Share:
    heads = range(peer.first_head, peer.first_head + peer.heads)
    return _share(layout, heads, peer.stage and Stage(*peer.stage), Home(peer.home, peer.homes))


_share = lru_cache(maxsize=1024)(Share)
"""A share keeps what it has worked out."""


def has_stages(*nodes: Sequence[RankEndpoint]) -> bool:
    """If either end has stages, a transfer must carry whole families of blocks."""
    return any(ranks[0].stage for ranks in nodes if ranks)


def at_home(ranks: Sequence[RankEndpoint], home: int) -> list[RankEndpoint]:
    return [rank for rank in ranks if rank.home == home]


def meet(ours: Share, theirs: Share) -> bool:
    """Whether two ranks have some layer of some head in common."""
    a, b = ours.stage, theirs.stage
    in_layers = a is None or b is None or max(a.first, b.first) < min(a.stop, b.stop)
    return in_layers and bool(_common_heads(ours, theirs))


def spans(ours: Side, theirs: Side, groups: Sequence[int]) -> list[Span]:
    """The bytes that both ranks hold. Without stages that is one span for each block."""
    heads = _common_heads(ours.share, theirs.share)
    (local, our_unit, our_block), (remote, their_unit, their_block) = (
        _strides(side, heads.start) for side in (ours, theirs)
    )
    if ours.share.stage is None and theirs.share.stage is None:
        return [
            (local + a * our_block, remote + b * their_block, len(heads) * our_unit)
            for a, b in zip(ours.places, theirs.places, strict=True)
            if a is not None and b is not None
        ]
    found = []
    for index, group in enumerate(groups):
        for mine, other, start, size in _overlaps(ours.share, theirs.share, group):
            a, b = ours.places[index + mine.neighbour], theirs.places[index + other.neighbour]
            if a is not None and b is not None:
                here = local + a * our_block + mine.offset + start - mine.start
                there = remote + b * their_block + other.offset + start - other.start
                found += [
                    (here + head * our_unit, there + head * their_unit, size)
                    for head in range(len(heads))
                ]
    return found


def _common_heads(ours: Share, theirs: Share) -> range:
    return range(max(ours.heads.start, theirs.heads.start), min(ours.heads.stop, theirs.heads.stop))


def _strides(side: Side, head: int) -> tuple[int, int, int]:
    """The address of a head in the first block, and the bytes of a head and of a block."""
    unit = side.share.local.unit_bytes
    return side.address + (head - side.share.heads.start) * unit, unit, side.share.block_bytes


def _overlaps(ours: Share, theirs: Share, group: int) -> Iterator[tuple[Piece, Piece, int, int]]:
    """Pairs of pieces of one unit, with the start and the size of what they have in common."""
    for mine in ours.pieces(group):
        for other in theirs.pieces(group):
            start = max(mine.start, other.start)
            if (size := min(mine.start + mine.size, other.start + other.size) - start) > 0:
                yield mine, other, start, size
