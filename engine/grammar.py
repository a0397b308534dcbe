"""Which tokens a grammar allows next, worked out by llguidance while the model runs."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from api.jobs import Grammar
from engine.errors import SamplingError

# Room for a line break and deep indentation, but not for a model that never leaves its blanks.
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"

# Of each pool. Threads start on demand, and it takes this many slow grammars to delay a quick one.
_MAX_THREADS = 16
_QUICK_SECONDS = 0.002
_MAX_ERROR_CHARS = 500
_LIMITS = LLParserLimits(verbose_errors=False)


class Mask(NamedTuple):
    bits: bytes
    """One for each of the tokenizer's tokens, lowest first; set if it is allowed."""
    end_tokens: list[int]
    """Those that end the text. They are allowed once it is a whole sentence of the grammar."""

    def allows(self, token: int) -> bool:
        return token >> 3 < len(self.bits) and bool(self.bits[token >> 3] >> (token & 7) & 1)

    def allowed(self, vocab_size: int) -> NDArray[np.bool_]:
        """A model's tokens beyond its tokenizer's have no text, so they are never allowed."""
        packed = np.frombuffer(self.bits, np.uint8)
        return np.unpackbits(packed, count=vocab_size, bitorder="little").view(np.bool_)


class Grammars:
    """What all of a node's grammars share. A choice has at most one mask queued or under way."""

    def __init__(self, tokenizer_path: Path, end_tokens: list[int]) -> None:
        self._path = tokenizer_path
        self._end_tokens = end_tokens
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self.compilers = ThreadPoolExecutor(_MAX_THREADS, "grammar-compile")
        self._maskers = ThreadPoolExecutor(_MAX_THREADS, "grammar-mask")
        self._queue: deque[tuple[Future[Mask], Callable[[], Mask]]] = deque()

    def tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                try:
                    self._tokenizer = LLTokenizer(
                        self._path.read_text("utf-8"), eos_token=self._end_tokens or None
                    )
                except (OSError, ValueError) as error:
                    raise SamplingError(
                        f"This model's tokenizer does not support structured output: {error}"
                    ) from error
            return self._tokenizer

    def enqueue(self, step: Callable[[], Mask]) -> Future[Mask]:
        """Nothing happens until `wake`."""
        mask: Future[Mask] = Future()
        self._queue.append((mask, step))
        return mask

    def wake(self) -> None:
        """Put one more thread on the queue.

        Waking a thread costs several times as much as a usual mask, so one does a whole step's.
        Whoever finds a mask late wakes another, which passes the slow one.
        """
        if self._queue:
            with suppress(RuntimeError):  # closed
                self._maskers.submit(self._work)

    def _work(self) -> None:
        with suppress(IndexError):
            while True:
                mask, step = self._queue.popleft()
                if mask.set_running_or_notify_cancel():
                    try:
                        mask.set_result(step())
                    except Exception as error:
                        mask.set_exception(error)

    def close(self) -> None:
        self.wake()
        self._maskers.shutdown(wait=False)
        self.compilers.shutdown(wait=False, cancel_futures=True)


class Matcher:
    """One choice's way through a grammar. Call `advance` only once the last mask is done.

    Choices share no compiled grammar: llguidance's limits count all the states that a lexer has
    ever built, so one choice could use up another's.
    """

    def __init__(self, grammars: Grammars, grammar: Grammar) -> None:
        self._grammars = grammars
        self._grammar = grammar
        self._slow = False

    def start(self, output: list[int]) -> Future[Mask]:
        """The mask for the token after `output`."""
        return self._grammars.compilers.submit(self._compile, output)

    def advance(self, token: int) -> Future[Mask]:
        return self._grammars.enqueue(lambda: self._step(token))

    def _compile(self, output: list[int]) -> Mask:
        tokenizer = self._grammars.tokenizer()
        self._end_tokens = tokenizer.eos_tokens
        self._matcher = LLMatcher(tokenizer, _source(self._grammar), log_level=0, limits=_LIMITS)
        self._check("is not valid")
        if output:
            self._consume_without_gil(output)
            self._check("does not match the output to resume from")
        return self._mask()

    def _step(self, token: int) -> Mask:
        if self._slow:
            self._consume_without_gil([token])
        else:
            self._matcher.consume_token(token)
        return self._mask()

    def _mask(self) -> Mask:
        began = time.thread_time()
        bits = self._matcher.compute_bitmask()
        # A mask tries every token that it allows, so its cost foretells that of consuming one.
        self._slow = time.thread_time() - began > _QUICK_SECONDS
        self._check("cannot be followed")
        return Mask(bits, self._end_tokens)

    def _consume_without_gil(self, tokens: list[int]) -> None:
        """llguidance releases the GIL only to consume for several matchers, so add an idle one."""
        executor = LLExecutor(1)
        idle = LLMatcher(self._grammars.tokenizer(), 'start: ""', log_level=0)
        for token in tokens:
            executor.consume_token_par([(self._matcher, token), (idle, self._end_tokens[0])])

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error()[:_MAX_ERROR_CHARS]
            raise SamplingError(f"The {self._grammar.kind} grammar {problem}: {cause}")


def _source(grammar: Grammar) -> str:
    try:
        if grammar.kind == "json_schema":
            schema = "{}" if grammar.text.strip() == "true" else grammar.text
            return LLMatcher.grammar_from_json_schema(
                schema, defaults={"whitespace_pattern": JSON_WHITESPACE}
            )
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
