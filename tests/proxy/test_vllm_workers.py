import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import openai
import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from protocol.errors import ApiError
from protocol.jobs import Choice, Grammar, Job, Logprob, Sampling
from protocol.wire import Switch
from proxy.fleet.cache_reset import reset_caches
from proxy.settings import ProxySettings
from proxy.vllm.protocol import Readings
from proxy.vllm.workers import front_workers
from tests.support.catalog import bare_catalog
from tests.support.checkpoints import tiny_model
from tests.support.cluster import service
from tests.support.vllm_worker import MODEL, MockVllm, answer, error

PROMPT = [5, 6, 7, 8]
REGEX = Grammar("regex", "a+")


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@asynccontextmanager
async def fleet(*, wait=True, worker_options=None, **options):
    """The proxy's back end in front of a prefill worker and a decode worker."""
    leases = {}
    async with AsyncExitStack() as stack:
        prefill, decode = [await MockVllm(leases, **worker_options or {}).start() for _ in "pd"]
        stack.push_async_callback(prefill.kill)
        stack.push_async_callback(decode.kill)
        settings = ProxySettings(
            model=MODEL, vllm_prefill=prefill.url, vllm_decode=f"{decode.url}/", **options
        )
        catalog = bare_catalog(settings, "digest")
        backend = catalog.own.versions[0].backend
        dispatcher = backend.dispatcher
        for chore in (catalog.keep_time(), front_workers(settings, "digest", backend)):
            task = asyncio.create_task(chore)
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
        if wait:
            await until(lambda: len(dispatcher.fleet.ready) == 2)
        yield SimpleNamespace(
            prefill=prefill,
            decode=decode,
            leases=leases,
            start=backend.start,
            orders=backend.orders,
            dispatcher=dispatcher,
            members=dispatcher.fleet.members,
        )


def job(choices=1, name="job", **options):
    sampling = Sampling(**{"seed": 1, "max_tokens": 9, "temperature": 0, **options})
    choices = [Choice(index) for index in range(choices)]
    return Job(id=name, prompt=PROMPT, sampling=sampling, choices=choices, cache_salt="salt")


async def read(stream):
    async with asyncio.timeout(30):
        return [token async for batch in stream for token in batch]


def ids(tokens, choice=0):
    return [token.id for token in tokens if token.choice == choice]


async def test_both_workers_are_told_the_trace():
    parent = f"00-{'ab' * 16}-{'cd' * 8}-01"
    async with fleet() as f:
        await read(await f.start(replace(job(), trace={"traceparent": parent})))
    assert f.prefill.traceparent == f.decode.traceparent == parent


async def interrupted(f, request):
    """A stream that has four tokens from the decode worker, which gives no more."""
    f.decode.pause_after = 4
    stream = await f.start(request)
    await until(lambda: len(stream.tracked.outputs[0]) == 4)
    return stream


async def test_a_request_takes_both_legs_and_only_the_second_has_its_options():
    async with fleet(worker_options={"api_key": "key"}, vllm_api_key="key") as f:
        expected = answer(PROMPT, 5)
        stream = await f.start(job(min_tokens=3, stop_token_ids=expected[-1:]))
        tokens = await read(stream)
    assert (ids(tokens), tokens[-1].finish) == (expected, "stop")
    assert (f.decode.pulled, f.leases) == ([PROMPT], {})
    [(first_id, first)], [(second_id, second)] = f.prefill.requests, f.decode.requests
    assert first_id == second_id
    assert first == {
        "model": MODEL,
        "prompt": PROMPT,
        "cache_salt": "salt",
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }
    assert (second["min_tokens"], second["cache_salt"]) == (3, "salt")
    account = stream.served.account
    assert (account.prefill_node, account.decode_node) == (f.prefill.name, f.decode.name)
    assert (account.prompt_tokens.pulled, stream.served.cached_tokens) == (3, 2)


async def test_choices_share_one_hand_off_and_have_seeds_that_vllm_accepts():
    async with fleet() as f:
        tokens = await read(await f.start(job(3, temperature=1, seed=2**64 - 1)))
    assert [ids(tokens, i) for i in range(3)] == [answer(PROMPT, 9, s) for s in (2**63 - 1, 0, 1)]
    assert len(f.prefill.requests) == len(f.decode.pulled) == 1


async def test_logprobs_of_the_prompt_and_the_output_keep_only_the_alternatives_asked_for():
    async with fleet() as f:
        stream = await f.start(job(logprobs=1, prompt_logprobs=0))
        tokens = await read(stream)
    assert [t.logprob for t in tokens] == [Logprob(-t / 100, [(1, -0.01)]) for t in ids(tokens)]
    assert stream.served.prompt_logprobs == [Logprob(-t / 100, []) for t in PROMPT[1:]]
    assert not f.prefill.requests


