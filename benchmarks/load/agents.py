"""One agent's conversation on each endpoint: it calls a tool, is given the result, and goes on."""

import secrets
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import aiohttp
import msgspec

from api.http.sse import DONE, event_data
from benchmarks.errors import BenchError
from benchmarks.load.client import Client

Json = dict[str, Any]

_TOOL = {"name": "read", "description": "Read one file of the project."}
_ARGUMENTS = {
    "type": "object",
    "properties": {"path": {"enum": ["main.py", "test.py", "README.md"]}},
    "required": ["path"],
}
_MOST_CALL_TOKENS = 128


class Tokens(NamedTuple):
    prompt: int
    cached: int
    output: int


class Agent(ABC):
    ROUTE: str

    def __init__(self, client: Client, task: str) -> None:
        self._client = client
        self._history: list[Json] = [{"role": "user", "content": task}]
        # Under its own salt, an agent finds in the cache only what its earlier turns left there.
        self._fields = {"model": client.model, "temperature": 0, "cache_salt": secrets.token_hex()}

    @abstractmethod
    async def answer(self, tokens: int) -> Tokens:
        """Stream an answer of this length, and leave it out of the conversation."""

    @abstractmethod
    async def turn(self, result: str) -> Tokens:
        """Have the model call the tool, and add the call and this result to the conversation."""

    async def _post(self, **fields: Any) -> Any:
        return await self._client.post(self.ROUTE, **self._fields, **fields)

    async def _stream(self, **fields: Any) -> list[Json]:
        body = msgspec.json.encode(self._fields | fields | {"stream": True})
        try:
            async with self._client.http.post(self._client.url + self.ROUTE, data=body) as response:
                text = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"No answer to POST {self.ROUTE}: {error!r}") from None
        lines = filter(None, map(event_data, text.splitlines()))
        events = [msgspec.json.decode(line) for line in lines if line != DONE]
        if not events or any(event.get("error") for event in events):
            raise BenchError(f"POST {self.ROUTE} gave HTTP {response.status}: {text[-300:]!r}")
        return events


class ChatAgent(Agent):
    ROUTE = "/v1/chat/completions"

    async def answer(self, tokens: int) -> Tokens:
        events = await self._stream(
            messages=self._history,
            max_tokens=tokens,
            ignore_eos=True,
            stream_options={"include_usage": True},
        )
        return self._tokens(events[-1]["usage"])

    async def turn(self, result: str) -> Tokens:
        answer = await self._post(
            messages=self._history,
            max_tokens=_MOST_CALL_TOKENS,
            tools=[{"type": "function", "function": _TOOL | {"parameters": _ARGUMENTS}}],
            tool_choice={"type": "function", "function": _TOOL},
        )
        message = answer["choices"][0]["message"]
        id = _call_in(message.get("tool_calls", ()), "function")["id"]
        self._history += [message, {"role": "tool", "tool_call_id": id, "content": result}]
        return self._tokens(answer["usage"])

    def _tokens(self, usage: Json) -> Tokens:
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Tokens(usage["prompt_tokens"], cached, usage["completion_tokens"])


class MessagesAgent(Agent):
    ROUTE = "/v1/messages"
    _AS_IN_CHAT = {"thinking": {"type": "adaptive"}}

    async def answer(self, tokens: int) -> Tokens:
        events = await self._stream(
            messages=self._history, max_tokens=tokens, ignore_eos=True, **self._AS_IN_CHAT
        )
        return self._tokens(events[-2]["usage"])

    async def turn(self, result: str) -> Tokens:
        answer = await self._post(
            messages=self._history,
            max_tokens=_MOST_CALL_TOKENS,
            tools=[_TOOL | {"input_schema": _ARGUMENTS}],
            tool_choice={"type": "tool", "name": _TOOL["name"]},
            **self._AS_IN_CHAT,
        )
        id = _call_in(answer["content"], "tool_use")["id"]
        block = {"type": "tool_result", "tool_use_id": id, "content": result}
        self._history += [
            {"role": "assistant", "content": answer["content"]},
            {"role": "user", "content": [block]},
        ]
        return self._tokens(answer["usage"])

    def _tokens(self, usage: Json) -> Tokens:
        cached = usage["cache_read_input_tokens"]
        return Tokens(usage["input_tokens"] + cached, cached, usage["output_tokens"])


class StoredAgent(Agent):
    """It sends only what is new, with the id of the last response."""

    ROUTE = "/v1/responses"
    BACKGROUND = False
    _previous: str | None = None

    async def answer(self, tokens: int) -> Tokens:
        return self._tokens(await self._respond(max_output_tokens=tokens, ignore_eos=True))

    async def turn(self, result: str) -> Tokens:
        response = await self._respond(
            max_output_tokens=_MOST_CALL_TOKENS,
            tools=[_TOOL | {"type": "function", "parameters": _ARGUMENTS}],
            tool_choice={"type": "function", "name": _TOOL["name"]},
        )
        id = _call_in(response["output"], "function_call")["call_id"]
        self._previous = response["id"]
        self._history = [{"type": "function_call_output", "call_id": id, "output": result}]
        return self._tokens(response)

    async def _respond(self, **fields: Any) -> Any:
        events = await self._stream(
            input=self._history,
            previous_response_id=self._previous,
            store=True,
            background=self.BACKGROUND,
            **fields,
        )
        return events[-1]["response"]

    def _tokens(self, response: Json) -> Tokens:
        usage = response["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        return Tokens(usage["input_tokens"], cached, usage["output_tokens"])


class BackgroundAgent(StoredAgent):
    BACKGROUND = True


def _call_in(parts: list[Json], type: str) -> Json:
    for part in parts:
        if part["type"] == type:
            return part
    raise BenchError(f"The model made no call within {_MOST_CALL_TOKENS} tokens.")
