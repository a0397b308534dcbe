"""What a response store keeps, and what it must do.

A response is one record of named fields, which is stored, expired and evicted as a whole:

    version   FORMAT_VERSION
    response  the response as JSON, with an empty `output`
    input     its own input items as JSON. Earlier turns and referenced items are not copied
    output    its output items as JSON, once it has ended
    earlier   the ids of its nearest earlier turns as JSON, the latest first
    opening   a digest of its conversation's first turn, by which a rollout keeps it on one version

A background response also has a *log* of its events (`log.py`), and until it ends:

    plan      what another proxy needs to go on with it
    runner    a random name for the one run that may add to the log
    lease     when that run counts as dead, unless it has been heard from again
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from protocol.errors import ApiError, Failure

FORMAT_VERSION = 1
PAGE_ENTRIES = 256

Fields = Mapping[str, bytes]
Standing = Literal["kept", "taken", "missing"]
"""What became of a runner's write. `taken`: the response was adopted, cancelled or deleted.
`missing`: the store has lost it."""


class Key(NamedTuple):
    caller: str
    """A digest of the API key that made the response. No other key leads to its record."""
    id: str


class LogPage(NamedTuple):
    entries: list[bytes]
    """At most PAGE_ENTRIES."""
    running: bool
    orphaned: bool
    """It is running, but its lease has ended."""


class StoreError(ApiError):
    """The store did not do what it was asked."""

    def __init__(self, cause: str) -> None:
        self.reason = f"the response store {cause}"
        message = f"The response store {cause}."
        super().__init__(Failure(503, message, "response_store_unavailable", retry_after=1))


def not_found(
    id: str, what: str = "response", status: int = 404, param: str | None = None
) -> ApiError:
    message = (
        f"No {what} {id[:100]!r} is stored for this API key. It may have been deleted, have "
        "expired, or not have been stored."
    )
    return ApiError(Failure(status, message, f"{what.replace(' ', '_')}_not_found", param))


class Store(Protocol):
    """Each method is atomic, restarts the lifetime of what it touches, and may raise StoreError."""

    async def add(self, key: Key, fields: Fields, runner: str = "", lease: float = 0) -> None:
        """With a `runner`, the response is running, under a lease of that many seconds."""

    async def read(self, keys: Sequence[Key], *names: str) -> list[Fields | None]:
        """These fields of each record, or None where it is missing. An absent field is empty."""

    async def delete(self, key: Key) -> bool:
        """Returns whether it was there. Its runner, if it has one, will be told `taken`."""

    async def log(self, key: Key, start: int) -> LogPage | None:
        """The log's entries from index `start` on."""

    async def claim(self, key: Key, runner: str, lease: float, *, by_force: bool) -> bool:
        """Become the runner of a running response: of an orphaned one, or of any `by_force`."""

    async def append(
        self, key: Key, runner: str, lease: float, index: int, entry: bytes, final: Fields
    ) -> Standing:
        """Renew the lease, and put `entry` at `index` unless it is empty. It can be repeated.

        If there are `final` fields, the response ends with them.
        """

    async def maintain(self) -> None:
        """Do the store's own chores, until cancelled."""
