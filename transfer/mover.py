"""Moves one rank's share of blocks to and from the ranks of a peer, on a thread of its own."""

import queue
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from engine.errors import LoadFailure
from engine.ranks.commands import Result
from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory, Memory
from protocol.peers import RankEndpoint, Region
from transfer import commands
from transfer.agent import Agent, Span
from transfer.probe import fill_with_noise

T = TypeVar("T")
Direction = Literal["read", "write"]
Task = Generator[None, None, T]
"""A generator that yields whenever it waits for NIXL, so that a frozen peer blocks no other."""

# A transfer with a frozen peer never ends by itself. It is allowed the peer time-out, plus
# the time that its bytes would take at this rate.
_SLOWEST_BYTES_PER_SECOND = 5e6
_POLL_SECONDS = (0.0001, 0.02)
# Within a host, UCX has the kernel copy the bytes, on the thread that posts the transfer.
_OWN_COPY = "cma/memory"
_PIECE_BYTES = 4 * 2**20
"""A piece stays in the processor's caches between its copy and its checksums. Smaller ones would
lose more to Python than they gain."""


@dataclass
class _Connection:
    """Our use of NIXL's connection to one rank of a peer."""

    links: int = 0
    transfers: int = 0
    """The transfers under way, overdue ones included."""
    overdue: int = 0
    """Transfers that were reported as failed, but can still land."""
    failures: int = 0
    to_close: bool = False
    """Closing waits for the transfers under way, since NIXL cannot tell their end after it."""


