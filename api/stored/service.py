"""POST /v1/responses where there is a store: recalls earlier turns, and keeps the new one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import Struct, json, structs
from starlette.responses import Response
from starlette.types import ASGIApp

from api.address import Address
from api.endpoints.response_ids import is_response_id
from api.endpoints.responses import Lookup, ResponsePlan
from api.http.exchange import Exchange
from api.models import Target
from api.preparer import RequestContext
from api.settings import ServiceSettings
from api.stored.background import Background
from api.stored.exchanges import EventStream, StoringExchange
from api.stored.history import TURNS_PER_READ, History
from api.stored.plans import ROUTE, Plans, stored_plan
from api.stored.records import fields_of
from api.stored.store import Key, Store
from telemetry.tracing import Stage


class Turn(NamedTuple):
    """A request that is ready to run."""

    answer: Callable[[Stage], Awaitable[ASGIApp]]


class _Modelled(Struct):
    model: str


class StoredResponses:
    def __init__(self, settings: ServiceSettings, store: Store, plans: Plans) -> None:
        self.store = store
        self.background = Background(store, plans, settings.peer_timeout)
        self._settings = settings

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Serve inside this block. At its end, unfinished responses are left to other proxies."""
        chores = asyncio.create_task(self.store.maintain())
        try:
            yield
        finally:
            await self.background.close()
            chores.cancel()
            with suppress(asyncio.CancelledError):
                await chores

    def history(self, caller: str) -> History:
        return History(self.store, caller, self._settings.max_body_size)

    async def continued(self, caller: str, address: Address) -> Address:
        """A later turn belongs to its conversation, and by default to the last turn's model."""
        previous = address.previous_response_id
        if not (previous and is_response_id(previous)):
            return address
        [record] = await self.store.read([Key(caller, previous)], "response", "opening")
        if record is None:  # `prepare` will say so.
            return address
        model = address.model or json.decode(record["response"], type=_Modelled).model
        return Address(model, previous, record["opening"] or previous.encode())

    async def prepare(
        self, caller: str, target: Target, opening: bytes, context: RequestContext, body: bytearray
    ) -> Turn:
        """Only the sandbox decodes a body. If it refers to stored items, it goes there twice."""
        context, turns = replace(context, has_store=True), list[str]()
        plan = await target.preparation.plan(ROUTE, context, body)
        if isinstance(plan, Lookup):
            history, previous = self.history(caller), plan.previous_response_id
            earlier, turns = await history.through(previous) if previous else ([], [])
            found = await history.find(plan.references)
            recalled = {
                "earlier": [item.json for item in earlier],
                "referenced": {id: item.json for id, item in found.items()},
            }
            context = replace(context, recalled=json.encode(recalled).decode())
            plan = await target.preparation.plan(ROUTE, context, body)
        place = {"earlier": json.encode(turns[:TURNS_PER_READ]), "opening": opening}
        return Turn(partial(self._answer, caller, target, plan, place))

    async def _answer(
        self, caller: str, target: Target, plan: ResponsePlan, place: dict[str, bytes], stage: Stage
    ) -> ASGIApp:
        key, keep_alive = Key(caller, plan.response.id), self._settings.sse_keep_alive
        if not plan.response.store:
            return Exchange(plan.reply(), target.backend, keep_alive, stage)
        given = place | {"input": plan.input.encode()}
        if not plan.response.background:
            return StoringExchange(
                plan.reply(),
                target.backend,
                keep_alive,
                stage,
                lambda: self.store.add(key, given | fields_of(plan.response)),
            )
        body, streamed = json.encode(plan.response), plan.streamed
        plan = structs.replace(plan, input="", streamed=True)  # Its events are always logged.
        given["plan"] = stored_plan(plan, target)
        await self.background.start(key, plan, target.backend, given | fields_of(plan.response))
        stage.end()
        return self.stream(key, 0) if streamed else Response(body, media_type="application/json")

    def stream(self, key: Key, start: int) -> EventStream:
        return EventStream(self.background.follow(key, start), start, self._settings.sse_keep_alive)
