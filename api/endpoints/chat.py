"""POST /v1/chat/completions"""

import secrets
from typing import Annotated, Any, Literal, cast

from msgspec import UNSET, Meta, Struct, UnsetType

from api import limits
from api.endpoints.choices import ChoicesPlan, ChoicesReply, Completion, ReplyOptions, StopReason
from api.grammars import ResponseFormat, requested_grammar
from api.preparer import Preparer, RequestContext
from api.refusals import Refused, refuse_unsupported
from api.replies.logprobs import TokenLogprob, token_logprobs
from api.replies.output import Output
from api.requests.messages import Messages, Tools, functions_of, text_of
from api.requests.options import Alternatives, Options, Positive, ScoredIds
from api.tools.offer import Function, ToolOffer
from protocol.errors import bad_request

Finish = Literal["stop", "length", "tool_calls", "function_call"]


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Tools


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatRequest(Options, kw_only=True):
    messages: Messages
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    logprob_token_ids: ScoredIds | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Annotated[list[Function], Meta(max_length=limits.MAX_TOOLS)] | None = None
    function_call: Literal["none", "auto"] | Function | None = None
    reasoning_effort: Annotated[str, Meta(max_length=32)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    echo: bool | None = None
    return_prompt_text: Annotated[
        bool | None, Meta(description="Add prompt_text: the prompt that the model was given.")
    ] = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None
    audio: Refused = None
    chat_template: Refused = None
    web_search_options: Refused = None


class CalledFunction(Struct):
    name: str | UnsetType = UNSET
    arguments: str = ""


class CalledTool(Struct, kw_only=True):
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: CalledFunction


class AssistantMessage(Struct):
    """A whole message or, in a chunk, what is added to it."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    """The same as `reasoning`: clients know it under one name or the other."""
    tool_calls: list[CalledTool] | UnsetType = UNSET
    function_call: CalledFunction | UnsetType = UNSET


class ChatLogprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish
    stop_reason: StopReason = UNSET
    token_ids: list[int] | UnsetType | None = UNSET


class ChatChunkChoice(Struct):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None
    stop_reason: StopReason = UNSET
    token_ids: list[int] | UnsetType | None = UNSET


class ChatPlan(ChoicesPlan):
    legacy_functions: bool
    prompt_text: str | UnsetType = UNSET
    echo: str = ""

    def reply(self) -> "ChatReply":
        return ChatReply(self)


def prepare(preparer: Preparer, request: ChatRequest, context: RequestContext) -> ChatPlan:
    model = preparer.model_name(request.model)
    request.refuse_unsupported()
    if request.top_logprobs and not request.logprobs:
        raise bad_request("top_logprobs needs logprobs to be true.", "top_logprobs")
    continues = bool(request.continue_final_message)
    if continues and request.add_generation_prompt:
        raise bad_request(
            "Give only one of continue_final_message and add_generation_prompt.",
            "continue_final_message",
        )
    offer = _offer(request)
    variables = request.chat_template_kwargs or {}
    if request.documents:
        variables |= {"documents": request.documents}
    order = preparer.chat(
        request,
        context,
        request.messages,
        param="messages",
        offer=offer,
        content=requested_grammar(request, request.response_format, context.ignore),
        variables=variables,
        effort=request.reasoning_effort,
        max_tokens=min(
            filter(None, (request.max_completion_tokens, request.max_tokens)), default=None
        ),
        logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        add_generation_prompt=not continues and request.add_generation_prompt is not False,
        continue_final_message=continues,
    )
    plan = ChatPlan(order, model, ReplyOptions.of(request), bool(request.functions))
    if request.return_prompt_text:
        plan.prompt_text = preparer.vocabulary.decode(order.jobs[0].prompt)
    if request.echo:
        plan.echo = _echo(request, continues)
    return plan


def _echo(request: ChatRequest, continues: bool) -> str:
    """The last message, if the answer has the same speaker."""
    last = request.messages[-1]
    if last.role != "assistant" and not continues and request.add_generation_prompt is not False:
        return ""
    text = text_of(last.content, "messages")
    if len(text) * (request.n or 1) > (most := limits.MAX_ECHOED_CHARACTERS):
        message = f"With echo, the last message's characters times n must be at most {most}."
        raise bad_request(message, "echo")
    return text


def _offer(request: ChatRequest) -> ToolOffer | None:
    if request.functions or isinstance(request.function_call, Function):
        if request.tools or request.tool_choice:
            raise bad_request("Give either functions or tools, not both.", "functions")
        functions, wanted = request.functions or [], request.function_call or "auto"
        for i, function in enumerate(functions):
            refuse_unsupported(function, f"functions[{i}]")
        if isinstance(wanted, Function):
            return ToolOffer.of(functions, "required", [wanted.name], parallel=False)
        return ToolOffer.of(functions, wanted, None, parallel=False)

    functions, choice = functions_of(request.tools or []), request.tool_choice or "auto"
    parallel = request.parallel_tool_calls is not False
    if isinstance(choice, str):
        return ToolOffer.of(functions, choice, None, parallel)
    if choice.type == "function" and choice.function:
        return ToolOffer.of(functions, "required", [choice.function.name], parallel=False)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        named = functions_of(allowed.tools, "tool_choice.allowed_tools.tools")
        return ToolOffer.of(functions, allowed.mode, [f.name for f in named], parallel)
    raise bad_request(f"tool_choice has no field {choice.type}.", "tool_choice")


def new_call_id() -> str:
    return "call_" + secrets.token_hex(12)


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, plan: ChatPlan) -> None:
        super().__init__(plan)
        self._legacy = plan.legacy_functions
        self._calls = [0] * len(self.generation.outputs)
        self._prompt_text = plan.prompt_text
        self._echo = plan.echo

    def _describe_prompt(self, body: Completion[Struct]) -> None:
        body.prompt_token_ids = self._prompt_ids(0)
        body.prompt_text = self._prompt_text
        body.prompt_logprobs = self._prompt_logprobs(0)

    def _choice(self, output: Output) -> ChatChoice | ChatChunkChoice:
        message = AssistantMessage()
        content = "".join([text for kind, text in output.pieces if kind == "content"])
        if self.generation.rules.shape:
            self._add_reasoning_and_calls(message, output)
        if output.is_first:
            message.role, content = "assistant", self._echo + content
        if content or not (self._calls[output.index] or message.reasoning):
            message.content = content
        logprobs = None
        if self._with_logprobs:
            logprobs = ChatLogprobs(token_logprobs(self._vocabulary, output.tokens, self._label))
        finish = cast(Finish, output.finish)
        if self._legacy and finish == "tool_calls":
            finish = "function_call"
        why, ids = self._stop_reason(output), self._token_ids(output)
        if self.streamed:
            return ChatChunkChoice(output.index, message, logprobs, finish, why, ids)
        message.refusal = None
        message.content = content or (None if self._calls[output.index] else "")
        return ChatChoice(output.index, message, logprobs, finish, why, ids)

    def _add_reasoning_and_calls(self, message: AssistantMessage, output: Output) -> None:
        reasoning = "".join([text for kind, text in output.pieces if kind == "reasoning"])
        message.reasoning = message.reasoning_content = reasoning or UNSET
        calls: list[CalledTool] = []
        for kind, text in output.pieces:
            if kind == "call":
                self._calls[output.index] += 1
                call = CalledTool(id=new_call_id(), type="function", function=CalledFunction(text))
                calls.append(call)
            elif kind == "arguments":
                calls = calls or [CalledTool(function=CalledFunction())]
                calls[-1].function.arguments += text
        if self.streamed:
            for index, call in enumerate(calls, self._calls[output.index] - len(calls)):
                call.index = index
        if calls and self._legacy:
            message.function_call = calls[0].function
        elif calls:
            message.tool_calls = calls
