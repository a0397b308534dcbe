"""Carries out a rank's reads and writes with one rank of a peer, in order, on its own thread."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import msgspec

from engine.errors import LoadFailure
from kv_cache.memory import Memory
from protocol.tls import ClusterTls, explain
from transfer.spans import Direction, Span, seconds_for
from transfer.tls.channel import Answer, Channel, Request, Tampered
from transfer.tls.records import DeviceRecords, HostRecords, holds, records_of


@dataclass(frozen=True)
class OwnEnd:
    """What a rank's diallers share."""

    agent: str
    cache: Memory
    inbox: Memory
    tls: ClusterTls
    timeout: float
    ended: Callable[[], object]
    """Called on the dialler's thread after each transfer."""


@dataclass(frozen=True)
class _Transfer:
    direction: Direction
    spans: list[Span]
    deadline: float
    outcome: Future[None] = field(default_factory=Future)


class Dialler:
    def __init__(self, own: OwnEnd, peer: str, address: tuple[str, int]) -> None:
        self._own = own
        self._peer = peer
        self._address = address
        self._channel: Channel | None = None
        self._posted: queue.SimpleQueue[_Transfer | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="kv", daemon=True).start()

    def start(self, direction: Direction, spans: list[Span]) -> Future[None]:
        """Even a transfer that fails is done only when none of its bytes can land any more."""
        deadline = time.monotonic() + seconds_for(spans, self._own.timeout)
        self._posted.put(transfer := _Transfer(direction, spans, deadline))
        return transfer.outcome

    def close(self) -> None:
        """It takes effect after the transfers that were started."""
        self._posted.put(None)

    def _work(self) -> None:
        records = None
        while transfer := self._posted.get():
            try:
                records = records or records_of(self._own.cache, self._own.inbox)
                self._move(transfer, records)
                transfer.outcome.set_result(None)
            except Exception as error:
                self._hang_up()
                transfer.outcome.set_exception(self._failure(error, transfer))
            self._own.ended()
        self._hang_up()

    def _move(self, transfer: _Transfer, records: HostRecords | DeviceRecords) -> None:
        writes = transfer.direction == "write"
        ours = [(local, length) for local, _, length in transfer.spans]
        theirs = [(remote, length) for _, remote, length in transfer.spans]
        assert holds(self._own.cache if writes else self._own.inbox, ours)
        channel = self._connect(transfer.deadline)
        seconds = max(0.0, transfer.deadline - time.monotonic())
        channel.say(Request(transfer.direction, theirs, seconds))
        if refusal := channel.hear(Answer).refusal:
            raise LoadFailure("protocol", f"the peer refused a {transfer.direction}: {refusal}")
        if not writes:
            records.receive(channel, ours)
            return
        lands_until = time.monotonic() + seconds
        try:
            records.send(channel, ours)
            channel.hear(Answer)
        except ConnectionError:  # The peer has closed its socket, and so dropped what was in it.
            raise
        except Exception:
            # Closing does not recall the bytes that a frozen peer's kernel has taken. But the peer
            # drops them after `seconds`, which it began to count before it answered.
            self._hang_up()
            time.sleep(max(0.0, lands_until - time.monotonic()))
            raise

    def _connect(self, deadline: float) -> Channel:
        if self._channel is None or not self._channel.reusable:
            self._hang_up()
            self._channel = self._dial(min(self._own.timeout, deadline - time.monotonic()))
        self._channel.deadline = deadline
        return self._channel

    def _dial(self, seconds: float) -> Channel:
        if seconds <= 0:
            raise TimeoutError("it waited behind other transfers")
        connection = socket.create_connection(self._address, seconds)
        try:
            channel = Channel.dial(connection, self._own.tls, self._own.agent)
            if channel.peer != self._peer:
                raise ConnectionError("another rank listens there now")
        except Exception:
            connection.close()
            raise
        return channel

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _failure(self, error: Exception, transfer: _Transfer) -> Exception:
        match error:
            case TimeoutError():
                cause = "timeout"
            case OSError():
                cause = "transport"
            case Tampered():
                cause = "corrupt"
            case msgspec.DecodeError():
                cause = "protocol"
            case _:
                return error
        host, port = self._address
        what = f"an encrypted {transfer.direction} with {host}, port {port}"
        return LoadFailure(cause, f"{what}: {explain(error)}")
