"""The routes that clients post to. A new endpoint is one file in this folder and one entry here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from api.endpoints import (
    anthropic,
    anthropic_events,
    chat,
    completions,
    response_events,
    responses,
    tokens,
)
from api.endpoints.choices import Completion
from api.preparer import Preparer, RequestContext


class Endpoint(NamedTuple):
    summary: str
    response: Any
    request: Any
    prepare: Callable[[Preparer, Any, RequestContext], object]
    """Runs in the sandbox, and returns a `plan`. Without that type, it returns the response."""
    example: dict[str, Any]
    plan: Any = None
    """Says what to generate. Its method `reply` makes the object that writes the response."""
    event: Any = None
    """The type of each server-sent event, if the route can stream."""


_HELLO = [{"role": "user", "content": "Hello!"}]

POSTS = {
    "/v1/chat/completions": Endpoint(
        "Answer a conversation",
        Completion[chat.ChatChoice],
        chat.ChatRequest,
        chat.prepare,
        {"messages": _HELLO, "max_tokens": 64},
        chat.ChatPlan,
        Completion[chat.ChatChunkChoice],
    ),
    "/v1/completions": Endpoint(
        "Continue a text",
        Completion[completions.TextChoice],
        completions.CompletionRequest,
        completions.prepare,
        {"prompt": "The capital of France is"},
        completions.CompletionPlan,
        Completion[completions.TextChoice],
    ),
    "/v1/responses": Endpoint(
        "Create a response",
        response_events.Response,
        responses.ResponseRequest,
        responses.prepare,
        {"input": "Hello!", "max_output_tokens": 64},
        responses.ResponsePlan | responses.Lookup,
        dict[str, Any],
    ),
    "/v1/messages": Endpoint(
        "Answer a conversation, as Anthropic's API does",
        anthropic_events.AnswerMessage,
        anthropic.MessagesRequest,
        anthropic.prepare,
        {"messages": _HELLO, "max_tokens": 64},
        anthropic_events.MessagesPlan,
        dict[str, Any],
    ),
    "/v1/messages/count_tokens": Endpoint(
        "Count the prompt tokens of a request to /v1/messages",
        anthropic.TokenCount,
        anthropic.MessagesRequest,
        anthropic.count_tokens,
        {"messages": _HELLO},
    ),
    "/tokenize": Endpoint(
        "Turn a text or a conversation into token ids",
        tokens.Tokenized,
        tokens.TokenizeRequest,
        tokens.tokenize,
        {"messages": _HELLO},
    ),
    "/detokenize": Endpoint(
        "Turn token ids into text",
        tokens.Detokenized,
        tokens.DetokenizeRequest,
        tokens.detokenize,
        {"tokens": [100, 200]},
    ),
}