@pytest.mark.parametrize("fault", ["dead", "frozen", "refusing", "no connector"])
async def test_the_decode_worker_does_it_all_if_the_prefill_worker_fails(fault, caplog):
    async with fleet(**{"peer_timeout": 1} if fault == "frozen" else {}) as f:
        f.prefill.has_connector = fault != "no connector"
        f.prefill.refusal = (500, "out of order") if fault == "refusing" else None
        if fault in ("dead", "frozen"):
            f.prefill.thawed.clear()
        stream = await f.start(job())
        if fault == "dead":
            await f.prefill.kill()
        assert ids(await read(stream)) == answer(PROMPT, 9)
    account = stream.served.account
    assert (account.prefill_node, account.prompt_tokens.computed) == (None, 4)
    assert account.load_failures == 1
    assert "the hand-off failed" in caplog.text


async def test_a_pull_from_a_prefill_worker_that_died_is_given_up():
    async with fleet() as f:
        f.decode.pause_after = 0
        stream = await f.start(job())
        await until(lambda: f.decode.running)
        f.decode.pause_after = None
        await f.prefill.kill()
        assert ids(await read(stream)) == answer(PROMPT, 9)
        await until(lambda: not f.decode.running)


@pytest.mark.parametrize("leg", ["prefill", "decode"])
async def test_a_wrong_request_gets_400_at_once_and_no_worker_is_blamed(leg):
    async with fleet() as f:
        getattr(f, leg).refusal = (400, "no such option")
        with pytest.raises(ApiError, match="no such option") as refused:
            await read(await f.start(job()))
        assert refused.value.failure.status == 400
        assert len(getattr(f, leg).requests) == 1
        assert len(f.dispatcher.fleet.ready) == 2


async def test_workers_that_keep_failing_give_the_client_their_cause():
    async with fleet() as f:
        f.prefill.refusal = f.decode.refusal = (500, "out of order")
        with pytest.raises(ApiError, match=r"out of order.*gave up") as failed:
            await read(await f.start(job()))
    assert failed.value.failure.status == 502


async def test_an_unforeseen_error_is_named_without_its_message(monkeypatch):
    def decode_body(*_, **__):
        raise ValueError("Say it")

    monkeypatch.setattr("proxy.vllm.job.decode_body", decode_body)
    async with fleet() as f:
        with pytest.raises(ApiError, match="failed: ValueError") as failed:
            await read(await f.start(job()))
    assert "Say it" not in failed.value.failure.message


@pytest.mark.parametrize(
    "last_words",
    [
        b"",
        b"data: [DONE]\n\n",
        b"data: {nonsense\n\n",
        b'data: {"choices": [{"text": "no ids"}]}\n\n',
        b'data: {"choices": [{"token_ids": [], "finish_reason": "abort"}]}\n\n',
        f"data: {json.dumps(error(500, 'engine died'))}\n\n".encode(),
    ],
)
async def test_a_stream_that_breaks_goes_on_from_another_worker(last_words):
    async with fleet() as f:
        f.decode.last_words = last_words
        stream = await f.start(job(min_tokens=6))
        assert ids(await read(stream)) == answer(PROMPT, 9)
    resumed = f.prefill.requests[-1][1]
    assert resumed["prompt"] == PROMPT + answer(PROMPT, 4)
    assert (resumed["max_tokens"], resumed["min_tokens"]) == (5, 2)
    assert stream.served.account.failovers == 1


async def test_a_stream_outlives_its_worker_which_rejoins_when_it_is_back():
    async with fleet() as f:
        stream = await interrupted(f, job())
        await f.decode.kill()
        assert ids(await read(stream)) == answer(PROMPT, 9)
        assert f.members[f.decode.name].state == "down"
        await f.decode.start()
        await until(lambda: f.members[f.decode.name].state == "ready")


async def test_a_stream_leaves_a_frozen_worker_which_is_ready_again_once_it_thaws():
    async with fleet(peer_timeout=1) as f:
        stream = await interrupted(f, job())
        f.decode.thawed.clear()
        assert ids(await read(stream)) == answer(PROMPT, 9)
        f.decode.thawed.set()
        await until(lambda: f.members[f.decode.name].state == "ready" and not f.decode.running)


async def test_structured_output_resumes_by_starting_over_and_nothing_is_doubled():
    async with fleet() as f:
        stream = await interrupted(f, job(grammar=REGEX, temperature=1))
        f.dispatcher.drain(f.members[f.decode.name], 0)
        assert ids(await read(stream)) == answer(PROMPT, 9, seed=1)
    resumed = f.prefill.requests[-1][1]
    assert (resumed["prompt"], resumed["structured_outputs"]) == (PROMPT, {"regex": "a+"})


async def test_structured_output_that_comes_out_differently_is_an_error():
    async with fleet() as f:
        stream = await interrupted(f, job(grammar=REGEX))
        f.prefill.drift = 1
        await f.decode.kill()
        with pytest.raises(ApiError) as failed:
            await read(stream)
    assert failed.value.failure.code == "cannot_resume"


