"""Stands between a decode node and a prefill node, to put faults in at an exact moment.

Only their messages pass through it. The KV itself goes straight from one to the other over NIXL.
"""

import threading
from contextlib import contextmanager, suppress

import msgspec
from pydantic import SecretStr
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect
from websockets.sync.server import serve

from benchmarks.servers import free_port
from protocol.tls import cluster_tls


def overwrite(pid, address, data=b"\x55" * 16):
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        memory.seek(address)
        memory.write(data)


class Relay:
    """`on_chunk(message)` sees what the prefill node announces, and may return False to hold it."""

    def __init__(self, target_port, secret):
        self.tls = cluster_tls(SecretStr(secret))
        self.target_port = target_port
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.latest = {}
        """The last message of each kind, by ("decode" or "prefill", kind)."""
        self._lock = threading.Lock()
        self._held = []
        self._sockets = []
        self.reset()

    def reset(self):
        with self._lock:
            self.on_chunk = lambda chunk: True
            self.mute = False
            held, self._held = self._held, []
            for socket, data in held:
                with suppress(WebSocketException):
                    socket.send(data)

    @property
    def holding(self):
        return bool(self._held)

    def cut(self):
        for socket in self._sockets:
            socket.close()

    def address_of(self, chunk, index):
        """Where a sealed block of the first chunk lies, in the last rank of its holder."""
        pulled = chunk.get("blocks")
        hello = self.latest["prefill" if pulled else "decode", "Hello"]
        layout, rank = hello["info"]["layout"], hello["endpoints"][-1]
        layers = max(len(group["layers"]) for group in layout["groups"])
        size = (
            rank["heads"] * layers * layout["planes"] * layout["block_size"] * layout["width"] * 2
        )
        block = (pulled or self.latest["decode", "Begin"]["slots"])[index]
        return rank["cache" if pulled else "inbox"]["address"] + block * size

    def handle(self, decode):
        url = f"wss://127.0.0.1:{self.target_port}{decode.request.path}"
        with (
            suppress(OSError, WebSocketException),
            connect(url, proxy=None, ping_interval=None, **self.tls.dialling) as prefill,
        ):
            self._sockets = [decode, prefill]
            back = threading.Thread(target=self._pass_on, args=("prefill", prefill, decode))
            back.start()
            self._pass_on("decode", decode, prefill)
            back.join()

    def _pass_on(self, name, source, target):
        with suppress(WebSocketException):
            for data in source:
                message = msgspec.msgpack.decode(data)
                kind = message["type"]
                self.latest[name, kind] = message
                hook = self.on_chunk
                is_next = kind == "Chunk" and not (self.mute or self.holding)
                refused = is_next and hook(message) is False
                # Decided under the lock: one message held after a reset would hold all others.
                with self._lock:
                    behind = self.mute or (self.holding and kind != "Beat")
                    if name == "prefill" and (behind or (refused and hook is self.on_chunk)):
                        self._held.append((target, data))
                    else:
                        target.send(data)
        target.close()


@contextmanager
def relay(target_port, secret):
    between = Relay(target_port, secret)
    with serve(
        between.handle, "127.0.0.1", between.port, ssl=between.tls.server, ping_interval=None
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield between
        between.cut()
