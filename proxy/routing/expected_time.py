"""The default policy: the nodes on which a request is expected to cost the least time."""

from heapq import nlargest, nsmallest
from operator import attrgetter

from proxy.member import Member
from proxy.routing import costs
from proxy.routing.policy import Demand

SHORTLIST = 16


class ExpectedTime:
    """Equal costs go to the node that was chosen longest ago, so that every cache gets used."""

    def prefill(self, demand: Demand, nodes: list[Member]) -> Member:
        return min(
            _shortlist(demand, nodes), key=lambda node: (costs.computing(demand, node), node.turn)
        )

    def decode(self, demand: Demand, nodes: list[Member], prefill: Member | None) -> Member:
        def cost(node: Member) -> tuple[float, int]:
            if prefill is None:
                prompt = costs.staying(demand, node)
            else:
                prompt = costs.handing_off(demand, node, prefill)
                if demand.may_stay:
                    prompt = min(prompt, costs.staying(demand, node))
            return prompt + costs.streaming(demand, node), node.turn

        return min(_shortlist(demand, nodes), key=cost)


def _shortlist(demand: Demand, nodes: list[Member]) -> list[Member]:
    """In a large fleet only the least busy nodes and those with the most cached are priced."""
    if len(nodes) <= 2 * SHORTLIST:
        return nodes
    held = demand.held
    holders = [node for node in nodes if node in held]
    idlest = nsmallest(SHORTLIST, nodes, key=attrgetter("busy_seconds", "turn"))
    return idlest + nlargest(SHORTLIST, holders, key=held.__getitem__)