async def test_load_is_read_from_the_worker_and_a_client_that_leaves_frees_it():
    async with fleet() as f:
        stream = await interrupted(f, job(2))
        member = f.members[f.decode.name]
        await until(lambda: (member.status.running, member.status.kv_blocks_in_use) == (2, 72))
        stream.close()
        await until(lambda: not f.decode.running)


async def test_workers_can_swap_roles():
    async with fleet() as f:
        f.members[f.prefill.name].link.send(Switch("decode"))
        f.members[f.decode.name].link.send(Switch("prefill"))
        await until(lambda: [m.id for m in f.dispatcher.fleet.decoders] == [f.prefill.name])
        await read(await f.start(job()))
    assert f.prefill.pulled == [PROMPT]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"model": "other"}, f"['other'] there but {MODEL}"), ({"api_key": "key"}, "answered 401")],
)
async def test_a_worker_that_does_not_fit_is_left_out_with_the_cause(options, cause, caplog):
    async with fleet(wait=False, worker_options=options) as f:
        await until(lambda: caplog.text.count(cause) == 2)
        assert not f.members


def test_the_figures_of_several_engines_add_up():
    readings = Readings(
        "".join(
            f'vllm:cache_config_info{{block_size="16",engine="{e}",num_gpu_blocks="100"}} 1.0\n'
            f'vllm:kv_cache_usage_perc{{engine="{e}"}} {usage}\n'
            for e, usage in enumerate([0.1, 0.3])
        )
    )
    assert (readings.blocks, readings.blocks_in_use) == (200, 40)
    with pytest.raises(ValueError, match="disable-log-stats"):
        Readings("process_start_time_seconds 1.7e+09\n")


@pytest.mark.parametrize(
    "options",
    [
        {"vllm_decode": "127.0.0.1:8000"},
        {"vllm_decode": "http://127.0.0.1:port"},
        {"vllm_decode": "http://127.0.0.1:8000/v1"},
        {"vllm_decode": "http://me:password@127.0.0.1"},
        {"vllm_decode": "http://127.0.0.1", "vllm_prefill": "http://127.0.0.1/"},
        {"vllm_decode": "http://127.0.0.1", "transfer": "store"},
    ],
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(ValidationError):
        ProxySettings(model=MODEL, **options)


async def test_the_proxy_command_serves_the_openai_client_from_vllm_workers():
    model, leases = str(tiny_model()), {}
    prefill, decode = [await MockVllm(leases, model).start() for _ in "pd"]
    options = {"vllm_prefill": prefill.url, "vllm_decode": decode.url}
    options["expect_nodes"] = f"{prefill.name},{decode.name}"
    try:
        with service("proxy", model, wait=False, **options) as proxy:
            await asyncio.to_thread(proxy.wait_healthy)
            async with proxy.async_client() as client:
                response = await client.completions.create(
                    model=model,
                    prompt=PROMPT,
                    max_tokens=9,
                    temperature=0,
                    extra_body={
                        "return_token_ids": True,
                        "ignore_eos": True,
                        "kv_transfer_params": {"remote_request_id": "the client's own"},
                    },
                )
                with pytest.raises(openai.BadRequestError, match="regex grammar"):
                    costly = {"guided_regex": "((a{1000}){1000}){1000}"}
                    await client.completions.create(model=model, prompt=PROMPT, extra_body=costly)
            assert response.choices[0].token_ids == answer(PROMPT, 9)
            assert response.kvrelay["prefill_node"] == prefill.name
            assert decode.pulled == [PROMPT]
            assert proxy.metrics()("kvrelay_requests_total", outcome="ok") == 1
    finally:
        await prefill.kill()
        await decode.kill()


@pytest.mark.parametrize(("prompts", "choices"), [(1, 8), (4, 2)])
async def test_one_request_leaves_half_of_a_workers_slots_to_others(prompts, choices):
    jobs = [replace(job(choices, f"job{i}"), group="many") for i in range(prompts)]
    async with fleet(vllm_max_num_seqs=4) as f:
        f.decode.pause_after = 4
        streams = [await f.start(each) for each in jobs]
        await until(lambda: f.decode.running >= 2)
        await read(await f.start(job(name="other", max_tokens=4)))
        assert len(f.decode.requests) == 3
        for stream in streams:
            stream.close()
        f.decode.pause_after = None
        for stream in [await f.start(replace(each, id=f"next-{each.id}")) for each in jobs]:
            assert len(await read(stream)) == 9 * choices


async def test_allowed_tokens_and_a_reset_of_the_cache_are_passed_on():
    async with fleet() as rig:
        await read(await rig.start(job(allowed_token_ids=[5, 6])))
        assert rig.decode.requests[-1][1]["allowed_token_ids"] == [5, 6]
        await until(lambda: not rig.decode.running)
        rig.decode.resets = []
        outcomes = await reset_caches(rig.dispatcher.fleet, rig.orders, with_tiers=True)
        assert rig.decode.resets == ["reset_external=true"]
        assert outcomes[rig.members[rig.decode.name]] is None
        assert "VLLM_SERVER_DEV_MODE" in outcomes[rig.members[rig.prefill.name]]
