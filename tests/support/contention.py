"""Tenants that contend for the planner's fleet: the real dispatcher and real schedulers."""

import random
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from benchmarks.load.stats import meets
from benchmarks.load.workloads import Piece, Session, Turn
from planner.simulation import Simulation, Topology
from tests.support.profiles import profile_of

TARGETS = {"ttft": 2000, "itl": 100}


@dataclass
class Traffic:
    """One tenant's Poisson arrivals. Lengths vary by half either way."""

    rate: float
    prompt: int = 200
    output: int = 50
    share: float = 1.0
    start: float = 0.0
    end: float = float("inf")

    def arrivals(self, seconds, rng):
        at = self.start
        while (at := at + rng.expovariate(self.rate)) < min(seconds, self.end):
            yield at, *(round(n * rng.uniform(0.5, 1.5)) for n in (self.prompt, self.output))


class Contest:
    def __init__(self, seconds, *, auto, nodes=(1, 1), seed=0, profile=None, **tenants):
        rng, names = random.Random(seed), count()
        asked = sorted(
            (at, tenant, prompt, output)
            for tenant, traffic in tenants.items()
            for at, prompt, output in traffic.arrivals(seconds, rng)
        )
        simulation = Simulation(profile_of(**profile or {}), Topology(*nodes, 256, auto=auto))
        self.samples = {tenant: [] for tenant in tenants}
        self._seconds, admit = seconds, simulation.proxy.admit

        def admit_for_tenant(tracked, now):
            sample = simulation.answers[tracked.job.id].sample
            tenant = asked[sample.session][1]
            self.samples[tenant].append(sample)
            tracked.job = replace(tracked.job, tenant=tenant, share=tenants[tenant].share)
            admit(tracked, now)

        simulation.proxy.admit = admit_for_tenant
        simulation.clock.at(seconds, simulation.clock.stop)
        simulation.play(
            [Session((Turn((Piece(next(names), p),), o),), at=at) for at, _, p, o in asked]
        )

    def tokens(self, tenant, since=0.0, until=float("inf")):
        """A prompt counts when its first token comes."""
        return sum(
            sum(since <= at < until for at in sample.times)
            + sample.prompt_tokens * (since <= sample.times[0] < until)
            for sample in self.samples[tenant]
            if sample.times
        )

    def on_target(self, tenant):
        """The share of its requests that met both targets, of those that had the time to."""
        due = [s for s in self.samples[tenant] if s.planned < self._seconds - 2]
        return sum(bool(s.times) and meets(s, TARGETS) for s in due) / len(due)
