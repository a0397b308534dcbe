"""Who counts as an operator: whoever proves the cluster secret, or sends it where that is safe."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from hmac import compare_digest
from ipaddress import ip_address

from pydantic import SecretStr
from starlette.requests import HTTPConnection
from starlette.types import Scope

from api.settings import ServiceSettings
from protocol.errors import ApiError, Failure
from protocol.tls import secrets_in

MEMBER = "kvrelay.member"
"""In a connection's state: whether it has passed the cluster's TLS handshake."""


def is_member(scope: Scope) -> bool:
    """This means nothing in a cluster without a secret, whose handshake anyone can pass."""
    return bool(scope.get("state", {}).get(MEMBER))


def is_local(scope: Scope) -> bool:
    client = scope.get("client")  # A listener on "::" sees IPv4 addresses behind this prefix.
    return bool(client and ip_address(client[0].removeprefix("::ffff:")).is_loopback)


def holds_secret(connection: HTTPConnection, secret: SecretStr | None) -> bool:
    """A secret that crossed the network in the clear is refused, so that nobody relies on it."""
    if secret and is_member(connection.scope):
        return True
    return _is_private(connection) and _has_sent(connection, secrets_in(secret))


def require_operator(settings: ServiceSettings) -> Callable[[HTTPConnection], Awaitable[None]]:
    """Where there is no secret, keys must not leave the control routes open. No tenant passes."""

    async def guard(connection: HTTPConnection) -> None:
        if settings.cluster_secret or settings.tenants:
            if not holds_secret(connection, settings.cluster_secret):
                raise unauthorized(connection, key=False, secret=True)
        elif settings.api_key and not _has_sent(connection, settings.api_keys):
            raise unauthorized(connection, key=True, secret=False)

    return guard


def unauthorized(connection: HTTPConnection, *, key: bool, secret: bool) -> ApiError:
    """`key` and `secret` say which of them the route takes."""
    what = " or ".join(["API key"] * key + ["cluster secret"] * secret)
    message = (
        f"Missing or wrong {what}. Send it as 'Authorization: Bearer ...' or as 'x-api-key: ...'."
    )
    if secret and not _is_private(connection):
        message += (
            " Beyond loopback, the cluster secret is taken only over HTTPS. "
            "kvrelay's commands prove it without sending it."
        )
    return ApiError(Failure(401, message, "invalid_api_key"))


def keys_sent(headers: Mapping[str, str]) -> Iterator[bytes]:
    """Anthropic's clients send x-api-key. Some send both headers, with different keys."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield as_sent(token)
    if key := headers.get("x-api-key"):
        yield as_sent(key)


def as_sent(value: str) -> bytes:
    # Header values are decoded as Latin-1, so this gives back the bytes that were sent.
    return value.strip().encode("latin-1", "replace")


def _is_private(connection: HTTPConnection) -> bool:
    return connection.scope["scheme"] == "https" or is_local(connection.scope)


def _has_sent(connection: HTTPConnection, accepted: Iterable[str]) -> bool:
    sent = list(keys_sent(connection.headers))
    return any(compare_digest(token, each.encode()) for each in accepted for token in sent)
