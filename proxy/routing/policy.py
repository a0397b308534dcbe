"""What a routing policy is given, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from proxy.fleet.forecast import Streams
from proxy.fleet.member import Member


@dataclass(slots=True, frozen=True)
class Demand:
    tokens: int
    """How many tokens need their KV before the next one can be sampled."""
    output: float
    """How many more tokens each choice is expected to generate."""
    choices: int
    held: Mapping[Member, int]
    """How many of `tokens` each node is thought to have cached; the most first."""
    may_stay: bool
    """Whether the decode node may compute the prompt although a prefill node is on offer."""
    group: str | None = None
    """The id that it shares with its request's other prompts."""

    def missing(self, node: Member) -> int:
        return max(1, self.tokens - self.held.get(node, 0))

    @property
    def streams(self) -> Streams:
        """An answer of one token never becomes a stream."""
        count = self.choices if self.output > 1 else 0
        return Streams(count, count * (self.tokens + self.output / 2), count * self.output)

    def short_of_blocks(self, node: Member) -> float:
        """The share of a node's cache that has to come free before the job fits. May be below 0."""
        states = node.state_tokens * (self.choices + 1)  # A snapshot is copied before it is used.
        needed = self.missing(node) + self.output * self.choices + states
        return (needed - node.free_tokens) / node.kv_tokens


class Policy(Protocol):
    """`nodes` is never empty, and each of them can take the job."""

    def prefill(self, demand: Demand, nodes: list[Member]) -> Member: ...

    def decode(self, demand: Demand, nodes: list[Member], prefill: Member | None) -> Member: ...
