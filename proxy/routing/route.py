"""Where a job runs."""

from dataclasses import dataclass

from proxy.fleet.member import Member
from proxy.routing.policy import Demand


@dataclass(slots=True)
class Route:
    demand: Demand
    decode: Member
    prefill: Member | None = None
    ranges: tuple[tuple[Member, int], ...] = ()
    """If the prompt is split: each node and where its range ends. The first is `prefill`."""
    is_safe: bool = True
    """The job is expected to meet its first-token target with time to spare."""
    late: bool = False
    """The job is expected to miss its first-token target."""
    has_room: bool = True
    """Its nodes have little else to do. A late job waits in the proxy until they do."""

    def rows(self) -> list[tuple[Member, int, int]]:
        """Each node that computes a part of the prompt, with the start and the end of that part."""
        demand, first = self.demand, self.prefill or self.decode
        start = demand.tokens - min(demand.missing(first), demand.missing(self.decode))
        rows = []
        for node, end in (*self.ranges, (self.decode if self.ranges else first, demand.tokens)):
            rows.append((node, start, end))
            start = end
        return rows
