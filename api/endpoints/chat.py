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
from api.requests.messages import CustomTool, Messages, Tool, Tools, text_of, toolbox_of
from api.requests.options import Alternatives, Options, Positive, ScoredIds
from api.tools.custom import InputReader
from api.tools.offer import Function, ToolOffer
from api.tools.toolbox import Toolbox, cannot_force
from protocol.errors import bad_request

Finish = Literal["stop", "length", "tool_calls", "function_call"]


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Tools


class ToolChoice(Struct):
    type: str
    function: Function | None = None
    custom: CustomTool | None = None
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
    verbosity: Literal["low", "medium", "high"] | None = None
    web_search_options: dict[str, Any] | None = None
    audio: Refused = None
    chat_template: Refused = None


class CalledFunction(Struct):
    name: str | UnsetType = UNSET
    arguments: str = ""


class CalledCustom(Struct):
    name: str | UnsetType = UNSET
    input: str = ""


class CalledTool(Struct, kw_only=True):
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    function: CalledFunction | UnsetType = UNSET
    custom: CalledCustom | UnsetType = UNSET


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
    custom_tools: list[str] = []
    prompt_text: str | UnsetType = UNSET
    echo: str = ""

    def reply(self) -> "ChatReply":
        return ChatReply(self)


def prepare(preparer: Preparer, request: ChatRequest, context: RequestContext) -> ChatPlan:
    model = context.model_name(request.model)
    request.refuse_unsupported()
    if request.top_logprobs and not request.logprobs:
        raise bad_request("top_logprobs needs logprobs to be true.", "top_logprobs")
    continues = bool(request.continue_final_message)
    if continues and request.add_generation_prompt:
        raise bad_request(
            "Give only one of continue_final_message and add_generation_prompt.",
            "continue_final_message",
        )
    toolbox = toolbox_of(request.tools or [], context.ignore)
    if request.web_search_options is not None:
        toolbox.leave_out("web_search_options", "web_search")
    offer = _offer(request, toolbox)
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
        verbosity=request.verbosity,
        max_tokens=min(
            filter(None, (request.max_completion_tokens, request.max_tokens)), default=None
        ),
        logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        add_generation_prompt=not continues and request.add_generation_prompt is not False,
        continue_final_message=continues,
    )
    plan = ChatPlan(order, model, ReplyOptions.of(request, preparer), bool(request.functions))
    plan.custom_tools = [name for name, alias in toolbox.aliases.items() if alias.is_custom]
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


def _offer(request: ChatRequest, toolbox: Toolbox) -> ToolOffer | None:
    if request.functions or isinstance(request.function_call, Function):
        if request.tools or request.tool_choice:
            raise bad_request("Give either functions or tools, not both.", "functions")
        functions, wanted = request.functions or [], request.function_call or "auto"
        for i, function in enumerate(functions):
            refuse_unsupported(function, f"functions[{i}]")
        if isinstance(wanted, Function):
            return ToolOffer.of(functions, "required", [wanted.name], parallel=False)
        return ToolOffer.of(functions, wanted, None, parallel=False)

    choice, parallel = request.tool_choice or "auto", request.parallel_tool_calls is not False
    if isinstance(choice, str):
        return toolbox.offer(choice, None, parallel)
    if choice.type != "allowed_tools":
        if not (name := _chosen(choice)):
            raise cannot_force(choice.type)
        return toolbox.offer("required", [name], parallel=False)
    if (allowed := choice.allowed_tools) is None:
        raise bad_request("tool_choice has no field allowed_tools.", "tool_choice")
    names = [name for tool in allowed.tools if (name := _chosen(tool))]
    if allowed.mode == "required" and allowed.tools and not names:
        raise cannot_force(allowed.tools[0].type)
    return toolbox.offer(allowed.mode, names, parallel)


def _chosen(tool: Tool | ToolChoice) -> str | None:
    """The tool's name, or None if it is a built-in one."""
    if tool.type not in ("function", "custom"):
        return None
    if (named := tool.function if tool.type == "function" else tool.custom) is None:
        raise bad_request(f"tool_choice has no field {tool.type}.", "tool_choice")
    return named.name


def new_call_id() -> str:
    return "call_" + secrets.token_hex(12)


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, plan: ChatPlan) -> None:
        super().__init__(plan)
        self._legacy = plan.legacy_functions
        self._custom_tools = plan.custom_tools
        self._readers: dict[int, InputReader] = {}
        """For each choice that is inside a call of a custom tool."""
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
        calls = self._new_calls(output)
        if self.streamed:
            for index, call in enumerate(calls, self._calls[output.index] - len(calls)):
                call.index = index
        if calls and self._legacy:
            message.function_call = calls[0].function
        elif calls:
            message.tool_calls = calls

    def _new_calls(self, output: Output) -> list[CalledTool]:
        """The calls that these pieces begin, after the rest of the one that was open."""
        calls: list[CalledTool] = []
        readers, choice = self._readers, output.index

        def extend(text: str) -> None:
            if not calls:
                calls.append(_call(UNSET, is_custom=choice in readers))
            if custom := calls[-1].custom:
                custom.input += text
            elif function := calls[-1].function:
                function.arguments += text

        def end_input() -> None:
            if choice in readers:
                if rest := readers[choice].finish():
                    extend(rest)
                del readers[choice]

        for kind, text in output.pieces:
            if kind == "call":
                end_input()
                self._calls[choice] += 1
                if is_custom := text in self._custom_tools:
                    readers[choice] = InputReader()
                calls.append(call := _call(text, is_custom))
                call.id, call.type = new_call_id(), "custom" if is_custom else "function"
            elif kind == "arguments":
                extend(readers[choice].feed(text) if choice in readers else text)
        if output.finish:
            end_input()
        return calls


def _call(name: str | UnsetType, is_custom: bool) -> CalledTool:
    if is_custom:
        return CalledTool(custom=CalledCustom(name))
    return CalledTool(function=CalledFunction(name))
