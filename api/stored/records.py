"""Turns a response into the fields of its record, and back."""

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from api.endpoints.response_events import Response
from api.stored.store import Fields, Key, Store, not_found


class State(Struct):
    status: str
    background: bool

    @property
    def running(self) -> bool:
        return self.status == "in_progress"


def fields_of(response: Response) -> dict[str, bytes]:
    """The output is kept apart, since a later turn reads it without the rest."""
    head = replace(response, output=[])
    output = b"" if response.status == "in_progress" else json.encode(response.output)
    return {"response": json.encode(head), "output": output}


def body_of(record: Fields) -> bytes:
    head = json.decode(record["response"], type=dict[str, Raw])
    return json.encode(head | {"output": Raw(record["output"] or b"[]")})


def state_of(record: Fields) -> State:
    return json.decode(record["response"], type=State)


async def read_one(store: Store, key: Key, *names: str) -> Fields:
    [record] = await store.read([key], *names)
    if record is None:
        raise not_found(key.id)
    return record
