"""POST /v1/responses, without stored state: the request."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from api import limits
from api.endpoints.response_events import Response, ResponseReply
from api.grammars import NamedSchema, ResponseFormat, requested_grammar
from api.preparer import Preparer, RequestContext
from api.refusals import Refused, refuse_unsupported
from api.replies.generation import Generation, Order
from api.requests.messages import FunctionCall, Message, Part, ToolCall, text_of
from api.requests.options import Alternatives, Options, Positive, Schema
from api.tools.offer import Function, ToolOffer
from protocol.errors import bad_request, unsupported


class InputItem(Struct):
    """A message, a function_call, a function_call_output or reasoning."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    namespace: Refused = None


class FlatTool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None
    defer_loading: Refused = None
    is_async: Refused = field(default=None, name="async")
    output_schema: Refused = None


class FlatToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[FlatTool] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    experimental: Refused = None


class ResponseRequest(Options, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    text: TextOptions | None = None
    tools: Annotated[list[FlatTool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | FlatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["disabled"] | None = None
    background: Refused = None
    context_management: Refused = None
    conversation: Refused = None
    enable_response_messages: Refused = None
    previous_input_messages: Refused = None
    previous_response_id: Refused = None
    prompt: Refused = None
    prompt_logprobs: Refused = None
    return_token_ids: Refused = None


class ResponsePlan(Struct):
    order: Order
    response: Response
    streamed: bool

    def reply(self) -> ResponseReply:
        return ResponseReply(self.response, Generation(self.order), self.streamed)


def prepare(preparer: Preparer, request: ResponseRequest, context: RequestContext) -> ResponsePlan:
    model = preparer.model_name(request.model)
    request.refuse_unsupported()
    if request.n not in (None, 1):
        raise unsupported("n", "On this route, n above 1")
    format = (request.text and request.text.format) or TextFormat("text")
    wanted = ResponseFormat(format.type, NamedSchema(format.schema, format.strict))
    with_logprobs = request.top_logprobs or "message.output_text.logprobs" in (
        request.include or ()
    )
    reasoning = request.reasoning or Reasoning()
    refuse_unsupported(reasoning, "reasoning")
    effort = reasoning.effort
    order = preparer.chat(
        request,
        context,
        _in_context(_messages(request), reasoning.context),
        param="input",
        offer=_offer(request),
        content=requested_grammar(request, wanted, context.ignore, "text.format"),
        variables=request.chat_template_kwargs or {},
        effort=effort,
        max_tokens=request.max_output_tokens,
        logprobs=(request.top_logprobs or 0) if with_logprobs else None,
    )
    job = order.jobs[0]
    response = Response(
        id="resp_" + job.id,
        model=model,
        instructions=request.instructions,
        max_output_tokens=request.max_output_tokens,
        metadata=request.metadata or {},
        parallel_tool_calls=request.parallel_tool_calls is not False,
        reasoning={"effort": effort},
        temperature=job.sampling.temperature,
        top_p=job.sampling.top_p,
        text={"format": format},
        tool_choice=request.tool_choice or "auto",
        tools=request.tools or [],
    )
    return ResponsePlan(order, response, bool(request.stream))


def _messages(request: ResponseRequest) -> list[Message]:
    messages = [Message("system", request.instructions)] if request.instructions else []
    if isinstance(request.input, str):
        if not request.input:
            raise bad_request("The input is empty.", "input")
        return [*messages, Message("user", request.input)]

    def assistant(takes_more: bool) -> Message:
        """One turn of the assistant comes as several items: reasoning, text, then calls."""
        if not (takes_more and messages and messages[-1].role == "assistant"):
            messages.append(Message("assistant"))
        return messages[-1]

    for i, item in enumerate(request.input):
        param = f"input[{i}]"
        refuse_unsupported(item, param)
        if item.type == "reasoning":
            assistant(False).reasoning = _reasoning_text(item, param)
        elif item.type == "function_call" and item.name:
            turn = assistant(True)
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(
                ToolCall(FunctionCall(item.name, item.arguments), item.call_id or "")
            )
        elif item.type == "function_call_output":
            result = text_of(item.output, f"{param}.output")
            messages.append(Message("tool", result, item.name, tool_call_id=item.call_id))
        elif item.type == "message" and item.role and item.content is not None:
            text = text_of(item.content, f"{param}.content")
            if item.role == "assistant":
                assistant(bool(messages) and messages[-1].content is None).content = text
            else:
                messages.append(Message(item.role, text))
        elif item.type in ("message", "function_call"):
            lacks = "a role and content" if item.type == "message" else "a name"
            raise bad_request(f"{param} needs {lacks}.", param)
        else:
            raise unsupported(f"{param}.type", f"An input item of type {item.type!r}")
    return messages


def _reasoning_text(item: InputItem, param: str) -> str:
    text = text_of(item.content, f"{param}.content") or text_of(item.summary, f"{param}.summary")
    if item.encrypted_content and not text:
        raise unsupported(f"{param}.encrypted_content", "Reasoning that is only encrypted")
    return text


def _in_context(messages: list[Message], context: str | None) -> list[Message]:
    """Apply `reasoning.context` to the reasoning that came before the last user message."""
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    earlier = [message for message in messages[:last] if message.reasoning]
    if context == "all_turns" and earlier:  # Most templates drop it, and cannot be told not to.
        raise unsupported("reasoning.context", "A reasoning.context of 'all_turns'")
    if context == "current_turn":
        for message in earlier:
            message.reasoning = None
    return messages


def _offer(request: ResponseRequest) -> ToolOffer | None:
    functions = []
    for i, tool in enumerate(request.tools or []):
        if tool.type != "function":
            raise unsupported(f"tools[{i}].type", f"A tool of type {tool.type!r}")
        refuse_unsupported(tool, f"tools[{i}]")
        if tool.allowed_callers is not None and "direct" not in tool.allowed_callers:
            raise unsupported(f"tools[{i}].allowed_callers", "allowed_callers without 'direct'")
        try:
            functions.append(msgspec.convert(tool, Function, from_attributes=True))
        except msgspec.ValidationError as error:
            raise bad_request(f"tools[{i}] is not valid: {error}", f"tools[{i}]") from error
    choice, parallel = request.tool_choice or "auto", request.parallel_tool_calls is not False
    if isinstance(choice, str):
        return ToolOffer.of(functions, choice, None, parallel)
    if choice.type == "function":
        return ToolOffer.of(functions, "required", [choice.name or ""], parallel=False)
    if choice.mode is None or choice.tools is None:
        raise bad_request("tool_choice needs mode and tools.", "tool_choice")
    return ToolOffer.of(functions, choice.mode, [t.name or "" for t in choice.tools], parallel)
