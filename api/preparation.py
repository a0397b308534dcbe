"""Carries a request's body into the sandbox, and its jobs back out.

Decoding, rendering and tokenizing can be slow, and can even crash, so they run in a worker process.
`Preparation` is the service's end, and `load` is the worker's.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct
from tokenizers import Tokenizer

from api import limits
from api.address import Address, address_of
from api.endpoints.routes import POSTS
from api.http.exchange import Reply
from api.model.chat_template import ChatTemplate
from api.model.files import ModelFiles
from api.model.vocabulary import Vocabulary
from api.preparer import Preparer, PreparerSettings, RequestContext
from api.replies.markers import Markers
from api.tenants.turns import FairSemaphore
from protocol.errors import VERSION_GONE, ApiError, Failure, bad_request
from sandbox.limits import limited
from sandbox.workers import Sandbox, Worker, WorkerEnded

T = TypeVar("T")

_HANDOFF, _ADDRESS = "handoff", "address"
_AT_ONCE = 2
_QUICK_SECONDS = 0.02
_LINGER_SECONDS = 2.0
# A body with one of these fields may need a grammar, and even a short one can be slow to compile.
_CONSTRAINED = re.compile(
    rb'"(?:tools|functions|(?:response_|output_)?format|structured_outputs|guided_)'
)
_SMALL_BYTES, _LARGE_BYTES = 2**16, 2**20
_INLINE_BYTES = 2**14
_GRAMMAR_BYTES = 640 * 2**10
"""Room for the longest grammar and a prompt."""
_PATH = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"missing required field `(\w+)`")


class _Setup(Struct):
    settings: PreparerSettings
    files: ModelFiles


class _Question(Struct):
    """The first line of a message to the worker. The request's body follows it."""

    route: str
    """Or _HANDOFF or _ADDRESS, which ask only for that part of the body."""
    context: RequestContext


class _Answer(Struct):
    result: Raw = Raw(b"null")
    failure: Failure | None = None


class _Handoff(Struct):
    """Decodes this one field, however wrong the body's others are."""

    kv_transfer_params: dict[str, Any] | None = None


class _Queue:
    """Runs two requests at a time. A request that proves slow stops counting towards the two."""

    def __init__(self, most_workers: int) -> None:
        self._workers = FairSemaphore(most_workers)
        self._turns = FairSemaphore(_AT_ONCE)

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        has_turn = True

        def pass_on() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                self._turns.release()

        await self._workers.acquire(tenant)
        try:
            await self._turns.acquire(tenant)
            timer = asyncio.get_running_loop().call_later(_QUICK_SECONDS, pass_on)
            try:
                yield
            finally:
                timer.cancel()
                pass_on()
        finally:
            self._workers.release()


