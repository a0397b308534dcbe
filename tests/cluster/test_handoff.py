"""The hand-off between real processes: whatever happens to it, the tokens are a colocated run's."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from benchmarks.servers import free_port
from tests.support.answers import GREEDY, SEEDED, arguments, ask, ask_at_once, prompt_of
from tests.support.checkpoints import tiny_model
from tests.support.cluster import serve, service, wait_until
from tests.support.relay import overwrite, relay

LENGTHS = [1, 2, 15, 16, 17, 18, 32, 33, 64, 65, 66, 200]
SHARED = {"cluster_secret": "a-secret-for-these-tests", "max_model_len": 1024}
NODES = SHARED | {"max_num_batched_tokens": 64, "wait": False}
LONG = prompt_of(300)
origin = {"push": "pushed", "pull": "pulled"}.get
both_ways = pytest.mark.parametrize("transfer", ["push", "pull"])


@pytest.fixture(scope="module")
def colocated():
    with serve(tiny_model(), prefill=0, max_model_len=1024) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def running():
    """One prefill node and one decode node behind two proxies, which push and pull."""
    model, port = tiny_model(), free_port()
    with ExitStack() as stack:
        start = stack.enter_context
        proxies = {
            transfer: start(service("proxy", model, wait=False, transfer=transfer, **SHARED))
            for transfer in ("push", "pull")
        }
        between = start(relay(port, SHARED["cluster_secret"]))
        options = NODES | {"proxy": ",".join(proxy.url for proxy in proxies.values())}
        fleet = SimpleNamespace(proxies=proxies, relay=between, options=options, start=start)
        fleet.start_prefill = lambda: start(
            service("prefill", model, node_id="p", port=port, advertise_url=between.url, **options)
        )
        fleet.prefill = fleet.start_prefill()
        sizes = {"kv_cache_tokens": 1200, "inbox_tokens": 800}
        fleet.decode = start(service("decode", model, node_id="d", **sizes, **options))
        yield fleet


@pytest.fixture
def fleet(running):
    """It is whole before each test, and holds nothing after it."""
    if running.prefill.process.poll() is not None:
        running.prefill = running.start_prefill()
    running.prefill.wait_healthy()
    for proxy in running.proxies.values():
        wait_until(proxy.healthy)
        wait_until(lambda proxy=proxy: proxy.nodes().get("p", {}).get("pid") == running.prefill.pid)
        proxy.wait_ready("p", "d")
    yield running
    running.relay.reset()
    wait_until(lambda: holds_nothing(running), 20, "everything to be released")


def holds_nothing(fleet):
    nodes = [node for node in (fleet.prefill, fleet.decode) if node.process.poll() is None]
    gauges = ("kv_blocks_in_use", "inbox_set_aside", "running", "waiting")
    return not any(m(f"kvrelay_{g}") for m in (node.metrics() for node in nodes) for g in gauges)


def failures(fleet, cause):
    return fleet.decode.metrics()("kvrelay_load_failures_total", source="peer", cause=cause)


def on_chunk(fleet, number, act):
    """Do something, once, as the prefill node announces that chunk."""
    seen = []

    def hook(chunk):
        seen.append(chunk)
        return act(chunk) if len(seen) == number else True

    fleet.relay.on_chunk = hook


@both_ways
@pytest.mark.parametrize("sampling", [GREEDY, SEEDED])
def test_all_but_the_last_token_moves_and_the_answer_is_the_same(
    fleet, colocated, transfer, sampling
):
    for length in LENGTHS:
        answer = ask(fleet.proxies[transfer], prompt_of(length), sampling=sampling)
        assert answer.tokens == ask(colocated, prompt_of(length), sampling=sampling).tokens
        assert len(set(answer.tokens)) > 3
        moved = {origin(transfer): length - 1} if length > 1 else {}
        assert (answer.sources, answer.cached) == (moved | {"computed": 1}, 0)
        path = (answer.account["prefill_node"], answer.account["transport"])
        assert path == (("p", "nixl") if length > 1 else (None, None))


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED])
def test_a_batch_gives_the_tokens_that_each_request_gets_alone(fleet, colocated, sampling):
    prompts = [prompt_of(length, seed=1) for length in LENGTHS]
    alone = [ask(colocated, prompt, sampling=sampling).tokens for prompt in prompts]
    for server in (*fleet.proxies.values(), colocated):
        answers = ask_at_once(server, prompts, sampling=sampling)
        assert [answer.tokens for answer in answers] == alone
        assert all(answer.account["load_failures"] == 0 for answer in answers)


@both_ways
def test_only_the_blocks_that_the_decode_node_lacks_move(fleet, colocated, transfer):
    proxy, salt = fleet.proxies[transfer], f"prefix-{transfer}"

    def bytes_for(prompt):
        before = fleet.decode.metrics()("kvrelay_transfer_bytes_total")
        answer = ask(proxy, prompt, salt=salt)
        assert (
            answer.tokens
            == ask(colocated, prompt, salt=salt).tokens
            == ask(colocated, prompt).tokens
        )
        return answer, fleet.decode.metrics()("kvrelay_transfer_bytes_total") - before

    _, six_blocks = bytes_for(LONG[:97])
    longer, moved = bytes_for(LONG[:140])
    assert longer.sources == {"local": 96, origin(transfer): 43, "computed": 1}
    assert (longer.cached, moved) == (96, six_blocks / 2)
    whole, moved = bytes_for(LONG[:129])
    assert (whole.sources, whole.cached, moved) == ({"local": 128, "computed": 1}, 128, 0)
    on_the_boundary, _ = bytes_for(LONG[:128])
    assert on_the_boundary.sources == {"local": 112, origin(transfer): 15, "computed": 1}


def test_a_push_goes_chunk_by_chunk_and_the_link_names_its_transport(fleet):
    counts = []
    fleet.relay.on_chunk = lambda chunk: counts.append(chunk["count"])
    ask(fleet.proxies["push"], prompt_of(600), max_tokens=1)
    assert len(counts) > 1 and sum(counts) == 38
    link = wait_until(lambda: fleet.proxies["push"].node("d")["links"].get("p"))
    assert link in ("cma/memory", "tcp/lo")


def test_a_push_that_does_not_fit_the_inbox_is_pulled(fleet, colocated):
    answer = ask(fleet.proxies["push"], prompt_of(900))
    assert answer.sources == {"pulled": 899, "computed": 1}
    assert answer.tokens == ask(colocated, prompt_of(900)).tokens


@both_ways
def test_a_request_that_is_preempted_after_its_kv_arrived_resumes_by_itself(
    fleet, colocated, transfer
):
    prompts = [prompt_of(100, seed) for seed in range(4)]
    before = fleet.decode.metrics()
    answers = ask_at_once(fleet.proxies[transfer], prompts, max_tokens=500, sampling=SEEDED)
    after = fleet.decode.metrics()
    assert after("kvrelay_preemptions_total") > before("kvrelay_preemptions_total")
    loaded = [each("kvrelay_loaded_tokens_total", source="peer") for each in (before, after)]
    assert loaded[1] - loaded[0] == 4 * 99
    expected = ask_at_once(colocated, prompts, max_tokens=500, sampling=SEEDED)
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]


@both_ways
def test_a_corrupted_block_is_caught_and_recomputed(fleet, colocated, transfer):
    victim = fleet.decode if transfer == "push" else fleet.prefill
    on_chunk(fleet, 1, lambda chunk: overwrite(victim.pid, fleet.relay.address_of(chunk, 2)))
    before = failures(fleet, "corrupt")
    answer = ask(fleet.proxies[transfer], LONG, sampling=SEEDED)
    assert answer.tokens == ask(colocated, LONG, sampling=SEEDED).tokens
    assert answer.sources == {origin(transfer): 32, "computed": 268}
    assert answer.account["load_failures"] == failures(fleet, "corrupt") - before == 1
    assert "block 2 from p failed its checksum" in fleet.decode.log


@both_ways
def test_blocks_that_are_sent_again_carry_the_checksums_of_the_first_time(
    fleet, colocated, transfer
):
    salt, chunks = f"again-{transfer}", []
    fleet.relay.on_chunk = chunks.append
    ask(fleet.proxies["pull"], LONG[:100], max_tokens=1, salt=salt)
    third_block = fleet.relay.address_of(chunks[0], 2)

    def send_again():
        for seed in range(2):  # so that the decode node forgets the prompt
            ask(fleet.proxies["pull"], prompt_of(620, seed), max_tokens=1)
        answer = ask(fleet.proxies[transfer], LONG, salt=salt)
        assert answer.tokens == ask(colocated, LONG).tokens
        return answer.sources

    assert send_again() == {origin(transfer): 299, "computed": 1}
    overwrite(fleet.prefill.pid, third_block)
    assert send_again() == {origin(transfer): 32, "computed": 268}


def test_a_slow_prefill_that_keeps_its_heartbeat_is_waited_for(fleet):
    on_chunk(fleet, 1, lambda chunk: False)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, fleet.proxies["push"], LONG)
        wait_until(lambda: fleet.relay.holding)
        time.sleep(4.5)  # well past --peer-timeout
        assert fleet.decode.healthy()
        fleet.relay.reset()
        assert waiting.result().sources == {"pushed": 299, "computed": 1}


@both_ways
def test_a_client_that_leaves_in_mid_transfer_releases_both_nodes(fleet, transfer):
    proxy = fleet.proxies[transfer]
    on_chunk(fleet, 1, lambda chunk: False)
    with pytest.raises(openai.APITimeoutError):
        proxy.client.completions.create(**arguments(proxy, LONG), timeout=1.5)
    assert fleet.relay.holding
    for node in (fleet.decode, fleet.prefill):
        wait_until(lambda node=node: not node.metrics()("kvrelay_kv_blocks_in_use"), 10)
    # The sender has not confirmed its writes, so their slots wait for it.
    assert fleet.decode.metrics()("kvrelay_inbox_set_aside") == (19 if transfer == "push" else 0)


def test_clients_that_leave_while_queued_or_decoding_stop_the_work(fleet):
    proxy = fleet.proxies["push"]

    def made():
        return fleet.decode.metrics()("kvrelay_computed_tokens_total", phase="output")

    before = made()
    on_chunk(fleet, 1, lambda chunk: False)
    with ThreadPoolExecutor() as pool:  # the cache has room for one, so the other two queue
        calls = [
            pool.submit(proxy.client.completions.create, **arguments(proxy, prompt), timeout=2)
            for prompt in (prompt_of(700, seed) for seed in range(3))
        ]
        wait_until(lambda: fleet.decode.metrics()("kvrelay_waiting") == 2)
        assert all(isinstance(call.exception(), openai.APITimeoutError) for call in calls)
    wait_until(lambda: not fleet.decode.metrics()("kvrelay_running"))
    fleet.relay.reset()
    wait_until(lambda: holds_nothing(fleet))
    assert made() == before
    request = arguments(proxy, prompt_of(20), max_tokens=1000, sampling=SEEDED) | {"n": 8}
    with proxy.client.completions.create(**request, stream=True) as stream:
        next(stream)
    wait_until(lambda: holds_nothing(fleet))
    assert made() - before < 8 * 999


def test_transfers_resume_after_the_link_drops(fleet, colocated):
    proxy = fleet.proxies["push"]
    on_chunk(fleet, 1, lambda chunk: False)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, proxy, LONG)
        wait_until(lambda: fleet.relay.holding)
        fleet.relay.cut()
        answer = waiting.result()
    assert (answer.tokens, answer.sources) == (ask(colocated, LONG).tokens, {"computed": 300})
    fleet.relay.reset()
    assert ask(proxy, LONG).sources == {"pushed": 299, "computed": 1}


@both_ways
def test_a_frozen_prefill_node_costs_seconds_and_harms_nobody_when_it_wakes(
    fleet, colocated, transfer
):
    proxy, expected = fleet.proxies[transfer], ask(colocated, LONG).tokens

    def freeze(chunk):
        os.kill(fleet.prefill.pid, signal.SIGSTOP)
        return False

    on_chunk(fleet, 1, freeze)
    before = failures(fleet, "timeout")
    try:
        answer = ask(proxy, LONG, salt=f"frozen-{transfer}")
    finally:
        os.kill(fleet.prefill.pid, signal.SIGCONT)
    assert (answer.tokens, answer.sources) == (expected, {"computed": 300})
    assert failures(fleet, "timeout") == before + 1
    fleet.relay.reset()
    wait_until(lambda: holds_nothing(fleet))
    proxy.wait_ready("p")
    cached = ask(proxy, LONG, salt=f"frozen-{transfer}")
    assert cached.tokens == expected
    assert cached.sources == {"local": 288, origin(transfer): 11, "computed": 1}


def test_a_killed_prefill_node_leaves_the_answer_unchanged(fleet, colocated):
    def kill(chunk):
        fleet.prefill.process.kill()
        fleet.prefill.process.wait()
        return False

    on_chunk(fleet, 1, kill)
    answer = ask(fleet.proxies["push"], LONG, sampling=SEEDED)
    assert answer.tokens == ask(colocated, LONG, sampling=SEEDED).tokens
    assert (answer.sources, answer.account["load_failures"]) == ({"computed": 300}, 1)
    wait_until(lambda: fleet.proxies["push"].node("p")["state"] == "down")
    alone = ask(fleet.proxies["push"], LONG, sampling=SEEDED)
    assert (alone.tokens, alone.account["load_failures"]) == (answer.tokens, 0)
    # The relay keeps the dead node's port open, so only a successor shows that it writes no more.
    assert fleet.decode.metrics()("kvrelay_inbox_set_aside")
    fleet.prefill = fleet.start_prefill()
    fleet.prefill.wait_healthy()


def test_a_node_with_another_block_size_is_refused_with_both_values(fleet):
    with service("decode", tiny_model(), node_id="odd", block_size=32, **fleet.options) as odd:
        wait_until(lambda: "block_size is 32 on odd but 16 on" in odd.log, 120)


def test_under_the_fail_policy_only_the_request_with_the_bad_block_gets_an_error(fleet):
    proxy = fleet.proxies["push"]
    fleet.decode.stop()
    strict = service(
        "decode", tiny_model(), node_id="d", kv_load_failure_policy="fail", **fleet.options
    )
    old, fleet.decode = fleet.decode, fleet.start(strict)
    proxy.wait_ready("d", other_than=[old.pid])
    stream = proxy.client.completions.create(**arguments(proxy, LONG, 700), stream=True)
    tokens = list(next(stream).choices[0].token_ids)
    wait_until(lambda: not fleet.prefill.metrics()("kvrelay_kv_blocks_in_use"))
    on_chunk(fleet, 1, lambda chunk: overwrite(fleet.decode.pid, fleet.relay.address_of(chunk, 0)))
    with pytest.raises(openai.InternalServerError, match=r"prefill node \(corrupt") as caught:
        ask(proxy, LONG)
    assert caught.value.code == "kv_load_failed"
    tokens += [token for chunk in stream for choice in chunk.choices for token in choice.token_ids]
    assert tokens == ask(proxy, LONG, max_tokens=700).tokens
