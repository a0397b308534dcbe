"""What one request may cost the service that prepares it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from api import limits
from api.preparation import Preparation
from api.preparer import PreparerSettings, RequestContext
from protocol.errors import ApiError
from tests.support.chat_families import load, write_family
from tests.support.cluster import is_alive
from tests.support.costly import chain_of_definitions, many_tools
from tests.support.scripted_api import HELLO, scripted_api, wait_until

CHAT = "/v1/chat/completions"
TEMPLATE = """{% for _ in range(rounds or 0) %}{% for _ in range(rounds) %}{% endfor %}{% endfor %}
{{ ("x" * (width or 0)) | length }}{% for m in messages %}{{ m.content }}{% endfor %}"""


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def forced(value):
    tool = {"type": "function", "function": {"name": "f", "parameters": value}}
    return {"tools": [tool], "tool_choice": "required"}


def refusal(api, body, route=CHAT):
    response = api.http.post(route, json={"messages": HELLO} | body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def workers(api):
    server = psutil.Process(api.app.state.sandbox._server[0].pid)
    return [child for child in server.children() if is_alive(child.pid)]


@pytest.fixture(scope="module")
def templated(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("model"), max_position_embeddings=2**20)
    with scripted_api(load(folder, chat_template=TEMPLATE)) as api:
        yield api


@pytest.mark.parametrize(("how", "param"), [(schema, "response_format"), (forced, "tools")])
def test_a_schema_that_crashes_its_compiler_gets_a_400_that_names_the_limit(templated, how, param):
    error = refusal(templated, how(chain_of_definitions(2000)))
    assert (error["param"], error["code"]) == (param, "request_too_complex")
    assert "limit of the stack" in error["message"]
    assert templated.chat().choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("route", "variables", "limit"),
    [
        (CHAT, {"rounds": 99_999}, "1.5 s of processor time"),
        (CHAT, {"width": 10**9}, "256 MiB of memory"),
        ("/tokenize", {"width": 10**9}, "256 MiB of memory"),
    ],
)
def test_a_template_that_a_client_makes_costly_is_cut_off(templated, route, variables, limit):
    message = refusal(templated, {"chat_template_kwargs": variables}, route)["message"]
    assert message.startswith("Rendering the chat template") and limit in message


def test_the_largest_real_requests_are_within_the_limits(templated):
    body = {"messages": HELLO, "tools": many_tools(limits.MAX_TOOLS), "tool_choice": "required"}
    assert len(json.dumps(body)) > 300_000
    assert templated.http.post(CHAT, json=body).status_code == 200
    turns = [{"role": role, "content": "Go on."} for role in ("user", "assistant")]
    body = {"messages": turns * (limits.MAX_MESSAGES // 2)}
    assert templated.http.post(CHAT, json=body).status_code == 200


def test_requests_that_never_finish_hold_up_no_other_and_stop_when_their_clients_leave(api):
    api.chat()
    body = json.dumps({"messages": HELLO} | schema({"type": "object"})).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with ThreadPoolExecutor(4) as pool:  # so that there are workers to freeze
        wait_until(
            lambda: list(pool.map(lambda _: api.chat(), range(4))) and len(workers(api)) == 2
        )
    frozen = workers(api)
    with ExitStack() as clients:
        for worker in frozen:
            worker.suspend()
            client = clients.enter_context(socket.create_connection(("127.0.0.1", api.port)))
            client.sendall(head.encode() + body)
        wait_until(lambda: not api.app.state.sandbox._idle)
        assert api.http.post(CHAT, content=body).status_code == 200
        assert all(is_alive(worker.pid) for worker in frozen)
    wait_until(lambda: not any(is_alive(worker.pid) for worker in frozen))


async def test_a_costly_grammar_never_reaches_a_foreign_engine(tmp_path):
    settings = PreparerSettings("auto", on_node=False, foreign_engine=True)
    preparation = Preparation(settings, load(write_family(tmp_path)))

    async def prepare(regex):
        body = bytearray(json.dumps({"prompt": "Hi", "guided_regex": regex}).encode())
        return await preparation.prepare(
            "/v1/completions", RequestContext("id", 64, names=["model"]), body
        )

    with closing(preparation.sandbox):
        assert (await prepare("[a-z]{100}")).generation.jobs[0].sampling.grammar
        for regex in ("((a{1000}){1000}){1000}", "a?" * 20_000):
            with pytest.raises(ApiError, match=r"limit of|too many expressions") as refused:
                await prepare(regex)
            assert refused.value.failure.status == 400


def test_too_many_logprobs_are_refused_before_any_work_unless_they_are_streamed(api):
    body = {"prompt": "Hi", "n": 128, "logprobs": 20, "max_tokens": 4000}
    assert "stream it" in refusal(api, body, "/v1/completions")["message"]
    assert not api.backend.streams
    streamed = api.http.post("/v1/completions", json=body | {"stream": True})
    assert streamed.text.endswith("[DONE]\n\n")


def test_a_default_max_tokens_is_cut_down_to_the_logprobs_that_can_be_held(api):
    api.chat(n=128, logprobs=True, top_logprobs=20)
    assert api.backend.job.sampling.max_tokens == limits.MAX_HELD_LOGPROBS // (128 * 21)


def test_several_prompts_are_one_group_and_cannot_multiply_a_long_grammar(api):
    api.complete(prompt=["a", "b"])
    assert len({stream.job.group for stream in api.backend.streams} - {None}) == 1
    body = {"prompt": ["a"] * 1000, "guided_choice": ["x" * 100] * 200}
    assert "Prompts times the grammar" in refusal(api, body, "/v1/completions")["message"]


@pytest.mark.parametrize("option", ["echo", "return_token_ids"])
def test_choices_cannot_repeat_long_prompts_without_bound(templated, option):
    prompt = "a b " * 135_000 if option == "echo" else [5] * 70_000
    body = {"prompt": prompt, "n": 128, option: True}
    error = templated.http.post("/v1/completions", json=body).json()["error"]
    assert error["param"] == option and "times n must be at most" in error["message"]
