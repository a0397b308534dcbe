"""POST /v1/responses: the request's tools, and its choice among them."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from api import limits
from api.refusals import Ignore
from api.requests.options import Schema
from api.tools.custom import InputGrammar
from api.tools.offer import Function, ToolOffer
from api.tools.toolbox import Toolbox, cannot_force
from protocol.errors import bad_request

_OFFERED = ("function", "custom", "namespace")


class FlatFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class FlatTool(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: FlatFormat | None = None
    tools: "FlatTools | None" = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None
    is_async: bool | None = field(default=None, name="async")
    output_schema: Schema | None = None


FlatTools = Annotated[list[FlatTool], Meta(max_length=limits.MAX_TOOLS)]


class FlatToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "Annotated[list[FlatToolChoice], Meta(max_length=limits.MAX_TOOLS)] | None" = None


def add_tools(
    toolbox: Toolbox, tools: list[FlatTool], param: str, namespace: str | None = None
) -> None:
    for i, tool in enumerate(tools):
        at = f"{param}[{i}]"
        if tool.type not in _OFFERED:
            toolbox.leave_out(at, tool.type)
        elif not tool.name:
            raise bad_request(f"{at} has no name.", f"{at}.name")
        elif tool.type == "namespace":
            if namespace:
                raise bad_request(f"{at} is a namespace inside a namespace.", f"{at}.type")
            toolbox.describe_namespace(tool.name, tool.description)
            add_tools(toolbox, tool.tools or [], f"{at}.tools", tool.name)
        elif tool.allowed_callers is not None and "direct" not in tool.allowed_callers:
            toolbox.ignore(at, "only a hosted program may call it, and this server runs none")
        else:
            _add(toolbox, tool, at, namespace)


def _add(toolbox: Toolbox, tool: FlatTool, param: str, namespace: str | None) -> None:
    _report_hints(tool, param, toolbox.ignore)
    fields = {name: getattr(tool, name) for name in ("name", "description", "parameters", "strict")}
    try:
        function = msgspec.convert(fields, Function)
    except msgspec.ValidationError as error:
        raise bad_request(f"{param} is not valid: {error}", param) from error
    if tool.type == "function":
        return toolbox.add(function, namespace)
    grammar, format = None, tool.format
    if format and format.type == "grammar":
        if format.syntax is None or format.definition is None:
            raise bad_request(f"{param}.format needs a syntax and a definition.", f"{param}.format")
        grammar = InputGrammar(format.syntax, format.definition)
    return toolbox.add_custom(function, grammar, f"{param}.format", namespace)


def _report_hints(tool: FlatTool, param: str, ignore: Ignore) -> None:
    if tool.defer_loading:
        ignore(f"{param}.defer_loading", "there is no tool search, so the tool is always shown")
    if tool.is_async:
        ignore(f"{param}.async", "the model waits for the call's result")
    if tool.output_schema:
        ignore(f"{param}.output_schema", "the model does not see it")


def offer_of(toolbox: Toolbox, choice: str | FlatToolChoice, parallel: bool) -> ToolOffer | None:
    if isinstance(choice, str):
        return toolbox.offer(choice, None, parallel)
    if choice.type != "allowed_tools":
        mode, allowed, parallel = "required", [choice], False
    elif choice.mode and choice.tools is not None:
        mode, allowed = choice.mode, choice.tools
    else:
        raise bad_request("tool_choice needs mode and tools.", "tool_choice")
    names: list[str] = []
    for tool in allowed:
        if tool.type == "namespace":
            names += toolbox.names_in(tool.name or "")
        elif tool.type in _OFFERED:
            names.append(toolbox.chosen(tool.name or "", tool.namespace))
    if mode == "required" and allowed and allowed[0].type not in _OFFERED and not names:
        raise cannot_force(allowed[0].type)
    return toolbox.offer(mode, names, parallel)


def shown_again(tools: list[FlatTool]) -> list[FlatTool]:
    """The response's `tools`: those that were not left out."""
    return [tool for tool in tools if tool.type in _OFFERED]
