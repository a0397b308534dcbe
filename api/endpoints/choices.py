"""What chat and text completions have in common: a list of choices, whole or in chunks."""

import time
from abc import ABC, abstractmethod
from typing import Any, Generic, Self, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from api.http.failures import error_body
from api.preparer import Preparer
from api.replies.generation import Generation, Order, Usage
from api.replies.logprobs import PromptLogprobs, label_by_id, prompt_logprobs
from api.replies.output import Output
from api.requests.options import Options, StreamOptions
from protocol.errors import Failure
from protocol.jobs import Account

C = TypeVar("C")
StopReason = str | int | UnsetType | None
"""The request's stop string or stop token that ended a choice. The model's own end gives None."""
_encode = msgspec.json.Encoder().encode


class Completion(Struct, Generic[C]):
    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: Usage | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_text: str | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET
    kvrelay: Account | UnsetType = UNSET
    kv_transfer_params: dict[str, Any] | UnsetType = UNSET


class ReplyOptions(Struct):
    """The request's fields that shape the response."""

    stream: bool | None
    stream_options: StreamOptions | None
    return_token_ids: bool | None
    return_tokens_as_token_ids: bool | None
    prompt_logprobs: int | None
    stop_token_ids: list[int] | None

    @classmethod
    def of(cls, request: Options, preparer: Preparer) -> Self:
        options = msgspec.convert(request, cls, from_attributes=True)
        if options.return_tokens_as_token_ids is None:
            options.return_tokens_as_token_ids = preparer.tokens_as_ids
        return options


class ChoicesPlan(Struct):
    order: Order
    model: str
    options: ReplyOptions


class ChoicesReply(ABC):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, plan: ChoicesPlan) -> None:
        options = plan.options
        self.generation = generation = Generation(plan.order)
        self.streamed = bool(options.stream)
        self._vocabulary = generation.rules.vocabulary
        self._label = label_by_id if options.return_tokens_as_token_ids else self._vocabulary.label
        self._with_ids = bool(options.return_token_ids)
        self._with_logprobs = generation.jobs[0].sampling.logprobs is not None
        self._with_prompt_logprobs = options.prompt_logprobs is not None
        wanted = options.stream_options or StreamOptions()
        self._usage_at_end = bool(wanted.include_usage)
        self._usage_always = self._usage_at_end and bool(wanted.continuous_usage_stats)
        self._stop_tokens = options.stop_token_ids or ()
        # vLLM's clients read its fields as attributes, so a whole body has them even when null.
        self._absent: UnsetType | None = UNSET if self.streamed else None
        self._is_first = True
        self._head = (
            self.ID_PREFIX + generation.jobs[0].id,
            self.CHUNK_OBJECT if self.streamed else self.OBJECT,
            int(time.time()),
            plan.model,
        )

    @abstractmethod
    def _choice(self, output: Output) -> Struct:
        """Turn what the output holds into one choice of the body, or of a chunk."""

    def _describe_prompt(self, body: Completion[Struct]) -> None:  # noqa: B027
        """Add what the body, or the first chunk, says about the prompt."""

    def whole(self) -> Completion[Struct]:
        body = Completion(*self._head, [self._choice(o) for o in self.generation.outputs])
        body.usage = self.generation.usage()
        self._describe_prompt(body)
        self._add_account(body)
        return body

    def events(self, changed: list[Output]) -> bytes:
        chunks: list[Completion[Struct]] = []
        usage: Usage | UnsetType | None = None if self._usage_at_end else UNSET
        if self._usage_always:
            usage = self.generation.usage()
        for output in changed:
            is_news = output.pieces or output.finish or output.is_first
            if is_news or (output.tokens and (self._with_ids or self._with_logprobs)):
                chunks.append(Completion(*self._head, [self._choice(output)], usage))
            output.clear()
        if self._is_first:
            self._is_first = False
            self._describe_prompt(chunks[0])
        end = b""
        if not self.generation.unfinished:
            if self._usage_at_end:
                chunks.append(Completion(*self._head, [], self.generation.usage()))
            self._add_account(chunks[-1])
            end = b"data: [DONE]\n\n"
        return b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks]) + end

    def error_events(self, failure: Failure) -> bytes:
        return b"event: error\ndata: %b\n\n" % _encode(error_body(failure))

    def _token_ids(self, output: Output) -> list[int] | UnsetType | None:
        return [token.id for token in output.tokens] if self._with_ids else self._absent

    def _prompt_ids(self, job: int) -> list[int] | UnsetType | None:
        return self.generation.jobs[job].prompt if self._with_ids else self._absent

    def _stop_reason(self, output: Output) -> StopReason:
        if not output.finish:
            return UNSET
        last = output.tokens[-1] if output.tokens else None
        if last and last.finish == "stop" and last.id in self._stop_tokens:
            return last.id
        return output.stop_string

    def _prompt_logprobs(self, job: int) -> PromptLogprobs | UnsetType | None:
        if not self._with_prompt_logprobs:
            return self._absent
        scores = self.generation.served(job).prompt_logprobs
        return prompt_logprobs(self._vocabulary, self.generation.jobs[job].prompt, scores)

    def _add_account(self, body: Completion[Struct]) -> None:
        body.kvrelay = self.generation.account()
        if self.generation.jobs[0].kv_transfer_params is not None:
            body.kv_transfer_params = self.generation.served().kv_transfer_params or UNSET
