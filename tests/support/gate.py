"""Stands between nodes and a proxy, to end every attempt at an exact token."""

import threading
from collections import Counter
from contextlib import contextmanager, suppress

import msgspec
from pydantic import SecretStr
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect
from websockets.sync.server import serve

from benchmarks.servers import free_port
from protocol import wire
from protocol.errors import Failure
from protocol.tls import cluster_tls

_OPEN = float("inf"), False


class Gate:
    """Nodes dial `url`. Until it is shut, it passes everything on."""

    def __init__(self, proxy_port, secret):
        self.tls = cluster_tls(SecretStr(secret))
        self._proxy_port = proxy_port
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._rule = _OPEN

    @contextmanager
    def shut(self, *, after, fail):
        """An attempt that begins meanwhile gets `after` tokens through, then fails or hangs."""
        self._rule = after, fail
        try:
            yield
        finally:
            self._rule = _OPEN

    def handle(self, node):
        url = f"wss://127.0.0.1:{self._proxy_port}{node.request.path}"
        with (
            suppress(OSError, WebSocketException),
            connect(url, proxy=None, ping_interval=None, **self.tls.dialling) as proxy,
        ):
            threading.Thread(target=_copy, args=(proxy, node), daemon=True).start()
            passed, rules = Counter(), {}
            for data in node:
                message = msgspec.msgpack.decode(data, type=wire.ToProxy)
                if isinstance(message, wire.Frame):
                    rules |= {job: self._rule for job, _ in message.served}
                    _cut(message, passed, rules)
                proxy.send(msgspec.msgpack.encode(message))


def _cut(frame, passed, rules):
    tokens, frame.tokens = frame.tokens, []
    for job, token in tokens:
        after, fail = rules[job]
        passed[job] += 1
        if passed[job] <= after:
            frame.tokens.append((job, token))
        if passed[job] == after and fail:
            frame.failed.append((job, Failure(500, "cut by the test")))


def _copy(source, target):
    with suppress(WebSocketException):
        for data in source:
            target.send(data)
    target.close()


@contextmanager
def gate(proxy_port, secret):
    between = Gate(proxy_port, secret)
    with serve(
        between.handle, "127.0.0.1", between.port, ssl=between.tls.server, ping_interval=None
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield between
