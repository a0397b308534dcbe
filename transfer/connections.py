"""Carries spans of bytes to and from the ranks of peers: connections, deadlines, late transfers.

It knows nothing of blocks. `transfer.mover` says which bytes go where.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from engine.errors import LoadFailure
from engine.ranks.commands import Result
from protocol.peers import RankEndpoint
from transfer.carriers import Carriers, Handle
from transfer.spans import Direction, Span, seconds_for
from transfer.worker import T, Task, Worker

Batch = list[tuple[RankEndpoint, list[Span]]]
"""What one transfer moves: some of a peer's ranks, each with at least one span."""

# Within a host, UCX has the kernel copy the bytes, on the thread that posts the transfer.
_OWN_COPY = "cma/memory"


@dataclass
class _Connection:
    """Our use of the connection to one rank of a peer."""

    links: int = 0
    transfers: int = 0
    """The transfers under way, overdue ones included."""
    overdue: int = 0
    """Transfers that were reported as failed, but can still land."""
    failures: int = 0
    to_close: bool = False
    """Closing waits for the transfers under way, since NIXL cannot tell their end after it."""


class Connections:
    """All but `unless_failed` is for the worker's thread."""

    def __init__(self, carriers: Carriers, worker: Worker, timeout: float) -> None:
        self._carriers = carriers
        self._worker = worker
        self._timeout = timeout
        self._connections: dict[str, _Connection] = {}

    def link(self, peers: Sequence[RankEndpoint]) -> None:
        for peer in peers:
            self._connection(peer).links += 1

    def unlink(self, peers: Sequence[RankEndpoint]) -> None:
        for peer in peers:
            connection = self._connection(peer)
            connection.links -= 1
            connection.to_close |= not connection.links
            self._close_if_idle(peer)

    def transport(self, peer: RankEndpoint) -> str:
        """Connect if need be, and name the transport."""
        return self._carriers.transport(peer)

    def copies_itself(self, peer: RankEndpoint) -> bool:
        """Whether this thread copies the bytes, so that a transfer gains from going in pieces."""
        return peer.gpu is None and self.transport(peer) == _OWN_COPY

    def transfer(self, direction: Direction, batch: Batch) -> Task[None]:
        with self._transferring([batch]) as handles:
            for peer, spans in batch:
                handles.append(self._carriers.start(direction, peer, spans))
            yield from self._wait(direction, handles, [batch])

    def measure(self, direction: Direction, batch: Batch, watch: bool) -> Task[Result]:
        """Time a transfer. With `watch`, name the transport that really carried it."""
        transfer, started = self.transfer(direction, batch), time.monotonic()
        with ExitStack() as stack:
            routes = stack.enter_context(self._carriers.watching()) if watch else []
            next(transfer, None)  # this posts it, and no other task runs until we yield
        yield from transfer
        return Result(seconds=time.monotonic() - started, transports=routes)

    def write_in_pieces(self, pieces: list[Batch], before: Callable[[int], object]) -> Task[None]:
        """`before` gets each piece's index just before that piece leaves."""
        with self._transferring(pieces) as handles:
            for index, writes in enumerate(self._prepare(handles, "write", pieces)):
                before(index)
                for write in writes:
                    self._carriers.post(write)
            yield from self._wait("write", handles, pieces)

    def read_in_pieces(self, pieces: list[Batch], after: Callable[[int], object]) -> Task[None]:
        """`after` gets each piece's index when it has landed, and before the next one is read."""
        with self._transferring(pieces) as handles:
            for index, reads in enumerate(self._prepare(handles, "read", pieces)):
                for read in reads:
                    self._carriers.post(read)
                yield from self._wait("read", reads, [pieces[index]])
                after(index)

    def settle(self, peers: Sequence[RankEndpoint]) -> Task[None]:
        """Wait until no failed transfer with these ranks can land any more."""
        while any(self._known(peer).overdue for peer in peers):
            yield

    def unless_failed(self, peers: Sequence[RankEndpoint], task: Task[T]) -> Task[T]:
        """Fail a task at once if one of its connections fails while it waits for its turn.

        The peer is most likely dead, and UCX can leak a socket each time a connection is refused.
        """
        failures = [(peer, self._known(peer).failures) for peer in peers]

        def checked() -> Task[T]:
            if any(self._known(peer).failures > count for peer, count in failures):
                raise LoadFailure("transport", "the connection failed while this transfer waited")
            return (yield from task)

        return checked()

    def _prepare(
        self, handles: list[Handle], direction: Direction, pieces: list[Batch]
    ) -> list[list[int]]:
        """Each piece's transfers. They are added to `handles` too.

        All are prepared first, because copying a piece evicts the interpreter from the cache,
        which makes the Python between two pieces several times slower.
        """
        by_piece: list[list[int]] = [[] for _ in pieces]
        for piece, transfers in zip(pieces, by_piece, strict=True):
            for peer, spans in piece:
                transfers.append(self._carriers.prepare(direction, peer, spans))
                handles.append(transfers[-1])
        return by_piece

    @contextmanager
    def _transferring(self, batches: list[Batch]) -> Iterator[list[Handle]]:
        """Gives a list for handles, and releases them when their transfers have ended."""
        peers = list({peer.agent: peer for batch in batches for peer, _ in batch}.values())
        if any(self._known(peer).overdue for peer in peers):  # this one would queue behind it
            raise LoadFailure("timeout", "an earlier transfer with this peer is overdue")
        connections, handles = [self._connection(peer) for peer in peers], list[Handle]()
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
                self._worker.submit(self._outwait(peers, handles))
            else:
                self._end_transfer(peers, handles)
            raise
        except Exception:
            self._end_transfer(peers, handles)
            raise
        self._end_transfer(peers, handles)

    def _wait(
        self, direction: Direction, handles: Sequence[Handle], batches: list[Batch]
    ) -> Task[None]:
        moved = (span for batch in batches for _, spans in batch for span in spans)
        allowed = seconds_for(moved, self._timeout)
        deadline = time.monotonic() + allowed
        while not all(map(self._carriers.finished, handles)):
            if time.monotonic() > deadline:
                raise LoadFailure("timeout", f"a {direction} took over {allowed:.1f} s")
            yield

    def _outwait(self, peers: Sequence[RankEndpoint], handles: Sequence[Handle]) -> Task[None]:
        """A transfer cannot be recalled, and only its handle tells when it has ended."""
        while any(map(self._under_way, handles)):
            yield
        for peer in peers:
            self._connection(peer).overdue -= 1
        self._end_transfer(peers, handles)

    def _under_way(self, handle: Handle) -> bool:
        try:
            return not self._carriers.finished(handle)
        except LoadFailure:  # it has failed with its connection, or was never posted
            return False

    def _end_transfer(self, peers: Sequence[RankEndpoint], handles: Sequence[Handle]) -> None:
        for handle in handles:
            self._carriers.release(handle)
        for peer in peers:
            self._connection(peer).transfers -= 1
            self._close_if_idle(peer)

    def _close_if_idle(self, peer: RankEndpoint) -> None:
        connection = self._connection(peer)
        if connection.to_close and not connection.transfers:
            self._carriers.disconnect(peer.agent)
            connection.to_close = False
            if not connection.links:
                del self._connections[peer.agent]

    def _connection(self, peer: RankEndpoint) -> _Connection:
        return self._connections.setdefault(peer.agent, _Connection())

    def _known(self, peer: RankEndpoint) -> _Connection:
        """Like `_connection`, but it adds no entry, so other threads may call it."""
        return self._connections.get(peer.agent) or _Connection()
