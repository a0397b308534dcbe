"""Runs block commands on the ranks, and holds the blocks that they touch until they have ended."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from msgspec.structs import replace

from engine.errors import LoadFailure
from engine.plan import StepPlan
from engine.ranks.commands import Command, Result
from engine.ranks.group import Ranks
from kv_cache.keys import BlockRef
from kv_cache.pool import BlockPool

T = TypeVar("T")


class BlockIO:
    def __init__(self, ranks: Ranks, pool: BlockPool, released: Callable[[], None]) -> None:
        self._ranks = ranks
        self._pool = pool
        self._released = released

    def start(
        self, command: Command, refs: Sequence[BlockRef] = ()
    ) -> asyncio.Future[list[Result]]:
        """The future must not be cancelled. A caller that can be cancelled uses `ask`."""
        return self.start_on(command, [ref.block for ref in reversed(refs)])

    def start_on(self, command: Command, blocks: list[int]) -> asyncio.Future[list[Result]]:
        """If the blocks have one home, only its ranks get the command."""
        count = self._pool.homes
        if count > 1 and len(homes := {block % count for block in blocks}) == 1:
            command = replace(command, home=homes.pop())
        return self._holding(blocks, self._ranks.ask(command))

    def run_between_steps(self, plan: StepPlan, blocks: list[int]) -> asyncio.Future[None]:
        """Run a plan without rows on all ranks, after the steps that have been planned so far."""
        return self._holding(blocks, asyncio.create_task(self._ranks.run(plan, None)))

    async def ask(self, command: Command, refs: Sequence[BlockRef] = ()) -> list[Result]:
        return await asyncio.shield(self.start(command, refs))

    @contextmanager
    def scratch(self, count: int, home: int = 0) -> Iterator[list[int]]:
        """Borrow free blocks. They never get a key, so no request can find what they hold."""
        blocks = [self._pool.take(home) for _ in range(count)]
        try:
            yield blocks
        finally:
            self._pool.release(reversed(blocks))
            self._released()

    def _holding(self, blocks: list[int], work: asyncio.Future[T]) -> asyncio.Future[T]:
        self._pool.hold(blocks)

        def release(_: object) -> None:
            self._pool.release(blocks)
            self._released()

        work.add_done_callback(release)
        return work


def require_all(results: list[Result]) -> list[Result]:
    """Raise LoadFailure if any rank has failed, since a block is useless without all its heads."""
    for result in results:
        if result.cause:
            raise LoadFailure(result.cause, result.detail or result.cause)
    return results
