"""Says which bytes of one rank's blocks go to which rank of a peer, and seals and verifies them."""

from collections.abc import Sequence
from concurrent.futures import Future

from engine.errors import LoadFailure
from engine.ranks.commands import Result
from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory, Memory
from protocol.peers import RankEndpoint, Region
from transfer import commands
from transfer.carriers import Carriers, TlsPort
from transfer.connections import Batch, Connections
from transfer.probe import fill_with_noise
from transfer.spans import Direction, Span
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
        )

    def handle(self, command: commands.TransferCommand) -> Future[Result]:
        """Start a command, from any thread. It runs beside the steps, and never waits for one."""
        task = self._carry_out(command)
        if isinstance(command, commands.Write | commands.Pull | commands.Measure):
            task = self._connections.unless_failed(command.peers, task)
        return self._worker.submit(task)

    def _carry_out(self, command: commands.TransferCommand) -> Task[Result]:
        connections = self._connections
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
                return self._seal(refs)
            case commands.Fill(refs):
                fill_with_noise(self._cache, refs)
                return self._seal(refs)
            case commands.Write(unsealed, blocks, peers, slots):
                if unsealed and self._goes_in_pieces(peers):
                    return (yield from self._write_in_pieces(unsealed, blocks, peers, slots))
                sealed = self._seal(unsealed)
                yield from connections.transfer("write", self._batch("write", blocks, peers, slots))
                return sealed
            case commands.Unpack(refs, slots, sums):
                return self._verify(self._cache.unpack(self._inbox, refs, slots), sums)
            case commands.Pull(refs, slots, peers, blocks, sums):
                if self._goes_in_pieces(peers):
                    totals = yield from self._pull_in_pieces(refs, slots, peers, blocks)
                else:
                    batch = self._batch("read", slots, peers, blocks)
                    yield from connections.transfer("read", batch)
                    totals = self._cache.unpack(self._inbox, refs, slots)
                return self._verify(totals, sums)
            case commands.Measure(direction, ours, peers, theirs, watch):
                batch = self._batch(direction, ours, peers, theirs)
                return (yield from connections.measure(direction, batch, watch))

    def _seal(self, refs: list[BlockRef]) -> Result:
        return self._by_head(self._cache.seal(refs) if refs else [])

    def _by_head(self, sums: list[int]) -> Result:
        heads = len(self._cache.heads)
        return Result(checksums=[sums[head::heads] for head in range(heads)])

    def _verify(self, totals: list[int], sums: list[list[int]]) -> Result:
        """Count the leading blocks whose checksums all match the sender's `sums[head][block]`."""
        heads = self._cache.heads
        moved = len(totals) * self._cache.layout.unit_bytes
        for index, total in enumerate(totals):
            block, local = divmod(index, len(heads))
            if total != sums[heads[local]][block]:
                return Result(count=block, moved=moved)
        return Result(count=len(totals) // len(heads), moved=moved)

    def _goes_in_pieces(self, peers: Sequence[RankEndpoint]) -> bool:
        in_host = isinstance(self._cache, BlockMemory)
        return in_host and all(map(self._connections.copies_itself, self._sharing(peers)))

    def _write_in_pieces(
        self,
        unsealed: list[BlockRef],
        blocks: list[int],
        peers: list[RankEndpoint],
        slots: list[int],
    ) -> Task[Result]:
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
        return self._by_head(sums)

    def _pull_in_pieces(
        self, refs: list[BlockRef], slots: list[int], peers: list[RankEndpoint], blocks: list[int]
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
        ours: list[int],
        peers: Sequence[RankEndpoint],
        theirs: list[int],
    ) -> Batch:
        return [(peer, self._spans(direction, ours, peer, theirs)) for peer in self._sharing(peers)]

    def _sharing(self, peers: Sequence[RankEndpoint]) -> list[RankEndpoint]:
        """Those of a peer's ranks that hold some of our heads."""
        return [peer for peer in peers if self._shared_heads(peer)]

    def _shared_heads(self, peer: RankEndpoint) -> range:
        ours = self._cache.heads
        return range(max(ours.start, peer.first_head), min(ours.stop, peer.first_head + peer.heads))

    def _spans(
        self, direction: Direction, ours: list[int], peer: RankEndpoint, theirs: list[int]
    ) -> list[Span]:
        """Whichever way they go, bytes leave a cache and land in an inbox."""
        writes = direction == "write"
        memory, far = (self._cache, peer.inbox) if writes else (self._inbox, peer.cache)
        if any(block >= far.blocks for block in theirs):
            raise LoadFailure("protocol", "the peer named a block outside its own memory")
        heads, unit = self._shared_heads(peer), memory.layout.unit_bytes
        local = memory.address + (heads.start - memory.heads.start) * unit
        remote = far.address + (heads.start - peer.first_head) * unit
        return [
            (local + a * memory.block_bytes, remote + b * peer.heads * unit, len(heads) * unit)
            for a, b in zip(ours, theirs, strict=True)
        ]
