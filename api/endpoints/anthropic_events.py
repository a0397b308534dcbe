"""POST /v1/messages: the answer, as content blocks and the events that build them."""

import json
import secrets
from contextlib import suppress
from typing import Any, Literal

import msgspec
import pydantic_core
from msgspec import UNSET, Struct, UnsetType

from api import limits
from api.endpoints.anthropic_blocks import signature
from api.http.failures import anthropic_error_body
from api.replies.generation import Generation, Order
from api.replies.output import Output
from api.replies.parser import Kind
from protocol.errors import ApiError, Failure
from protocol.jobs import Account

StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]
_encode = msgspec.json.Encoder().encode
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":%b}}\n\n'
)


class TextBlock(Struct, tag="text"):
    text: str = ""


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any] = {}


AnswerBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessagesUsage(Struct):
    input_tokens: int
    """Only those that were not cached."""
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[str, int]
    cache_creation_input_tokens: int = 0


class AnswerMessage(Struct, tag="message", kw_only=True):
    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[AnswerBlock] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: MessagesUsage
    kvrelay: Account | UnsetType = UNSET
    kv_transfer_params: dict[str, Any] | UnsetType = UNSET


class MessagesPlan(Struct):
    order: Order
    model: str
    streamed: bool
    asked_tokens: int | None
    omits_thinking: bool
    eager_tools: set[str]
    """Their input streams as it is written. Any other's is held until it is known to be JSON."""

    def reply(self) -> "MessagesReply":
        return MessagesReply(self)


class MessagesReply:
    def __init__(self, plan: MessagesPlan) -> None:
        self.generation = Generation(plan.order)
        self.streamed = plan.streamed
        self._plan = plan
        self._events: list[bytes] = []
        self._blocks: list[AnswerBlock] = []
        self._open: AnswerBlock | None = None
        self._text: list[str] = []
        """The text of the open block so far."""
        self._spaces = ""
        """White space that is held until text follows. Clients reject a block of nothing else."""

    def whole(self) -> AnswerMessage:
        self._read(self.generation.outputs[0])
        return self._final_message()

    def events(self, changed: list[Output]) -> bytes:
        [output] = changed
        if output.is_first:
            self._emit("message_start", message=self._message())
        self._read(output)
        if output.finish:
            message = self._final_message()
            extras = {name: getattr(message, name) for name in ("kvrelay", "kv_transfer_params")}
            self._emit(
                "message_delta",
                delta={"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence},
                usage=message.usage,
                **{name: value for name, value in extras.items() if value is not UNSET},
            )
            self._emit("message_stop")
        events, self._events = self._events, []
        return b"".join(events)

    def error_events(self, failure: Failure) -> bytes:
        body = anthropic_error_body(failure, self.generation.jobs[0].request_id)
        return b"event: error\ndata: %b\n\n" % _encode(body)

    def _read(self, output: Output) -> None:
        if self._plan.asked_tokens != 0:
            for kind, text in output.pieces:
                self._add(kind, text)
        output.clear()
        if output.finish:
            self._close_block(cut_off=output.finish == "length")

    def _add(self, kind: Kind, text: str) -> None:
        block = self._open
        if kind == "call":
            return self._open_block(ToolUseBlock("toolu_" + secrets.token_hex(12), text))
        if kind == "arguments":
            assert isinstance(block, ToolUseBlock)
            # An empty delta shows the client that the model is still writing.
            shown = text if block.name in self._plan.eager_tools else ""
            self._delta(b"input_json", b"partial_json", shown)
        elif kind == "reasoning":
            if not isinstance(block, ThinkingBlock):
                self._open_block(ThinkingBlock())
            self._delta(b"thinking", b"thinking", "" if self._plan.omits_thinking else text)
        else:
            if not isinstance(block, TextBlock):
                text = self._spaces = self._spaces + text
                if text.isspace():
                    return None
                self._open_block(TextBlock())
            self._delta(b"text", b"text", text)
        return self._text.append(text)

    def _open_block(self, block: AnswerBlock) -> None:
        self._close_block(cut_off=False)
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._open, self._spaces = block, ""

    def _close_block(self, cut_off: bool) -> None:
        if (block := self._open) is None:
            return
        text = "".join(self._text)
        if isinstance(block, TextBlock):
            block.text = text
        elif isinstance(block, ThinkingBlock):
            omitted = self._plan.omits_thinking
            block.thinking = "" if omitted else text
            block.signature = signature(text if omitted else "")
            self._delta(b"signature", b"signature", block.signature)
        else:
            block.input = _tool_input(text, cut_off)
            if block.name not in self._plan.eager_tools:
                self._delta(b"input_json", b"partial_json", _encode(block.input).decode())
        self._emit("content_block_stop", index=len(self._blocks) - 1)
        self._open, self._text = None, []

    def _message(self) -> AnswerMessage:
        usage = self.generation.usage()
        cached = usage.prompt_tokens_details.cached_tokens
        written, thought = usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens
        if self._plan.asked_tokens == 0:
            written = thought = 0
        return AnswerMessage(
            id="msg_" + self.generation.jobs[0].id,
            model=self._plan.model,
            usage=MessagesUsage(
                input_tokens=usage.prompt_tokens - cached,
                cache_read_input_tokens=cached,
                output_tokens=written,
                output_tokens_details={"thinking_tokens": thought},
            ),
        )

    def _final_message(self) -> AnswerMessage:
        generation, message = self.generation, self._message()
        message.content = self._blocks
        message.stop_reason = self._stop_reason(generation.outputs[0])
        if message.stop_reason == "stop_sequence":
            message.stop_sequence = generation.outputs[0].stop_string
        message.kvrelay = generation.account()
        if generation.jobs[0].kv_transfer_params is not None:
            message.kv_transfer_params = generation.served().kv_transfer_params or UNSET
        return message

    def _stop_reason(self, output: Output) -> StopReason:
        asked = self._plan.asked_tokens
        if output.finish == "length" or asked == 0:
            is_full = asked is not None and output.count < asked
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if output.finish == "tool_calls":
            return "tool_use"
        return "stop_sequence" if output.stop_string else "end_turn"

    def _delta(self, type: bytes, field: bytes, text: str) -> None:
        if self.streamed:
            self._events.append(_DELTA % (len(self._blocks) - 1, type, field, _encode(text)))

    def _emit(self, type: str, **fields: object) -> None:
        if self.streamed:
            data = _encode({"type": type, **fields})
            self._events.append(b"event: %b\ndata: %b\n\n" % (type.encode(), data))


def _tool_input(text: str, cut_off: bool) -> dict[str, Any]:
    """It must be an object. Broken JSON becomes one that no tool accepts, so the model retries."""
    with suppress(ValueError, ApiError):
        limits.check_json_shape(text.encode())
        if cut_off:
            value = pydantic_core.from_json(text or "{}", allow_partial=True)
        else:
            value = json.loads(text or "{}", strict=False)  # Models put raw line breaks in strings.
        _encode(value)  # An escape can spell half a surrogate pair, which cannot be sent.
        if isinstance(value, dict):
            return value
    return {"invalid_json": text}
