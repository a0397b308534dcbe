"""A node's process and a proxy's, wired as their `main` wires them."""

import asyncio
from functools import cache
from types import SimpleNamespace

import msgspec
from pydantic import SecretStr

from decode_node.service import DecodeService
from engine.engine import Engine
from kv_cache.holdings import Holdings
from kv_cache.manager import CacheManager
from node.backend import LocalBackend
from node.core import NodeCore
from node.main import _drain
from node.membership import stay_joined
from node.roles import Roles
from node.service import Node
from node.settings import NodeSettings
from prefill_node.service import PrefillService
from protocol.link import Accepted
from protocol.wire import NodeInfo
from proxy.models.joining import Joining
from proxy.node_links import NodeLinks
from proxy.settings import ProxySettings
from tests.simulation.loop import Process
from tests.simulation.model import VOCAB, Sampler
from tests.simulation.ranks import Ranks
from tests.simulation.scenario import CONTEXT
from tests.support.catalog import bare_catalog

# Short time-outs, since a seed's cost is mostly that of its heartbeats.
PEER_TIMEOUT = 1.0
NODE_WAIT_TIMEOUT = 2.0
LEASE_SECONDS = 1.0


@cache
def _usual(kind):
    return kind.model_construct(
        model="model",
        cluster_secret=SecretStr("secret"),
        peer_timeout=PEER_TIMEOUT,
        node_wait_timeout=NODE_WAIT_TIMEOUT,
        lease_seconds=LEASE_SECONDS,
        stall_timeout=1.5,
    )


class NodeHost:
    def __init__(self, world, shape, address):
        self.shape, self.process = shape, Process(world.loop, address)
        self.sending_links = []
        self._world = world
        self.process.context.run(self._start)

    def _start(self):
        world, shape, layout = self._world, self.shape, self._world.scenario.layout
        settings = _usual(NodeSettings).model_copy(update=shape.options)
        sampler, metrics = Sampler(world, shape.on_device), world.totals.node
        self.ranks = Ranks(world, self, settings, sampler)
        homes = layout.homes(settings.tensor_parallel_size, settings.enable_expert_parallel)
        info = NodeInfo(
            id=shape.name,
            incarnation=world.new_name(),
            url=f"http://{self.process.name}",
            pid=0,
            model="model",
            tokenizer="tokenizer",
            layout=msgspec.json.decode(msgspec.json.encode(layout)),
            max_model_len=CONTEXT,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            kv_blocks=shape.blocks * homes,
            kernels="simulated",
            tensor_parallel_size=settings.tensor_parallel_size,
            expert_parallel=settings.enable_expert_parallel,
            tiers=settings.tier_names,
            reports_holdings=True,
            follows_targets=True,
            computes_ranges=not layout.state_blocks,
        )
        holdings = Holdings(layout, settings.tier_names, homes, settings.shared_blocks(layout))
        engine = Engine(
            settings,
            layout,
            CacheManager(layout, shape.blocks, CONTEXT, holdings, homes),
            self.ranks,
            sampler,
            metrics,
            world.scenario.step_cost,
        )
        endpoints = [owner._mover.endpoint for owner in self.ranks.owners]
        core = NodeCore(settings, info, VOCAB, endpoints, engine, metrics, holdings)
        node = self.node = Node(core, shape.role, Roles(PrefillService, DecodeService))
        self.backend = LocalBackend(node)
        world.network.routes[self.process.name] = self.process, self._serve_peer

        self._stopped = asyncio.Event()
        server = SimpleNamespace(serve=self._stopped.wait, stop=self._stop_serving)
        joins = (stay_joined(node, f"http://proxy{i}") for i in range(world.scenario.proxies))
        for duty in (engine.run(), node.watch_progress(), *joins):
            self.process.spawn(duty).add_done_callback(world.duty_ended)
        self.process.spawn(_drain(node, server)).add_done_callback(self._drained)

    async def _serve_peer(self, websocket):
        await self.node.prefill.serve_peer(Accepted(websocket))

    def _stop_serving(self, seconds):
        self._world.network.routes[self.process.name] = self.process, None
        self._stopped.set()

    def _drained(self, task):
        task.result()
        self._world.loop.after(0, self._world.faults.drained, self)


class ProxyHost:
    def __init__(self, world, index):
        self.index, self.process = index, Process(world.loop, f"proxy{index}")
        settings = _usual(ProxySettings).model_copy(update=world.scenario.proxy_options)
        catalog = bare_catalog(settings, "tokenizer", world.totals.proxy)
        self.backend = catalog.own.versions[0].backend
        self.dispatcher = self.backend.dispatcher
        links = NodeLinks(settings, catalog, Joining(settings, catalog, world.loop.now))
        world.network.routes[self.process.name] = self.process, links.serve
        self.process.spawn(catalog.keep_time()).add_done_callback(world.duty_ended)
