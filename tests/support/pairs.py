"""Nodes that the test pairs by itself, standing in for their proxy on the real link."""

import queue
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress

import msgspec
from pydantic import SecretStr
from websockets.exceptions import WebSocketException
from websockets.sync.server import serve

from benchmarks.servers import free_port
from protocol import wire
from protocol.jobs import Choice, Job, Sampling
from protocol.tls import cluster_tls
from tests.support.cluster import START_SECONDS, service, wait_until

SECRET = "a-secret-for-these-tests"


class Switchboard:
    def __init__(self):
        self.nodes = {}
        self.infos = {}
        self._links = {}
        self._frames = queue.SimpleQueue()

    def handle(self, link):
        name = (join := msgspec.msgpack.decode(link.recv(), type=wire.Join)).info.id
        link.send(msgspec.msgpack.encode(wire.Welcome(protocol=wire.PROTOCOL_VERSION)))
        self._links[name], self.infos[name] = link, join.info
        with suppress(WebSocketException):
            for data in link:
                frame = msgspec.msgpack.decode(data, type=wire.Frame)
                if frame.status:
                    link.send(msgspec.msgpack.encode(wire.Beat()))
                self._frames.put(frame)

    def ask(self, decode, prompt, prefill=None, transfer="push", salt=None, max_tokens=12):
        """Greedy tokens with their logprobs, and the account."""
        sampling = Sampling(seed=0, max_tokens=max_tokens, temperature=0, logprobs=0)
        name = uuid.uuid4().hex
        job = Job(
            id=name, prompt=prompt, sampling=sampling, choices=[Choice(0)], cache_salt=salt or name
        )
        peer = prefill and wire.FromPeer(id=prefill, url=self.infos[prefill].url, transfer=transfer)
        self._links[decode].send(msgspec.msgpack.encode(wire.Submit(job=job, handoff=peer)))
        tokens, served = [], {}
        while len(tokens) < max_tokens:
            frame = self._frames.get(timeout=60)
            assert not frame.failed and self.nodes[decode].process.poll() is None
            served |= dict(frame.served)
            tokens += [(token.id, token.logprob.value) for _, token in frame.tokens]
        return tokens, served[name].account

    def wait_idle(self):
        def held(node):
            return node.process.poll() is None and node.metrics()("kvrelay_kv_blocks_in_use")

        wait_until(lambda: not any(map(held, self.nodes.values())), 20, "blocks to be released")


@contextmanager
def nodes(model, **options_by_name):
    board, port = Switchboard(), free_port()
    with ExitStack() as stack:
        tls = cluster_tls(SecretStr(SECRET)).server
        server = serve(board.handle, "127.0.0.1", port, ssl=tls, ping_interval=None)
        stack.enter_context(server)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shared = {"proxy": f"http://127.0.0.1:{port}", "cluster_secret": SECRET, "wait": False}
        for name, options in options_by_name.items():
            node = service("decode", model, node_id=name, **shared, **options)
            board.nodes[name] = stack.enter_context(node)

        def joined():
            for node in board.nodes.values():
                assert node.process.poll() is None, node.log
            return board.infos.keys() == board.nodes.keys()

        wait_until(joined, START_SECONDS, "the nodes to join")
        yield board
