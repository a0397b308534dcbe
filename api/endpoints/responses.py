"""POST /v1/responses: the request."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from api import limits
from api.endpoints.response_events import Response, ResponseReply
from api.endpoints.response_input import InputItem, in_context, messages_of, stored_form, tools_in
from api.endpoints.response_tools import FlatToolChoice, FlatTools, add_tools, offer_of, shown_again
from api.grammars import NamedSchema, ResponseFormat, requested_grammar
from api.preparer import Preparer, RequestContext
from api.refusals import Refused, refuse_unsupported
from api.replies.generation import Generation, Order
from api.requests.messages import Message
from api.requests.options import Alternatives, Options, Positive, Schema
from api.tools.toolbox import Alias, Toolbox
from protocol.errors import bad_request, unsupported

_NO_STORE = "a node stores no responses, nor does a proxy whose --response-store-size is 0"


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Schema | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Struct):
    effort: Annotated[str, Meta(max_length=32)] | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    experimental: Refused = None


class ResponseRequest(Options, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(max_length=limits.MAX_MESSAGES)] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    background: bool | None = None
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    text: TextOptions | None = None
    tools: FlatTools | None = None
    tool_choice: Literal["none", "auto", "required"] | FlatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["disabled"] | None = None
    context_management: Refused = None
    conversation: Refused = None
    enable_response_messages: Refused = None
    previous_input_messages: Refused = None
    prompt: Refused = None
    prompt_logprobs: Refused = None
    return_token_ids: Refused = None


class Lookup(Struct, tag=True):
    """The stored items that a request needs before it can be prepared."""

    previous_response_id: str | None
    references: list[str]


class _Recalled(Struct):
    """The answer to a Lookup."""

    earlier: list[InputItem] = []
    referenced: dict[str, InputItem] = {}


class ResponsePlan(Struct, tag=True):
    order: Order
    response: Response
    streamed: bool
    aliases: dict[str, Alias]
    input: str
    """The request's items as they are stored."""

    def reply(self) -> ResponseReply:
        return ResponseReply(self.response, Generation(self.order), self.streamed, self.aliases)


def prepare(
    preparer: Preparer, request: ResponseRequest, context: RequestContext
) -> ResponsePlan | Lookup:
    model = context.model_name(request.model)
    request.refuse_unsupported()
    if request.n not in (None, 1):
        raise unsupported("n", "On this route, n above 1")
    own, stores = _own_items(request), _stores(request, context)
    if lookup := _lookup(request, own, context):
        return lookup
    items = _conversation(own, context)
    toolbox = Toolbox(context.ignore)
    add_tools(toolbox, request.tools or [], "tools")
    for param, item in items:
        if item.kind == "additional_tools":
            add_tools(toolbox, tools_in(item, param), f"{param}.tools")
    messages = [Message("system", request.instructions)] if request.instructions else []
    messages += messages_of(items, toolbox)
    if not messages:
        raise bad_request("The input has no message for the model.", "input")
    parallel = request.parallel_tool_calls is not False
    verbosity = request.text.verbosity if request.text else None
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
        in_context(messages, reasoning.context, context.ignore),
        param="input",
        content=requested_grammar(request, wanted, context.ignore, "text.format"),
        offer=offer_of(toolbox, request.tool_choice or "auto", parallel),
        variables=request.chat_template_kwargs or {},
        effort=effort,
        effort_param="reasoning.effort",
        verbosity=verbosity,
        verbosity_param="text.verbosity",
        max_tokens=request.max_output_tokens,
        logprobs=(request.top_logprobs or 0) if with_logprobs else None,
    )
    job = order.jobs[0]
    response = Response(
        id="resp_" + job.id,
        model=model,
        background=bool(request.background),
        instructions=request.instructions,
        max_output_tokens=request.max_output_tokens,
        metadata=request.metadata or {},
        parallel_tool_calls=parallel,
        previous_response_id=request.previous_response_id or None,
        reasoning={"effort": effort},
        store=stores,
        temperature=job.sampling.temperature,
        top_p=job.sampling.top_p,
        text={"format": format},
        tool_choice=request.tool_choice or "auto",
        tools=shown_again(request.tools or []),
    )
    stored = stored_form(own, response.id) if stores else ""
    return ResponsePlan(order, response, bool(request.stream), toolbox.aliases, stored)


def _own_items(request: ResponseRequest) -> list[InputItem]:
    if not (request.input or request.previous_response_id):
        raise bad_request(f"input is {'required' if request.input is None else 'empty'}.", "input")
    if request.input and isinstance(request.input, str):
        return [InputItem(role="user", content=request.input)]
    return request.input if isinstance(request.input, list) else []


def _stores(request: ResponseRequest, context: RequestContext) -> bool:
    if request.background and not context.has_store:
        raise bad_request(f"background needs a store, and {_NO_STORE}.", "background")
    if request.background and request.store is False:
        raise bad_request("A background response must be stored: leave store out.", "store")
    if request.store and not context.has_store:
        context.ignore("store", _NO_STORE)
    return context.has_store and request.store is not False


def _lookup(
    request: ResponseRequest, own: list[InputItem], context: RequestContext
) -> Lookup | None:
    references = []
    for i, item in enumerate(own):
        if item.kind == "item_reference":
            if not item.id:
                raise bad_request(f"input[{i}] is an item_reference with no id.", f"input[{i}].id")
            references.append(item.id)
    if context.recalled or not (references or request.previous_response_id):
        return None
    if not context.has_store:
        what = "previous_response_id" if request.previous_response_id else "An item_reference"
        param = "previous_response_id" if request.previous_response_id else "input"
        raise bad_request(f"{what} needs a store, and {_NO_STORE}.", param)
    return Lookup(request.previous_response_id, references)


def _conversation(own: list[InputItem], context: RequestContext) -> list[tuple[str, InputItem]]:
    """The earlier turns' items and the request's, each with the field that brought it."""
    recalled = msgspec.json.decode(context.recalled or "{}", type=_Recalled)
    items = [("previous_response_id", item) for item in recalled.earlier]
    for i, item in enumerate(own):
        is_reference = item.kind == "item_reference"
        items.append((f"input[{i}]", recalled.referenced[item.id or ""] if is_reference else item))
    if len(items) > limits.MAX_MESSAGES:
        message = f"With its earlier turns, the input has more than {limits.MAX_MESSAGES} items."
        raise bad_request(message, "input")
    return items
