"""The guard of the clients' routes, and the headers that tell a client of its limits."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from hmac import compare_digest
from time import monotonic
from typing import Any

from pydantic import SecretStr
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.tenants.directory import Tenants, default_caller
from api.tenants.tenant import Caller
from protocol.errors import ApiError, Failure

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")

ClientGuard = Callable[[HTTPConnection], Awaitable[Caller]]
"""Refuses a request, or says who sent it."""


def require_client(tenants: Tenants, secret: SecretStr | None = None) -> ClientGuard:
    """With a `secret`, an operator who sends that passes too."""
    what = "API key or cluster secret" if secret else "API key"

    async def guard(connection: HTTPConnection) -> Caller:
        headers = connection.headers
        if tenants.is_open and not secret:
            # A gateway may check keys, and its clients must still be kept apart.
            given = next(filter(None, map(headers.get, _KEY_HEADERS)), "")
            return default_caller(_bytes(given[7:] if given[:7].lower() == "bearer " else given))
        for key in _keys_sent(headers):
            if caller := tenants.find(key):
                return caller
            if secret and compare_digest(key, secret.get_secret_value().encode()):
                return default_caller(key)._replace(is_operator=True)
        how = "'Authorization: Bearer ...' or as 'x-api-key: ...'"
        raise ApiError(
            Failure(401, f"Missing or wrong {what}. Send it as {how}.", "invalid_api_key")
        )

    return guard


def _keys_sent(headers: Mapping[str, str]) -> Iterator[bytes]:
    """Anthropic's clients send x-api-key. Some send both headers, with different keys."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield _bytes(token)
    if key := headers.get("x-api-key"):
        yield _bytes(key)


def _bytes(value: str) -> bytes:
    # Header values are decoded as Latin-1, so this gives back the bytes that were sent.
    return value.strip().encode("latin-1", "replace")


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
