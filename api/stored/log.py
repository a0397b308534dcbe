"""A background response's log: its events, with the tokens that gave them.

Any proxy can send the events as they are. To go on with the response, a proxy replays the tokens,
which brings its parser and its numbering to where the last runner's were. That works because events
follow from the plan and the tokens alone, however the tokens were batched.
"""

import asyncio
import secrets
from typing import NamedTuple

from msgspec import Struct, msgpack

from api.endpoints.response_events import split_events
from api.endpoints.responses import ResponsePlan
from api.stored.records import fields_of
from api.stored.store import PAGE_ENTRIES, Fields, Key, Standing, Store
from protocol.errors import ApiError, Failure
from protocol.jobs import Served, Token

_TOKENS_PER_TURN = 256
"""A replay lets the event loop run after this many tokens."""


class _Events(Struct):
    """The part of an entry that stays readable whatever a later release does to tokens."""

    events: list[bytes]


class _Entry(_Events, omit_defaults=True):
    tokens: list[Token]
    served: Served | None = None


class _Write(NamedTuple):
    entry: bytes
    final: Fields
    events: int
    """How many the log has with this entry."""


def events_in(entry: bytes) -> list[bytes]:
    return msgpack.decode(entry, type=_Events).events


def cannot_resume(id: str, cause: str) -> ApiError:
    message = f"This proxy cannot take over the response {id!r}: {cause}. Ask another."
    return ApiError(Failure(409, message, "cannot_resume"))


class Log:
    """One proxy's copy. An event's index in `events` is its sequence number."""

    def __init__(self, store: Store, key: Key, plan: ResponsePlan, tokenizer: str = "") -> None:
        self.key = key
        self.tokenizer = tokenizer
        """The digest of the one that made a plan which has been read from the store."""
        self.runner = secrets.token_hex(8)
        self.reply = plan.reply()
        self.events: list[bytes] = []
        self.stored_events = 0
        self.stored_end = False
        self.replayed: list[int] = []
        """The tokens of earlier runners."""
        self.served: Served | None = None
        """The account of the runners so far."""
        self._store = store
        self._entries = 0
        self._tokens: list[Token] = []
        self._new_served: Served | None = None
        self._unconfirmed: _Write | None = None

    @property
    def ended(self) -> bool:
        return self.reply.response.status != "in_progress"

    def add_events(self, events: bytes) -> None:
        self.events += split_events(events)

    def add_tokens(self, tokens: list[Token], served: Served | None) -> None:
        """Their events must be added before the next `await`. `served` comes with the first."""
        self._tokens += tokens
        self._new_served = served or self._new_served

    async def catch_up(self) -> bool:
        """Replay what other runners have stored. Returns whether the response is still running."""
        while (page := await self._store.log(self.key, self._entries)) and page.running:
            for data in page.entries:
                await self._replay(msgpack.decode(data, type=_Entry))
            if len(page.entries) < PAGE_ENTRIES:
                return True
        return False

    async def flush(self, lease: float) -> Standing:
        """Store all that is new, and renew the lease. Raises StoreError."""
        # A write that failed may have landed, and have been read. So it is repeated unchanged.
        if self._unconfirmed:
            standing = await self._write(self._unconfirmed, lease)
            if standing != "kept" or self.stored_end:
                return standing
        entry = _Entry(self.events[self.stored_events :], self._tokens, self._new_served)
        self._tokens, self._new_served = [], None
        data = msgpack.encode(entry) if entry.events or entry.tokens else b""
        final = fields_of(self.reply.response) if self.ended else {}
        return await self._write(_Write(data, final, len(self.events)), lease)

    async def _write(self, write: _Write, lease: float) -> Standing:
        self._unconfirmed = write
        standing = await self._store.append(
            self.key, self.runner, lease, self._entries, write.entry, write.final
        )
        if standing == "kept":
            self._unconfirmed = None
            self._entries += bool(write.entry)
            self.stored_events, self.stored_end = write.events, bool(write.final)
        return standing

    async def _replay(self, entry: _Entry) -> None:
        [output] = outputs = self.reply.generation.outputs
        count = len(split_events(self.reply.events(outputs)))
        for token in entry.tokens:
            output.add(token)
            if output.finish:  # The last runner would have ended the response here.
                break
            count += len(split_events(self.reply.events(outputs)))
            self.replayed.append(token.id)
            if len(self.replayed) % _TOKENS_PER_TURN == 0:
                await asyncio.sleep(0)
        if output.finish or count != len(entry.events):
            raise cannot_resume(self.key.id, "it would give other events for the same tokens")
        self.events += entry.events
        self.stored_events = len(self.events)
        self.served = entry.served or self.served
        self._entries += 1
