"""Follows one request's grammar with llguidance, in a sandboxed process."""

import json
import time
from collections.abc import Callable

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from msgspec import Struct

from api import limits
from engine.errors import SamplingError
from protocol.jobs import Grammar
from sandbox.limits import Limit, limited

_MAX_ERROR_CHARS = 500
_MOST_FORCED = 64
# A request's choices share one lexer, so a limit on its states would let one choice fail another.
# The limit on memory bounds them instead.
_PARSER_LIMITS = LLParserLimits(max_lexer_states=2**30, verbose_errors=False)
_FOLLOWING = Limit(
    f"Following the grammar, beyond {1000 * limits.MASK_SECONDS:g} ms for each token,",
    limits.GRAMMAR_SECONDS,
    limits.GRAMMAR_MEMORY,
)


class Setup(Struct):
    tokenizer_json: str
    end_tokens: list[int]


class Advance(Struct, array_like=True, gc=False):
    """Asks for a choice's mask after these further tokens. An unknown choice starts afresh."""

    choice: int
    tokens: list[int]


class MaskOrder(Struct, array_like=True):
    grammar: Grammar | None
    """Only in a request's first batch."""
    advances: list[Advance]
    ended: list[int]
    """Choices to forget."""


class Next(Struct, array_like=True, gc=False):
    bits: bytes
    forced: list[int]
    """The first of the tokens that the grammar leaves no choice about."""


class Masks(Struct, array_like=True):
    masks: list[Next]
    """One for each advance, unless there is a problem, which ends the whole request."""
    end_tokens: list[int] = []
    problem: str | None = None


class _Follower:
    def __init__(self, tokenizer: LLTokenizer, grammar: Grammar) -> None:
        self._kind = grammar.kind
        self._choices: dict[int, LLMatcher] = {}
        self._overdraft = 0.0
        with limited(limits.compiling(f"the {grammar.kind} grammar", len(grammar.text))):
            self._start = LLMatcher(tokenizer, _source(grammar), log_level=0, limits=_PARSER_LIMITS)
            self._check(self._start, "is not valid")
            self._first_mask = self._mask(self._start)

    def forget(self, choice: int) -> None:
        self._choices.pop(choice, None)

    def advance(self, advance: Advance) -> Next:
        if not advance.tokens:
            return self._first_mask
        # A token may take longer than its allowance, so long as later ones make up for it.
        spent = self._overdraft - limits.MASK_SECONDS * len(advance.tokens)
        began = time.process_time()
        with limited(_FOLLOWING, spent):
            if is_new := advance.choice not in self._choices:
                self._choices[advance.choice] = self._start.deep_copy()
            matcher = self._choices[advance.choice]
            for token in advance.tokens:
                matcher.consume_token(token)
            if is_new:
                self._check(matcher, "does not match the output to resume from")
            mask = self._mask(matcher)
        self._overdraft = max(0.0, spent + time.process_time() - began)
        return mask

    def _mask(self, matcher: LLMatcher) -> Next:
        forced = matcher.compute_ff_tokens()[:_MOST_FORCED]
        bits = matcher.compute_bitmask()
        self._check(matcher, "cannot be followed")
        return Next(bits, forced)

    def _check(self, matcher: LLMatcher, problem: str) -> None:
        if matcher.is_error():
            cause = matcher.get_error()[:_MAX_ERROR_CHARS]
            raise SamplingError(f"The {self._kind} grammar {problem}: {cause}")


class _Handler:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = tokenizer.eos_tokens
        self._decoder = msgspec.msgpack.Decoder(MaskOrder)
        self._follower: _Follower | None = None

    def __call__(self, message: bytes) -> bytes:
        try:
            masks = Masks(self._answer(self._decoder.decode(message)), self._end_tokens)
        except SamplingError as error:
            masks = Masks([], problem=str(error))
        return msgspec.msgpack.encode(masks)

    def _answer(self, batch: MaskOrder) -> list[Next]:
        if batch.grammar:
            self._follower = None  # The last request's memory must not count against this one.
            self._follower = _Follower(self._tokenizer, batch.grammar)
        assert self._follower is not None
        for choice in batch.ended:
            self._follower.forget(choice)
        return [self._follower.advance(advance) for advance in batch.advances]


def load(setup: bytes) -> Callable[[bytes], bytes]:
    given = msgspec.msgpack.decode(setup, type=Setup)
    try:
        return _Handler(LLTokenizer(given.tokenizer_json, eos_token=given.end_tokens or None))
    except ValueError as error:
        problem = f"This model's tokenizer does not support structured output: {error}"
        return lambda message: msgspec.msgpack.encode(Masks([], problem=problem))


def _source(grammar: Grammar) -> str:
    try:
        if grammar.kind == "choice":
            return "start: " + " | ".join(_literals(grammar.text))
        return grammar_from(grammar.kind, grammar.text)
    except ValueError as error:
        raise SamplingError(f"The {grammar.kind} grammar is not valid: {error}") from error


def _literals(text: str) -> list[str]:
    options = json.loads(text)
    if not (isinstance(options, list) and options and all(isinstance(o, str) for o in options)):
        raise ValueError("expected a list of at least one string")
    return [json.dumps(option) for option in options]
