"""What a job is expected to cost on a node: its own seconds, plus those it delays others by.

Every figure comes from the nodes' measurements, so there is nothing to tune.
"""

from proxy.fleet.member import Member
from proxy.routing.policy import Demand


def computing(demand: Demand, node: Member) -> float:
    """The cost of waiting for the node's queue, and computing the tokens that it lacks.

    Those tokens count twice, since the next job waits for them too. So a prefix is computed a
    second time only to escape a queue that is clearly longer.
    """
    return node.backlog_seconds + 2 * demand.missing(node) * node.token_seconds


def staying(demand: Demand, node: Member) -> float:
    """The cost of computing the prompt on `node`. Its streams count only gaps that are too long."""
    if demand.may_stay and node.info.follows_targets:
        return computing(demand, node) / node.forecast.prompt_speed()
    # What a prefill node reports as running is mostly other nodes' prompts.
    streams = node.own_streams if node.status.role == "prefill" else node.streams
    compute = demand.missing(node) * node.token_seconds
    return computing(demand, node) + streams * max(0.0, compute - node.step_seconds)


def handing_off(demand: Demand, node: Member, prefill: Member) -> float:
    """The cost of computing the prompt on `prefill`, moving its KV, and the last token's step."""
    moving = node.seconds_to_receive(demand.missing(node))
    # The prefill node borrows what only the decode node has, instead of computing it.
    borrowed = max(0, demand.missing(prefill) - demand.missing(node))
    moving += borrowed * (node.transfer_seconds - 2 * prefill.token_seconds)
    return staying(demand, prefill) + prefill.bare_step_seconds + moving + node.step_seconds


def streaming(demand: Demand, node: Member) -> float:
    """The cost of the answer's steps, of slowing other streams, and of waiting for room."""
    batch = node.info.max_num_seqs
    # The share of the running streams that must end before there are enough slots, and blocks.
    for_slots = (node.streams + demand.choices - batch) / batch
    turnovers = max(0.0, for_slots, demand.short_of_blocks(node))
    slowing = node.streams * demand.choices * node.token_seconds
    if node.status.role == "prefill":  # Its steps are expected to be full of prompts.
        slowing += node.bare_step_seconds
    return demand.output * (node.step_seconds * (1 + turnovers) + slowing)
