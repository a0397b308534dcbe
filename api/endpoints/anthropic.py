"""POST /v1/messages and /v1/messages/count_tokens, as Anthropic has them: the request."""

import dataclasses
import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from api import limits
from api.endpoints.anthropic_blocks import Block, InputMessage, conversation, loaded_tools
from api.endpoints.anthropic_events import MessagesPlan
from api.grammars import NamedSchema, ResponseFormat, needs_tool_grammar, requested_grammar
from api.preparer import Preparer, RequestContext
from api.prompts.conversation import THINKING_SWITCHES
from api.refusals import Ignore, Refused
from api.requests.options import Options, Schema, StopString
from api.tools.offer import Function, ToolOffer
from protocol.errors import bad_request, unsupported
from protocol.jobs import Grammar


class MessagesTool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    effort: Annotated[str, Meta(max_length=32)] | None = None
    format: OutputFormat | None = None
    task_budget: Any = None


class MessagesRequest(Options, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    system: str | list[Block] | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = (
        None
    )
    tools: Annotated[list[MessagesTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None
    container: Any = None
    mcp_servers: list[Any] | None = None
    prompt_logprobs: Refused = None
    return_token_ids: Refused = None


class TokenCount(Struct):
    input_tokens: int


def prepare(preparer: Preparer, request: MessagesRequest, context: RequestContext) -> MessagesPlan:
    model = context.model_name(request.model)
    request.refuse_unsupported()
    if request.n not in (None, 1):
        raise unsupported("n", "On this route, n above 1")
    if request.stop and request.stop_sequences:
        raise bad_request("Give only one of stop and stop_sequences.", "stop")
    request.stop = request.stop or request.stop_sequences
    config = request.output_config or OutputConfig()
    _report_hosted_features(request, config, context.ignore)
    messages = conversation(request.system, request.messages, context.ignore)
    prefilled = messages[-1].role == "assistant"
    offer, content = _offer(request, context.ignore), _format(request, config, context.ignore)
    if prefilled and content:
        message = "An output format cannot go with a last message from the assistant."
        raise bad_request(message, "messages")

    thinking = request.thinking or ThinkingOptions("disabled")
    given = request.chat_template_kwargs or {}
    thinks = thinking.type != "disabled" or any(map(given.get, THINKING_SWITCHES))
    if not thinks:  # A model that has no switch reasons all the same.
        request.include_reasoning = False
    order = preparer.chat(
        request,
        context,
        messages,
        param="messages",
        offer=offer,
        content=content,
        variables=dict.fromkeys(THINKING_SWITCHES, thinks) | given,
        effort=config.effort,
        effort_param="output_config.effort",
        # A job makes at least one token. Where none is wanted, the reply leaves it out.
        max_tokens=1 if request.max_tokens == 0 else request.max_tokens,
        logprobs=None,
        add_generation_prompt=not prefilled,
        continue_final_message=prefilled,
    )
    if request.thinking:
        reasons = bool(order.rules.shape and order.rules.shape.thinking != "no")
        _report_thinking(thinking, reasons, order.jobs[0].sampling.max_tokens, context.ignore)
    enforced = offer and needs_tool_grammar(content, offer)
    return MessagesPlan(
        order,
        model,
        streamed=bool(request.stream),
        asked_tokens=request.max_tokens,
        omits_thinking=thinking.display == "omitted",
        eager_tools={t.name for t in request.tools or () if enforced or t.eager_input_streaming},
    )


def count_tokens(
    preparer: Preparer, request: MessagesRequest, context: RequestContext
) -> TokenCount:
    """An agent counts to learn whether it must compact, so the count may pass the context."""
    wider = dataclasses.replace(context, max_model_len=context.max_tokenized + 1)
    return TokenCount(len(prepare(preparer, request, wider).order.jobs[0].prompt))


def _report_hosted_features(request: MessagesRequest, config: OutputConfig, ignore: Ignore) -> None:
    # Claude Code sends this edit, which removes nothing, with every request.
    keeps_all = {"type": "clear_thinking_20251015", "keep": "all"}
    if (request.context_management or {}).get("edits") not in (None, [], [keeps_all]):
        ignore("context_management", "this server does not edit or compact a conversation")
    if request.container:
        ignore("container", "this server runs no code")
    if request.mcp_servers:
        ignore("mcp_servers", "this server calls no MCP server")
    if config.task_budget:
        ignore("output_config.task_budget", "only max_tokens limits the answer")


def _report_thinking(
    asked: ThinkingOptions, reasons: bool, max_tokens: int, ignore: Ignore
) -> None:
    if asked.type == "disabled" and reasons:
        ignore("thinking", "this model may reason all the same; the answer leaves that out")
    elif asked.type == "enabled" and not reasons:
        ignore("thinking", "the model does not reason here")
    elif reasons and asked.budget_tokens is not None and asked.budget_tokens < max_tokens:
        ignore("thinking.budget_tokens", "only max_tokens limits the thinking")


def _format(request: MessagesRequest, config: OutputConfig, ignore: Ignore) -> Grammar | None:
    if config.format and request.output_format:
        message = "Give only one of output_config.format and output_format."
        raise bad_request(message, "output_format")
    format = config.format or request.output_format
    wanted = ResponseFormat("json_schema", NamedSchema(format.schema, True)) if format else None
    param = "output_format" if request.output_format else "output_config.format"
    return requested_grammar(request, wanted, ignore, param)


def _offer(request: MessagesRequest, ignore: Ignore) -> ToolOffer | None:
    choice = request.tool_choice or MessagesToolChoice("auto")
    if choice.type == "tool" and not choice.name:
        raise bad_request("A tool_choice of type 'tool' needs a name.", "tool_choice.name")
    functions, left_out = [], {}
    hidden = _still_deferred(request, ignore) - {choice.name}
    for i, tool in enumerate(request.tools or []):
        if why := _why_left_out(tool):
            left_out[tool.name] = why
            ignore(f"tools[{i}]", why)
        elif tool.name not in hidden:
            functions.append(_function(tool, f"tools[{i}]"))
    names = [choice.name or ""] if choice.type == "tool" else None
    forced = names or (left_out if choice.type == "any" and not functions else ())
    for name in forced:
        if name in left_out:
            message = f"tool_choice forces {name[:128]!r}, but {left_out[name]}."
            raise bad_request(message, "tool_choice", "unsupported_parameter")
    mode = choice.type if choice.type in ("auto", "none") else "required"
    parallel = not (choice.disable_parallel_tool_use or names)
    return ToolOffer.of(functions, mode, names, parallel)


def _still_deferred(request: MessagesRequest, ignore: Ignore) -> set[str]:
    """The model sees a deferred tool only once the client's own search tool has found it."""
    tools = request.tools or []
    if not (deferred := {tool.name for tool in tools if tool.defer_loading}):
        return set()
    if any((tool.type or "").startswith("tool_search_tool") for tool in tools):
        ignore("tools", "this server searches no tools, so the model sees the deferred ones too")
        return set()
    return deferred - loaded_tools(request.messages)


def _why_left_out(tool: MessagesTool) -> str | None:
    if tool.type not in (None, "custom"):
        return f"{str(tool.type)[:100]} is one of Anthropic's own tools, which this server lacks"
    if tool.allowed_callers is not None and "direct" not in tool.allowed_callers:
        return "only code may call it, and this server runs no code"
    return None


def _function(tool: MessagesTool, param: str) -> Function:
    if tool.input_schema is None:
        raise bad_request(f"{param}.input_schema is required.", f"{param}.input_schema")
    examples = [json.dumps(each, ensure_ascii=False) for each in tool.input_examples or ()]
    lines = [tool.description, *(f"Example input: {example}" for example in examples)]
    fields = {
        "name": tool.name,
        "description": "\n".join(filter(None, lines)) or None,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    try:
        return msgspec.convert(fields, Function)
    except msgspec.ValidationError as error:
        raise bad_request(f"{param} is not valid: {error}", param) from error
