"""Our nodes behind the real vllm-router, and vLLM's hand-off protocol spoken to them by hand."""

import itertools
import os
import random
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import openai
import pytest

from benchmarks.servers import free_port
from tests.support.checkpoints import tiny_model
from tests.support.cluster import START_SECONDS, service, wait_until

SECRET = "the-cluster-secret"
API_KEY = "the-routers-key"
LENGTH = 50
FIRST_LEG = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}
SEEDS = itertools.count()


@pytest.fixture(scope="module")
def nodes():
    def node(role, name, **options):
        options |= {"node_id": name, "served_model_name": "tiny"}
        options |= {"cluster_secret": SECRET, "api_key": API_KEY}
        return stack.enter_context(service(role, tiny_model(), wait=False, **options))

    with ExitStack() as stack:
        started = [
            node("prefill", "prefill", lease_seconds=3600),  # so that expiry passes no test
            node("decode", "decode"),
            node("prefill", "hasty", lease_seconds=0.2),
        ]
        for each in started:
            each.wait_healthy()
        yield started


@pytest.fixture
def prefill(nodes):
    yield nodes[0]
    wait_released(*nodes)


@pytest.fixture
def decode(nodes):
    return nodes[1]


@pytest.fixture
def alone(nodes):
    """A node that takes no part in the test's hand-off, for the answer to compare with."""
    return nodes[2]


@pytest.fixture(scope="module")
def router(nodes):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [Path(sys.executable).with_name("vllm-router"), "--vllm-pd-disaggregation"]
    command += ["--prefill", nodes[0].url, "--decode", nodes[1].url, "--log-level", "warning"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-startup-check-interval", "1"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    process = subprocess.Popen(command, env=os.environ | {"OPENAI_API_KEY": API_KEY})

    def healthy():
        assert process.poll() is None, "vllm-router ended"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    try:
        wait_until(healthy, START_SECONDS)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            yield client
    finally:
        process.kill()
        process.wait()


def wait_released(*nodes):
    wait_until(lambda: not any(map(held, nodes)), 20, what="every block to be released")


def held(node):
    (gauge,) = (s for s in node.metrics().samples if s.name == "kvrelay_kv_blocks_in_use")
    return gauge.value


def received(node):
    return node.metrics()("kvrelay_transfer_bytes_total", direction="received")


def request(length=LENGTH, **options):
    """For a prompt that no node has seen."""
    prompt = random.Random(next(SEEDS)).choices(range(10, 200), k=length)
    body = {"model": "tiny", "prompt": prompt, "max_tokens": 12, "temperature": 1, "seed": 7}
    return body | {"ignore_eos": True, "return_token_ids": True} | options


def post(node, body, params=None):
    return node.http.post("/v1/completions", json=body | {"kv_transfer_params": params})


def tokens(answer):
    return [choice["token_ids"] for choice in answer["choices"]]


def expected(node, body):
    return tokens(post(node, body).raise_for_status().json())


def voucher_from(node, body):
    answer = post(node, body | {"max_tokens": 1}, FIRST_LEG).raise_for_status().json()
    return answer["kv_transfer_params"]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"length": 33}, {"n": 3, "min_tokens": 5}, {"max_tokens": 1}],
    ids=str,
)
def test_kv_crosses_nixl_and_the_tokens_are_those_of_one_node(
    router, prefill, decode, alone, options
):
    body, before = request(**options), received(decode)
    answer = router.post("/completions", body=body, cast_to=object)
    assert tokens(answer) == expected(alone, body)
    account = answer["kvrelay"]
    assert (account["prefill_node"], account["transport"]) == ("prefill", "nixl")
    assert account["prompt_tokens"]["pulled"] == len(body["prompt"]) - 1
    assert account["prompt_tokens"]["computed"] == 1
    assert received(decode) > before


def test_a_streamed_chat_passes_through_the_router(router, prefill, alone):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Say something at length."}]}
    chat |= {"max_tokens": 12, "seed": 3}
    extras = {"return_token_ids": True, "ignore_eos": True}
    chunks = list(
        router.chat.completions.create(
            **chat, stream=True, stream_options={"include_usage": True}, extra_body=extras
        )
    )
    ids = [t for c in chunks for each in c.choices for t in getattr(each, "token_ids", None) or []]
    assert [ids] == tokens(alone.http.post("/v1/chat/completions", json=chat | extras).json())
    assert chunks[-1].kvrelay["prompt_tokens"]["pulled"] == chunks[-1].usage.prompt_tokens - 1


