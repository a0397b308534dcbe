"""What a node asks of its ranks, and what they answer. It is plain data, so it can cross a pipe.

The commands that move blocks between nodes are in `transfer/commands.py`.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from msgspec import Struct

from engine.plan import StepPlan
from kv_cache.keys import BlockRef
from kv_cache.tiers.health import TierStats
from kv_cache.tiers.news import TierReport
from protocol.peers import RankEndpoint

T = TypeVar("T")


class Command(Struct, tag=True, kw_only=True):
    """Only `Run` goes to every rank. The others go to the ranks that own a share of the cache."""

    home: int | None = None
    """If set, it goes only to the ranks of this home."""

    @property
    def is_for_every_stage(self) -> bool:
        """If not, it is for the last, which alone uses the disk and remote tiers."""
        return True

    def join(self, stages: list["Result"], heads: range) -> list["Result"]:
        """What to make of the results of the ranks that hold these heads, one for each stage."""
        return stages


class Run(Command):
    plan: StepPlan


class _OfTier(Command):
    tier: str
    refs: list[BlockRef]

    @property
    def is_for_every_stage(self) -> bool:
        return self.tier == "host"


class LookUp(_OfTier):
    pass


class Fetch(_OfTier):
    pass


class Store(Command):
    refs: list[BlockRef]
    stamp: float
    confirmed: bool = False

    @property
    def is_for_every_stage(self) -> bool:
        return not self.confirmed


class GetTierStats(Command):
    pass


class GetTierReports(Command):
    doubts: dict[str, list[BlockRef]]


class EmptyHostTier(Command):
    """It first waits for the pending stores to every tier, so that none of them lands later."""


class Flush(Command):
    """Finish the pending stores and close the tiers, because the node is about to end."""


TierCommand = LookUp | Fetch | Store | GetTierStats | GetTierReports | EmptyHostTier | Flush


class Result(Struct, omit_defaults=True):
    """One rank's answer. Each command fills only the fields that concern it."""

    cause: str | None = None
    """Set if the command failed, wholly or (after `count` blocks) in part."""
    detail: str = ""
    may_land: bool = False
    """The failed transfer is still under way. `Settle` waits for its end."""
    count: int = 0
    moved: int = 0
    """Bytes that this rank took out of its inbox."""
    checksums: list[list[int]] = []
    """[local head][block]. A stage gives only its terms of each, which `Command.join` adds."""
    present: list[bool] = []
    transports: list[str] = []
    seconds: float = 0.0
    endpoint: RankEndpoint | None = None
    tiers: dict[str, TierStats] = {}
    reports: dict[str, TierReport] = {}


Handler = Callable[[Command], Future[Result]]
"""Starts a command on one rank, without waiting for it."""


def result_of(future: Future[T], wrap: Callable[[T], Result] | None = None) -> Future[Result]:
    """A future of `wrap(value)`, or of an empty result. An error passes through."""
    answer: Future[Result] = Future()

    def done(ended: Future[T]) -> None:  # a closure over `future` would be a reference cycle
        try:
            value = ended.result()
            answer.set_result(wrap(value) if wrap else Result())
        except Exception as error:
            answer.set_exception(error)

    future.add_done_callback(done)
    return answer
