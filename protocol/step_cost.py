"""What a node's steps cost. The node learns it and sizes steps by it, and proxies route by it."""

from bisect import bisect_right
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

STREAMS_SHARE = 0.95
"""A node takes no new stream once its streams fill this much of the longest allowed step."""


class StepCost(Struct, frozen=True, kw_only=True):
    """In seconds. A step costs `step`, plus what each of its rows adds."""

    step: float
    """Mostly the time to read the weights."""
    stream: float
    """A row of one token."""
    token: float
    """Each token of a longer row."""
    context: float = 0.0
    """Each position whose KV a row reads."""
    pair: float = 0.0
    """Each pair of a query and a key, in a longer row."""
    jitter: float = 0.0
    """By how much a step with streams usually overruns its estimate."""
    quickest: float = 0.0
    """The least that a step has lately taken for each of its tokens, attention aside."""
    windows: tuple[tuple[int, float], ...] = ()
    """Each sliding window, with the share of the layers that have it."""
    drafts_read_kv: bool = False
    """Each draft reads its context's KV again, as it does in a GPU's graphs."""

    def seen(self, positions: float) -> float:
        """How many of these positions the average layer attends to."""
        hidden = 0.0
        for window, share in self.windows:
            hidden += share * max(0.0, positions - window)
        return positions - hidden

    def of_stream(self, context: float) -> float:
        return self.stream + self.context * self.seen(context)

    def of_draft(self, context: float) -> float:
        """A draft has logits, as a stream's token has, so it costs as much."""
        each = self.context if self.drafts_read_kv else self.pair
        return self.stream + each * self.seen(context)

    def of_row(self, start: int, tokens: int) -> float:
        if tokens <= 1:
            return tokens * self.of_stream(start)
        each = self.token + self.pair * self.seen(start + tokens / 2)
        return tokens * each + self.context * self.seen(start + tokens)

    def tokens_within(self, seconds: float, start: int, most: int) -> int:
        """The length of the longest row from `start` that costs at most `seconds`."""
        return bisect_right(range(1, most + 1), seconds, key=partial(self.of_row, start))

    def when_filled(self, room: float) -> "StepCost":
        """The costs in a step of which prompts are to take `room` seconds.

        A short row's arithmetic hides behind the reading of the weights, so `token` may have been
        learned as almost nothing. Yet no step gets through its tokens faster than `quickest`.
        """
        least = self.quickest * room / (room + self.step)
        return self if self.token >= least else replace(self, token=least)

    def can_keep(self, gap: float) -> bool:
        """Whether a gap target leaves time for more than a lone stream."""
        return self._shortest_useful_step <= gap

    def longest_beside_streams(self, gap: float) -> float:
        """How long a step may be planned to take, so that its streams keep this gap target."""
        if not self.can_keep(gap):
            # Short steps would cost throughput, and the target would be missed all the same.
            return 3 * self._shortest_useful_step
        # One overrun breaks every stream's gap, so leave as much margin as costs 4% of the time.
        cheap = 1 / (1 / gap + 0.04 / self.step)
        # Tokens also cross the proxy, whose delays the node cannot see.
        safe = min(cheap, 0.9 * gap, 0.95 * gap - 4 * self.jitter)
        return max(safe, 0.6 * gap, self._shortest_useful_step)

    def streams_within(self, gap: float, context: float) -> float:
        """How many streams of this length a node takes under a gap target."""
        room = STREAMS_SHARE * self.longest_beside_streams(gap) - self.step
        return room / self.of_stream(context)

    def longest_without_streams(self, first_token: float) -> float:
        """Long enough to be efficient, yet a new prompt need not wait long for its turn."""
        return max(first_token / 4, 8 * self.step)

    def per_round(self, stages: int) -> "StepCost":
        """The costs of a round: one step for each stage, which are all under way at once.

        It takes as long as one of them does, so its rows cost only a stage's share each.
        """
        if stages == 1:
            return self
        return replace(self.scaled(1 / stages), step=self.step, jitter=self.jitter)

    def scaled(self, factor: float) -> "StepCost":
        return StepCost(
            step=factor * self.step,
            stream=factor * self.stream,
            token=factor * self.token,
            context=factor * self.context,
            pair=factor * self.pair,
            jitter=factor * self.jitter,
            quickest=factor * self.quickest,
            windows=self.windows,
            drafts_read_kv=self.drafts_read_kv,
        )

    @property
    def _shortest_useful_step(self) -> float:
        return 1.25 * (self.step + self.stream)
