"""POST /tokenize and POST /detokenize, as vLLM has them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from api import limits
from api.preparer import Preparer, RequestContext
from api.refusals import Refused, refuse_unsupported
from api.requests.messages import Messages, Tools, toolbox_of
from protocol.errors import bad_request
from sandbox.limits import limited


class TokenizeRequest(Struct):
    """Either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Annotated[str, Meta(max_length=32)] | None = None
    documents: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_strs: bool | None = None
    chat_template: Refused = None


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Struct):
    tokens: Annotated[list[int], Meta(max_length=2 * limits.MAX_TOKENIZED)]
    model: str | None = None


class Detokenized(Struct):
    prompt: str


def tokenize(preparer: Preparer, request: TokenizeRequest, context: RequestContext) -> Tokenized:
    context.model_name(request.model)
    refuse_unsupported(request)
    if request.prompt is not None and request.messages is None:
        text, param = request.prompt, "prompt"
    elif request.messages is not None and request.prompt is None:
        with limited(limits.rendering(len(request.messages))):
            text, param = _render(preparer, request, request.messages, context), "messages"
    else:
        raise bad_request("Give either prompt or messages.", "prompt")
    add = request.add_special_tokens
    tokens = preparer.vocabulary.encode(
        text,
        add_special_tokens=param == "prompt" if add is None else add,
        limit=context.max_tokenized,
        param=param,
    )
    names = None
    if request.return_token_strs:
        names = [preparer.files.tokenizer.id_to_token(token) or "" for token in tokens]
    return Tokenized(len(tokens), context.max_model_len, tokens, names)


def _render(
    preparer: Preparer, request: TokenizeRequest, messages: Messages, context: RequestContext
) -> str:
    functions = toolbox_of(request.tools or [], context.ignore).functions
    prompter = preparer.prompter(bool(functions))
    variables = prompter.effort_variables(request.reasoning_effort)
    variables |= request.chat_template_kwargs or {}
    if request.documents:
        variables["documents"] = request.documents
    return prompter.render(
        messages,
        functions,
        variables,
        limit=context.max_tokenized,
        add_generation_prompt=request.add_generation_prompt and not request.continue_final_message,
        continue_final_message=request.continue_final_message,
    )


def detokenize(
    preparer: Preparer, request: DetokenizeRequest, context: RequestContext
) -> Detokenized:
    context.model_name(request.model)
    preparer.vocabulary.check(request.tokens, "tokens")
    return Detokenized(preparer.vocabulary.decode(request.tokens))
