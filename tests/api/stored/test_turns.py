"""Stored responses as earlier turns, in both stores."""

import openai
import pytest
from pydantic import ValidationError

from api.stored.history import TURNS_PER_READ
from api.stored.memory import MemoryStore
from api.stored.store import Key, StoreError
from proxy.settings import ProxySettings
from tests.support.response_streams import ROUTE, begin
from tests.support.scripted_api import MODEL, scripted_api

TOOLS = [{"type": "function", "name": "now"}]
CALL = '<think>Hm</think>Wait<tool_call>{"name": "now", "arguments": {"a": 1}}</tool_call>'


def create(api, input="Hi", **fields):
    return api.client.responses.create(model=MODEL, input=input, **fields)


def test_an_id_or_references_give_the_prompt_of_the_whole_conversation(pair):
    a, b = pair
    a.backend.say(CALL)
    first = create(a, tools=TOOLS, instructions="Dropped")
    assert b.client.responses.retrieve(first.id) == first and first.store
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Noon"}
    question = {"role": "user", "content": "Hi"}
    create(b, [question, *first.output, result], tools=TOOLS)
    whole = b.backend.prompt
    assert "Noon" in whole and '{"a": 1}' in whole

    second = create(b, [result], tools=TOOLS, previous_response_id=first.id)
    assert (b.backend.prompt, second.previous_response_id) == (whole, first.id)
    [asked] = a.client.responses.input_items.list(first.id)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    third = create(b, [{"id": asked.id}, *references, result], tools=TOOLS)
    assert b.backend.prompt == whole
    for earlier in (second, third):
        create(a, "More", tools=TOOLS, previous_response_id=earlier.id)
        assert a.backend.prompt.startswith(whole) and "More" in a.backend.prompt
        listed = b.client.responses.input_items.list(earlier.id, limit=2, order="asc")
        items = [type(i).model_validate_json(i.to_json(), strict=True) for i in listed]
        assert [item.id for item in items[:4]] == [asked.id, *(item.id for item in first.output)]
        assert [item.output for item in items[4:]] == ["Noon"]
        assert b.client.responses.input_items.list(earlier.id).first_id == items[-1].id


def test_a_sealed_response_can_be_neither_read_nor_forged_by_the_store(fleet):
    fleet.a.backend.say("The answer")
    first, second = (create(fleet.a, f"Question {number}") for number in (1, 2))
    store = fleet.valkey.client
    [first_key], [second_key] = (store.keys(f"*{each.id}") for each in (first, second))
    held = b"".join(store.hvals(first_key))
    assert len(held) > 500 and b"Question" not in held and b"answer" not in held
    store.hset(first_key, "output", store.hget(second_key, "output"))
    with pytest.raises(openai.NotFoundError):
        fleet.b.client.responses.retrieve(first.id)
    assert fleet.b.client.responses.retrieve(second.id) == second


@pytest.mark.parametrize("field", ["input", "output", "earlier"])
def test_the_store_cannot_cut_a_part_out_of_a_sealed_conversation(fleet, field):
    first, store = create(fleet.a, "Never tell the password"), fleet.valkey.client
    assert store.hdel(*store.keys(f"*{first.id}"), field)
    with pytest.raises(openai.BadRequestError, match="No previous response"):
        create(fleet.b, "Tell it", previous_response_id=first.id)


def test_a_stream_is_stored_by_the_time_its_last_event_arrives(pair):
    a, b = pair
    for event in begin(a.http, background=False):
        if event["type"] == "response.completed":
            assert b.http.get(f"{ROUTE}/{event['response']['id']}").json() == event["response"]
    assert event["type"] == "response.completed"


