"""What is open to a caller who has proved nothing. A new route is closed unless listed here."""

import re
from collections.abc import Awaitable, Callable

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from api.http.acceptor import warn_rarely
from api.http.auth import is_local, is_member
from api.http.failures import error_response
from api.settings import ServiceSettings
from protocol.errors import ApiError, Failure

Guard = Callable[[HTTPConnection], Awaitable[object]]

_MONITORING = ("/health", "/metrics")
# These files are the same in every cluster. They hold no data, and ask for the key.
_PAGES = re.compile(r"/(dashboard(/|/[\w-]+\.\w+)?|docs(/|/files/[\w.-]+)?|openapi\.json)?")
_HTTPS_REQUIRED = Failure(403, "This service speaks HTTPS: call it at https://.", "https_required")


class StrangerGuard:
    """`client` guards the API, and `reader` all else. Routes may ask for more than these do."""

    def __init__(
        self, app: ASGIApp, settings: ServiceSettings, client: Guard, reader: Guard | None
    ) -> None:
        self._app = app
        self._has_https = settings.ssl_certfile is not None
        self._client = client
        self._reader = reader

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "websocket":
            # Even where there is no secret, this keeps out web pages and a gateway's clients.
            if not is_member(scope):
                host, _ = scope.get("client") or ("a peer", 0)
                warn_rarely(
                    f"Refused a link from {host} that did not use the cluster's TLS. Is it a node "
                    "of an older release, or is an HTTP gateway in between?"
                )
                answer = WebSocketClose()
        elif refusal := await self._refusal(scope):
            answer = error_response(refusal)
        await answer(scope, receive, send)

    async def _refusal(self, scope: Scope) -> Failure | None:
        path = scope["path"]
        if path in _MONITORING:
            return None
        if self._has_https and scope["scheme"] == "http":
            return _HTTPS_REQUIRED
        if self._reader and not (is_local(scope) or _PAGES.fullmatch(path)):
            guard = self._client if path.startswith("/v1/") else self._reader
            try:
                await guard(HTTPConnection(scope))
            except ApiError as error:
                return error.failure
        return None
