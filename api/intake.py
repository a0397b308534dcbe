"""Reads and decodes request bodies, within bounds, without holding up running streams."""

import asyncio
import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from api import limits
from api.errors import ApiError, Failure, bad_request

R = TypeVar("R")
T = TypeVar("T")
OnRefused = Callable[[dict[str, Any]], None]

_READ_SECONDS = 120.0
_BODIES_IN_MEMORY = 4
# An upload counts as stalled while it brings fewer bytes than these in this time.
_STALL_BYTES, _STALL_SECONDS = 2**16, 1.0
# Preparing a body this small takes about as long as handing it to a thread and back.
_INLINE_BYTES = 2048
_LARGE_BYTES = 2**18
# A sign that a grammar must be compiled, which can take a while however short it is.
_CONSTRAINED = re.compile(rb'"(?:tools|functions|(?:response_)?format|structured_outputs|guided_)')
_PATH = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"missing required field `(\w+)`")


class _Handoff(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None


@dataclass(eq=False)
class _Upload:
    body: bytearray
    timeout: asyncio.Timeout
    stalls_at: float
    dropped: bool = False


class Intake:
    def __init__(self, max_body_size: int, on_refused: OnRefused | None) -> None:
        self._on_refused = on_refused
        self._max_body_size = max_body_size
        self._uploads: set[_Upload] = set()
        self._held = 0
        self._max_held = _BODIES_IN_MEMORY * max(max_body_size, 2**24)
        # Each kind has its own threads, so that an ordinary request never waits for a slow one.
        self._ordinary = ThreadPoolExecutor(2, "prepare")
        self._constrained = ThreadPoolExecutor(2, "prepare-grammar")
        self._large = ThreadPoolExecutor(1, "prepare-large")

    async def prepare(self, request: Request, type: type[R], work: Callable[[R], T]) -> T:
        """Do `work` on the decoded body."""
        body = bytearray()
        try:
            await self._read(request, body)
            try:
                return await self._run(body, lambda: work(_decode(body, type)))
            except Exception:
                if self._on_refused and (params := await self._run(body, lambda: _handoff(body))):
                    self._on_refused(params)
                raise
        finally:
            self._held -= len(body)

    async def _run(self, body: bytearray, task: Callable[[], T]) -> T:
        if len(body) > _LARGE_BYTES:
            threads = self._large
        elif _CONSTRAINED.search(body):
            threads = self._constrained
        elif len(body) > _INLINE_BYTES:
            threads = self._ordinary
        else:
            return task()
        result = await asyncio.get_running_loop().run_in_executor(threads, _outcome, task)
        if isinstance(result, Failure):
            raise ApiError(result)
        return result

    async def _read(self, request: Request, body: bytearray) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(body, asyncio.timeout(_READ_SECONDS), monotonic() + _STALL_SECONDS)
        self._uploads.add(upload)
        try:
            async with upload.timeout:
                async for chunk in request.stream():
                    if upload.dropped:  # just as more of it came
                        raise TimeoutError
                    size = len(body) + len(chunk)
                    self._check_size(size)
                    if chunk and size > _INLINE_BYTES and self._held > self._max_held:
                        await self._make_room(upload)
                    if size // _STALL_BYTES > len(body) // _STALL_BYTES:
                        upload.stalls_at = monotonic() + _STALL_SECONDS
                    body += chunk
                    self._held += len(chunk)
        except TimeoutError:
            message = f"The body did not arrive within {_READ_SECONDS:g} seconds."
            if upload.dropped:
                message = "The body stalled while other requests needed its memory."
            raise ApiError(Failure(408, message)) from None
        finally:
            self._uploads.remove(upload)

    async def _make_room(self, upload: _Upload) -> None:
        """Uploads that have stalled give way. Those that have just stopped get the time to."""
        self._drop_stalled(but=upload)
        if self._held > self._max_held:
            upload.stalls_at = math.inf  # this wait is not its client's doing
            await asyncio.sleep(1.1 * _STALL_SECONDS)
            upload.stalls_at = monotonic() + _STALL_SECONDS
            self._drop_stalled(but=upload)
        if self._held > self._max_held:
            message = "Too many large requests are waiting to be read. Try again."
            raise ApiError(Failure(429, message, "overloaded"))

    def _drop_stalled(self, but: _Upload) -> None:
        now = monotonic()
        stalled = [u for u in self._uploads if u.stalls_at <= now and u.body and u is not but]
        for upload in sorted(stalled, key=lambda upload: -len(upload.body)):
            if self._held <= self._max_held:
                break
            self._held -= len(upload.body)
            upload.body.clear()
            upload.dropped = True
            if not upload.timeout.expired():
                upload.timeout.reschedule(0)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_size:
            raise limits.too_large(
                f"The body is larger than {self._max_body_size} bytes (--max-body-size)."
            )


def _outcome(task: Callable[[], T]) -> T | Failure:
    """An exception in a future is a cycle, which would keep the request until a collection."""
    try:
        return task()
    except ApiError as error:
        return error.failure


def _handoff(body: bytearray) -> dict[str, Any] | None:
    """The hand-off that a body carries, however wrong its other fields are."""
    try:
        return _decode(body, _Handoff).kv_transfer_params
    except ApiError:
        return None


def _decode(body: bytearray, type: type[R]) -> R:
    limits.check_json_shape(body)
    try:
        return msgspec.json.decode(body, type=type)
    except msgspec.ValidationError as error:
        located = _PATH.fullmatch(str(error))
        problem, path = located.groups() if located else (str(error), "")
        if missing := _MISSING.search(problem):
            param = f"{path}.{missing[1]}".lstrip(".")
            raise bad_request(f"{param} is required.", param) from None
        problem = problem[:300].replace("Invalid enum value", "Unsupported value")
        raise bad_request(f"Invalid {path or 'body'}: {problem}.", path or None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise bad_request(f"The body is not valid JSON: {error}.") from None
