"""A node's ranks, as its event loop sees them. The first runs in the node's own process."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from pydantic import SecretStr

from engine.plan import StepPlan
from engine.ranks.commands import Command, Handler, Result, Run
from engine.ranks.dispatch import Dispatch
from engine.ranks.pipe import IMPORTED, STARTED, RankLost, RankProcess
from engine.ranks.rank import Rank, RankSetup, Sample
from engine.settings import EngineSettings
from engine.topology import Topology
from protocol.wire import BEAT_SECONDS

T = TypeVar("T")
Settings = TypeVar("Settings", bound=EngineSettings)


class Ranks(Protocol):
    hidden_bytes: int
    """The size of one token's hidden state."""
    draft_share: float
    """The time of one pass of the ranks' drafter, as a share of the model's. 0 without one."""

    async def run(self, plan: StepPlan, sample: Sample[T] | None) -> T | None:
        """Run a step on every rank, and return what `sample(logits).read()` returns.

        Steps run in the order of the calls. A step may be started before the last one has ended.
        """

    def ask(self, command: Command) -> asyncio.Future[list[Result]]:
        """The results of the ranks that the command concerns, in the order of their heads."""


class RankGroup:
    def __init__(
        self,
        first: Rank,
        handle: Handler,
        others: list[RankProcess],
        topology: Topology,
        peer_timeout: float,
    ) -> None:
        self.first = first
        self.hidden_bytes = first.hidden_bytes
        self.draft_share = first.draft_share
        self._handle = handle
        self._others = others
        self.weight_bytes = max([first.weight_bytes, *(other.weight_bytes for other in others)])
        """Those of the fullest rank."""
        self._by_index = {other.index: other for other in others}
        self._dispatch = Dispatch(topology, first.cache.share.layout, self._call)
        listeners = (other.listen() for other in others)
        self._watching = asyncio.gather(self._count_silence(peer_timeout), *listeners)
        # If the event loop cancels it at its end, nobody reads the result, and asyncio would warn.
        self._watching.add_done_callback(lambda ended: ended.cancelled() or ended.exception())

    @classmethod
    async def start(
        cls,
        settings: Settings,
        setup: RankSetup,
        start_rank: Callable[[Settings, RankSetup, int], tuple[Rank, Handler]],
        node_id: str,
        peer_timeout: float,
        remote: Sequence[RankProcess] = (),
    ) -> Self:
        """Call `start_rank` for the first rank, and run its module as a process for each other.

        The `remote` ranks, of other hosts, are starting already. A rank that is silent for
        `peer_timeout` seconds counts as lost.
        """
        local = await spawn_ranks(start_rank.__module__, setup.topology.ranks_on(0)[1:], node_id)
        send_setup(local, settings, setup)
        others = [*local, *remote]
        first = asyncio.ensure_future(asyncio.to_thread(start_rank, settings, setup, 0))
        await asyncio.gather(first, *(other.expect(STARTED) for other in others))
        return cls(*first.result(), others, setup.topology, peer_timeout)

    async def while_whole(self, awaitable: Awaitable[T]) -> T:
        """Await it, but raise RankLost if a rank dies or freezes first."""
        task = asyncio.ensure_future(awaitable)
        either: list[asyncio.Future[Any]] = [task, self._watching]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._others and task.done() and task.exception():
            # A rank's death also fails the step, with an error from torch that names no rank.
            await asyncio.wait([self._watching], timeout=BEAT_SECONDS)
        if self._watching.done():
            self._watching.result()
        return task.result()

    async def run(self, plan: StepPlan, sample: Sample[T] | None) -> T | None:
        calls = [other.call(Run(plan)) for other in self._others]
        result = await asyncio.wrap_future(self.first.run(plan, sample))
        for call in calls:
            await call
        return result

    def ask(self, command: Command) -> asyncio.Future[list[Result]]:
        return self._dispatch.ask(command)

    def kill(self) -> None:
        for other in self._others:
            other.kill()

    def _call(self, rank: int, command: Command) -> asyncio.Future[Result]:
        if rank == 0:
            return asyncio.wrap_future(self._handle(command))
        return self._by_index[rank].call(command)

    async def _count_silence(self, peer_timeout: float) -> None:
        """It counts beats instead of reading a clock, so a pause of this process blames no rank."""
        if not self._others:
            await asyncio.Future()
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            for other in self._others:
                other.silence += BEAT_SECONDS
                if other.silence > peer_timeout:
                    raise RankLost(f"{other.name} has been silent for {other.silence:g} s")


async def spawn_ranks(module: str, indices: range, node_id: str) -> list[RankProcess]:
    """Run a module as a process for each of these ranks, until all wait for their setup."""
    ranks = [await RankProcess.spawn(module, index, node_id) for index in indices]
    await asyncio.gather(*(rank.expect(IMPORTED) for rank in ranks))
    return ranks


def send_setup(ranks: list[RankProcess], settings: EngineSettings, setup: RankSetup) -> None:
    options = settings.model_dump(mode="json")
    for name, value in settings:
        if isinstance(value, SecretStr):  # a dump turns secrets into stars
            options[name] = value.get_secret_value()
    for rank in ranks:
        rank.send(0, (options, setup))
