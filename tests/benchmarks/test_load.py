import gc
import time
from contextlib import asynccontextmanager

import pytest

from benchmarks.errors import BenchError
from benchmarks.load import workloads
from benchmarks.load.client import Sample, connect
from benchmarks.load.generator import play
from benchmarks.load.stats import meets, percentile, steady_rate, summarize, warn_of
from benchmarks.options import Workload
from benchmarks.report.results import Report
from tests.support.fake_openai import fake_openai


@asynccontextmanager
async def served(**options):
    async with fake_openai(**options) as fake, connect(fake.url) as client:
        yield fake, client


def warnings_of(run):
    report = Report(benchmark="test")
    warn_of(report, run)
    return " ".join(report.warnings)


async def test_tokens_are_counted_not_chunks():
    async with served(per_chunk=3, usage=False) as (_, client):
        sample = await client.must([1, 2], 7)
    assert (sample.output_tokens, sample.counted) == (7, True)
    assert [gap > 0 for gap in sample.gaps] == [False, False, True, False, False, True]


@pytest.mark.parametrize(
    ("usage", "tokens", "warning"), [(True, 9, "between chunks"), (False, 3, "chunks count")]
)
async def test_without_token_ids_usage_counts_and_the_report_says_so(usage, tokens, warning):
    async with served(per_chunk=3, token_ids=False, usage=usage) as (_, client):
        run = await play(client, workloads.uniform(1, 4, 9))
    assert run.samples[0].output_tokens == tokens
    assert warning in warnings_of(run)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("status", "503"), ("event", "node lost"), ("cut", "finish_reason"), ("garbage", "format")],
)
async def test_failures_count_against_goodput(fault, cause):
    async with served(fault=fault) as (_, client):
        run = await play(client, workloads.uniform(6, 4, 3))
    report = Report(benchmark="test")
    summarize(report, run, {"ttft": 1e9})
    totals = dict(report.tables[0].rows)
    assert (totals["failed"], totals["within targets, %"]) == (3, 50)
    assert (totals["output tokens"], totals["cached prompt tokens"]) == (9, 6)
    assert cause in " ".join(report.warnings)


async def test_latency_counts_from_the_planned_time_even_behind_a_concurrency_limit():
    sessions = workloads.build(Workload(num_prompts=4, request_rate=1e6))
    async with served(delay=0.05) as (fake, client):
        run = await play(client, sessions, concurrency=1)
    assert fake.most_active == 1
    assert run.samples[-1].ttft > 0.19


async def test_in_a_closed_loop_a_request_is_planned_when_a_place_is_free():
    async with served(delay=0.01) as (_, client):
        first, second = (await play(client, workloads.uniform(2, 4, 1), concurrency=1)).samples
    assert second.planned >= first.ended


async def test_python_makes_no_full_garbage_collection_during_a_run():
    def full_collections(sample=None):
        before = gc.get_stats()[2]["collections"]
        survivors = [[] for _ in range(max(200_000, len(gc.get_objects()) // 2))]
        del survivors
        made.append(gc.get_stats()[2]["collections"] > before)

    made = []
    async with served() as (_, client):
        await play(client, workloads.uniform(1, 4, 1), give_up=full_collections)
    full_collections()
    assert made == [False, True]


async def test_skipped_idle_time_still_counts_in_the_length_of_the_run():
    sessions = workloads.build(Workload(num_prompts=3, request_rate=0.0001))
    async with served() as (_, client):
        run = await play(client, sessions, skip_idle=20_000)
    assert run.seconds == pytest.approx(20_000, abs=60)


async def test_no_more_idle_time_is_skipped_than_was_allowed():
    sessions = workloads.build(Workload(num_prompts=3, request_rate=0.01))
    async with served() as (_, client):
        first, *_, last = (await play(client, sessions, skip_idle=199.5)).samples
    assert last.planned - first.planned >= 0.499


async def test_a_watched_run_ends_without_waiting_for_the_requests_in_flight():
    async with served(delay=1) as (_, client):
        run = await play(client, workloads.uniform(2, 4, 3), watch=lambda run: bool(run.in_flight))
    assert not run.samples and [(s.max_tokens, s.ended) for s in run.started] == [(3, 0)] * 2


async def test_a_generator_that_falls_behind_says_so():
    sessions = workloads.build(Workload(num_prompts=10, request_rate=500))
    async with served() as (_, client):
        run = await play(client, sessions, extra=lambda _: time.sleep(0.05) or {})
    assert "bottleneck" in warnings_of(run)


async def test_prompts_share_their_prefix_within_a_run_and_nothing_between_runs():
    workload = Workload(num_prompts=2, random_prefix_len=32, random_input_len=8)
    async with served() as (fake, client):
        for _ in range(2):
            await play(client, workloads.build(workload))
    a, b, c, _ = (body["prompt"] for body in fake.bodies)
    assert len(a) == 40
    assert a[:32] == b[:32] and a[32:] != b[32:]
    assert a[:4] != c[:4]


async def test_a_chat_goes_on_from_the_servers_own_answer():
    chat = workloads.build(Workload("multi_turn", num_prompts=1, turns=2, random_output_len=2))
    async with served() as (fake, client):
        await play(client, chat)
        client.endpoint, client.vocabulary = "/v1/chat/completions", None
        await play(client, chat)
    first, second, opening, reply = fake.bodies
    assert second["prompt"][:258] == [*first["prompt"], 0, 1]
    assert reply["messages"][:2] == [
        *opening["messages"],
        {"role": "assistant", "content": " t0 t1"},
    ]


async def test_a_chat_by_ids_needs_a_server_that_returns_them():
    async with served(token_ids=False) as (_, client):
        with pytest.raises(BenchError, match="--prompt-format text"):
            await play(client, workloads.build(Workload("multi_turn", num_prompts=1)))


def test_a_request_meets_targets_only_if_it_meets_each():
    sample = Sample(planned=0, times=[1.0, 1.01, 1.02, 1.32], ended=1.5, output_tokens=4)
    assert meets(sample, {"ttft": 1000, "tpot": 110, "itl": 301, "e2el": 1500})
    for missed in ({"ttft": 999}, {"tpot": 100}, {"itl": 299}, {"e2el": 1499}):
        assert not meets(sample, missed)


def test_percentiles_are_values_that_were_measured():
    assert [percentile(range(1, 201), p) for p in (0, 50, 99, 100)] == [1, 100, 198, 200]


def test_decode_speed_counts_only_while_all_streams_run():
    early = Sample(times=[0.0, 0.1, 0.2, 1.0, 2.0, 3.0], output_tokens=6)
    late = Sample(times=[1.0, 2.0, 3.0, 3.1, 3.2], output_tokens=5)
    assert steady_rate([early, late]) == 2
    with pytest.raises(BenchError, match="never all ran together"):
        steady_rate([early, Sample(times=[4.0, 5.0], output_tokens=2)])
