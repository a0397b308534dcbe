"""The dashboard's routes. Its files are the same for every cluster, so only its data is guarded."""

import re
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath
from time import monotonic, time
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from api.tenants.guard import ClientGuard
from api.tenants.tenant import Tenant
from protocol.errors import ApiError, Failure, bad_request
from proxy.dashboard.history import MAX_FOLLOWED, WINDOWS, History

_PATH_PREFIX = re.compile(r"(/[\w.~-]+)+", re.ASCII)
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def dashboard_routes(
    history: History, describe: Callable[[Tenant | None], dict[str, Any]], guard: ClientGuard | None
) -> APIRouter:
    """`describe` gives the state of the proxy and its fleet, as a tenant may see it."""
    routes = APIRouter(include_in_schema=False)
    started = time()
    page = {
        file.name: (file.read_bytes(), kind)
        for file in (files(__package__) / "page").iterdir()
        if (kind := _TYPES.get(PurePath(file.name).suffix))
    }
    html, _ = page.pop("index.html")
    if guard:
        # This lets the page ask for the key without first being refused.
        html = html.replace(b"<body>", b"<body data-needs-key>")

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def root(request: Request) -> Response:
        """A relative redirect loses a path prefix with no last slash, so name a known prefix."""
        prefix = request.headers.get("x-forwarded-prefix", "").rstrip("/")
        known = _PATH_PREFIX.fullmatch(prefix)
        return RedirectResponse(f"{prefix}/dashboard" if known else "dashboard")

    @routes.api_route("/dashboard", methods=["GET", "HEAD"])
    async def index() -> Response:
        return Response(html, headers=_HEADERS, media_type="text/html")

    @routes.get("/dashboard/")
    async def without_slash() -> Response:
        """The framework's own redirect is absolute, which would lose a path prefix."""
        return RedirectResponse("../dashboard")

    @routes.get("/dashboard/data")
    async def data(
        request: Request,
        follow: Annotated[set[int], Query(default_factory=set, max_length=MAX_FOLLOWED)],
        window: int = WINDOWS[0],
    ) -> Response:
        tenant = (await guard(request)).confined_to if guard else None
        if window not in WINDOWS:
            raise bad_request(f"window must be one of {', '.join(map(str, WINDOWS))}.", "window")
        past = history.describe(window, monotonic(), follow, tenant.name if tenant else None)
        body = {"started": started} | describe(tenant) | past
        return Response(msgspec.json.encode(body), headers=_HEADERS, media_type="application/json")

    @routes.get("/dashboard/{name}")
    async def file(name: str) -> Response:
        if name not in page:
            raise ApiError(Failure(404, f"The dashboard has no file {name[:200]!r}."))
        content, kind = page[name]
        return Response(content, headers=_HEADERS, media_type=kind)

    return routes