class Preparation:
    def __init__(self, settings: PreparerSettings, files: ModelFiles) -> None:
        self.sandbox = Sandbox(__name__, encode(_Setup(settings, files)))
        vocabulary = Vocabulary(files.tokenizer, files.vocab_size)
        # Each kind of body has its own queue, so costly requests never delay cheap ones.
        # The larger the bodies, the fewer workers fit in memory.
        self._plain, self._constrained = _Queue(32), _Queue(32)
        self._medium, self._large = _Queue(8), _Queue(1)
        self._trimming: asyncio.TimerHandle | None = None
        self._closed = False
        self.files = files

        def from_builtins(type: type, value: Any) -> object:
            return vocabulary if type is Vocabulary else _from_builtins(type, value)

        self._plans: dict[str, msgspec.json.Decoder[Any]] = {
            route: msgspec.json.Decoder(endpoint.plan, dec_hook=from_builtins)
            for route, endpoint in POSTS.items()
            if endpoint.plan
        }

    async def prepare(self, route: str, context: RequestContext, body: bytearray) -> Reply | bytes:
        """Return a Reply if tokens are to be generated, and otherwise the response's JSON.

        Raises ApiError. Cancelling this kills the worker.
        """
        if route not in self._plans:
            return bytes(await self._ask(route, context, body))
        reply: Reply = (await self.plan(route, context, body)).reply()
        return reply

    async def plan(self, route: str, context: RequestContext, body: bytearray) -> Any:
        return self.decode_plan(route, await self._ask(route, context, body))

    def decode_plan(self, route: str, data: Raw) -> Any:
        """The reverse of `encode`."""
        return self._plans[route].decode(data)

    async def handoff(self, context: RequestContext, body: bytearray) -> Any:
        """The `kv_transfer_params` of a body that was refused, or None."""
        try:
            return msgspec.json.decode(await self._ask(_HANDOFF, context, body))
        except ApiError:
            return None

    async def address(self, context: RequestContext, body: bytearray) -> Address:
        """A small body is read here, in less time than the trip to a worker would take."""
        if len(body) <= _INLINE_BYTES:
            return address_of(body)
        return msgspec.json.decode(await self._ask(_ADDRESS, context, body), type=Address)

    async def warm_up(self) -> None:
        """Wait until a worker answers. Raises ApiError if none can start."""
        await self._ask(_ADDRESS, RequestContext("", 0), bytearray())

    def close(self) -> None:
        self._closed = True
        self.sandbox.close()

    async def _ask(self, route: str, context: RequestContext, body: bytearray) -> Raw:
        async with self._queue(body, len(body) + len(context.recalled)).turn(context.tenant.name):
            if self._closed:
                raise ApiError(VERSION_GONE)
            worker = self.sandbox.take()
            try:
                data = await worker.call(encode(_Question(route, context)) + b"\n" + body)
            except WorkerEnded as ended:
                overrun = ended.overrun
                code = "request_too_complex" if overrun.status == 400 else "overloaded"
                failure = Failure(overrun.status, overrun.message, code, overrun.param)
                raise ApiError(failure) from None
            finally:
                self._give_back(worker)
        answer = msgspec.json.decode(data, type=_Answer)
        if answer.failure:
            raise ApiError(answer.failure)
        return answer.result

    def _give_back(self, worker: Worker) -> None:
        """Under load, forking a worker would cost more than most requests do. So they linger."""
        self.sandbox.give_back(worker, until_trimmed=True)
        if self._trimming is None:
            self._trim()

    def _trim(self) -> None:
        self._trimming = None
        if self.sandbox.trim():
            self._trimming = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._trim)

    def _queue(self, body: bytearray, size: int) -> _Queue:
        if size <= _GRAMMAR_BYTES and _CONSTRAINED.search(body):
            return self._constrained
        if size > _SMALL_BYTES:
            return self._large if size > _LARGE_BYTES else self._medium
        return self._plain


def load(setup: bytes) -> Callable[[bytes], bytes]:
    """The sandbox calls this once, and its workers call the result with each message."""
    given = decode(setup, _Setup)
    preparer = Preparer(given.settings, given.files)

    def prepare(question: _Question, body: bytes) -> object:
        if question.route == _ADDRESS:
            limits.check_json_shape(body)
            return address_of(body)
        if question.route == _HANDOFF:
            return _decode(body, _Handoff).kv_transfer_params
        endpoint = POSTS[question.route]
        return endpoint.prepare(preparer, _decode(body, endpoint.request), question.context)

    def answer(message: bytes) -> bytes:
        head, _, body = message.partition(b"\n")
        try:
            with limited(limits.preparing(len(message))):
                result = prepare(msgspec.json.decode(head, type=_Question), body)
                return encode(_Answer(Raw(encode(result))))
        except ApiError as error:
            return encode(_Answer(failure=error.failure))

    return answer


def _decode(body: bytes, type: Any) -> Any:
    limits.check_json_shape(body)
    try:
        return msgspec.json.decode(body, type=type)
    except msgspec.ValidationError as error:
        located = _PATH.fullmatch(str(error))
        problem, path = located.groups() if located else (str(error), "")
        if missing := _MISSING.search(problem):
            param = f"{path}.{missing[1]}".lstrip(".")
            raise bad_request(f"{param} is required.", param) from None
        problem = problem[:300].replace("Invalid enum value", "Unsupported value")
        raise bad_request(f"Invalid {path or 'body'}: {problem}.", path or None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise bad_request(f"The body is not valid JSON: {error}.") from None


def encode(value: object) -> bytes:
    """Messages are JSON, since a client's numbers can be too large for MessagePack."""
    return msgspec.json.encode(value, enc_hook=_to_builtins)


def decode(data: bytes, type: type[T]) -> T:
    """The reverse of `encode`, for a value that holds no Vocabulary."""
    return msgspec.json.decode(data, type=type, dec_hook=_from_builtins)


def _to_builtins(value: object) -> object:
    if isinstance(value, Markers):
        return value.all
    if isinstance(value, Vocabulary):
        return "each side has its own"
    if isinstance(value, Tokenizer):
        return value.to_str()
    if isinstance(value, ChatTemplate):
        return [value.source, value.special_tokens]
    raise NotImplementedError(type(value))


def _from_builtins(type: type, value: Any) -> object:
    """The reverse of `_to_builtins`, for all but a Vocabulary."""
    if type is Tokenizer:
        return Tokenizer.from_str(value)
    return ChatTemplate(*value) if type is ChatTemplate else type(value)
