"""Tensor parallelism over real processes: what is bit-identical to one rank, and what is close."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from functools import cache

import numpy as np
import psutil
import pytest
import torch

from benchmarks.random_model import FAMILIES
from engine.errors import StartupError
from engine.parallel import Parallel
from engine.rendezvous import Rendezvous
from tests.support.checkpoints import tiny_model
from tests.support.runners import Bench, assert_close, makes_choices, mixed_schedule, random_tokens

TOLERANCE = 0.02  # docs/models.md states it
TOKENS = random_tokens(70, vocab_size=301)


@pytest.fixture(scope="module")
def pool():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.runners"])
    with ProcessPoolExecutor(4, context) as pool:
        yield pool


@pytest.fixture
def on_ranks(pool, tmp_path):
    """Runs `job(parallel, *args)` on each rank of a new group, and returns their results."""

    def run(ranks, job, *args):
        places = [(rank, ranks, Rendezvous(f"{tmp_path}/rendezvous")) for rank in range(ranks)]
        futures = [pool.submit(as_rank, place, job, *args) for place in places]
        return [future.result() for future in futures]

    return run


def as_rank(place, job, *args):
    parallel = Parallel.join(*place, timeout=60)
    try:
        return job(parallel, *args)
    finally:
        parallel.close()


def compute(parallel, model):
    bench = Bench(model, parallel=parallel)
    return {
        "alone": bench.logits(TOKENS).numpy(),
        "mixed": mixed_schedule(bench, TOKENS).numpy(),
        "kv": bench.kv(0).numpy(),
        "state": bench.state(0).numpy(),
        "heads": bench.memory.heads,
        "layout": bench.layout,
        "weight_bytes": bench.runner.weight_bytes,
    }


@cache
def on_one_rank(model):
    return compute(Parallel.single(), model)


def first_layers_kv(result):
    """[groups, blocks, heads, bytes], with one group, or none if the first layer is recurrent."""
    layout = result["layout"]
    groups = [index for index, group in enumerate(layout.groups) if 0 in group.layers]
    return result["kv"][groups, :, :, : layout.unit_bytes // layout.layers_per_group]


def assert_near(cached, expected, dtype):
    values, expected = (
        torch.from_numpy(np.ascontiguousarray(data)).view(dtype).float()
        for data in (cached, expected)
    )
    assert (values - expected).abs().mean() < TOLERANCE * expected.abs().mean()


MODELS = {family: (family, {}) for family in FAMILIES} | {
    "uneven, biased": (
        "llama",
        {"vocab_size": 301, "intermediate_size": 101, "attention_bias": True},
    ),
}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", MODELS)
def test_ranks_together_compute_what_one_does(on_ranks, name, ranks):
    family, overrides = MODELS[name]
    model = tiny_model(family, **overrides)
    single = on_one_rank(model)
    results = on_ranks(ranks, compute, model)

    # At one size, company changes nothing.
    assert np.array_equal(results[0]["mixed"], results[0]["alone"])
    # Between sizes, sums are split differently from the first output projection on.
    logits, expected = (torch.from_numpy(result["alone"]) for result in (results[0], single))
    assert_close(logits, expected, TOLERANCE, share=0.5 if makes_choices(model) else 1.0)
    for rank, result in enumerate(results):
        heads = list(result["heads"])
        assert np.array_equal(first_layers_kv(result), first_layers_kv(single)[:, :, heads])
        assert_near(result["kv"], single["kv"][:, :, heads], torch.bfloat16)
        if single["layout"].state:
            assert_near(result["state"], single["state"][:, heads], torch.float32)
        first_replica = results[single["layout"].replicas_of(rank, ranks)[0]]
        assert np.array_equal(result["kv"], first_replica["kv"])
        assert np.array_equal(result["state"], first_replica["state"])
        if name in FAMILIES:  # padding is a large part of the uneven model
            assert result["weight_bytes"] <= 0.6 * single["weight_bytes"]


def continue_from_shared_blocks(parallel, model):
    bench = Bench(model, parallel=parallel)
    expected = bench.logits(TOKENS, chunk=69)[-1:]
    # As after a load: only the first of each set of replicas has the blocks.
    blocks = bench.tables[1][0][:5]
    if parallel.rank == bench.layout.replicas_of(parallel.rank, parallel.ranks)[0]:
        bench.memory.data[blocks] = bench.memory.data[bench.tables[0][0][:5]]
    copies = list(zip(blocks, bench.tables[2][0], strict=False))
    logits = bench.run(bench.row(2, TOKENS[69:], start=69), shares=blocks, copies=copies)
    return torch.equal(bench.kv(1), bench.kv(0)), torch.equal(logits, expected)


@pytest.mark.parametrize(
    ("family", "ranks"), [("deepseek_v3", 2), ("deepseek_v3", 4), ("llama", 4), ("llama", 2)]
)
def test_loaded_blocks_reach_the_replicas_before_copies_and_rows(on_ranks, family, ranks):
    results = on_ranks(ranks, continue_from_shared_blocks, tiny_model(family))
    assert results == [(True, True)] * ranks


def add_in_order(parallel):
    # In fp32 these add up to 1 only from left to right.
    part = torch.full((5, 1000), [1e8, 1.0, -1e8, 1.0][parallel.rank])
    return parallel.sum(part).unique().tolist()


def test_a_sum_adds_every_element_in_rank_order(on_ranks):
    assert on_ranks(4, add_in_order) == [[1.0]] * 4


def addresses(parallel):
    own = {connection.laddr.ip for connection in psutil.Process(os.getpid()).net_connections("tcp")}
    parallel.sum(torch.ones(1))  # no rank leaves before all have looked
    return own


def test_ranks_use_only_loopback(on_ranks):
    assert on_ranks(2, addresses) == [{"127.0.0.1"}] * 2


def scheduling_policies(parallel):
    parallel.sum(torch.ones(1))
    threads = psutil.Process().threads()
    return os.sched_getscheduler(0), {os.sched_getscheduler(thread.id) for thread in threads}


def test_only_the_socket_thread_gives_way_to_the_one_that_computes(on_ranks):
    own = os.sched_getscheduler(0)
    assert on_ranks(2, scheduling_policies) == [(own, {own, os.SCHED_BATCH})] * 2


def leave_or_sum(parallel):
    if parallel.rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)connection|closed|reset"):
            parallel.sum(torch.ones(1))


def test_a_sum_fails_when_a_rank_has_left(on_ranks):
    on_ranks(2, leave_or_sum)


@pytest.fixture
def pair(tmp_path):
    """Two ranks, of which the first had two seconds to meet the second."""

    def join(rank, timeout):
        return Parallel.join(rank, 2, Rendezvous(f"{tmp_path}/rendezvous"), timeout)

    with ThreadPoolExecutor() as threads:
        second = threads.submit(join, 1, 60)
        return join(0, 2), second.result()


def test_a_sum_waits_for_a_slow_rank_for_longer_than_joining_would(pair):
    with ThreadPoolExecutor() as threads:
        early = threads.submit(pair[0].sum, torch.ones(1))
        time.sleep(2.5)
        assert pair[1].sum(torch.ones(1)) == early.result() == 2


def test_a_sum_gives_up_on_a_silent_rank(pair, monkeypatch):
    monkeypatch.setattr("engine.parallel._LONGEST_WAIT", timedelta(seconds=0.1))
    with pytest.raises(RuntimeError, match="Timed out waiting 100ms"):
        pair[0].sum(torch.ones(1))


def test_joining_gives_up_on_a_rank_that_never_comes(tmp_path):
    with pytest.raises(StartupError, match="rank 0 did not meet the other ranks"):
        Parallel.join(0, 2, Rendezvous(f"{tmp_path}/rendezvous"), timeout=0.2)


def test_the_store_of_ranks_on_gpus_works_after_the_node_has_removed_its_folder(tmp_path):
    path = tmp_path / "ranks" / "store"
    path.parent.mkdir()
    stores = [Rendezvous(str(path)).open(2, timeout=5) for _ in range(2)]
    path.unlink()
    path.parent.rmdir()
    stores[0].set("2:3", "id")
    assert stores[1].get("2:3") == b"id"
