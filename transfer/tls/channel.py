"""An encrypted connection between two ranks, on a blocking socket.

It opens with the cluster's mutual TLS, inside which each end sends a new random key. All that
follows is AES-128-GCM under those keys, with the record's number as its nonce, as in TLS 1.3. Only
the records' size differs: `ssl` takes the GIL for every 16 KB, and beside a busy Python thread it
waits 5 ms each time.

    dialler                        listener
    Opening          <-->          Opening             inside TLS
    Request           -->                              any number of times, one after another
                     <--           Answer
    records          <-->          records             the bytes of the request's ranges
                     <--           Answer              only for a write, when it has landed
"""

import math
import os
import socket
import ssl
import struct
import time
from typing import Annotated, Literal, Self, TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from protocol.link import GIVE_UP_SECONDS
from protocol.peers import Address, Seconds
from protocol.tls import ClusterTls

T = TypeVar("T")

RECORD_BYTES = 2**20
"""Smaller records take the GIL more often, and larger ones fall out of the processor's cache."""
_MESSAGE_BYTES = 2**26
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES, _LENGTH_BYTES = 16, 12, 16, 4
_BYTES_PER_KEY = 2**38
"""Within what TLS 1.3 allows one AES-GCM key (RFC 8446, section 5.5)."""


class Opening(msgspec.Struct):
    key: Annotated[bytes, msgspec.Meta(min_length=_KEY_BYTES, max_length=_KEY_BYTES)]
    """For what this end sends."""
    agent: str


class Request(msgspec.Struct):
    direction: Literal["read", "write"]
    ranges: list[tuple[Address, Address]]
    """Addresses and lengths in the listener's cache for a read, or in its inbox for a write."""
    seconds: Seconds
    """The listener moves no byte later than this after its first answer."""


class Answer(msgspec.Struct):
    refusal: str = ""


class Tampered(Exception):
    """Bytes were changed, dropped or repeated on the way."""


class _Way:
    """The key of one direction, and how much it has been used."""

    def __init__(self, key: bytes) -> None:
        self.cipher = AESGCM(key)
        self.records = self.bytes = 0

    def next_nonce(self, size: int) -> bytes:
        self.records += 1
        self.bytes += size
        return self.records.to_bytes(_NONCE_BYTES)


class Channel:
    """For one thread. After any error it is of no more use."""

    def __init__(self, connection: socket.socket, tls: ssl.SSLSocket, agent: str) -> None:
        """`tls` is a duplicate of `connection`, and is closed here."""
        key = os.urandom(_KEY_BYTES)
        with tls:
            tls.sendall(msgspec.msgpack.encode(Opening(key, agent)))
            if not (reply := tls.recv()):
                raise ConnectionError("the connection closed")
        theirs = msgspec.msgpack.decode(reply, type=Opening)
        self.peer = theirs.agent
        self.deadline = math.inf
        """By `time.monotonic`. After it, calls raise TimeoutError and nothing more lands."""
        self._socket = connection
        self._out, self._in = _Way(key), _Way(theirs.key)
        self._buffer = memoryview(bytearray(RECORD_BYTES + _TAG_BYTES))
        connection.setblocking(True)
        _keep_alive(connection)

    @classmethod
    def dial(cls, connection: socket.socket, tls: ClusterTls, agent: str) -> Self:
        """The socket's time-out bounds the handshake, here and in `accept`."""
        secured = tls.client.wrap_socket(_duplicate(connection), server_hostname=tls.server_name)
        return cls(connection, secured, agent)

    @classmethod
    def accept(cls, connection: socket.socket, tls: ClusterTls, agent: str) -> Self:
        secured = tls.server.wrap_socket(_duplicate(connection), server_side=True)
        return cls(connection, secured, agent)

    @property
    def reusable(self) -> bool:
        """Between transfers: whether the connection still stands, and its keys are not worn out."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return max(self._in.bytes, self._out.bytes) < _BYTES_PER_KEY
        except OSError:
            return False
        return False

    def close(self) -> None:
        self._socket.close()

    def say(self, message: Request | Answer) -> None:
        plain = msgspec.msgpack.encode(message)
        sealed = self._out.cipher.encrypt(self._out.next_nonce(len(plain)), plain, None)
        self._write(memoryview(len(plain).to_bytes(_LENGTH_BYTES) + sealed))

    def hear(self, kind: type[T]) -> T:
        size = int.from_bytes(self._read(self._buffer[:_LENGTH_BYTES]))
        if size > _MESSAGE_BYTES:
            raise Tampered(f"a message claims to have {size} bytes")
        plain = memoryview(bytearray(size))
        self._open(self._read(memoryview(bytearray(size + _TAG_BYTES))), plain)
        return msgspec.msgpack.decode(plain, type=kind)

    def send(self, record: memoryview) -> None:
        sealed = self._buffer[: len(record) + _TAG_BYTES]
        self._out.cipher.encrypt_into(self._out.next_nonce(len(record)), record, None, sealed)
        self._write(sealed)

    def receive(self, record: memoryview) -> None:
        """Fill `record`, which must be as long as the one that was sent."""
        self._open(self._read(self._buffer[: len(record) + _TAG_BYTES]), record)

    def _open(self, sealed: memoryview, plain: memoryview) -> None:
        self._seconds_left()  # This process may have been frozen since the bytes came.
        try:
            self._in.cipher.decrypt_into(self._in.next_nonce(len(plain)), sealed, None, plain)
        except InvalidTag:
            raise Tampered("a record was changed on the way") from None

    def _write(self, data: memoryview) -> None:
        while data:
            self._limit(socket.SO_SNDTIMEO)
            try:
                data = data[self._socket.send(data) :]
            except BlockingIOError:
                continue

    def _read(self, data: memoryview) -> memoryview:
        rest = data
        while rest:
            self._limit(socket.SO_RCVTIMEO)
            try:
                count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                continue
            if not count:
                raise ConnectionError("the connection closed")
            rest = rest[count:]
        return data

    def _limit(self, option: int) -> None:
        """With the kernel's time-out, a record takes one call. Python's would split it up."""
        microseconds = math.ceil(min(self._seconds_left(), 3600) * 1e6)
        timeval = struct.pack("ll", *divmod(microseconds, 10**6))
        self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def _seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("its time ran out")
        return left


def _duplicate(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection.dup()


def _keep_alive(connection: socket.socket) -> None:
    """Have the kernel end an idle connection to a host that has vanished."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, math.ceil(GIVE_UP_SECONDS / 3))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 2)
