"""Moves one rank's share of blocks to and from a peer's ranks, and seals and verifies them."""

from collections.abc import Sequence
from concurrent.futures import Future

from engine.errors import LoadFailure
from engine.ranks.commands import Result
from kv_cache.homes import Home
from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory, Memory
from kv_cache.parts import seal_parts
from protocol.peers import RankEndpoint, Region
from transfer import commands
from transfer.carriers import Carriers, TlsPort
from transfer.connections import Batch, Connections
from transfer.geometry import Side, at_home, has_stages, meet, share_of, spans
from transfer.probe import fill_with_noise, probe_groups
from transfer.spans import Direction
from transfer.worker import Task, Worker

_PIECE_BYTES = 4 * 2**20
"""A piece stays in the processor's caches between its copy and its checksums. Smaller ones would
lose more to Python than they gain."""


class Mover:
    def __init__(
        self, cache: Memory, inbox: Memory, timeout: float, port: TlsPort | None = None
    ) -> None:
        self._cache = cache
        self._inbox = inbox
        cache.bind_thread()
        self._worker = Worker(cache.bind_thread)
        carriers = Carriers(cache, inbox, timeout, port, self._worker.wake)
        self._connections = Connections(carriers, self._worker, timeout)
        self.endpoint = RankEndpoint(
            agent=carriers.name,
            metadata=carriers.metadata,
            first_head=cache.heads.start,
            heads=len(cache.heads),
            cache=Region(cache.address, cache.blocks),
            inbox=Region(inbox.address, inbox.blocks),
            gpu=cache.gpu,
            networks=carriers.networks,
            tls_address=carriers.tls_address,
            stage=cache.share.stage,
            home=cache.share.home.number,
            homes=cache.share.home.homes,
        )

    def handle(self, command: commands.TransferCommand) -> Future[Result]:
        """Start a command, from any thread. It runs beside the steps, and never waits for one."""
        task = self._carry_out(command)
        if isinstance(command, commands.Write | commands.Pull | commands.Measure):
            task = self._connections.unless_failed(command.peers, task)
        return self._worker.submit(task)

    def _carry_out(self, command: commands.TransferCommand) -> Task[Result]:
        connections, share = self._connections, self._cache.share
        match command:
            case commands.GetEndpoint():
                return Result(endpoint=self.endpoint)
            case commands.Connect(peers):
                connections.link(peers)
                return Result(transports=[*map(connections.transport, self._sharing(peers))])
            case commands.Disconnect(peers):
                connections.unlink(peers)
                return Result()
            case commands.Settle(peers):
                yield from connections.settle(peers)
                return Result()
            case commands.Seal(refs):
                return Result(checksums=self._by_head(self._seal(share.placed(refs))))
            case commands.Fill(refs):
                fill_with_noise(self._cache, placed := share.placed(refs))
                return Result(checksums=self._by_head(self._seal(placed)))
            case commands.Write(unsealed, blocks, peers, slots, groups):
                placed, blocks = share.placed(unsealed), [*map(share.home.place, blocks)]
                if placed and self._goes_in_pieces(peers):
                    totals = yield from self._write_in_pieces(placed, blocks, peers, slots)
                else:
                    totals = self._seal(placed)
                    batch = self._batch("write", blocks, peers, slots, groups)
                    yield from connections.transfer("write", batch)
                return Result(checksums=self._by_head(totals))
            case commands.Unpack(refs, slots, sums):
                return self._verify(self._unpack(share.placed(refs), slots), sums)
            case commands.Pull(refs, slots, peers, blocks, sums):
                placed, (peers, blocks) = share.placed(refs), _holders(peers, blocks)
                if has_stages([self.endpoint], peers):
                    totals = yield from self._pull_parts(placed, slots, peers, blocks)
                elif self._goes_in_pieces(peers):
                    totals = yield from self._pull_in_pieces(placed, slots, peers, blocks)
                else:
                    batch = self._batch("read", slots, peers, blocks)
                    yield from connections.transfer("read", batch)
                    totals = self._unpack(placed, slots)
                return self._verify(totals, sums)
            case commands.Measure(direction, ours, peers, theirs, watch):
                if direction == "write":
                    ours = [*map(share.home.place, ours)]
                else:
                    peers, theirs = _holders(peers, theirs)
                groups = probe_groups(share.layout, len(ours))
                batch = self._batch(direction, ours, peers, theirs, groups)
                return (yield from connections.measure(direction, batch, watch))

    def _seal(self, refs: Sequence[BlockRef]) -> list[int]:
        if not refs:
            return []
        return seal_parts(self._cache, refs) if self.endpoint.stage else self._cache.seal(refs)

    def _unpack(self, refs: Sequence[BlockRef], slots: list[int]) -> list[int]:
        if not self.endpoint.stage:
            return self._cache.unpack(self._inbox, refs, slots)
        self._cache.copy_blocks(self._inbox, slots, [ref.block for ref in refs])
        return self._seal(refs)

    def _by_head(self, sums: list[int]) -> list[list[int]]:
        heads = len(self._cache.heads)
        return [sums[head::heads] for head in range(heads)]

    def _verify(self, totals: list[int], sums: list[list[int]]) -> Result:
        """Count the leading blocks whose checksums all match the sender's `sums[head][block]`."""
        heads, ours = self._cache.heads, self._by_head(totals)
        moved = len(totals) * self._cache.layout.unit_bytes
        if self.endpoint.stage:  # The node compares, once it has added all stages' terms.
            return Result(checksums=ours, moved=moved)
        good = commands.count_matches(ours, sums[heads.start : heads.stop])
        return Result(count=good, moved=moved)

    def _goes_in_pieces(self, peers: Sequence[RankEndpoint]) -> bool:
        if has_stages([self.endpoint], peers) or not isinstance(self._cache, BlockMemory):
            return False
        return all(map(self._connections.copies_itself, self._sharing(peers)))

    def _pull_parts(
        self,
        refs: Sequence[BlockRef],
        slots: list[int],
        peers: list[RankEndpoint],
        blocks: list[int],
    ) -> Task[list[int]]:
        """Fill as many of our blocks at a time as there are slots, and sum when all are there."""
        groups = [ref.group for ref in refs]
        for start in range(0, len(refs), len(slots)):
            turn = [ref.block for ref in refs[start : start + len(slots)]]
            used = slots[: len(turn)]
            places = [*[None] * start, *used, *[None] * (len(refs) - start - len(used))]
            batch = self._batch("read", places, peers, blocks, groups)
            yield from self._connections.transfer("read", batch)
            self._cache.copy_blocks(self._inbox, used, turn)
        return self._seal(refs)

    def _write_in_pieces(
        self,
        unsealed: Sequence[BlockRef],
        blocks: list[int],
        peers: list[RankEndpoint],
        slots: list[int],
    ) -> Task[list[int]]:
        """Seal each piece just before the kernel copies it, so that memory is read only once."""
        cache = self._cache
        assert isinstance(cache, BlockMemory)
        size = max(1, _PIECE_BYTES // cache.block_bytes)
        pieces = self._pieces("write", blocks, peers, slots, size)
        sealing, to_seal = cache.sealing(unsealed), {ref.block for ref in unsealed}
        sums: list[int] = []

        def seal(piece: int) -> None:
            units = len(to_seal.intersection(blocks[: (piece + 1) * size])) * len(cache.heads)
            sums.extend(sealing.run(len(sums), units))

        yield from self._connections.write_in_pieces(pieces, seal)
        return sums

    def _pull_in_pieces(
        self,
        refs: Sequence[BlockRef],
        slots: list[int],
        peers: list[RankEndpoint],
        blocks: list[int],
    ) -> Task[list[int]]:
        """Pull piece by piece through the same few slots, which then stay in cache.

        It is only for peers on this host: over a network, each piece would cost a round trip.
        """
        cache, inbox = self._cache, self._inbox
        assert isinstance(cache, BlockMemory) and isinstance(inbox, BlockMemory)
        size = max(1, _PIECE_BYTES // cache.block_bytes)
        slots = [slots[index % size] for index in range(len(refs))]
        pieces = self._pieces("read", slots, peers, blocks, size)
        unpacking, units = cache.unpacking(inbox, refs, slots), size * len(cache.heads)
        totals: list[int] = []

        def unpack(piece: int) -> None:
            totals.extend(unpacking.run(piece * units, (piece + 1) * units))

        yield from self._connections.read_in_pieces(pieces, unpack)
        return totals

    def _pieces(
        self,
        direction: Direction,
        ours: list[int],
        peers: Sequence[RankEndpoint],
        theirs: list[int],
        size: int,
    ) -> list[Batch]:
        return [
            self._batch(direction, ours[start : start + size], peers, theirs[start : start + size])
            for start in range(0, len(ours), size)
        ]

    def _batch(
        self,
        direction: Direction,
        ours: Sequence[int | None],
        peers: Sequence[RankEndpoint],
        theirs: list[int],
        groups: Sequence[int] = (),
    ) -> Batch:
        """Whichever way they go, bytes leave a cache and land in an inbox."""
        writes, share, batch = direction == "write", self._cache.share, Batch()
        here = Side(share, (self._cache if writes else self._inbox).address, ours)
        for peer in self._sharing(peers):
            far = peer.inbox if writes else peer.cache
            if any(block >= far.blocks for block in theirs):
                raise LoadFailure("protocol", "the peer named a block outside its own memory")
            there = Side(share_of(peer, share.layout), far.address, theirs)
            if found := spans(here, there, groups):
                batch.append((peer, found))
        return batch

    def _sharing(self, peers: Sequence[RankEndpoint]) -> list[RankEndpoint]:
        """Those of a peer's ranks that hold some of our heads and layers."""
        share = self._cache.share
        return [peer for peer in peers if meet(share, share_of(peer, share.layout))]


def _holders(peers: list[RankEndpoint], blocks: list[int]) -> tuple[list[RankEndpoint], list[int]]:
    """Those of a peer's ranks that hold these of its blocks, and the blocks' places there."""
    home = Home(blocks[0] % peers[0].homes, peers[0].homes)
    if not all(map(home.holds, blocks)):
        raise LoadFailure("protocol", "the peer named blocks of several ranks at once")
    return at_home(peers, home.number), [*map(home.place, blocks)]
