"""Which ranks a block command goes to, and how the answers of a node's stages become one."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import islice

from engine.ranks.commands import Command, Result
from engine.topology import Topology
from kv_cache.layout import KVLayout

Call = Callable[[int, Command], Awaitable[Result]]
"""Starts a command on the rank with this index."""


class Dispatch:
    def __init__(self, topology: Topology, layout: KVLayout, call: Call) -> None:
        self._call = call
        self._has_stages = topology.stages > 1
        # The last stage has the first ranks. A column is one of them, and its like in each stage.
        size = topology.tensor_size
        self._columns = [
            (topology.share(layout, rank), range(rank, topology.ranks, size))
            for rank in topology.owners(layout)
            if rank < size
        ]

    def ask(self, command: Command) -> asyncio.Future[list[Result]]:
        """The results, in the order of the heads."""
        columns = [
            (share.heads, ranks if command.is_for_every_stage else ranks[:1])
            for share, ranks in self._columns
            if command.home in (None, share.home.number)
        ]
        calls = asyncio.gather(*(self._call(r, command) for _, ranks in columns for r in ranks))
        if not self._has_stages:
            return calls

        async def join() -> list[Result]:
            results = iter(await calls)
            joined = (command.join([*islice(results, len(ranks))], h) for h, ranks in columns)
            return [result for column in joined for result in column]

        return asyncio.ensure_future(join())
