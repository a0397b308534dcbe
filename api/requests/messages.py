"""Chat messages as clients send them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from api import limits
from api.refusals import Ignore, Refused, refuse_unsupported
from api.tools.custom import InputGrammar, arguments_of
from api.tools.offer import Function, Name
from api.tools.toolbox import Toolbox
from protocol.errors import bad_request, unsupported

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class CustomCall(Struct):
    name: str
    input: str = ""


class ToolCall(Struct):
    function: FunctionCall | None = None
    id: str = ""
    type: Literal["function", "custom"] = "function"
    custom: CustomCall | None = None

    def __post_init__(self) -> None:
        if self.custom:
            self.function = FunctionCall(self.custom.name, arguments_of(self.custom.input))
            self.custom = None
        if self.function is None:
            raise ValueError(f"Object missing required field `{self.type}`")

    @property
    def called(self) -> FunctionCall:
        """To the model, a custom tool is a function too."""
        assert self.function is not None
        return self.function


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    audio: Refused = None
    task: Refused = None
    tools: Refused = None


class CustomFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class CustomTool(Struct):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Tool(Struct):
    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = None
    defer_loading: Refused = None


Messages = Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]


def text_of(content: str | list[Part] | None, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise unsupported(param, f"This model reads only text: content of type {part.type!r}")
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise bad_request(f"A {part.type} part of {param} has no text.", param)
        texts.append(text)
    return "\n".join(texts)


def toolbox_of(tools: list[Tool], ignore: Ignore) -> Toolbox:
    toolbox = Toolbox(ignore)
    for i, tool in enumerate(tools):
        param = f"tools[{i}]"
        refuse_unsupported(tool, param)
        if tool.type == "function" and tool.function:
            refuse_unsupported(tool.function, f"{param}.function")
            toolbox.add(tool.function)
        elif tool.type == "custom" and (custom := tool.custom):
            format, param = custom.format or CustomFormat("text"), f"{param}.custom.format"
            if format.type == "grammar" and format.grammar is None:
                raise bad_request(f"{param} has no grammar.", param)
            toolbox.add_custom(Function(custom.name, custom.description), format.grammar, param)
        elif tool.type in ("function", "custom"):
            raise bad_request(f"{param} has no field {tool.type}.", f"{param}.{tool.type}")
        else:
            toolbox.leave_out(param, tool.type)
    return toolbox
