"""One streamed request to an OpenAI-compatible server, timed token by token."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from api.http.sse import DONE, event_data
from benchmarks.errors import BenchError

Prompt = list[int] | str | list[dict[str, str]]
"""Token ids, a text, or chat messages."""

EXACT = {"ignore_eos": True, "return_token_ids": True, "temperature": 0}
"""Makes an answer as long as asked for, and shows the tokens in each chunk."""


class Sample(Struct, kw_only=True):
    """What became of one request. Times are `perf_counter` seconds."""

    planned: float = msgspec.field(default_factory=perf_counter)
    sent: float = 0.0
    ended: float = 0.0
    """0 while the request is in flight."""
    max_tokens: int = 1
    times: list[float] = []
    """When each token came. Where the server gives no token ids, when each chunk came."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    counted: bool = False
    """False if `output_tokens` is only a count of chunks."""
    token_ids: list[int] = []
    logprobs: list[float] = []
    text: str = ""
    first_by_choice: dict[int, float] = {}
    account: dict[str, Any] = {}
    error: str | None = None
    session: int = 0
    turn: int = 0

    @property
    def ttft(self) -> float:
        return (self.times[0] if self.times else self.ended) - self.planned

    @property
    def gaps(self) -> list[float]:
        return [after - before for before, after in zip(self.times, self.times[1:], strict=False)]

    @property
    def tpot(self) -> float | None:
        if self.output_tokens < 2 or not self.times:
            return None
        return (self.times[-1] - self.times[0]) / (self.output_tokens - 1)


@dataclass
class Client:
    http: aiohttp.ClientSession
    url: str
    model: str = ""
    endpoint: str = "/v1/completions"
    body: dict[str, Any] = field(default_factory=lambda: dict(EXACT))
    vocabulary: range | None = range(1000, 10000)
    """The ids that made-up prompts draw from. With None they are sent as words."""

    async def get(self, path: str) -> str:
        return await self._call("GET", path, None)

    async def post(self, path: str, **body: Any) -> Any:
        return msgspec.json.decode(await self._call("POST", path, msgspec.json.encode(body)))

    async def _call(self, method: str, path: str, data: bytes | None) -> str:
        try:
            async with self.http.request(method, self.url + path, data=data) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise BenchError(f"No answer to {method} {path}: {_cause(error)}") from None
        if response.status >= 300:
            raise BenchError(f"{method} {path} gave HTTP {response.status}: {text[:200]!r}")
        return text

    async def find_model(self, preferred: str | None = None) -> str:
        """Ask for `preferred` from now on if the server lists it, and else for its first model.

        Returns what that was loaded from.
        """
        try:
            listed = msgspec.json.decode(await self.get("/v1/models"))["data"]
            chosen = next((each for each in listed if each["id"] == preferred), listed[0])
            self.model = chosen["id"]
        except (msgspec.DecodeError, LookupError, TypeError):
            raise BenchError("GET /v1/models names no model: give --model.") from None
        return str(chosen.get("root") or self.model)

    async def send(
        self,
        prompt: Prompt,
        max_tokens: int,
        sample: Sample | None = None,
        **extra: Any,
    ) -> Sample:
        """Fill `sample` as the answer comes. A failure is recorded in it, not raised."""
        sample = sample or Sample()
        sample.max_tokens = max_tokens
        body = {
            "model": self.model,
            "messages" if self.endpoint.endswith("chat/completions") else "prompt": prompt,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        data = msgspec.json.encode(body | self.body | extra)
        sample.sent = perf_counter()
        try:
            async with self.http.post(self.url + self.endpoint, data=data) as response:
                if response.status == 200:
                    await _read_stream(response.content, sample)
                else:
                    text = (await response.content.read(300)).decode(errors="replace")
                    sample.error = f"HTTP {response.status}: {text}"
        except (aiohttp.ClientError, TimeoutError) as error:
            sample.error = _cause(error)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            sample.error = f"not OpenAI's stream format: {error}"
        sample.ended = perf_counter()
        if not sample.output_tokens:
            sample.output_tokens, sample.counted = len(sample.times), bool(sample.token_ids)
        return sample

    async def must(
        self, prompt: Prompt, max_tokens: int, sample: Sample | None = None, **extra: Any
    ) -> Sample:
        """`send`, for a figure that would mean nothing if the request failed."""
        sample = await self.send(prompt, max_tokens, sample, **extra)
        if sample.error:
            raise BenchError(f"A request failed: {sample.error}")
        return sample


def url_of(host: str, port: int) -> str:
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    return f"http://[{host}]:{port}" if is_bare_ipv6 else f"http://{host}:{port}"


@asynccontextmanager
async def connect(
    url: str, headers: dict[str, str] | None = None, timeout_seconds: float = 600
) -> AsyncIterator[Client]:
    if not url.startswith(("http://", "https://")):
        raise BenchError("A server's URL starts with http:// or https://.")
    async with aiohttp.ClientSession(
        # An idle connection is dropped before a server would close it under a new request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=timeout_seconds),
        headers={"Content-Type": "application/json", **(headers or {})},
        read_bufsize=2**22,  # a chunk may repeat the prompt's ids
    ) as http:
        yield Client(http, url.rstrip("/").removesuffix("/v1"))


async def until(condition: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = perf_counter() + seconds
    while not condition():
        if perf_counter() > deadline:
            raise BenchError(f"Waited {seconds:g} s for {what}.")
        await asyncio.sleep(0.02)


async def _read_stream(lines: aiohttp.StreamReader, sample: Sample) -> None:
    finished = False
    async for line in lines:
        if (data := event_data(line)) is None or data == DONE:
            continue
        now, chunk = perf_counter(), msgspec.json.decode(data)
        if chunk.get("error"):
            sample.error = f"error event: {str(chunk['error'])[:300]}"
            return
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            ids = choice.get("token_ids") or ()
            other = any(value for name, value in delta.items() if name != "role")
            if count := len(ids) or bool(text or other):
                sample.times += [now] * count
                sample.first_by_choice.setdefault(choice.get("index", 0), now)
            sample.token_ids += ids
            sample.text += text
            sample.logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or ()
            finished = finished or bool(choice.get("finish_reason"))
        if usage := chunk.get("usage"):
            sample.prompt_tokens = int(usage["prompt_tokens"])
            sample.output_tokens, sample.counted = int(usage["completion_tokens"]), True
            sample.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        sample.account = chunk.get("kvrelay") or sample.account
    if not finished:
        sample.error = "the stream ended without a finish_reason"


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    return "the URL is not valid" if isinstance(error, ValueError) else str(error) or repr(error)
