"""Puts the product's modules on the simulated clock and network, and runs seeds."""

import logging
import sys
import time
import uuid
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

from engine.engine import Engine
from engine.tier_source import HostTiersOfHomes
from node.metrics import NodeMetrics
from prefill_node.sending import SendingLink
from protocol.link import Dialled
from proxy.metrics import Metrics
from tests.simulation.loop import PROCESS, Promise
from tests.simulation.model import scores_of
from tests.simulation.ranks import WatchedInbox
from tests.simulation.world import World

PACKAGES = ("proxy", "node", "prefill_node", "decode_node", "transfer", "engine")
BORROW = Engine.borrow
BRING = HostTiersOfHomes._bring
REPORTED = (
    *("failovers", "routes", "prompt_tokens", "store_fallbacks", "loaded_tokens"),
    *("load_failures", "recomputed_tokens", "preemptions", "inbox_full", "moves"),
    *("drafted_tokens", "accepted_tokens"),
)
HASTY_SWITCHES = {
    "proxy.fleet.pools.REVIEW_SECONDS": 0.05,
    "proxy.fleet.switching.BUSY": 1e-6,
    "proxy.fleet.switching.EVIDENCE_SECONDS": 0.002,
    "proxy.fleet.switching.ROLE_DWELL_SECONDS": 0.05,
    "node.role.ROLE_DWELL_SECONDS": 0.05,
}
"""A seed's traffic is too light and too short to switch a node otherwise."""


class Totals:
    """Over all seeds. Nothing reads the metrics during a run, and making them anew is slow."""

    def __init__(self):
        self.counts, self.seconds = Counter(), 0.0
        self.node, self.proxy = NodeMetrics(), Metrics()

    def report(self):
        counts = self.counts.copy()
        for registry in (self.proxy.registry, self.node.registry):
            for family in registry.collect():
                for sample in family.samples if family.name[8:] in REPORTED else ():
                    if sample.name.endswith("_total"):
                        name = " ".join((family.name[8:], *sample.labels.values()))
                        counts[name] += int(sample.value)
        counts["simulated seconds"] = round(self.seconds)
        return +counts


class Simulator(ExitStack, logging.Handler):
    def __init__(self):
        ExitStack.__init__(self)
        logging.Handler.__init__(self)
        self.totals = Totals()
        self.world = None

    def run(self, seed, verbose=False, arrange=lambda scenario: None):
        """Returns what went wrong, if anything did. `arrange` may change what the seed drew."""
        self.world = World(seed, self.totals, verbose)
        arrange(self.world.scenario)
        with ExitStack() as patches:
            if self.world.scenario.theme == "switches":
                for target, value in HASTY_SWITCHES.items():
                    patches.enter_context(patch(target, value))
            return self.world.run()

    def emit(self, record):
        self.world.logged(record)

    def __enter__(self):
        def now():
            return self.world.loop.now

        def name(size=None):
            return self.world.new_name()

        # A module gets its own stand-in, since other threads of this process need the real thing.
        fakes = (
            ("time", time, SimpleNamespace(monotonic=now, time=now)),
            ("time", time.time, now),
            ("monotonic", time.monotonic, now),
            ("uuid", uuid, SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=name()))),
        )
        for module in [m for n, m in sys.modules.items() if n.partition(".")[0] in PACKAGES]:
            for attribute, real, fake in fakes:
                if vars(module).get(attribute) is real:
                    self.enter_context(patch.object(module, attribute, fake))
        for target, fake in {
            "prefill_node.leases.secrets": SimpleNamespace(token_hex=name),
            "prefill_node.service.SendingLink": self._sending_link,
            "protocol.link.GIVE_UP_SECONDS": 2.5,
            # The model's context is short, so its ranges, races and strides are too.
            "proxy.routing.ranges.FEWEST_BLOCKS": 1,
            "proxy.dispatch.moves.CATCH_UP_TOKENS": 4,
            "kv_cache.states.STRIDE_TOKENS": 4,
            "kv_cache.states.REWRITTEN_TOKENS": 2,
            "engine.engine.Engine.borrow": lambda *arguments: self._borrow(*arguments),
            "engine.tier_source.HostTiersOfHomes._bring": lambda *a: self._bring(*a),
            "engine.ranks.commands.Future": Promise,
            "engine.step_output.prompt_logprobs": scores_of,
            "engine.step_output.download": list,
            "engine.step_output.take_rows": lambda logits, rows: logits[rows],
            "decode_node.peers.Inbox": WatchedInbox,
        }.items():
            self.enter_context(patch(target, fake))
        self.enter_context(patch.object(Dialled, "open", lambda *a: self.world.network.dial(*a)))
        for logger in map(logging.getLogger, PACKAGES):
            self.enter_context(patch.multiple(logger, handlers=[self], propagate=False))
        return self

    def _borrow(self, engine, count, home):
        self.world.contended |= count > engine._scheduler.spare_in(home)
        return BORROW(engine, count, home)

    async def _bring(self, tiers, load, refs):
        result = await BRING(tiers, load, refs)
        self.world.contended |= result.cause == "full"
        if tiers._home_of(load) != load.request.sequence.home:
            self.world.counts["blocks from another home's host tier"] += result.count
        return result

    def _sending_link(self, *arguments):
        link = SendingLink(*arguments)
        for host in self.world.nodes:
            if host.process is PROCESS.get():
                host.sending_links.append(link)
        return link
