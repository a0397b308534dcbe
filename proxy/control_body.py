"""The small JSON bodies of the operators' routes."""

from typing import Any, TypeVar

import msgspec
from fastapi import Request

from protocol.errors import ApiError, Failure, bad_request

T = TypeVar("T")

MAX_CONTROL_BYTES = 4096


def documented(kind: type) -> dict[str, Any]:
    """A route reads its body itself, to bound it, so FastAPI must be told what it holds."""
    schema = msgspec.json.schema(kind)["$defs"][kind.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def read_body(request: Request, kind: type[T], example: str, param: str) -> T:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_CONTROL_BYTES:
            raise ApiError(Failure(413, f"The body is over {MAX_CONTROL_BYTES} bytes."))
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise bad_request(f"The body must be {example}: {error}", param) from error
