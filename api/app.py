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

from api.endpoints.routes import POSTS
from api.http.browsers import BrowserGuard
from api.http.exchange import Exchange, Reply, until_hang_up
from api.http.failures import error_response, failure_of, speaks_anthropic
from api.http.intake import Intake
from api.http.strangers import StrangerGuard
from api.model.files import ModelFiles
from api.openapi.description import describe
from api.openapi.page import app_with_docs
from api.preparation import Preparation
from api.preparer import PreparerSettings, RequestContext
from api.settings import ServiceSettings
from api.stored.routes import response_routes
from api.stored.service import ROUTE as RESPONSES
from api.stored.service import StoredResponses, Turn
from api.stored.store import Store
from api.tenants.directory import Tenants
from api.tenants.guard import LimitHeaders, require_client
from api.tenants.limits import HEADERS as LIMIT_HEADERS
from protocol.errors import ApiError, Failure, error_name
from protocol.jobs import Backend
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
    """The id or folder that the server was started with."""
    max_model_len: int


class ModelList(msgspec.Struct):
    data: list[Model]
    object: Literal["list"] = "list"


_GETS: dict[str, tuple[str, type]] = {
    "/v1/models": ("List the model's names", ModelList),
    "/v1/models/{model}": ("Describe the model", Model),
}


def create_app(
    settings: ServiceSettings,
    files: ModelFiles,
    backend: Backend,
    *,
    on_node: bool = False,
    on_refused: OnRefused | None = None,
    foreign_engine: bool = False,
    store: Store | None = None,
) -> FastAPI:
    """Make the app that the proxy and the nodes share. The caller adds its own routes.

    `app.state.sandbox` starts with the first request, unless the caller starts it sooner.
    On a node, routers may pass `kv_transfer_params`. If a request that carries them is refused
    before it reaches the back end, `on_refused` gets them, on the event loop, to release their KV.
    `foreign_engine` says that the back end is not kvrelay's own nodes.
    With a `store` for responses, serve inside `app.state.responses.running()`.
    """
    app = app_with_docs()
    names = settings.model_names
    preparing = PreparerSettings(
        names,
        settings.tool_call_parser,
        on_node,
        foreign_engine,
        settings.reasoning_parser,
        settings.return_tokens_as_token_ids,
    )
    preparation = Preparation(preparing, files)
    app.state.sandbox = preparation.sandbox
    tenants = app.state.tenants = Tenants(settings, on_node=on_node)
    guard = require_client(tenants, settings.cluster_secret if on_node else None)
    backend = tenants.metered(backend)
    intake = Intake(settings.max_body_size)
    stored = store and StoredResponses(settings, store, backend, preparation, names, files.digest)
    app.state.responses = stored
    created = int(time.time())

    def max_model_len() -> int:
        return min(files.max_model_len, backend.max_model_len or files.max_model_len)

    async def post(route: str, request: Request) -> ASGIApp:
        request_id = request.scope["request_id"]
        stage = entry_stage(f"POST {route}", request_id, request.headers)
        try:
            caller = await guard(request)
            if not caller.tenant.may_use(names):
                raise ApiError(Failure(404, "This key may use no model here.", "model_not_found"))
            if POSTS[route].plan:
                tenants.usage.admit(caller.tenant, request.scope)
            context = RequestContext(request_id, max_model_len(), stage.trace, caller.tenant)
            result = await prepare(route, request, context, caller.owner)
            if isinstance(result, Turn):
                return await result.answer(stage)
        except Exception as error:
            stage.end(error_name(error))
            raise
        if isinstance(result, bytes):
            stage.end()
            return Response(result, media_type="application/json")
        return Exchange(result, backend, settings.sse_keep_alive, stage)

    async def prepare(
        route: str, request: Request, context: RequestContext, owner: str
    ) -> Reply | Turn | bytes:
        async with intake.body(request) as body:
            try:
                async with until_hang_up(request.receive):
                    if stored and route == RESPONSES:
                        return await stored.prepare(owner, context, body)
                    return await preparation.prepare(route, context, body)
            except Exception:
                if on_node and on_refused and (params := await preparation.handoff(context, body)):
                    on_refused(params)
                raise

    async def get_models(request: Request) -> Response:
        allowed = names if (await guard(request)).tenant.may_use(names) else []
        model = partial(Model, created=created, root=settings.model, max_model_len=max_model_len())
        body: Model | ModelList = ModelList([model(id=name) for name in allowed])
        if "model" in request.path_params:
            if not allowed:
                raise ApiError(Failure(404, "This key may use no model here.", "model_not_found"))
            body = model(id=preparing.model_name(request.path_params["model"]))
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
