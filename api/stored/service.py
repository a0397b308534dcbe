"""POST /v1/responses where there is a store: recalls earlier turns, and keeps the new one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import Raw, Struct, json, structs
from starlette.responses import Response
from starlette.types import ASGIApp

from api.endpoints.responses import Lookup, ResponsePlan
from api.http.exchange import Exchange
from api.preparation import Preparation, encode
from api.preparer import RequestContext
from api.settings import ServiceSettings
from api.stored.background import Background
from api.stored.exchanges import EventStream, StoringExchange
from api.stored.history import TURNS_PER_READ, History
from api.stored.log import cannot_resume
from api.stored.records import fields_of
from api.stored.store import Key, Store
from protocol.jobs import Backend
from telemetry.tracing import Stage

ROUTE = "/v1/responses"


class Turn(NamedTuple):
    """A request that is ready to run."""

    answer: Callable[[Stage], Awaitable[ASGIApp]]


class _StoredPlan(Struct):
    model: str
    tokenizer: str
    plan: Raw


class StoredResponses:
    def __init__(
        self,
        settings: ServiceSettings,
        store: Store,
        backend: Backend,
        preparation: Preparation,
        names: list[str],
        tokenizer: str,
    ) -> None:
        """`names` and the digest `tokenizer` say which responses this proxy can go on with."""
        self.store = store
        self.background = Background(store, backend, settings.peer_timeout, self._open_plan)
        self._settings = settings
        self._backend = backend
        self._preparation = preparation
        self._names = names
        self._tokenizer = tokenizer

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

    async def prepare(self, caller: str, context: RequestContext, body: bytearray) -> Turn:
        """Only the sandbox decodes a body. If it refers to stored items, it goes there twice."""
        context, turns = replace(context, has_store=True), list[str]()
        plan = await self._preparation.plan(ROUTE, context, body)
        if isinstance(plan, Lookup):
            history, previous = self.history(caller), plan.previous_response_id
            earlier, turns = await history.through(previous) if previous else ([], [])
            found = await history.find(plan.references)
            recalled = {
                "earlier": [item.json for item in earlier],
                "referenced": {id: item.json for id, item in found.items()},
            }
            context = replace(context, recalled=json.encode(recalled).decode())
            plan = await self._preparation.plan(ROUTE, context, body)
        return Turn(partial(self._answer, caller, plan, turns[:TURNS_PER_READ]))

    async def _answer(
        self, caller: str, plan: ResponsePlan, earlier: list[str], stage: Stage
    ) -> ASGIApp:
        key, keep_alive = Key(caller, plan.response.id), self._settings.sse_keep_alive
        if not plan.response.store:
            return Exchange(plan.reply(), self._backend, keep_alive, stage)
        given = {"input": plan.input.encode(), "earlier": json.encode(earlier)}
        if not plan.response.background:
            return StoringExchange(
                plan.reply(),
                self._backend,
                keep_alive,
                stage,
                lambda: self.store.add(key, given | fields_of(plan.response)),
            )
        body, streamed = json.encode(plan.response), plan.streamed
        plan = structs.replace(plan, input="", streamed=True)  # Its events are always logged.
        stored = _StoredPlan(plan.response.model, self._tokenizer, Raw(encode(plan)))
        given["plan"] = json.encode(stored)
        await self.background.start(key, plan, given | fields_of(plan.response))
        stage.end()
        return self.stream(key, 0) if streamed else Response(body, media_type="application/json")

    def stream(self, key: Key, start: int) -> EventStream:
        return EventStream(self.background.follow(key, start), start, self._settings.sse_keep_alive)

    def _open_plan(self, id: str, data: bytes) -> ResponsePlan:
        stored = json.decode(data, type=_StoredPlan)
        if stored.model not in self._names or stored.tokenizer != self._tokenizer:
            raise cannot_resume(id, f"it does not serve the same model, {stored.model!r}")
        plan: ResponsePlan = self._preparation.decode_plan(ROUTE, stored.plan)
        return plan
