"""Bearer tokens: the API key for clients, the cluster secret for nodes and operators."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Mapping

from pydantic import SecretStr
from starlette.requests import HTTPConnection

from api.settings import ServiceSettings
from protocol.errors import ApiError, Failure

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")

Guard = Callable[[HTTPConnection], Awaitable[str]]
"""Refuses a request, or gives its caller: a digest of its key, under which its things are kept."""


def bearer_matches(headers: Mapping[str, str], secret: SecretStr | None) -> bool:
    """Compare the bearer token with the secret in constant time. With no secret, all pass."""
    if secret is None:
        return True
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return _is_secret(token, secret) and scheme.lower() == "bearer"


def _is_secret(token: str, secret: SecretStr) -> bool:
    # Header values are decoded as Latin-1, so this gives back the bytes that were sent.
    sent = token.strip().encode("latin-1", "replace")
    return hmac.compare_digest(sent, secret.get_secret_value().encode())


def _is_sent(secret: SecretStr, headers: Mapping[str, str]) -> bool:
    """Anthropic's clients send x-api-key. Some send both headers, with different keys."""
    key = headers.get("x-api-key")
    return bearer_matches(headers, secret) or (key is not None and _is_secret(key, secret))


def _caller(key: bytes) -> str:
    return hashlib.sha256(b"kvrelay caller " + key).hexdigest()[:32]


def require_api_key(settings: ServiceSettings) -> Guard:
    return _require("API key", settings.api_key)


def require_operator(settings: ServiceSettings) -> Guard:
    """Where there is no secret, the API key must not leave the control routes open."""
    if settings.cluster_secret:
        return _require("cluster secret", settings.cluster_secret)
    return require_api_key_or_cluster_secret(settings)


def require_api_key_or_cluster_secret(settings: ServiceSettings) -> Guard:
    return _require("API key or cluster secret", settings.api_key, settings.cluster_secret)


def _require(what: str, *secrets: SecretStr | None) -> Guard:
    accepted = [secret for secret in secrets if secret is not None]

    async def guard(connection: HTTPConnection) -> str:
        headers = connection.headers
        if not accepted:  # A gateway may check keys, and its clients must still be kept apart.
            key = next(filter(None, map(headers.get, _KEY_HEADERS)), "")
            key = key[7:] if key.lower().startswith("bearer ") else key
            return _caller(key.strip().encode("latin-1", "replace"))
        for secret in accepted:
            if _is_sent(secret, headers):
                return _caller(secret.get_secret_value().encode())
        how = "'Authorization: Bearer ...' or as 'x-api-key: ...'"
        raise ApiError(
            Failure(401, f"Missing or wrong {what}. Send it as {how}.", "invalid_api_key")
        )

    return guard