@pytest.mark.parametrize("options", [{"length": 1}, {"echo": True}], ids=str)
def test_requests_that_need_no_hand_off_work_and_hold_nothing(router, prefill, alone, options):
    body = request(logprobs=1, **options)
    (routed,) = router.post("/completions", body=body, cast_to=object)["choices"]
    (direct,) = post(alone, body).json()["choices"]
    assert routed["token_ids"] == direct["token_ids"]
    # The router parses and rewrites the body, which can change a number's last digit.
    logprobs = pytest.approx(direct["logprobs"]["token_logprobs"][1:], rel=1e-14)
    assert routed["logprobs"]["token_logprobs"][1:] == logprobs


def test_both_legs_need_a_bearer_token(prefill, decode):
    body = request()
    voucher = voucher_from(prefill, body)
    for node, params in ((prefill, FIRST_LEG), (decode, voucher)):
        unsigned = body | {"kv_transfer_params": params}
        refused = httpx.post(f"{node.url}/v1/completions", json=unsigned, trust_env=False)
        assert refused.status_code == 401
    assert post(decode, body, voucher).json()["kvrelay"]["prompt_tokens"]["pulled"] == LENGTH - 1


def test_malformed_or_altered_parameters_get_400_and_nobody_is_dialled(prefill, decode, alone):
    body = request()
    voucher = voucher_from(prefill, body)
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        bystander.setblocking(False)
        elsewhere = f"http://127.0.0.1:{bystander.getsockname()[1]}"
        for params in [
            "text",
            [voucher],
            {"do_remote_prefill": "yes"},
            {"do_remote_prefill": True},
            {name: value for name, value in voucher.items() if not name.startswith("kvrelay")},
            voucher | {"do_remote_decode": True},
            voucher | {"remote_request_id": 7},
            voucher | {"remote_request_id": "another"},
            voucher | {"remote_engine_id": "another"},
            voucher | {"kvrelay_signature": "é"},
            voucher | {"kvrelay_url": elsewhere},
        ]:
            refused = post(decode, body, params)
            assert refused.status_code == 400, params
            assert refused.json()["error"]["param"] == "kv_transfer_params"

        # These two are there for routers to read. A node goes by the signed URL alone.
        unsigned = {"remote_host": "127.0.0.1", "remote_port": bystander.getsockname()[1]}
        answer = post(decode, body, voucher | unsigned).json()
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert tokens(answer) == expected(alone, body)
    assert answer["kvrelay"]["prompt_tokens"]["pulled"] == LENGTH - 1


@pytest.mark.parametrize("change", ["prompt", "cache_salt"])
def test_a_hand_off_replayed_for_another_request_gives_that_requests_answer(
    prefill, decode, alone, change
):
    body = request()
    voucher = voucher_from(prefill, body)
    other = request() if change == "prompt" else body | {"cache_salt": "another"}
    answer = post(decode, other, voucher).json()
    assert tokens(answer) == expected(alone, other)
    assert answer["kvrelay"]["prompt_tokens"]["computed"] == LENGTH
    assert answer["kvrelay"]["load_failures"] == 1


def test_a_voucher_that_is_used_twice_gives_the_same_answer(prefill, decode):
    body = request()
    voucher = voucher_from(prefill, body)
    assert tokens(post(decode, body, voucher).json()) == tokens(post(decode, body, voucher).json())


def test_an_expired_lease_is_released_and_its_prompt_recomputed(prefill, decode, nodes):
    body, hasty = request(), nodes[2]
    voucher = voucher_from(hasty, body)
    wait_until(lambda: "No decode node claimed a lease" in hasty.log)
    wait_released(hasty)
    answer = post(decode, body, voucher).json()
    assert tokens(answer) == expected(prefill, body)
    assert answer["kvrelay"]["prompt_tokens"]["computed"] == LENGTH
    assert answer["kvrelay"]["load_failures"] == 1


def test_a_voucher_of_a_prefill_node_that_is_gone_is_recomputed(decode, alone):
    body = request()
    with service("prefill", tiny_model(), cluster_secret=SECRET, served_model_name="tiny") as gone:
        voucher = voucher_from(gone, body)
    answer = post(decode, body, voucher).json()
    assert tokens(answer) == expected(alone, body)
    assert answer["kvrelay"]["prompt_tokens"]["computed"] == LENGTH


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"prompt": [10**6]}, 400),
        ({"temperature": "hot"}, 400),
        ({"structured_outputs": {"regex": "("}}, 400),
        ({"model": "another"}, 404),
    ],
    ids=str,
)
def test_a_decode_node_that_refuses_the_request_releases_the_lease(prefill, decode, fault, status):
    body = request()
    voucher = voucher_from(prefill, body)
    wait_until(lambda: held(prefill))
    assert post(decode, body | fault, voucher).status_code == status
    wait_released(prefill)
