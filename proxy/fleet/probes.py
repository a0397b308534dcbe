"""Has one node send random blocks to another, for `kvrelay doctor`.

The orders go over the nodes' own links, so the caller has to reach only the proxy.
"""

import asyncio
import uuid
from typing import Literal

from protocol.errors import ApiError, Failure
from protocol.wire import Probed, ProbeLink, ProbeStore
from proxy.fleet.member import Member
from proxy.fleet.orders import Orders


class Probes:
    def __init__(self, through_store: bool) -> None:
        self._through_store = through_store
        # Probes run one at a time, so that they slow neither the requests nor each other much.
        self._turn = asyncio.Lock()

    async def run(self, orders: Orders, sender: Member, receiver: Member) -> Probed:
        if sender is receiver:
            raise ApiError(Failure(400, "A probe takes two different nodes.", "same_node"))
        for member in (sender, receiver):
            if not member.info.answers_probes:
                message = f"{member.id} is a vLLM worker, whose transfers are its own."
                raise ApiError(Failure(409, message, "not_probed"))
        async with self._turn:
            orders.require_up(sender, receiver)
            if self._through_store:
                return await self._store_and_load(orders, sender, receiver)
            return await orders.ask(receiver, ProbeLink(id=uuid.uuid4().hex, url=sender.info.url))

    async def _store_and_load(self, orders: Orders, sender: Member, receiver: Member) -> Probed:
        seed = uuid.uuid4().hex

        async def step(member: Member, name: Literal["store", "load", "delete"]) -> Probed:
            return await orders.ask(member, ProbeStore(id=uuid.uuid4().hex, step=name, seed=seed))

        try:
            steps = [await step(sender, "store")]
            if not steps[0].cause:
                steps.append(await step(receiver, "load"))
        finally:
            deleted = await step(sender, "delete")
        last = steps[-1] if steps[-1].cause else deleted
        measurements = [each for probed in steps for each in probed.measurements]
        return Probed(measurements=measurements, cause=last.cause, detail=last.detail)
