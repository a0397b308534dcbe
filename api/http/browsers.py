"""Keeps web pages away from a service that has no key.

Any page that the operator opens can make the browser call this machine. The page either calls
across origins, which the Origin header shows, or points its own DNS name at this machine (DNS
rebinding), which the Host header shows.
"""

import logging
import re
import socket
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from api.http.failures import error_response
from api.settings import ServiceSettings
from api.sites import ANY, host_name
from protocol.errors import Failure

logger = logging.getLogger(__name__)

OWN_PAGE_HEADER = "X-Kvrelay-Page"
"""The dashboard and /docs send this header. Another origin can send it only if CORS allows."""

# A browser fetches a module with an Origin, and a page cannot add a header to that request.
_PAGE_SCRIPT = re.compile(r"/dashboard/\w+\.js")
_MOST_LOGGED = 100


class BrowserGuard:
    """`secured` is whether the API's routes ask for a bearer token, which a page cannot know."""

    def __init__(self, app: ASGIApp, settings: ServiceSettings, secured: bool) -> None:
        self._app = app
        self._secured = secured
        self._has_secret = settings.cluster_secret is not None
        self._origins = settings.origins
        self._hosts = _answered_hosts(settings)
        self._logged: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, answer = Headers(scope=scope), self._app
        # A WebSocket needs the cluster's TLS, which no browser speaks.
        if scope["type"] == "http" and (
            refusal := self._foreign_host(headers) or self._foreign_page(scope, headers)
        ):
            self._log(refusal.message)
            answer = error_response(refusal)
        await answer(scope, receive, send)

    def _foreign_host(self, headers: Headers) -> Failure | None:
        given = headers.get("host")
        if ANY in self._hosts or not given:
            return None
        name = host_name(given)
        if name and (name in self._hosts or _cannot_be_rebound(name)):
            return None
        message = (
            f"This service does not answer to the name {(name or given)[:200]!r}. "
            "To allow it, add it to --allowed-hosts (KVRELAY_ALLOWED_HOSTS)."
        )
        return Failure(403, message, "host_not_allowed")

    def _foreign_page(self, scope: Scope, headers: Headers) -> Failure | None:
        origin = headers.get("origin")
        if origin is None or self._secured or _is_own_page(origin, headers):
            return None
        if scope["method"] == "GET" and _PAGE_SCRIPT.fullmatch(scope["path"]):
            return None
        changes_fleet = scope["method"] == "POST" and scope["path"].startswith("/cluster/")
        if ANY not in self._origins and origin not in self._origins:
            message = (
                f"Web pages from {origin[:200]!r} may not call this service. "
                "To allow them, add that origin to --allowed-origins (KVRELAY_ALLOWED_ORIGINS)."
            )
        elif changes_fleet and not self._has_secret:
            message = "A web page may change only a cluster that has a --cluster-secret."
        else:
            return None
        return Failure(403, message, "cross_site_request")

    def _log(self, message: str) -> None:
        """A browser hides the refusal from the page, so the log is where its author can read it."""
        if message not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add(message)
            logger.warning("Refused a request. %s", message)


def _answered_hosts(settings: ServiceSettings) -> set[str]:
    if not settings.allowed_hosts:
        found = socket.getaddrinfo(settings.host, None, type=socket.SOCK_STREAM)
        on_loopback = any(ip_address(address[0]).is_loopback for *_, address in found)
        if settings.needs_key or not on_loopback:
            return {ANY}
    return settings.host_names


def _cannot_be_rebound(name: str) -> bool:
    """An IP address or localhost is never resolved by DNS, so an attacker cannot redirect it."""
    try:
        ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True


def _is_own_page(origin: str, headers: Headers) -> bool:
    # Sec-Fetch-Site is right behind any reverse proxy, and a page cannot forge it.
    # Browsers send it only over HTTPS and to loopback.
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return OWN_PAGE_HEADER in headers or origin.partition("://")[2] == headers.get("host")
