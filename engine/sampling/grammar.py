"""Which tokens a grammar allows next, worked out in the sandbox while the model runs.

Each request has a worker process of its own, so a grammar that is slow, or that crashes, holds up
no other request.
"""

import threading
from collections.abc import Collection, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.errors import SamplingError
from engine.sampling.grammar_worker import Advance, MaskOrder, Masks, Setup
from protocol.jobs import Grammar
from sandbox.workers import HandlerError, Sandbox, Worker, WorkerEnded

_IDLE_WORKERS = 16
"""A new worker must first copy the pages that it writes to, which costs as much as many masks."""
_decode_masks = msgspec.msgpack.Decoder(Masks).decode


class Mask(NamedTuple):
    bits: bytes
    """One for each of the tokenizer's tokens, lowest first; set if it is allowed."""
    end_tokens: list[int]
    """Those that end the text. They are allowed once it is a whole sentence of the grammar."""
    forced: list[int] = []
    """The next tokens, as far as the grammar leaves no choice."""

    def allows(self, token: int) -> bool:
        return token >> 3 < len(self.bits) and bool(self.bits[token >> 3] >> (token & 7) & 1)

    def allowed(self, vocab_size: int, barred: Iterable[int] = ()) -> NDArray[np.bool_]:
        """A model's tokens beyond its tokenizer's have no text, so they are never allowed.

        The grammar outranks `barred` (`min_tokens`, `ignore_eos`) where it leaves no other way on.
        """
        packed = np.frombuffer(self.bits, np.uint8)
        allowed = np.unpackbits(packed, count=vocab_size, bitorder="little").view(np.bool_)
        ids = [token for token in barred if 0 <= token < vocab_size]
        if np.count_nonzero(allowed) > np.count_nonzero(allowed[ids]):
            allowed[ids] = False
        return allowed

    def packed(self, vocab_size: int, barred: Collection[int]) -> bytes:
        """`allowed` as bits. It unpacks them only if a barred token has to be taken out."""
        if any(token >= 0 and self.allows(token) for token in barred):
            return np.packbits(self.allowed(vocab_size, barred), bitorder="little").tobytes()
        size = -(-vocab_size // 8)
        return self.bits[:size].ljust(size, b"\0")


class Masker:
    """One request's grammar and its worker, which compiles it once for all the choices.

    The thread that samples sends a step's tokens, and reads their masks a step later, when they
    are usually there. Waking another thread would cost more than a mask does, so one is started
    only to wait for an answer that is late.
    """

    def __init__(self, sandbox: Sandbox, grammar: Grammar) -> None:
        self._sandbox = sandbox
        self._grammar = grammar
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._numbers = count()
        self._choices: set[int] = set()
        self._ended: list[int] = []
        self._queued: list[tuple[Advance, Future[Mask]]] = []
        self._sent: list[Future[Mask]] = []
        self._watched = False
        """A thread is waiting for the worker, and until it is done no other may use it."""
        self._error: SamplingError | None = None
        self.closed = False

    def add_choice(self) -> int:
        with self._lock:
            self._choices.add(choice := next(self._numbers))
        return choice

    def end_choice(self, choice: int) -> None:
        """With the last choice, the worker's work stops."""
        with self._lock:
            if choice not in self._choices:
                return
            self._choices.remove(choice)
            self._ended.append(choice)
            # The worker would take further tokens of a forgotten choice for the start of a new one.
            self._queued = [each for each in self._queued if each[0].choice != choice]
            if self._choices:
                return
            self.closed = True
            if self._worker and self._watched:
                self._worker.kill()
            else:
                self._release()

    def ask(self, choice: int, tokens: list[int]) -> Future[Mask]:
        """The choice's mask after these further tokens. Nothing happens until `send`."""
        mask: Future[Mask] = Future()
        with self._lock:
            if self._error:
                mask.set_exception(self._error)
            elif choice not in self._choices:  # It was stopped while its token was drawn.
                mask.cancel()
            else:
                self._queued.append((Advance(choice, tokens), mask))
        return mask

    def send(self) -> None:
        """Have the worker start on what was asked. It does not wait."""
        with self._lock:
            if self._queued and not (self._sent or self._watched):
                if self._worker:
                    self._worker.send(self._next_batch(None))
                else:
                    self._watch()  # The first message is long, and the sandbox may be starting.

    def collect(self, patience: float, is_due: bool = True) -> None:
        """Finish the masks that come within `patience` seconds.

        If they are due now, a thread waits for the rest.
        """
        self.send()
        with self._lock:
            if self._watched or not (self._worker and self._sent):
                return
            if not self._worker.has_news(patience):
                if is_due:
                    self._watch()
                return
            results = self._settle(_receive(self._worker))
            if self._queued:
                self._watch()
        _finish(results)

    def _watch(self) -> None:
        self._watched = True
        threading.Thread(target=self._exchange, name="grammar", daemon=True).start()

    def _exchange(self) -> None:
        """The watching thread. It goes on until all that was asked has been answered."""
        while True:
            with self._lock:
                if self.closed or not (self._sent or self._queued):
                    self._watched = False
                    if self.closed:
                        self._release(killed=True)
                    return
                grammar = None if self._worker else self._grammar
                message = None if self._sent else self._next_batch(grammar)
            answer = self._call(message)
            with self._lock:
                results = self._settle(answer)
            _finish(results)

    def _call(self, message: bytes | None) -> Masks | SamplingError:
        if self._worker is None:
            try:
                worker = self._sandbox.take()
            except OSError as error:
                return SamplingError(f"No process could be started for the grammar: {error}", 503)
            with self._lock:
                self._worker = worker
                if self.closed:
                    worker.kill()
        if message:
            self._worker.send(message)
        return _receive(self._worker)

    def _next_batch(self, grammar: Grammar | None) -> bytes:
        queued, self._queued = self._queued, []
        ended, self._ended = self._ended, []
        self._sent = [mask for _, mask in queued]
        return msgspec.msgpack.encode(MaskOrder(grammar, [advance for advance, _ in queued], ended))

    def _settle(self, answer: Masks | SamplingError) -> "_Results":
        sent, self._sent = self._sent, []
        if isinstance(answer, Masks):
            masks = (Mask(each.bits, answer.end_tokens, each.forced) for each in answer.masks)
            return list(zip(sent, masks, strict=True))
        self._error = answer
        queued, self._queued = self._queued, []
        return [(mask, answer) for mask in (*sent, *(mask for _, mask in queued))]

    def _release(self, killed: bool = False) -> None:
        if worker := self._worker:
            self._worker = None
            worker.reusable &= not killed
            self._sandbox.give_back(worker)


_Results = list[tuple[Future[Mask], Mask | SamplingError]]


def _receive(worker: Worker) -> Masks | SamplingError:
    try:
        masks = _decode_masks(worker.receive())
    except WorkerEnded as ended:
        return SamplingError(ended.overrun.message, ended.overrun.status)
    except HandlerError:
        return SamplingError("The grammar's library failed on it.")
    return SamplingError(masks.problem) if masks.problem else masks


def _finish(results: _Results) -> None:
    """Call it without the lock: a late mask's callback draws a token, and asks for the next."""
    for mask, result in results:
        with suppress(InvalidStateError):  # Its choice has ended, which cancelled it.
            if isinstance(result, Mask):
                mask.set_result(result)
            else:
                mask.set_exception(result)


class Grammars:
    """A node's sandbox for grammars, and the requests that use it."""

    def __init__(self, tokenizer_json: str, end_tokens: list[int]) -> None:
        setup = msgspec.msgpack.encode(Setup(tokenizer_json, end_tokens))
        self.sandbox = Sandbox("engine.sampling.grammar_worker", setup, _IDLE_WORKERS)
        self._maskers: WeakValueDictionary[tuple[str, Grammar], Masker] = WeakValueDictionary()

    def masker(self, grammar: Grammar, request: str | None) -> Masker:
        """The one that the request's other choices have, if it has any."""
        if request is None:
            return Masker(self.sandbox, grammar)
        masker = self._maskers.get((request, grammar))
        if masker is None or masker.closed:
            masker = self._maskers[request, grammar] = Masker(self.sandbox, grammar)
        return masker
