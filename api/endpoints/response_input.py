"""POST /v1/responses: the input items, as messages for the model and as items to store."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from api.endpoints.response_ids import item_id
from api.endpoints.response_tools import FlatTool, FlatTools
from api.refusals import Ignore
from api.requests.messages import FunctionCall, Message, Part, ToolCall, text_of
from api.tools.custom import arguments_of
from api.tools.toolbox import Toolbox
from protocol.errors import bad_request, unsupported

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_OF_HOSTED_TOOLS = re.compile(r"\w+_(call|output)|mcp_\w+|program")
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class InputItem(Struct, omit_defaults=True):
    """A message, a tool's call or its output, reasoning, more tools, or a stored item's id."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: Any = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    tools: Any = None

    @property
    def kind(self) -> str:
        """Messages and references may leave their type out."""
        is_bare_id = self.id and self.role is None and self.content is None
        return self.type or ("item_reference" if is_bare_id else "message")


def messages_of(items: Iterable[tuple[str, InputItem]], toolbox: Toolbox) -> list[Message]:
    """Each item comes with its place in the request, for errors."""
    messages: list[Message] = []

    def assistant(takes_more: bool) -> Message:
        """One turn of the assistant comes as several items: reasoning, text, then calls."""
        if not (takes_more and messages and messages[-1].role == "assistant"):
            messages.append(Message("assistant"))
        return messages[-1]

    for param, item in items:
        kind = item.kind
        if kind == "reasoning":
            text = text_of(item.content or item.summary, param)
            if item.encrypted_content and not text:
                toolbox.ignore(f"{param}.encrypted_content", "this server cannot read it")
            else:
                assistant(False).reasoning = text
        elif kind in _CALLS:
            turn = assistant(True)
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(_call(item, param, toolbox))
        elif kind in _RESULTS:
            output = _field(item, "output", str | list[Part] | None, param)
            result = text_of(output, f"{param}.output")
            name = item.name and toolbox.name_of(item.name, item.namespace)
            messages.append(Message("tool", result, name, tool_call_id=item.call_id))
        elif kind == "message":
            if item.role is None or item.content is None:
                raise bad_request(f"{param} needs a role and content.", param)
            text = text_of(item.content, f"{param}.content")
            if item.role == "assistant":
                assistant(bool(messages) and messages[-1].content is None).content = text
            else:
                messages.append(Message(item.role, text))
        elif _OF_HOSTED_TOOLS.fullmatch(kind):
            toolbox.ignore(param, f"a {kind[:64]} belongs to a tool that this server does not run")
        elif kind != "additional_tools":
            raise unsupported(f"{param}.type", f"An input item of type {kind!r}")
    return messages


def _call(item: InputItem, param: str, toolbox: Toolbox) -> ToolCall:
    if not item.name:
        raise bad_request(f"{param} needs a name.", param)
    is_custom = item.kind == "custom_tool_call"
    arguments = arguments_of(item.input or "") if is_custom else item.arguments or ""
    name = toolbox.name_of(item.name, item.namespace)
    return ToolCall(FunctionCall(name, arguments), item.call_id or "")


def _field(item: InputItem, name: str, type: Any, param: str) -> Any:
    """Built-in tools' items have other things under these names, so they are checked late."""
    try:
        return msgspec.convert(getattr(item, name), type)
    except msgspec.ValidationError as error:
        raise bad_request(f"Invalid {param}.{name}: {error}.", f"{param}.{name}") from None


def tools_in(item: InputItem, param: str) -> list[FlatTool]:
    return _field(item, "tools", FlatTools | None, param) or []


def in_context(messages: list[Message], context: str | None, ignore: Ignore) -> list[Message]:
    """Apply `reasoning.context` to the reasoning that came before the last user message."""
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    earlier = [message for message in messages[:last] if message.reasoning]
    if context == "all_turns" and earlier:  # Most templates drop it, and cannot be told not to.
        ignore("reasoning.context", "the chat template decides whether earlier reasoning is shown")
    if context == "current_turn":
        for message in earlier:
            message.reasoning = None
    return messages


def stored_form(items: list[InputItem], response: str) -> str:
    """The items as JSON, in the full form that /input_items gives: each has a type and an id."""
    stored = []
    for index, item in enumerate(items):
        kind, fields = item.kind, msgspec.to_builtins(item)
        own_id = item_id(_ID_PREFIXES.get(kind, "item"), response, "input", index)
        fields |= {"type": kind, "id": item.id or own_id}
        if kind == "message":
            fields["content"] = _parts(item)
        elif kind == "reasoning":
            fields.setdefault("summary", [])
        if kind != "item_reference":
            fields["status"] = "completed"
        stored.append(fields)
    return msgspec.json.encode(stored).decode()


def _parts(message: InputItem) -> list[dict[str, Any]]:
    content = message.content
    texts = [content] if isinstance(content, str) else [text_of([p], "") for p in content or []]
    if message.role == "assistant":
        return [{"type": "output_text", "text": text, "annotations": []} for text in texts]
    return [{"type": "input_text", "text": text} for text in texts]
