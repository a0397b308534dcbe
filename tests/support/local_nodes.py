"""Real nodes on the test's own event loop, so that it can put a fault inside them."""

import asyncio
import socket
import threading
import uuid
from contextlib import ExitStack, asynccontextmanager
from math import inf
from unittest.mock import patch

import httpx
from msgspec.structs import replace
from starlette.websockets import WebSocket

from api.http.server import Server
from api.model.files import ModelFiles
from decode_node.service import DecodeService
from engine.ranks.commands import Run
from engine.ranks.pipe import STARTED
from engine.sampling.sampler import Sampler
from node.app import create_node_app
from node.rank_main import start_rank
from node.roles import Roles
from node.settings import NodeSettings
from node.startup import start_node
from prefill_node.service import PrefillService
from protocol.jobs import Choice, Job, Sampling
from protocol.link import Accepted
from protocol.wire import FromPeer
from tests.support.checkpoints import tiny_model
from tests.support.cluster import PLAIN_HTTP

PATIENCE = 60


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def job_for(prompt, choices=1, salt=None, output=(), targets=None, **sampling):
    name = uuid.uuid4().hex
    return Job(
        id=name,
        prompt=prompt,
        sampling=Sampling(**{"seed": 0, "max_tokens": 4, "temperature": 0} | sampling),
        choices=[Choice(index, list(output)) for index in range(choices)],
        cache_salt=salt or name,
        targets=targets,
    )


class Asked:
    """One job. Awaiting it gives the account."""

    def __init__(self, node, job, source):
        self.tokens, self.failure = [], None
        self.choices = {choice.index: [] for choice in job.choices}
        """Each one's whole tokens, with their logprobs if the job asks for them."""
        self._node = node
        node.check(job)
        handoff = source and node.decode.handoff(job, source)
        self.running = node.start(job, self, handoff, node.prefill.lease(job))

    def on_served(self, job, served):
        self.served, self.scores = served, list(served.prompt_logprobs or [])

    def on_drafts(self, job, counts):
        self.served.account.speculation += counts

    def on_token(self, job, token):
        self.tokens.append(token.id)
        self.choices[token.choice].append(token)

    def on_failure(self, job, failure):
        self.failure = failure

    def __await__(self):
        yield from until(lambda: self.running not in self._node.jobs).__await__()
        assert self.failure is None
        return self.served.account


class RankThread:
    """A real rank in place of a `RankProcess`, which would take seconds to import torch."""

    silence = -inf

    @classmethod
    async def spawn(cls, module, index, node_id):
        rank = cls()
        rank.index = index
        return rank

    def send(self, number, message):
        options, setup = message
        self._start = asyncio.to_thread(start_rank, NodeSettings(**options), setup, self.index)

    async def expect(self, expected):
        if expected == STARTED:
            self.rank, self._handle = await self._start
            self.weight_bytes = self.rank.weight_bytes

    def call(self, command):
        is_step = isinstance(command, Run)
        future = self.rank.run(command.plan, None) if is_step else self._handle(command)
        return asyncio.wrap_future(future)

    async def listen(self):
        await asyncio.Future()

    def kill(self):
        pass


def _peer_link_only(node):
    async def app(scope, receive, send):
        await (websocket := WebSocket(scope, receive, send)).accept()
        await node.prefill.serve_peer(Accepted(websocket))

    return app


class LocalNode:
    def __init__(self, node, ranks, http, server, duties):
        self.node, self.ranks, self.http = node, ranks, http
        self._server, self._duties, self.is_killed = server, duties, False
        self.core, self.scheduler = node.core, node.core.engine._scheduler
        info = node.core.info
        self.source = FromPeer(id=info.id, url=info.url, transfer="push", tiers=info.tiers)
        self.stepping = threading.Event()
        """While it is clear, the compute thread hangs at the end of its step."""
        self.stepping.set()
        run = ranks.first._runner.run
        ranks.first._runner.run = lambda *step: (run(*step), self.stepping.wait())[0]

    def ask(self, prompt, source=None, **how):
        return Asked(self.node, job_for(prompt, **how), source)

    def lease(self, prompt, salt):
        """Returns the export, and where to pull it from."""
        job = replace(job_for(prompt, salt=salt), kv_transfer_params={"do_remote_decode": True})
        export, voucher = self.node.prefill.lease(job)
        self.core.engine.add(export)
        return export, self.node.decode.redeem(voucher)

    def kill(self):
        """It runs no more steps, and its port and its links close."""
        self.is_killed = True
        for duty in self._duties:
            duty.cancel()
        self._server.stop(0)

    async def empty_cache(self):
        """Evict all of the paged cache, once the tiers have what they were given."""
        await until(lambda: self.holds_nothing)
        threads = [other.rank for other in self.ranks._others if isinstance(other, RankThread)]
        for rank in (self.ranks.first, *threads):
            assert rank.inbox is None or rank._tiers.flush(PATIENCE)
        pool = self.scheduler.cache.pool
        pool.release([pool.take(block % pool.homes) for block in range(pool.size)])

    def count(self, name, **labels):
        return self.core.metrics.registry.get_sample_value(f"kvrelay_{name}_total", labels)

    @property
    def holds_nothing(self):
        status = self.node.status()
        return not (
            status.kv_blocks_in_use or status.inbox_set_aside or self.node.prefill._exports.live
        )


@asynccontextmanager
async def local_node(name, model=None, lean=False, **options):
    """A `lean` node starts no process: its ranks are threads, and it serves only its peers."""
    usual = {"threads": 1, "nixl_devices": "lo", "max_model_len": 512, "kv_cache_tokens": 2048}
    settings = NodeSettings(model=str(model or tiny_model()), node_id=name, **usual | options)
    files = ModelFiles.load(settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        services = Roles(PrefillService, DecodeService)
        with ExitStack() as patches:
            if lean:
                patches.enter_context(patch("engine.ranks.group.RankProcess", RankThread))
                patches.enter_context(patch.object(Sampler, "warm_up"))
            node, ranks = await start_node(settings, "decode", listener, files, services)
        app = _peer_link_only(node) if lean else create_node_app(node, files)
        server = Server(app, listener, settings.cluster_secret)
        serving = asyncio.create_task(server.serve())
        duties = [
            asyncio.create_task(duty) for duty in (node.core.engine.run(), node.watch_progress())
        ]
        async with httpx.AsyncClient(base_url=node.core.info.url, **PLAIN_HTTP) as http:
            local = LocalNode(node, ranks, http, server, duties)
            try:
                yield local
                if not local.is_killed:
                    await until(lambda: local.holds_nothing)
                    assert not any(duty.done() for duty in duties)
            finally:
                local.stepping.set()
                local.kill()
                await serving
                ranks.kill()
                if not lean:
                    app.state.sandbox.close()
                node.core.engine.sampler.close()
