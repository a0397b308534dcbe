"""POST /v1/messages: Anthropic's content blocks as chat messages."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec import Struct

from api.refusals import Ignore
from api.requests.messages import FunctionCall, Message, ToolCall
from protocol.errors import ApiError, bad_request, unsupported

_SIGNATURE = "kvrelay.1."
"""The number is the version of what follows it: omitted thinking in base64, or nothing."""
# Claude Code opens its system prompt with this line. It is meant for Anthropic's accounts, and as
# it differs between requests, no prompt that kept it would find its prefix in the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_HOSTED = ("server_tool_use", "mcp_tool_use", "container_upload", "tool_removal")


class Block(Struct):
    """A content block of any type. `cache_control` is not read, since every prefix is cached."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: dict[str, Any] | None = None
    source: str | dict[str, Any] | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


Placed = list[tuple[Block, str]]
"""Blocks, each with its place in the request."""


def signature(omitted_thinking: str = "") -> str:
    """Clients send a signature back unchanged, so it can carry thinking that they do not show."""
    return _SIGNATURE + base64.b64encode(omitted_thinking.encode()).decode()


def conversation(
    system: str | list[Block] | None, given: list[InputMessage], ignore: Ignore
) -> list[Message]:
    """It ends with the assistant's message only if the model is to continue that."""
    instructions = _texts(_placed(system, "system"), ignore)
    opening = _joined([_BILLING_LINE.sub("", text) for text in instructions])
    messages = [Message("system", opening)] if opening else []
    # Neighbours of one role are one turn. A system message stays in place, so the prefix does too.
    for role, run in groupby(enumerate(given), lambda each: each[1].role):
        blocks = [
            b for i, message in run for b in _placed(message.content, f"messages[{i}].content")
        ]
        if role == "assistant":
            messages.append(_answer(blocks, ignore))
        elif role == "user":
            messages += _results_and_text(blocks, ignore)
        elif text := _joined(_texts(blocks, ignore)):
            messages.append(Message("system", text))
    if messages and messages[-1].tool_calls:
        param = f"messages[{len(given) - 1}]"
        raise bad_request(f"{param} has a tool_use block, but no tool_result follows it.", param)
    if messages and messages[-1].role == "assistant" and not messages[-1].content:
        messages.pop()
    if not messages:
        raise bad_request("The messages have no content.", "messages")
    return messages


def loaded_tools(given: list[InputMessage]) -> set[str]:
    """The tools that were called or looked up. `conversation` must have checked the blocks."""
    blocks = [block for message in given for block, _ in _placed(message.content, "")]
    for block in blocks[:]:
        if block.type in ("tool_result", "mid_conv_system") and isinstance(block.content, list):
            blocks += msgspec.convert(block.content, list[Block])
    kinds = ("tool_use", "tool_reference", "tool_addition")
    return {_tool_named(block) for block in blocks if block.type in kinds}


def _tool_named(block: Block) -> str:
    return str(block.name or block.tool_name or (block.tool or {}).get("name"))


def _answer(blocks: Placed, ignore: Ignore) -> Message:
    thoughts, calls, rest = [], [], []
    for block, param in blocks:
        if block.type == "thinking":
            thoughts.append(block.thinking or _omitted_thinking(block, param, ignore))
        elif block.type == "tool_use":
            if not (block.id and block.name and isinstance(block.input, dict)):
                raise bad_request(f"{param} needs an id, a name, and an object as input.", param)
            calls.append(ToolCall(FunctionCall(block.name, block.input), block.id))
        else:
            rest.append((block, param))
    text, reasoning = _joined(_texts(rest, ignore)), _joined(thoughts)
    return Message("assistant", text, reasoning=reasoning or None, tool_calls=calls or None)


def _omitted_thinking(block: Block, param: str, ignore: Ignore) -> str:
    if not block.signature:
        return ""
    if block.signature.startswith(_SIGNATURE):
        with suppress(ValueError):
            return base64.b64decode(block.signature[len(_SIGNATURE) :], validate=True).decode()
    ignore(param, "its thinking is only in a signature that this server cannot read")
    return ""


def _results_and_text(blocks: Placed, ignore: Ignore) -> list[Message]:
    """Chat templates want the results right after their calls, each as a message of its own."""
    messages, rest = [], []
    for block, param in blocks:
        if block.type == "tool_result":
            if not block.tool_use_id:
                raise bad_request(f"{param}.tool_use_id is required.", f"{param}.tool_use_id")
            result = _inner_text(block.content, f"{param}.content", ignore)
            text = f"Error: {result}" if block.is_error else result
            messages.append(Message("tool", text, tool_call_id=block.tool_use_id))
        else:
            rest.append((block, param))
    text = _joined(_texts(rest, ignore))
    return [*messages, Message("user", text)] if text or not messages else messages


def _texts(blocks: Placed, ignore: Ignore) -> list[str]:
    return [_text(block, param, ignore) for block, param in blocks]


def _text(block: Block, param: str, ignore: Ignore) -> str:
    if isinstance(block.citations, dict) and block.citations.get("enabled"):
        ignore(f"{param}.citations", "answers have no citations")
    match block.type:
        case "text":
            if block.text is None:
                raise bad_request(f"{param}.text is required.", f"{param}.text")
            return block.text
        case "document":
            return _joined([block.title, block.context, _document(block, param, ignore)])
        case "search_result":
            found = _inner_text(block.content, f"{param}.content", ignore)
            return _joined([block.title, str(block.source or ""), found])
        case "compaction" | "mid_conv_system":
            return _inner_text(block.content, f"{param}.content", ignore)
        case "tool_reference" | "tool_addition":
            return f"The tool {_tool_named(block)} is available."
        case "image":
            raise _only_text(param, "an image")
        case "tool_use" | "thinking" | "tool_result":
            whose = "a user's" if block.type == "tool_result" else "an assistant's"
            raise bad_request(f"{param} is a {block.type} block outside {whose} message.", param)
        case "redacted_thinking":
            ignore(param, "only Anthropic can read redacted thinking")
        case type if type in _HOSTED or type.endswith("_tool_result"):
            ignore(param, f"a block of type {type} is left out of the prompt")
        case type:
            raise unsupported(f"{param}.type", f"A block of type {type[:100]!r}")
    return ""


def _document(block: Block, param: str, ignore: Ignore) -> str:
    match block.source:
        case {"type": "text", "data": str(text)}:
            return text
        case {"type": "content", "content": content}:
            return _inner_text(content, f"{param}.source.content", ignore)
    raise _only_text(param, "a document whose source is not of type 'text' or 'content'")


def _only_text(param: str, what: str) -> ApiError:
    message = f"This model reads only text, but {param} is {what}."
    return bad_request(message, param, "unsupported_parameter")


def _inner_text(content: Any, param: str, ignore: Ignore) -> str:
    """What a block holds depends on its type, so it is checked only here."""
    try:
        blocks = msgspec.convert(content, str | list[Block] | None)
    except msgspec.ValidationError as error:
        raise bad_request(f"Invalid {param}: {error}.", param) from None
    return _joined(_texts(_placed(blocks, param), ignore))


def _placed(content: str | list[Block] | None, param: str) -> Placed:
    if isinstance(content, str):
        return [(Block("text", content), param)]
    return [(block, f"{param}[{i}]") for i, block in enumerate(content or ())]


def _joined(texts: Iterable[str | None]) -> str:
    return "\n".join(filter(None, texts))
