"""Errors in the shape that a route's clients read: OpenAI's, or Anthropic's."""

import logging
import math
import re

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.errors import ApiError, Failure

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_OVERLOADED = ("overloaded", "queue_full")
_TOO_LONG = re.compile(r"length is (\d+) tokens.* has (?:more than )?(\d+) tokens")


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Struct):
    error: ErrorDetail


class AnthropicError(Struct):
    type: str
    message: str


class AnthropicErrorBody(Struct, tag="error"):
    error: AnthropicError
    request_id: str


def failure_of(error: Exception, request_id: str) -> Failure:
    """Only the server's own faults are logged, since a 4xx's message may quote the client."""
    extra = {"request_id": request_id, "may_quote_request": True}
    if isinstance(error, ApiError):
        if error.failure.status >= 500:
            logger.warning("Answered %d: %s", error.failure.status, error, extra=extra)
        return error.failure
    if isinstance(error, HTTPException):
        return Failure(error.status_code, str(error.detail))
    logger.error("The request failed.", exc_info=error, extra=extra)
    return Failure(500, f"Internal error. The server's log has it under request {request_id}.")


def error_body(failure: Failure) -> ErrorBody:
    usual = "server_error" if failure.status >= 500 else "invalid_request_error"
    type = _TYPES.get(failure.status, usual)
    return ErrorBody(ErrorDetail(failure.message, type, failure.param, failure.code))


def speaks_anthropic(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def anthropic_status(failure: Failure) -> int:
    """Anthropic's clients take 429 for a limit of their own, and 529 for a busy server."""
    return 529 if failure.status == 429 and failure.code in _OVERLOADED else failure.status


def anthropic_error_body(failure: Failure, request_id: str) -> AnthropicErrorBody:
    status, message = anthropic_status(failure), failure.message
    if failure.code == "context_length_exceeded" and failure.param == "messages":
        # On these words an agent compacts its history, and the counts tell it by how much.
        found = _TOO_LONG.search(message)
        counts = f"{found[2]} tokens > {int(found[1]) - 1} maximum. " if found else ""
        message = f"prompt is too long: {counts}{message}"
    elif failure.param and failure.param not in message:
        message = f"{failure.param}: {message}"
    type = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return AnthropicErrorBody(AnthropicError(type, message), request_id)


class _ErrorResponse(Response):
    """It takes its shape when it is sent, from the route that was called."""

    def __init__(self, failure: Failure, headers: dict[str, str]) -> None:
        body = msgspec.json.encode(error_body(failure))
        super().__init__(body, failure.status, headers, "application/json")
        self._failure = failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if speaks_anthropic(scope.get("path", "")):
            body = anthropic_error_body(self._failure, scope.get("request_id", ""))
            self.status_code, self.body = anthropic_status(self._failure), msgspec.json.encode(body)
            self.headers["Content-Length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def error_response(failure: Failure) -> Response:
    headers = {}
    if failure.retry_after == math.inf:
        # OpenAI's and Anthropic's clients would otherwise wait and try again, in vain.
        headers = {"Retry-After": "60", "X-Should-Retry": "false"}
    elif failure.retry_after is not None or failure.status == 429:
        headers["Retry-After"] = str(max(1, math.ceil(failure.retry_after or 0)))
    if failure.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return _ErrorResponse(failure, headers)
