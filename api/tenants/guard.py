"""The guard of the clients' routes, and the headers that tell a client of its limits."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from pydantic import SecretStr
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.http.auth import as_sent, holds_secret, keys_sent, unauthorized
from api.tenants.directory import Tenants, default_caller
from api.tenants.tenant import Caller

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")

ClientGuard = Callable[[HTTPConnection], Awaitable[Caller]]
"""Refuses a request, or says who sent it."""


def require_client(tenants: Tenants, secret: SecretStr | None = None) -> ClientGuard:
    """With a `secret`, an operator who holds that passes too."""

    async def guard(connection: HTTPConnection) -> Caller:
        headers = connection.headers
        if tenants.is_open and not secret:
            # A gateway may check keys, and its clients must still be kept apart.
            given = next(filter(None, map(headers.get, _KEY_HEADERS)), "")
            return default_caller(as_sent(given[7:] if given[:7].lower() == "bearer " else given))
        for key in keys_sent(headers):
            if caller := tenants.find(key):
                return caller
        if secret and holds_secret(connection, secret):
            return default_caller(b"")._replace(is_operator=True)
        raise unauthorized(connection, key=True, secret=bool(secret))

    return guard


class LimitHeaders:
    """Adds OpenAI's x-ratelimit-* to the response of each request that `Usage.admit` has seen."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_with_limits(message: Message) -> Any:
            if limits := scope.pop("limits", None):
                added = limits.headers(monotonic()).items()
                encoded = [(name.encode(), value.encode()) for name, value in added]
                message["headers"] = [*message.get("headers", ()), *encoded]
            return send(message)

        await self._app(scope, receive, send_with_limits)
