"""Logprobs in the forms that the routes give them."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from api import limits
from api.model.vocabulary import Vocabulary
from protocol.errors import bad_request
from protocol.jobs import Job, Logprob, Sampling, Token

_LEAST = -9999.0  # JSON has no minus infinity, and this is what OpenAI gives in its place.

Label = Callable[[int], str]
"""Names a token."""


def label_by_id(token: int) -> str:
    return f"token_id:{token}"


class Alternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative, gc=False):
    top_logprobs: list[Alternative]


class TextLogprobs(Struct):
    """The form of /v1/completions. A prompt's first token has no logprob, so it gets nulls."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []

    def add(self, label: Label, token: int, logprob: Logprob | None, offset: int) -> None:
        self.tokens.append(label(token))
        self.text_offset.append(offset)
        if logprob is None:
            self.token_logprobs.append(None)
            self.top_logprobs.append(None)
            return
        self.token_logprobs.append(_finite(logprob.value))
        top: dict[str, float] = {}
        for id, value in ((token, logprob.value), *logprob.top):
            top.setdefault(label(id), _finite(value))
        self.top_logprobs.append(top)


class PromptLogprob(Struct, gc=False):
    logprob: float
    rank: int | None
    """1 for the likeliest token. In front of vLLM workers, only the alternatives have one."""
    decoded_token: str


PromptLogprobs = list[dict[int, PromptLogprob] | None]


def check_held(tokens: int, alternatives: int, advice: str) -> None:
    """A small request can ask for logprobs that would fill the memory."""
    if tokens * (alternatives + 1) > limits.MAX_HELD_LOGPROBS:
        raise bad_request(
            f"The response could hold more than {limits.MAX_HELD_LOGPROBS} logprobs, counting "
            f"every choice and alternative. {advice}",
            "logprobs",
        )


def within_held_logprobs(jobs: list[Job], by_default: bool) -> list[Job]:
    """An answer that is not streamed holds all its logprobs until it ends.

    A `max_tokens` that could pass the limit is refused, unless it was set `by_default`: then it is
    cut down.
    """
    choices, alternatives = len(jobs) * len(jobs[0].choices), jobs[0].sampling.logprobs or 0
    if by_default:
        most = limits.MAX_HELD_LOGPROBS // (choices * (alternatives + 1))
        jobs = [replace(job, sampling=_at_most(job.sampling, most)) for job in jobs]
    tokens = sum(job.sampling.max_tokens * len(job.choices) for job in jobs)
    check_held(tokens, alternatives, "Ask for fewer tokens or alternatives, or stream it.")
    return jobs


def _at_most(sampling: Sampling, tokens: int) -> Sampling:
    return replace(sampling, max_tokens=min(sampling.max_tokens, max(tokens, sampling.min_tokens)))


def token_logprobs(
    vocabulary: Vocabulary, tokens: list[Token], label: Label | None = None
) -> list[TokenLogprob]:
    name = label or vocabulary.label

    def describe(token: int, value: float) -> tuple[str, float, list[int]]:
        return name(token), _finite(value), list(vocabulary.bytes_of(token))

    return [
        TokenLogprob(
            *describe(token.id, token.logprob.value),
            [Alternative(*describe(*alternative)) for alternative in token.logprob.top],
        )
        for token in tokens
        if token.logprob is not None
    ]


def prompt_logprobs(
    vocabulary: Vocabulary, prompt: list[int], logprobs: list[Logprob] | None
) -> PromptLogprobs:
    """vLLM's form: for each position, its token and the alternatives by id."""
    positions: PromptLogprobs = [None]
    for token, logprob in zip(prompt[1:], logprobs or [], strict=True):
        own = PromptLogprob(_finite(logprob.value), logprob.rank, vocabulary.label(token))
        position = {token: own}
        for rank, (id, value) in enumerate(logprob.top, 1):
            position[id] = PromptLogprob(_finite(value), rank, vocabulary.label(id))
        positions.append(position)
    return positions


def _finite(value: float) -> float:
    return value if value > _LEAST else _LEAST
