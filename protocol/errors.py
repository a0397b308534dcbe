"""An error on its way to a client, in OpenAI's terms."""

from msgspec import Struct


class Failure(Struct, frozen=True):
    """An error as data, so that it can travel between services."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    retry_after: float | None = None
    """In seconds. It is infinite for a 429 that no wait can cure."""


VERSION_GONE = Failure(
    503,
    "The version of the model that took this request has no node left.",
    "version_gone",
    None,
    1,
)
"""Ends a job that has no token yet, so that its request can start over on another version."""


class ApiError(Exception):
    """Becomes an error response or, once a stream has begun, an `error` event."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def bad_request(message: str, param: str | None = None, code: str | None = None) -> ApiError:
    return ApiError(Failure(400, message, code, param))


def unsupported(param: str, what: str | None = None) -> ApiError:
    return bad_request(f"{(what or param)[:200]} is not supported.", param, "unsupported_parameter")


def error_name(error: BaseException | Failure) -> str:
    """An error's name for logs and spans. Its message is left out: it may quote the request."""
    failure = error.failure if isinstance(error, ApiError) else error
    if isinstance(failure, Failure):
        return f"{failure.status} {failure.code or ''}".rstrip()
    return type(error).__name__
