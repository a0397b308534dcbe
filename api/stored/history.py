"""Gathers the stored items that a request refers to. They stay JSON, which the sandbox decodes."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Raw, Struct, json

from api import limits
from api.endpoints.response_ids import is_response_id, place_of
from api.stored.records import read_one
from api.stored.store import Key, Store, not_found
from protocol.errors import ApiError, bad_request

TURNS_PER_READ = 32
"""A record names this many earlier turns, so a long conversation takes few round trips."""


class Item(NamedTuple):
    id: str
    json: Raw
    is_reference: bool


class _Label(Struct):
    id: str
    type: str


class History:
    """Serves one request, and reads at most `most_bytes` for it."""

    def __init__(self, store: Store, caller: str, most_bytes: int) -> None:
        self._store = store
        self._caller = caller
        self._most_bytes = most_bytes
        self._bytes_read = 0

    async def through(self, last: str) -> tuple[list[Item], list[str]]:
        """The items of the conversation that ends with this response, and its turns' ids.

        The items are in order, and the ids have the latest first.
        """
        turns: list[list[Item]] = []
        ids: list[str] = []
        wanted = [last]
        if not is_response_id(last):
            raise _missing_turn(last, last)
        while wanted:
            keys = [Key(self._caller, id) for id in wanted]
            for key, record in zip(
                keys, await self._store.read(keys, "input", "output", "earlier"), strict=True
            ):
                if record is None:
                    raise _missing_turn(key.id, last)
                if record["output"] == b"":
                    message = f"The response {key.id!r} is still in progress."
                    raise bad_request(message, "previous_response_id")
                turns.append(self._items(record["input"]) + self._items(record["output"]))
                ids.append(key.id)
                wanted = json.decode(record["earlier"], type=list[str])
        return await self._resolved([item for turn in reversed(turns) for item in turn]), ids

    async def input_of(self, id: str) -> list[Item]:
        """All that the model was given for this response, earlier turns included."""
        record = await read_one(self._store, Key(self._caller, id), "input", "earlier")
        earlier = json.decode(record["earlier"], type=list[str])
        items = (await self.through(earlier[0]))[0] if earlier else []
        return items + await self._resolved(self._items(record["input"]))

    async def find(self, ids: Iterable[str]) -> dict[str, Item]:
        wanted = dict.fromkeys(ids)
        places = dict.fromkeys(filter(None, map(place_of, wanted)))
        found: dict[str, Item] = {}
        for side in ("input", "output"):
            keys = [Key(self._caller, place.response) for place in places if place.side == side]
            for start in range(0, len(keys), TURNS_PER_READ):
                for record in await self._store.read(keys[start : start + TURNS_PER_READ], side):
                    items = self._items(record[side]) if record else []
                    found |= {i.id: i for i in items if i.id in wanted and not i.is_reference}
        for id in wanted:
            if id not in found:
                raise not_found(id, "item", param="input")
        return found

    async def _resolved(self, items: list[Item]) -> list[Item]:
        found = await self.find(item.id for item in items if item.is_reference)
        # `find` has counted each item once, but a conversation may refer to one many times.
        resolved = [found[item.id] if item.is_reference else item for item in items]
        self._check_size(sum(len(item.json) for item in resolved))
        return resolved

    def _items(self, data: bytes) -> list[Item]:
        self._bytes_read += len(data)
        self._check_size(self._bytes_read)
        items = json.decode(data or b"[]", type=list[Raw])
        labels = json.decode(data or b"[]", type=list[_Label])
        return [
            Item(label.id, item, label.type == "item_reference")
            for item, label in zip(items, labels, strict=True)
        ]

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise limits.too_large(
                f"The stored items that this request refers to have more than {self._most_bytes} "
                "bytes (--max-body-size)."
            )


def _missing_turn(id: str, last: str) -> ApiError:
    if id == last:
        return not_found(id, "previous response", 400, "previous_response_id")
    message = (
        f"The response {last!r} follows {id!r}, which has been deleted or has expired. "
        "Send the whole conversation as input."
    )
    return bad_request(message, "previous_response_id", "previous_response_not_found")
