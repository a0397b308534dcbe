"""HTTP to one stock vLLM server. Whatever goes wrong with it is raised as an ApiError."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError

from api.http.sse import DONE, event_data
from protocol.errors import ApiError, Failure
from protocol.wire import MAX_MESSAGE_BYTES
from proxy.vllm.protocol import Event, Prefilled, WasReset, error_message, failure

_EVENT = msgspec.json.Decoder(Event)
_FAULTS = (aiohttp.ClientError, HttpProcessingError, OSError, ValueError, msgspec.DecodeError)


class VllmClient:
    def __init__(self, session: aiohttp.ClientSession, name: str, url: str) -> None:
        self._session = session
        self.name = name
        self.url = url
        self.model = ""
        """The name under which it serves our model."""
        self._dependants: set[asyncio.Timeout] = set()

    async def get(self, path: str) -> bytes:
        async with self._request(path) as response:
            return await _read(response)

    async def prefill(self, body: dict[str, Any], headers: dict[str, str]) -> dict[str, Any]:
        """Have the prompt computed. Returns what a decode worker needs in order to pull its KV."""
        async with self._request("/v1/completions", body, headers) as response:
            params = msgspec.json.decode(await _read(response), type=Prefilled).kv_transfer_params
        if not params:
            raise self.broken("it gave no kv_transfer_params; start it with a KV connector")
        return params

    async def reset_cache(self, with_tiers: bool) -> None:
        path = f"/reset_prefix_cache?reset_external={str(with_tiers).lower()}"
        async with self._request(path, {}) as response:
            # Older releases answer with no body.
            if not msgspec.json.decode(await _read(response) or b"{}", type=WasReset).success:
                raise self.broken("requests still hold its blocks")

    async def stream(self, body: dict[str, Any], headers: dict[str, str]) -> AsyncGenerator[Event]:
        """Yield the events until [DONE]. Closing the generator hangs up, which makes vLLM abort."""
        async with self._request("/v1/completions", body, headers) as response:
            done = False
            async for line in response.content:
                if (data := event_data(line)) is None:
                    continue
                if data == DONE:
                    done = True
                elif (event := _EVENT.decode(data)).error:
                    raise ApiError(failure(self.name, event.error.code, event.error.message))
                else:
                    yield event
            if not done:
                raise self.broken("its stream ended early")

    @asynccontextmanager
    async def while_healthy(self) -> AsyncIterator[None]:
        """Cancel the block if a health check fails. There is no other limit on its time."""
        try:
            async with asyncio.timeout(None) as limit:
                self._dependants.add(limit)
                try:
                    yield
                finally:
                    self._dependants.discard(limit)
        except TimeoutError:
            raise self.broken("it failed a health check") from None

    def found_unhealthy(self) -> None:
        while self._dependants:
            self._dependants.pop().reschedule(0)

    def broken(self, cause: str) -> ApiError:
        return ApiError(Failure(502, f"vLLM worker {self.name} failed: {cause}", "worker_error"))

    @asynccontextmanager
    async def _request(
        self, path: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = "GET", None
        if body is not None:
            method, headers = "POST", {"Content-Type": "application/json"} | (headers or {})
            data = msgspec.json.encode({k: v for k, v in body.items() if v is not None})
        try:
            async with self._session.request(
                method, self.url + path, data=data, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    message = error_message(await _read(response))
                    raise ApiError(failure(self.name, response.status, message))
                yield response
        except _FAULTS as error:
            raise self.broken(f"{type(error).__name__}: {error}") from error


async def _read(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        if len(body) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message is longer than {MAX_MESSAGE_BYTES} bytes")
    return bytes(body)
