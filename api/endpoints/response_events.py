"""POST /v1/responses: the answer, as output items and the events that build them."""

import time
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from api.endpoints.response_ids import item_id
from api.http.failures import error_body
from api.replies.generation import Generation
from api.replies.logprobs import TokenLogprob, token_logprobs
from api.replies.output import Output
from api.replies.parser import Kind
from api.tools.custom import InputReader
from api.tools.toolbox import Alias
from protocol.errors import Failure
from protocol.jobs import Account

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str = ""
    annotations: list[Any] = []
    logprobs: list[TokenLogprob] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str = ""


class MessageItem(Struct, tag="message"):
    id: str
    status: Status = "in_progress"
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = []


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: Status = "in_progress"
    summary: list[Any] = []
    content: list[ReasoningText] = []


class CallItem(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    status: Status = "in_progress"
    arguments: str = ""
    namespace: str | UnsetType = UNSET


class CustomCallItem(Struct, tag="custom_tool_call"):
    id: str
    call_id: str
    name: str
    status: Status = "in_progress"
    input: str = ""
    namespace: str | UnsetType = UNSET


Item = MessageItem | ReasoningItem | CallItem | CustomCallItem


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int = field(default_factory=lambda: int(time.time()))
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"] = "in_progress"
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    model: str
    output: list[Item] = []
    usage: ResponseUsage | None = None
    background: bool
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    previous_response_id: str | None
    reasoning: dict[str, Any]
    store: bool
    temperature: float
    top_p: float
    text: dict[str, Any]
    tool_choice: Any
    tools: list[Any]
    kvrelay: Account | UnsetType = UNSET
    kv_transfer_params: dict[str, Any] | UnsetType = UNSET


class ResponseReply:
    """Its events follow from the tokens alone, ids included, and not from their batches."""

    def __init__(
        self, response: Response, generation: Generation, streamed: bool, aliases: dict[str, Alias]
    ) -> None:
        self.response = response
        self.generation = generation
        self.streamed = streamed
        self._aliases = aliases
        self._sequence = 0
        self._events: list[bytes] = []
        self._open: Item | None = None
        self._text: list[str] = []
        """The text of the open item so far."""
        self._input = InputReader()
        self._logprobs: list[TokenLogprob] = []
        """The logprobs of tokens whose text has not been sent yet."""

    def whole(self) -> Response:
        self.events(self.generation.outputs)
        return self.response

    def events(self, changed: list[Output]) -> bytes:
        [output] = changed
        self._begin()
        added = 0
        if output.starts:
            logprobs = token_logprobs(self.generation.rules.vocabulary, output.tokens)
            for start, logprob in zip(output.starts, logprobs, strict=True):
                for kind, text in output.pieces[added:start]:
                    self._add(kind, text)
                self._logprobs.append(logprob)
                added = start
        for kind, text in output.pieces[added:]:
            self._add(kind, text)
        output.clear()
        if output.finish:
            self._finish("incomplete" if output.finish == "length" else "completed")
        return self._take()

    def error_events(self, failure: Failure) -> bytes:
        self._begin()
        self._emit("error", **_error_fields(failure))
        if self._open:
            self._fill_item(self._open, "incomplete")
        code = "rate_limit_exceeded" if failure.status == 429 else "server_error"
        self.response.status = "failed"
        self.response.error = {"code": code, "message": failure.message}
        self._emit_last()
        return self._take()

    def cancel(self) -> bytes:
        """End the response with the output that it has."""
        self._begin()
        self._close_item("incomplete")
        self.response.status = "cancelled"
        self._emit_last()
        return self._take()

    def not_stored(self, reason: str) -> bytes:
        """Say so in the ended response. Returns the body, or the last event, to send instead."""
        self.response.store = False
        if account := self.response.kvrelay:
            account.ignored = [*account.ignored, f"store: {reason}"]
        if not self.streamed:
            return msgspec.json.encode(self.response)
        self._sequence -= 1
        self._emit_last()
        return self._take()

    def _begin(self) -> None:
        if self._sequence == 0:
            self._emit("response.created", response=self.response)
            self._emit("response.in_progress", response=self.response)

    def _add(self, kind: Kind, text: str) -> None:
        item = self._open
        if kind == "call":
            return self._open_call(self._aliases[text])
        if kind == "arguments" and isinstance(item, CustomCallItem):
            return self._add_input(self._input.feed(text))
        if kind == "arguments":
            self._emit_in_item("response.function_call_arguments.delta", delta=text)
        elif kind == "reasoning":
            if not isinstance(item, ReasoningItem):
                self._open_item(ReasoningItem(self._next_id("rs")))
            self._emit_in_item("response.reasoning_text.delta", content_index=0, delta=text)
        else:
            if not isinstance(item, MessageItem):
                self._open_item(item := MessageItem(self._next_id("msg")))
            logprobs, self._logprobs = self._logprobs, []
            item.content[0].logprobs += logprobs
            self._emit_in_item(
                "response.output_text.delta", content_index=0, delta=text, logprobs=logprobs
            )
        return self._text.append(text)

    def _add_input(self, text: str) -> None:
        if text:
            self._emit_in_item("response.custom_tool_call_input.delta", delta=text)
            self._text.append(text)

    def _next_id(self, prefix: str) -> str:
        return item_id(prefix, self.response.id, "output", len(self.response.output))

    def _open_call(self, tool: Alias) -> None:
        call_id, namespace = self._next_id("call"), tool.namespace or UNSET
        if not tool.is_custom:
            self._open_item(CallItem(self._next_id("fc"), call_id, tool.name, namespace=namespace))
            return
        self._open_item(
            CustomCallItem(self._next_id("ctc"), call_id, tool.name, namespace=namespace)
        )
        self._input = InputReader()

    def _open_item(self, item: Item) -> None:
        self._close_item("completed")
        self._open = item
        self._emit("response.output_item.added", output_index=len(self.response.output), item=item)
        self.response.output.append(item)
        if isinstance(item, MessageItem):
            item.content.append(OutputText())
        elif isinstance(item, ReasoningItem):
            item.content.append(ReasoningText())
        if isinstance(item, MessageItem | ReasoningItem):
            self._emit_in_item("response.content_part.added", content_index=0, part=item.content[0])

    def _fill_item(self, item: Item, status: Status) -> str:
        item.status = status
        text = "".join(self._text)
        self._text.clear()
        if isinstance(item, CallItem):
            item.arguments = text
        elif isinstance(item, CustomCallItem):
            item.input = text
        else:
            item.content[0].text = text
        return text

    def _close_item(self, status: Status) -> None:
        if (item := self._open) is None:
            return
        if isinstance(item, CustomCallItem):
            self._add_input(self._input.finish())
        text = self._fill_item(item, status)
        if isinstance(item, CallItem):
            self._emit_in_item(
                "response.function_call_arguments.done", name=item.name, arguments=text
            )
        elif isinstance(item, CustomCallItem):
            self._emit_in_item("response.custom_tool_call_input.done", input=text)
        else:
            part = item.content[0]
            if isinstance(part, OutputText):
                self._emit_in_item(
                    "response.output_text.done", content_index=0, text=text, logprobs=part.logprobs
                )
            else:
                self._emit_in_item("response.reasoning_text.done", content_index=0, text=text)
            self._emit_in_item("response.content_part.done", content_index=0, part=part)
        index = len(self.response.output) - 1
        self._emit("response.output_item.done", output_index=index, item=item)

    def _finish(self, status: Status) -> None:
        response, generation = self.response, self.generation
        if self._open is None:
            self._open_item(MessageItem(self._next_id("msg")))
        if isinstance(self._open, MessageItem):
            self._open.content[0].logprobs += self._logprobs
        self._close_item(status)
        response.status = status
        if status == "incomplete":
            response.incomplete_details = {"reason": "max_output_tokens"}
        usage = generation.usage()
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            {"cached_tokens": usage.prompt_tokens_details.cached_tokens, "cache_write_tokens": 0},
            usage.completion_tokens,
            {"reasoning_tokens": usage.completion_tokens_details.reasoning_tokens},
            usage.total_tokens,
        )
        response.kvrelay = generation.account()
        if generation.jobs[0].kv_transfer_params is not None:
            response.kv_transfer_params = generation.served().kv_transfer_params or UNSET
        self._emit_last()

    def _emit_last(self) -> None:
        response = self.response
        # Clients know no event for a cancelled response, but they do wait for one of the three.
        type = "incomplete" if response.status == "cancelled" else response.status
        account = {"kvrelay": response.kvrelay} if response.kvrelay else {}
        self._emit(f"response.{type}", response=response, **account)

    def _emit_in_item(self, type: str, **fields: object) -> None:
        items = self.response.output
        self._emit(type, item_id=items[-1].id, output_index=len(items) - 1, **fields)

    def _emit(self, type: str, **fields: object) -> None:
        if self.streamed:
            self._events.append(_event(type, self._sequence, fields))
        self._sequence += 1

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def error_event(failure: Failure, sequence_number: int) -> bytes:
    return _event("error", sequence_number, _error_fields(failure))


def split_events(events: bytes) -> list[bytes]:
    return [event + b"\n\n" for event in events.split(b"\n\n")[:-1]]


def _error_fields(failure: Failure) -> dict[str, object]:
    """The schema has these fields flat, but the clients raise only on an `error` object."""
    detail = error_body(failure).error
    return {"code": detail.code, "message": detail.message, "param": detail.param, "error": detail}


def _event(type: str, sequence_number: int, fields: dict[str, object]) -> bytes:
    data = msgspec.json.encode({"type": type, "sequence_number": sequence_number, **fields})
    return b"event: %b\ndata: %b\n\n" % (type.encode(), data)
