"""One seed's run: traffic under faults, then calm, in which all must be released and work again."""

import asyncio
import logging
import traceback
import zlib
from random import Random

from engine.errors import LoadFailure
from protocol.link import LinkError
from tests.simulation.clients import place
from tests.simulation.faults import Faults
from tests.simulation.hosts import NodeHost, ProxyHost
from tests.simulation.leaks import leaks
from tests.simulation.loop import PROCESS, Loop, Violation, require
from tests.simulation.model import VOCAB
from tests.simulation.network import Network
from tests.simulation.scenario import Scenario

PATIENCE = 20.0
"""Seconds for each stage, far beyond every time-out and fault."""


class World:
    def __init__(self, seed, totals, verbose=False):
        self.rng = Random(seed)
        self.scenario = Scenario(self.rng, seed)
        self.totals, self.counts, self.verbose = totals, totals.counts, verbose
        self.loop = Loop()
        self.network = Network(self)
        self.faults = Faults(self)
        self.agents, self.disk = {}, {}
        self.open_requests = set()
        self.digest = 0
        """Of every message and the time at which it arrived."""
        self.calm = True
        self.disturbed = self.contended = False
        self.suffered = set()
        self._names = 0

    def run(self):
        """Returns what went wrong, if anything did."""
        try:
            self.loop.run(self._story())
            for error in self.loop.unheard_errors():
                if not isinstance(error, LoadFailure | LinkError):
                    raise error
        except Violation as violation:
            return str(violation)
        except Exception:
            return traceback.format_exc(-6)
        finally:
            self.verbose = False
            self.totals.seconds += self.loop.now
            self.loop.close()
        return None

    async def _story(self):
        scenario = self.scenario
        self.say(f"\n{scenario}")
        self.proxies = [ProxyHost(self, index) for index in range(scenario.proxies)]
        self.nodes = [NodeHost(self, shape, shape.name) for shape in scenario.shapes]
        if self.chance(0.8):
            await self._until_none(self._absent, "the fleet does not form")

        self.calm = False
        for event in scenario.events:
            self.loop.after(event.at, self.faults.begin, event)
        clients = [asyncio.create_task(place(self, order)) for order in scenario.orders]
        done, waiting = await asyncio.wait(clients, timeout=PATIENCE, return_when="FIRST_EXCEPTION")
        for client in clients:
            if client in done:
                client.result()
        require(not waiting, f"requests never end: {sorted(self.open_requests)}")

        self.calm = True
        self.say("calm")
        changes = self.proxies[0].dispatcher.fleet.role_changes
        self.counts["roles switched by the load"] += sum(bool(each.reason) for each in changes)
        self.faults.end_all()
        if self.disturbed:
            await self._recover()
        await self._until_none(lambda: leaks(self), "a leak")

    async def _recover(self):
        """Sooner or later a new request must go through with no fallback, and its KV must move."""
        deadline = self.loop.now + PATIENCE
        while True:
            await self._until_none(self._absent, "the fleet does not recover")
            prompt = [self.rng.randrange(VOCAB) for _ in range(3)]
            order = self.scenario.new_order(f"probe-{self.new_name()}", prompt)
            probe = asyncio.create_task(place(self, order))
            await asyncio.wait([probe], timeout=PATIENCE)
            require(probe.done(), "requests never end: the probe")
            fleet = self.proxies[0].dispatcher.fleet
            always = self.scenario.proxy_options["disaggregate"] == "always"
            account = (served := probe.result()) and served.account
            if account and not (account.load_failures or account.failovers):
                moved = account.prompt_tokens.computed == 1
                if moved or not (always and fleet.prefillers and fleet.decoders):
                    return
            require(self.loop.now < deadline, f"hand-offs do not resume: {account}")
            await asyncio.sleep(0.3)

    def _absent(self):
        for proxy in self.proxies:
            ready = {member.info.incarnation for member in proxy.dispatcher.fleet.ready}
            for host in self.nodes:
                if host.node.core.info.incarnation not in ready:
                    yield f"{proxy.process.name} lacks {host.process.name}"

    async def _until_none(self, complaints, what):
        deadline, pause = self.loop.now + PATIENCE, 3 * self.scenario.latency
        while True:
            await asyncio.sleep(pause)
            if not any(complaints()):
                return
            if self.loop.now > deadline:
                raise Violation(f"{what}: {'; '.join(complaints())}")
            pause = min(0.3, pause * 3)

    # For the parts.

    def chance(self, share):
        return self.rng.random() < share

    def delay(self):
        """Of a message, a copy or a rank's answer. A few take ten times as long."""
        share = self.rng.random()
        return self.scenario.latency * (share if share > 0.05 else 200 * share)

    def guess(self, seed, choice, position, most):
        """The next tokens of an answer, from which a drafter strays now and then."""
        [right] = [each.right for each in self.scenario.orders if each.job.sampling.seed == seed]
        tokens = right[choice][position : position + most]
        return [token.id if self.chance(0.8) else 0 for token in tokens]

    def strikes(self, hazard):
        share = self.scenario.hazards.get(hazard)
        return share is not None and not self.calm and self.rng.random() < share

    def happens(self, hazard):
        if struck := self.strikes(hazard):
            self.disturb(hazard)
        return struck

    def disturb(self, fault):
        self.disturbed = True
        self.suffered.add(fault)
        self.counts[fault] += 1
        self.say(f"fault: {fault}")

    def new_name(self):
        self._names += 1
        return f"n{self._names}"

    def record(self, data):
        self.digest = zlib.crc32(data, (self.digest + hash(self.loop.now)) % 2**32)

    def say(self, text):
        if self.verbose:
            print(f"{self.loop.now:9.4f} {PROCESS.get().name:6} {text}")

    def logged(self, record):
        if self.verbose:
            request = getattr(record, "request_id", "")
            self.say(f"{record.levelname} {request} {record.getMessage()}")
        if record.exc_info and record.levelno >= logging.WARNING:
            error = "".join(traceback.format_exception(record.exc_info[1], limit=-4))
            self.loop.after(0, require, False, f"an internal error: {record.getMessage()}\n{error}")

    def duty_ended(self, task):
        task.result()
        raise Violation(f"{task.get_coro().__qualname__} ended")