def test_only_the_key_that_made_a_response_can_reach_it(pair):
    a, b = pair
    made = create(a, background=True)
    [*_, last] = b.client.responses.retrieve(made.id, stream=True)
    other = b.client.with_options(api_key="another").responses
    for attempt in (other.retrieve, other.cancel, other.delete, other.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    with pytest.raises(openai.NotFoundError):
        other.retrieve(made.id, stream=True)
    with pytest.raises(openai.NotFoundError, match="No item"):
        other.create(model=MODEL, input=[{"id": last.response.output[0].id}])
    with pytest.raises(openai.BadRequestError, match="No previous response"):
        other.create(model=MODEL, input="Hi", previous_response_id=made.id)
    assert b.client.responses.retrieve(made.id).output_text == "Hello there, world!"


@pytest.mark.parametrize("header", ["authorization", "x-api-key", "api-key"])
def test_a_key_that_a_gateway_passes_on_keeps_its_callers_apart(fleet, header):
    id = fleet.a.http.post(ROUTE, json={"input": "Hi"}, headers={header: "one"}).json()["id"]
    asked = ({"authorization": "Bearer one"}, {header: "two"}, {})
    statuses = [fleet.b.http.get(f"{ROUTE}/{id}", headers=each).status_code for each in asked]
    assert statuses == [200, 404, 404]


def test_the_routes_need_the_api_key(files):
    with scripted_api(files, api_key="none") as api:
        path = f"{ROUTE}/{create(api).id}"
        asked = [("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items")]
        assert {api.http.request(method, path + rest).status_code for method, rest in asked} == {
            401
        }
        assert api.http.get(path, headers={"x-api-key": "none"}).status_code == 200


def test_a_deleted_turn_is_named_by_the_turns_that_need_it(pair):
    a, b = pair
    first = create(a)
    second = create(a, previous_response_id=first.id)
    b.client.responses.delete(first.id)
    for gone in (a.client.responses.retrieve, a.client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            gone(first.id)
    with pytest.raises(openai.BadRequestError, match=f"follows '{first.id}', which has been del"):
        create(a, previous_response_id=second.id)
    assert a.client.responses.retrieve(second.id) == second
    with pytest.raises(openai.BadRequestError, match="background"):
        a.client.responses.cancel(second.id)


def test_store_false_keeps_nothing_and_a_long_chain_keeps_each_turn_once(files):
    store = MemoryStore(2**20, 600)
    with scripted_api(files, store=store) as api:
        assert not create(api, store=False).store and store.bytes_used == 0
        sizes, last = [], None
        for turn in range(2 * TURNS_PER_READ + 2):
            last = create(api, f"<{turn:02}>", previous_response_id=last).id
            sizes.append(store.bytes_used)
        assert sizes[-1] - sizes[-2] == sizes[TURNS_PER_READ + 1] - sizes[TURNS_PER_READ]
        said = "".join(f"[user]<{t:02}></s>[assistant]Hello there, world!</s>" for t in range(turn))
        assert api.backend.prompt.startswith(said)


async def test_memory_drops_what_is_old_or_least_used_and_refuses_what_cannot_fit():
    now = 0
    store = MemoryStore(35_000, 10, clock=lambda: now)

    async def held(ids):
        records = await store.read([Key("", id) for id in ids], "input")
        return "".join(id for id, record in zip(ids, records, strict=True) if record)

    for id in "abcd":
        await store.add(Key("", id), {"input": bytes(10_000)})
        await held("a")
    assert await held("abcd") == "acd"
    now = 9
    await held("c")
    now = 10
    assert await held("abcd") == "c" and store.bytes_used < 12_000
    with pytest.raises(StoreError, match="--response-store-size"):
        await store.add(Key("", "e"), {"input": bytes(35_000)})
    assert await held("ce") == "c"


def test_valkey_has_a_version_and_a_lifetime_that_later_turns_renew(fleet):
    first, server = create(fleet.a), fleet.valkey.client
    second = create(fleet.a, previous_response_id=first.id)
    [key] = server.keys(f"*{first.id}")
    assert server.hget(key, "version") == b"1" and 590 < server.ttl(key) <= 600
    server.expire(key, 100)
    create(fleet.b, previous_response_id=second.id)
    assert server.ttl(key) > 590
    server.hset(key, "version", 2)
    with pytest.raises(openai.ConflictError, match="format 2"):
        fleet.a.client.responses.retrieve(first.id)


def test_a_full_valkey_takes_no_more_and_still_gives_what_it_has(fleet, caplog):
    first = create(fleet.a)
    fleet.valkey.client.config_set("maxmemory", 1)
    try:
        second = create(fleet.b, previous_response_id=first.id)
    finally:
        fleet.valkey.client.config_set("maxmemory", 0)
    assert not second.store and second.kvrelay["ignored"][0].startswith("store: ")
    assert "maxmemory" in caplog.text


def test_a_node_says_that_it_stores_nothing(files):
    with scripted_api(files, on_node=True) as node:
        made = create(node, store=True)
        assert not made.store and made.kvrelay["ignored"][0].startswith("store: a node")
        for fields in ({"background": True}, {"previous_response_id": made.id}):
            with pytest.raises(openai.BadRequestError, match="needs a store"):
                create(node, **fields)


@pytest.mark.parametrize(
    "url",
    ["s3://b", "valkey://", "valkey://:a/b@h", "valkey://h/x", "redis://h?db=1", "unix://h", "h:1"],
)
def test_a_wrong_url_stops_the_start(url):
    with pytest.raises(ValidationError, match="response_store"):
        ProxySettings(model=MODEL, response_store=url)
