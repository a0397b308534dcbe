"""One request to a POST route: finds its model and version, and has it prepared for that one."""

from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp

from api.http.exchange import Exchange
from api.models import Models, Target
from api.preparer import RequestContext, no_such_model
from api.stored.plans import ROUTE as RESPONSES
from api.stored.service import StoredResponses, Turn
from api.tenants.directory import Tenants
from api.tenants.tenant import Caller
from protocol.errors import VERSION_GONE, ApiError
from telemetry.tracing import Stage

# A body is kept while its request runs, unless it is mostly padding. So the bounds on prompts
# bound the bodies too.
_KEPT_BYTES, _KEPT_BYTES_PER_TOKEN = 2**14, 32


@dataclass(frozen=True)
class Service:
    """What all calls share."""

    models: Models
    stored: StoredResponses | None
    tenants: Tenants
    keep_alive: float


@dataclass(frozen=True)
class Call:
    service: Service
    route: str
    request_id: str
    caller: Caller
    stage: Stage
    body: bytearray

    async def prepare(self) -> Turn | ASGIApp:
        """It can be cancelled, and starts nothing. Raises ApiError."""
        service = self.service
        target, conversation = await self._target()
        context = self._context(target)
        target = target._replace(backend=service.tenants.metered(target.backend))
        if service.stored and self.route == RESPONSES:
            owner = self.caller.owner
            return await service.stored.prepare(owner, target, conversation, context, self.body)
        result = await target.preparation.prepare(self.route, context, self.body)
        if isinstance(result, bytes):
            self.stage.end()
            return Response(result, media_type="application/json")
        exchange = Exchange(result, target.backend, service.keep_alive, self.stage)
        # Several prompts must fit together, or the 429 would name a time at which they still fail.
        service.tenants.usage.require_tokens(self.caller.tenant.name, exchange.prompt_tokens)
        return exchange

    async def answer(self, prepared: Turn | ASGIApp) -> ASGIApp:
        """If its version loses its last node before the first token, a request starts over."""
        while isinstance(prepared, Turn):
            try:
                prepared = await prepared.answer(self.stage)
            except ApiError as error:
                if error.failure.code != VERSION_GONE.code:
                    raise
                prepared = await self.prepare()
        if isinstance(prepared, Exchange):
            worth = _KEPT_BYTES + _KEPT_BYTES_PER_TOKEN * prepared.prompt_tokens
            prepared.start_over = self._start_over if len(self.body) <= worth else None
        return prepared

    async def handoff(self) -> Any:
        """The body's `kv_transfer_params`, however wrong the rest of it is."""
        return await self.service.models.preparation.handoff(self._context(), self.body)

    def _context(self, target: Target | None = None) -> RequestContext:
        length, names = (target.max_model_len, target.names) if target else (0, [])
        trace, tenant = self.stage.trace, self.caller.tenant
        return RequestContext(self.request_id, length, trace, tenant, names=names)

    async def _start_over(self) -> Exchange:
        exchange = await self.answer(await self.prepare())
        assert isinstance(exchange, Exchange), "the same body gives the same kind of answer"
        return exchange

    async def _target(self) -> tuple[Target, bytes]:
        """Also returns the conversation's digest, which is empty if nothing depended on it."""
        models, stored, tenant = self.service.models, self.service.stored, self.caller.tenant
        if (sole := models.sole()) and tenant.may_use(sole.names):
            return sole, b""
        address = await models.preparation.address(self._context(), self.body)
        if stored and self.route == RESPONSES:
            address = await stored.continued(self.caller.owner, address)
        offered = [each.names for each in models.listings() if tenant.may_use(each.names)]
        for names in offered:
            if not address.model or address.model in names:
                # Different clients that open with the same words need not share a version.
                conversation = self.caller.owner.encode() + address.conversation
                return await models.choose(names[0], conversation), address.conversation
        raise no_such_model(address.model, [names[0] for names in offered])
