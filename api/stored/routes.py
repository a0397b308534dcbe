"""The routes under /v1/responses/{response_id}."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from msgspec import json

from api.endpoints.response_ids import is_response_id
from api.stored.history import Item
from api.stored.plans import ROUTE
from api.stored.records import body_of, read_one, state_of
from api.stored.service import StoredResponses
from api.stored.store import Key, not_found
from api.tenants.guard import ClientGuard
from protocol.errors import bad_request

_RESPONSE: dict[int | str, dict[str, Any]] = {
    200: {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Response"}}}}
}
_OR_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {"content": _RESPONSE[200]["content"] | {"text/event-stream": {}}}
}


def response_routes(responses: StoredResponses, guard: ClientGuard) -> APIRouter:
    routes = APIRouter(prefix=ROUTE + "/{response_id}", tags=["Clients"])
    store, background = responses.store, responses.background

    async def key_of(
        request: Request, response_id: Annotated[str, Path(description="The response's id.")]
    ) -> Key:
        caller = await guard(request)
        if not is_response_id(response_id):
            raise not_found(response_id)
        return Key(caller.owner, response_id)

    @routes.get("", summary="Get a stored response, or stream its events", responses=_OR_EVENTS)
    async def get_response(
        key: Annotated[Key, Depends(key_of)],
        stream: Annotated[bool, Query(description="Send a background response's events.")] = False,
        starting_after: Annotated[
            int, Query(ge=-1, description="The sequence number of the last event that you have.")
        ] = -1,
    ) -> Response:
        if stream:
            if not background.runs_here(key):
                await require_background(key, "streamed again", "stream")
            return responses.stream(key, starting_after + 1)
        record = await read_one(store, key, "response", "output")
        if state_of(record).running:
            await background.revive(key)
        return _json(body_of(record))

    @routes.post("/cancel", summary="Cancel a background response", responses=_RESPONSE)
    async def cancel_response(key: Annotated[Key, Depends(key_of)]) -> Response:
        """A response that has already ended is returned as it is."""
        await require_background(key, "cancelled")
        await background.cancel(key)
        return _json(body_of(await read_one(store, key, "response", "output")))

    @routes.delete("", summary="Delete a stored response, and stop it if it is running")
    async def delete_response(key: Annotated[Key, Depends(key_of)]) -> Response:
        if not await store.delete(key):
            raise not_found(key.id)
        background.drop(key)
        return _json(json.encode({"id": key.id, "object": "response.deleted", "deleted": True}))

    @routes.get("/input_items", summary="List the input of a response, with its earlier turns")
    async def list_input_items(
        key: Annotated[Key, Depends(key_of)],
        after: Annotated[str | None, Query(description="The last_id of the page before.")] = None,
        limit: Annotated[int, Query(ge=1, le=100, description="Items on a page.")] = 20,
        order: Annotated[
            Literal["asc", "desc"], Query(description="desc has the latest item first.")
        ] = "desc",
    ) -> Response:
        items = await responses.history(key.caller).input_of(key.id)
        return _json(_page(items if order == "asc" else items[::-1], after, limit))

    async def require_background(key: Key, verb: str, param: str | None = None) -> None:
        if not state_of(await read_one(store, key, "response")).background:
            raise bad_request(f"Only a response made with background: true can be {verb}.", param)

    return routes


def _page(items: list[Item], after: str | None, limit: int) -> bytes:
    if after is not None:
        # If an id stands twice, the later place counts, so that paging always ends.
        places = {item.id: place for place, item in enumerate(items)}
        if after not in places:
            raise bad_request(f"The response has no input item {after[:100]!r}.", "after")
        items = items[places[after] + 1 :]
    page = items[:limit]
    return json.encode(
        {
            "object": "list",
            "data": [item.json for item in page],
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
            "has_more": len(items) > limit,
        }
    )


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")
