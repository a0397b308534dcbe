"""The routes that clients call, over any back end."""

import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

import msgspec
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.call import Call, Service
from api.endpoints.routes import POSTS
from api.http.browsers import BrowserGuard
from api.http.exchange import until_hang_up
from api.http.failures import error_response, failure_of, speaks_anthropic
from api.http.intake import Intake
from api.http.strangers import StrangerGuard
from api.models import Models
from api.openapi.description import describe
from api.openapi.page import app_with_docs
from api.preparer import no_such_model
from api.settings import ServiceSettings
from api.stored.plans import Plans
from api.stored.routes import response_routes
from api.stored.service import StoredResponses, Turn
from api.stored.store import Store
from api.tenants.directory import Tenants
from api.tenants.guard import LimitHeaders, require_client
from api.tenants.limits import HEADERS as LIMIT_HEADERS
from protocol.errors import ApiError, Failure, error_name
from telemetry.tracing import entry_stage

OnRefused = Callable[[dict[str, Any]], None]

_VERSION = version("kvrelay")
_PLAIN_ID = re.compile(rb"[!-~]{1,256}")


class Model(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "kvrelay"
    root: str
    """The id or folder that its nodes were started with."""
    max_model_len: int


class ModelList(msgspec.Struct):
    data: list[Model]
    object: Literal["list"] = "list"


_GETS: dict[str, tuple[str, type]] = {
    "/v1/models": ("List the models' names", ModelList),
    "/v1/models/{model}": ("Describe a model", Model),
}


def create_app(
    settings: ServiceSettings,
    models: Models,
    *,
    on_node: bool = False,
    on_refused: OnRefused | None = None,
    store: Store | None = None,
) -> FastAPI:
    """Make the app that the proxy and the nodes share. The caller adds its own routes.

    `app.state.sandbox` starts with the first request, unless the caller starts it sooner.
    On a node, routers may pass `kv_transfer_params`. If a request that carries them is refused
    before it reaches the back end, `on_refused` gets them, on the event loop, to release their KV.
    With a `store` for responses, serve inside `app.state.responses.running()`.
    """
    app = app_with_docs()
    tenants = app.state.tenants = Tenants(settings, on_node=on_node)
    guard = require_client(tenants, settings.cluster_secret if on_node else None)
    intake = Intake(settings.max_body_size)
    stored = StoredResponses(settings, store, Plans(models, tenants.metered)) if store else None
    app.state.responses = stored
    app.state.sandbox = models.preparation.sandbox
    service = Service(models, stored, tenants, settings.sse_keep_alive)
    created = int(time.time())

    async def post(route: str, request: Request) -> ASGIApp:
        request_id = request.scope["request_id"]
        stage = entry_stage(f"POST {route}", request_id, request.headers)
        try:
            caller = await guard(request)
            if POSTS[route].plan:
                tenants.usage.admit(caller.tenant, request.scope)
            async with intake.body(request, caller.tenant.name) as body:
                call = Call(service, route, request_id, caller, stage, body)
                prepared = await prepare(call, request)
            return await call.answer(prepared)
        except Exception as error:
            stage.end(error_name(error))
            raise

    async def prepare(call: Call, request: Request) -> Turn | ASGIApp:
        try:
            async with until_hang_up(request.receive):
                return await call.prepare()
        except Exception:
            if on_node and on_refused and (params := await call.handoff()):
                on_refused(params)
            raise

    async def get_models(request: Request) -> Response:
        tenant = (await guard(request)).tenant
        offered = [each for each in models.listings() if tenant.may_use(each.names)]
        found = {
            name: Model(id=name, created=created, root=each.root, max_model_len=each.max_model_len)
            for each in offered
            if each.max_model_len
            for name in each.names
        }
        body: Model | ModelList = ModelList([*found.values()])
        if asked := request.path_params.get("model"):
            if asked not in found:
                raise no_such_model(
                    asked, [each.names[0] for each in offered if each.max_model_len]
                )
            body = found[asked]
        return Response(msgspec.json.encode(body), media_type="application/json")

    @app.get("/version", tags=["Clients"])
    async def get_version() -> dict[str, str]:
        """kvrelay's version."""
        return {"version": _VERSION}

    app.router.routes[:0] = [
        *(Route(route, partial(post, route), methods=["POST"]) for route in POSTS),
        Route("/v1/models", get_models),
        Route("/v1/models/{model:path}", get_models),
    ]
    if stored:
        app.include_router(response_routes(stored, guard))
    secured = settings.needs_key or bool(on_node and settings.cluster_secret)
    describe(app, _GETS, secured)
    for kind in (ApiError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _handle_error)
    reader = require_client(tenants, settings.cluster_secret) if secured else None
    app.add_middleware(StrangerGuard, settings, guard, reader)
    app.add_middleware(BrowserGuard, settings, secured)
    if settings.tenants:
        app.add_middleware(LimitHeaders)
    app.add_middleware(_Envelope)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sorted(settings.origins),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After", *LIMIT_HEADERS],
        )
    return app


async def _handle_error(connection: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:])) or None
        return error_response(
            Failure(400, f"Invalid {param or 'body'}: {first['msg']}.", param=param)
        )
    if isinstance(error, ClientDisconnect):
        return error_response(Failure(400, "The client left before its request was read."))
    failure = failure_of(error, connection.scope.get("request_id", ""))
    if not isinstance(error, HTTPException):
        return error_response(failure)
    asked = f"{connection.scope.get('method', 'GET')} {connection.scope['path'][:200]}"
    response = error_response(Failure(failure.status, f"{failure.message}: {asked}"))
    response.headers.update(error.headers or {})
    return response


class _Envelope:
    """Gives every response its X-Request-Id, and turns an unforeseen error into JSON."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        id = given if _PLAIN_ID.fullmatch(given) else b"req_" + secrets.token_hex(12).encode()
        scope["request_id"] = id.decode()
        started = False

        def send_with_id(message: Message) -> Any:  # A coroutine would cost time at every token.
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", id)]
                if speaks_anthropic(scope["path"]):
                    message["headers"].append((b"request-id", id))
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            failure = failure_of(error, id.decode())
            if not started:  # otherwise the server cuts the unfinished response off
                await error_response(failure)(scope, receive, send_with_id)
