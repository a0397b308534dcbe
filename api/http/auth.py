"""The cluster secret as a bearer token, for nodes and operators."""

import hmac
from collections.abc import Awaitable, Callable, Mapping

from pydantic import SecretStr
from starlette.requests import HTTPConnection

from api.settings import ServiceSettings
from protocol.errors import ApiError, Failure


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


def require_operator(settings: ServiceSettings) -> Callable[[HTTPConnection], Awaitable[None]]:
    """Where there is no secret, keys must not leave the control routes open. No tenant passes."""
    if settings.cluster_secret or settings.tenants:
        what, accepted = "cluster secret", list(filter(None, [settings.cluster_secret]))
    else:
        what, accepted = "API key or cluster secret", list(map(SecretStr, settings.api_keys))

    async def guard(connection: HTTPConnection) -> None:
        headers = connection.headers
        if (accepted or settings.tenants) and not any(_is_sent(s, headers) for s in accepted):
            how = "'Authorization: Bearer ...' or as 'x-api-key: ...'"
            raise ApiError(
                Failure(401, f"Missing or wrong {what}. Send it as {how}.", "invalid_api_key")
            )

    return guard


def _is_sent(secret: SecretStr, headers: Mapping[str, str]) -> bool:
    key = headers.get("x-api-key")
    return bearer_matches(headers, secret) or (key is not None and _is_secret(key, secret))
