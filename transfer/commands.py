"""The commands with which a node has its ranks move blocks to and from a peer's ranks."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from engine.ranks.commands import Command, Result
from kv_cache.keys import BlockRef
from kv_cache.parts import add
from protocol.peers import RankEndpoint

if TYPE_CHECKING:  # it would load torch, which `kvrelay doctor` imports only when it must
    from engine.ranks.block_io import BlockIO


class GetEndpoint(Command):
    pass


class Connect(Command):
    """Count one more link to these ranks, and name the transports that reach them."""

    peers: list[RankEndpoint]


class Disconnect(Command):
    peers: list[RankEndpoint]


class _Sealing(Command):
    """Its result has checksums."""

    def join(self, stages: list[Result], heads: range) -> list[Result]:
        return [stage for stage in stages if stage.cause] or [Result(checksums=_added(stages))]


def _added(stages: list[Result]) -> list[list[int]]:
    return [add(*terms) for terms in zip(*(stage.checksums for stage in stages), strict=True)]


def _verified(stages: list[Result], expected: list[list[int]], heads: range) -> list[Result]:
    """No stage can verify a block by itself."""
    if failed := [stage for stage in stages if stage.cause]:
        return failed
    good = count_matches(_added(stages), expected[heads.start : heads.stop])
    return [Result(count=good, moved=sum(stage.moved for stage in stages))]


def count_matches(ours: list[list[int]], theirs: list[list[int]]) -> int:
    """How many leading blocks have the same checksums. Both are indexed by head, then by block."""
    pairs = zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
    return next((block for block, (a, b) in enumerate(pairs) if a != b), len(ours[0]))


class Seal(_Sealing):
    """Clear the unused rest of partial blocks, and compute the blocks' checksums."""

    refs: list[BlockRef]


class Write(_Sealing):
    """Seal `unsealed`, and write `blocks`, which include those, to the peer's slots."""

    unsealed: list[BlockRef]
    blocks: list[int]
    peers: list[RankEndpoint]
    slots: list[int]
    groups: list[int] = []
    """Of each block. They matter only if either node has stages."""


class Pull(Command):
    """Read the peer's `blocks` into slots of our inbox, and unpack them.

    If either node has stages, there may be fewer slots than blocks, and they are used in turns.
    """

    refs: list[BlockRef]
    slots: list[int]
    peers: list[RankEndpoint]
    blocks: list[int]
    checksums: list[list[int]]

    def join(self, stages: list[Result], heads: range) -> list[Result]:
        return _verified(stages, self.checksums, heads)


class Settle(Command):
    """Wait until no failed transfer with these ranks can land any more."""

    peers: list[RankEndpoint]


class Unpack(Command):
    """Copy slots of the inbox into blocks. The result counts the leading blocks that verify."""

    refs: list[BlockRef]
    slots: list[int]
    checksums: list[list[int]]

    def join(self, stages: list[Result], heads: range) -> list[Result]:
        return _verified(stages, self.checksums, heads)


class Fill(_Sealing):
    """Put random bytes in blocks, and seal them."""

    refs: list[BlockRef]


class Measure(Command):
    """Time a write from our blocks to their slots, or a read from their blocks to our slots."""

    direction: Literal["read", "write"]
    ours: list[int]
    peers: list[RankEndpoint]
    theirs: list[int]
    watch: bool


TransferCommand = (
    GetEndpoint | Connect | Disconnect | Seal | Write | Pull | Settle | Unpack | Fill | Measure
)


class Transfer(NamedTuple):
    """A transfer that the node has started on its ranks. Neither future may be cancelled."""

    results: asyncio.Future[list[Result]]
    settled: asyncio.Future[None]
    """Done when no byte of it can land any more. After a time-out, that is later than `results`."""


def start_transfer(
    io: "BlockIO", command: Write | Pull | Measure, refs: Sequence[BlockRef] = ()
) -> Transfer:
    """`refs` are held only until the results come, since nobody unpacks a failed write's bytes."""
    results, settled = io.start(command, refs), asyncio.get_running_loop().create_future()

    def answered(_: object) -> None:
        if not results.exception() and any(result.may_land for result in results.result()):
            io.start(Settle(command.peers)).add_done_callback(lambda _: settled.set_result(None))
        else:
            settled.set_result(None)

    results.add_done_callback(answered)
    return Transfer(results, settled)
