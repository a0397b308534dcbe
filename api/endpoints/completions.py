"""POST /v1/completions"""

from typing import Annotated, Any, Literal, cast

from msgspec import UNSET, Meta, Struct, UnsetType

from api import limits
from api.endpoints.choices import ChoicesPlan, ChoicesReply, ReplyOptions, StopReason
from api.grammars import ResponseFormat, requested_grammar
from api.model.vocabulary import Vocabulary
from api.preparer import Preparer, RequestContext
from api.refusals import Refused
from api.replies.logprobs import PromptLogprobs, TextLogprobs
from api.replies.output import Detokenizer, Output
from api.requests.options import Alternatives, Options, ScoredIds
from protocol.errors import bad_request, unsupported

Prompt = str | list[int]
Echo = tuple[str, list[int]]
"""A prompt's text, and where each of its tokens starts in it. An added start token has no entry."""


class CompletionRequest(Options, kw_only=True):
    prompt: str | list[int | str | list[int]] | None
    max_tokens: Annotated[int, Meta(ge=0)] | None = 16
    echo: bool | None = None
    logprobs: Alternatives | None = None
    logprob_token_ids: ScoredIds | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    best_of: Annotated[int, Meta(description="Refused unless it equals n.")] | None = None
    suffix: Refused = None


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    stop_reason: StopReason = UNSET
    token_ids: list[int] | UnsetType | None = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET


class CompletionPlan(ChoicesPlan):
    prompt_only: bool
    echoes: list[Echo] = []

    def reply(self) -> "CompletionReply":
        return CompletionReply(self)


def prepare(
    preparer: Preparer, request: CompletionRequest, context: RequestContext
) -> CompletionPlan:
    model = context.model_name(request.model)
    request.refuse_unsupported()
    request.refuse_thinking_budget()
    if request.best_of not in (None, 1, request.n):
        raise unsupported("best_of", "best_of other than n")
    if request.max_tokens == 0 and not request.echo:
        raise bad_request("max_tokens must be at least 1, unless echo is set.", "max_tokens")
    prompts = _prompts(request)
    is_text = isinstance(prompts[0], str) and request.add_special_tokens is not False
    opening = preparer.vocabulary.opening if is_text else []
    scored = (request.logprobs if request.echo else None, request.prompt_logprobs)
    order = preparer.generation(
        request,
        context,
        (
            preparer.encode(p, request, context, "prompt", bos=True) if isinstance(p, str) else p
            for p in prompts
        ),
        param="prompt",
        # A job makes at least one token. Where none is wanted, the reply leaves it out.
        max_tokens=1 if request.max_tokens == 0 else request.max_tokens,
        logprobs=request.logprobs,
        kept_start=len(opening),
        prompt_logprobs=max((count for count in scored if count is not None), default=None),
        grammar=requested_grammar(request, request.response_format, context.ignore),
    )
    plan = CompletionPlan(order, model, ReplyOptions.of(request, preparer), request.max_tokens == 0)
    if request.echo:
        for job, given in zip(order.jobs, prompts, strict=True):
            sent = given if isinstance(given, str) else None
            added = len(opening) if job.prompt[: len(opening)] == opening else 0
            text, offsets = _spell_out(job.prompt[added:], sent, preparer.vocabulary)
            whole = sent is not None and not request.truncate_prompt_tokens
            plan.echoes.append((str(sent) if whole else text, offsets))
    _check_echoes(request, plan)
    return plan


def _check_echoes(request: CompletionRequest, plan: CompletionPlan) -> None:
    """A small request can ask for a response that would fill the memory."""
    characters = sum(len(text) for text, _ in plan.echoes)
    ids = sum(len(job.prompt) for job in plan.order.jobs) if request.return_token_ids else 0
    for param, size, unit, most in (
        ("echo", characters, "characters", limits.MAX_ECHOED_CHARACTERS),
        ("return_token_ids", ids, "tokens", limits.MAX_ECHOED_IDS),
    ):
        if size * (request.n or 1) > most:
            message = f"With {param}, the prompts' {unit} times n must be at most {most}."
            raise bad_request(message, param)


def _spell_out(prompt: list[int], sent: str | None, vocabulary: Vocabulary) -> Echo:
    """It shows the special tokens that the client sent, and hides added ones."""
    hidden = frozenset[int]()
    if sent is not None:
        used = vocabulary.special.intersection(prompt)
        hidden = frozenset(token for token in used if vocabulary.label(token) not in sent)
    detokenizer = Detokenizer(vocabulary, hidden, opens_text=True)
    texts, offsets, length = [], [], 0
    for token in prompt:
        offsets.append(length)
        texts.append(detokenizer.add(token))
        length += len(texts[-1])
    return "".join(texts) + detokenizer.flush(), offsets


def _prompts(request: CompletionRequest) -> list[Prompt]:
    given = request.prompt
    if not given:
        raise bad_request("The prompt is empty.", "prompt")
    kinds = {str} if isinstance(given, str) else {type(item) for item in given}
    if len(kinds) > 1:
        raise bad_request("prompt must list only texts, only ids or only lists of ids.", "prompt")
    prompts = cast(list[Prompt], [given] if isinstance(given, str) or kinds == {int} else given)
    if len(prompts) * (request.n or 1) > limits.MAX_CHOICES:
        raise bad_request(f"Prompts times n must be at most {limits.MAX_CHOICES}.", "prompt")
    if not all(prompts):
        raise bad_request("One of the prompts is empty.", "prompt")
    return prompts


class CompletionReply(ChoicesReply):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, plan: CompletionPlan) -> None:
        super().__init__(plan)
        self._prompt_only = plan.prompt_only
        self._echoes = plan.echoes

    def _choice(self, output: Output) -> TextChoice:
        job = output.index // self.generation.n
        is_first = output.is_first
        if self._prompt_only:
            output.clear()
            output.finish, output.stop_string, output.count = "length", None, 0
        choice = TextChoice(
            output.index,
            "".join([text for _, text in output.pieces]),
            self._logprobs(output, job, is_first) if self._with_logprobs else None,
            cast(Any, output.finish),
            self._stop_reason(output),
            self._token_ids(output),
        )
        if is_first:
            if self._echoes:
                choice.text = self._echoes[job][0] + choice.text
            choice.prompt_token_ids = self._prompt_ids(job)
            choice.prompt_logprobs = self._prompt_logprobs(job)
        return choice

    def _logprobs(self, output: Output, job: int, is_first: bool) -> TextLogprobs:
        logprobs = TextLogprobs()
        echo, offsets = self._echoes[job] if self._echoes else ("", [])
        if offsets and is_first:
            tokens = self.generation.jobs[job].prompt[-len(offsets) :]
            scores = [None, *(self.generation.served(job).prompt_logprobs or [])][-len(offsets) :]
            for entry in zip(tokens, scores, offsets, strict=True):
                logprobs.add(self._label, *entry)
        for token, offset in zip(output.tokens, output.offsets, strict=True):
            logprobs.add(self._label, token.id, token.logprob, len(echo) + offset)
        return logprobs