class Mover:
    def __init__(self, cache: Memory, inbox: Memory, timeout: float) -> None:
        self._cache = cache
        self._inbox = inbox
        self._timeout = timeout
        cache.bind_thread()
        self._agent = Agent([cache, inbox], cache.gpu)
        self._connections: dict[str, _Connection] = {}
        self._tasks: queue.SimpleQueue[tuple[Task[Any], Future[Any]]] = queue.SimpleQueue()
        self.endpoint = RankEndpoint(
            agent=self._agent.name,
            metadata=self._agent.metadata,
            first_head=cache.heads.start,
            heads=len(cache.heads),
            cache=Region(cache.address, cache.blocks),
            inbox=Region(inbox.address, inbox.blocks),
            gpu=cache.gpu,
        )
        threading.Thread(target=self._work, name="mover", daemon=True).start()

    def handle(self, command: commands.TransferCommand) -> Future[Result]:
        """Start a command, from any thread. It runs beside the steps, and never waits for one."""
        task = self._carry_out(command)
        if isinstance(command, commands.Write | commands.Pull | commands.Measure):
            failures = [(peer, self._known(peer).failures) for peer in command.peers]
            task = self._unless_failed(failures, task)
        return self._submit(task)

    def _carry_out(self, command: commands.TransferCommand) -> Task[Result]:
        match command:
            case commands.GetEndpoint():
                return Result(endpoint=self.endpoint)
            case commands.Connect(peers):
                for peer in peers:
                    self._connection(peer).links += 1
                return Result(transports=[self._agent.transport(p) for p in self._sharing(peers)])
            case commands.Disconnect(peers):
                for peer in peers:
                    connection = self._connection(peer)
                    connection.links -= 1
                    connection.to_close |= not connection.links
                    self._close_if_idle(peer)
                return Result()
            case commands.Settle(peers):
                while any(self._known(peer).overdue for peer in peers):
                    yield
                return Result()
            case commands.Seal(refs):
                return self._seal(refs)
            case commands.Fill(refs):
                fill_with_noise(self._cache, refs)
                return self._seal(refs)
            case commands.Write(unsealed, blocks, peers, slots):
                peers = self._sharing(peers)
                if unsealed and all(map(self._copies_itself, peers)):
                    return (yield from self._write_in_pieces(unsealed, blocks, peers, slots))
                sealed = self._seal(unsealed)
                yield from self._transfer("write", blocks, peers, slots)
                return sealed
            case commands.Unpack(refs, slots, sums):
                return self._verify(self._cache.unpack(self._inbox, refs, slots), sums)
            case commands.Pull(refs, slots, peers, blocks, sums):
                peers = self._sharing(peers)
                if all(map(self._copies_itself, peers)):
                    totals = yield from self._pull_in_pieces(refs, slots, peers, blocks)
                else:
                    yield from self._transfer("read", slots, peers, blocks)
                    totals = self._cache.unpack(self._inbox, refs, slots)
                return self._verify(totals, sums)
            case commands.Measure(direction, ours, peers, theirs, watch):
                transfer, started = self._transfer(direction, ours, peers, theirs), time.monotonic()
                with ExitStack() as stack:
                    routes = stack.enter_context(self._agent.watching()) if watch else []
                    next(transfer, None)  # this posts it, and no other task runs until we yield
                yield from transfer
                return Result(seconds=time.monotonic() - started, transports=routes)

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

    def _copies_itself(self, peer: RankEndpoint) -> bool:
        in_host = isinstance(self._cache, BlockMemory) and peer.gpu is None
        return in_host and self._agent.transport(peer) == _OWN_COPY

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
        sealing, to_seal = cache.sealing(unsealed), {ref.block for ref in unsealed}
        sums: list[int] = []
        with self._transferring(peers) as handles:
            pieces = self._prepare_pieces(handles, "write", blocks, peers, slots, size)
            for start, writes in pieces.items():
                units = len(to_seal.intersection(blocks[: start + size])) * len(cache.heads)
                sums += sealing.run(len(sums), units)
                for write in writes:
                    self._agent.post(write)
            yield from self._wait("write", handles, self._seconds_for(len(blocks)))
        return self._by_head(sums)

    def _pull_in_pieces(
        self, refs: list[BlockRef], slots: list[int], peers: list[RankEndpoint], blocks: list[int]
    ) -> Task[list[int]]:
        """Pull piece by piece through the same few slots, which then stay in cache.

        It is only for peers on this host: over a network, each piece would cost a round trip.
        """
        cache, inbox, agent = self._cache, self._inbox, self._agent
        assert isinstance(cache, BlockMemory) and isinstance(inbox, BlockMemory)
        size, heads = max(1, _PIECE_BYTES // cache.block_bytes), len(cache.heads)
        slots = [slots[index % size] for index in range(len(refs))]
        unpacking, allowed = cache.unpacking(inbox, refs, slots), self._seconds_for(size)
        totals: list[int] = []
        with self._transferring(peers) as handles:
            pieces = self._prepare_pieces(handles, "read", slots, peers, blocks, size)
            for start, reads in pieces.items():
                for read in reads:
                    agent.post(read)
                yield from self._wait("read", reads, allowed)
                totals += unpacking.run(start * heads, (start + size) * heads)
        return totals

    def _prepare_pieces(
        self,
        handles: list[int],
        direction: Direction,
        ours: list[int],
        peers: list[RankEndpoint],
        theirs: list[int],
        size: int,
    ) -> dict[int, list[int]]:
        """Each piece's transfers, by its first block. They are added to `handles` too.

        All are prepared first, because copying a piece evicts the interpreter from the cache,
        which makes the Python between two pieces several times slower.
        """
        pieces: dict[int, list[int]] = {start: [] for start in range(0, len(ours), size)}
        for peer in peers:
            spans = self._spans(direction, ours, peer, theirs)
            for start, transfers in pieces.items():
                handles.append(self._agent.prepare(direction, peer, spans[start : start + size]))
                transfers.append(handles[-1])
        return pieces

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

    def _transfer(
        self,
        direction: Direction,
        ours: list[int],
        peers: Sequence[RankEndpoint],
        theirs: list[int],
    ) -> Task[None]:
        peers = self._sharing(peers)
        with self._transferring(peers) as handles:
            for peer in peers:
                spans = self._spans(direction, ours, peer, theirs)
                handles.append(self._agent.start(direction, peer, spans))
            yield from self._wait(direction, handles, self._seconds_for(len(ours)))

    @contextmanager
    def _transferring(self, peers: Sequence[RankEndpoint]) -> Iterator[list[int]]:
        """Gives a list for handles, and releases them when their transfers have ended."""
        if any(self._known(peer).overdue for peer in peers):  # this one would queue behind it
            raise LoadFailure("timeout", "an earlier NIXL transfer with this peer is overdue")
        connections, handles = [self._connection(peer) for peer in peers], list[int]()
        for connection in connections:
            connection.transfers += 1
        try:
            yield handles
        except LoadFailure as failure:
            failure.may_land = any(map(self._under_way, handles))
            for connection in connections:
                connection.to_close = True  # a connection that has failed never recovers
                connection.failures += failure.cause == "transport"
                connection.overdue += failure.may_land
            if failure.may_land:
                self._submit(self._outwait(peers, handles))
            else:
                self._end_transfer(peers, handles)
            raise
        except Exception:
            self._end_transfer(peers, handles)
            raise
        self._end_transfer(peers, handles)

    def _outwait(self, peers: Sequence[RankEndpoint], handles: list[int]) -> Task[None]:
        """NIXL cannot cancel a transfer, and only its handle tells when it has ended."""
        while any(map(self._under_way, handles)):
            yield
        for peer in peers:
            self._connection(peer).overdue -= 1
        self._end_transfer(peers, handles)

    def _under_way(self, handle: int) -> bool:
        try:
            return not self._agent.finished(handle)
        except LoadFailure:  # it has failed with its connection, or was never posted
            return False

    def _end_transfer(self, peers: Sequence[RankEndpoint], handles: list[int]) -> None:
        for handle in handles:
            self._agent.release(handle)
        for peer in peers:
            self._connection(peer).transfers -= 1
            self._close_if_idle(peer)

    def _close_if_idle(self, peer: RankEndpoint) -> None:
        connection = self._connection(peer)
        if connection.to_close and not connection.transfers:
            self._agent.disconnect(peer.agent)
            connection.to_close = False
            if not connection.links:
                del self._connections[peer.agent]

    def _connection(self, peer: RankEndpoint) -> _Connection:
        return self._connections.setdefault(peer.agent, _Connection())

    def _known(self, peer: RankEndpoint) -> _Connection:
        """Like `_connection`, but it adds no entry, so other threads may call it."""
        return self._connections.get(peer.agent) or _Connection()

    def _seconds_for(self, blocks: int) -> float:
        return self._timeout + blocks * self._cache.block_bytes / _SLOWEST_BYTES_PER_SECOND

    def _wait(self, direction: str, handles: list[int], allowed: float) -> Task[None]:
        deadline = time.monotonic() + allowed
        while not all(map(self._agent.finished, handles)):
            if time.monotonic() > deadline:
                raise LoadFailure("timeout", f"a NIXL {direction} took over {allowed:.1f} s")
            yield

    def _unless_failed(self, failures: list[tuple[RankEndpoint, int]], task: Task[T]) -> Task[T]:
        """Fail a transfer at once if its connection has had more `failures` since it was queued.

        The peer is most likely dead, and UCX can leak a socket each time a connection is refused.
        """
        if any(self._known(peer).failures > count for peer, count in failures):
            raise LoadFailure("transport", "the connection failed while this transfer waited")
        return (yield from task)

    def _submit(self, task: Task[Any]) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # NIXL cannot cancel, so a caller cannot either
        self._tasks.put((task, future))
        return future

    def _work(self) -> None:
        self._cache.bind_thread()
        waiting: list[tuple[Task[Any], Future[Any]]] = []
        shortest, longest = _POLL_SECONDS
        pause = shortest
        while True:
            try:
                waiting.append(self._tasks.get(timeout=pause if waiting else None))
                pause = shortest
            except queue.Empty:
                pause = min(longest, pause * 1.2)
            waiting = [(task, future) for task, future in waiting if _advance(task, future)]


def _advance(task: Task[Any], future: Future[Result]) -> bool:
    """Run a task until it waits. Returns whether it has more to do."""
    try:
        next(task)
    except StopIteration as stop:
        future.set_result(stop.value)
    except LoadFailure as failure:
        future.set_result(Result(failure.cause, str(failure), failure.may_land))
    except Exception as error:  # a fault of the node
        future.set_exception(error)
    return not future.done()
