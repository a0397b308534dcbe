"""The port at which a rank serves its peers' reads and writes, with a thread for each peer."""

import errno
import logging
import math
import socket
import threading
import time
from contextlib import suppress

import msgspec

from engine.errors import StartupError
from kv_cache.memory import Memory
from protocol.tls import ClusterTls
from transfer.tls.channel import Answer, Channel, Request, Tampered
from transfer.tls.records import holds, records_of

logger = logging.getLogger(__name__)

MAX_HANDSHAKES = 128
"""Callers that have yet to prove the secret. One more ends the oldest, so idle ones bar no peer."""


def listen(address: str, ports: str | None) -> socket.socket:
    """On the first free port of a range such as 5600-5663, or on any."""
    first, last = map(int, (ports or "0-0").split("-"))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in range(first, last + 1):
        try:
            return socket.create_server(
                (address, port), family=family, dualstack_ipv6=family == socket.AF_INET6
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StartupError(f"Cannot listen for KV on {address}: {error}") from error
    raise StartupError(
        f"No port of --nixl-ports {ports} is left for KV's encrypted link. Widen the range."
    )


class Listener:
    def __init__(
        self, cache: Memory, inbox: Memory, tls: ClusterTls, agent: str, timeout: float
    ) -> None:
        self._cache = cache
        self._inbox = inbox
        self._tls = tls
        self._agent = agent
        self._timeout = timeout
        self._unproven: dict[socket.socket, None] = {}
        self._lock = threading.Lock()

    def start(self, port: socket.socket) -> None:
        threading.Thread(target=self._accept, args=[port], name="kv-port", daemon=True).start()

    def _accept(self, port: socket.socket) -> None:
        while True:
            try:
                connection, (host, *_) = port.accept()
                self._admit(connection, host)
            except (OSError, RuntimeError) as error:  # it has run out of files or threads
                logger.warning("Cannot take a connection for KV: %s", error)
                time.sleep(1)

    def _admit(self, connection: socket.socket, host: str) -> None:
        with self._lock:
            if len(self._unproven) >= MAX_HANDSHAKES:
                del self._unproven[oldest := next(iter(self._unproven))]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._unproven[connection] = None
        threading.Thread(target=self._run, args=[connection, host], name="kv", daemon=True).start()

    def _run(self, connection: socket.socket, host: str) -> None:
        with connection:
            try:
                self._serve(self._open(connection))
            except (Tampered, msgspec.DecodeError) as error:
                logger.warning("Closed KV's encrypted link from %s: %s.", host, error)
            except OSError as error:  # The end that dialled reports it, if it is a peer.
                logger.debug("KV's encrypted link from %s ended: %s.", host, error)

    def _open(self, connection: socket.socket) -> Channel:
        try:
            connection.settimeout(self._timeout)
            return Channel.accept(connection, self._tls, self._agent)
        finally:
            with self._lock:
                self._unproven.pop(connection, None)

    def _serve(self, channel: Channel) -> None:
        records = records_of(self._cache, self._inbox)
        while True:
            channel.deadline = math.inf
            request = channel.hear(Request)
            channel.deadline = time.monotonic() + request.seconds
            writes = request.direction == "write"
            if not holds(self._inbox if writes else self._cache, request.ranges):
                channel.say(Answer(f"a range lies outside its {'inbox' if writes else 'cache'}"))
                continue
            channel.say(Answer())
            if writes:
                records.receive(channel, request.ranges)
                channel.say(Answer())
            else:
                records.send(channel, request.ranges)
