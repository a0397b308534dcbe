"""Ranks that hold whole experts, and under MLA attend over different sequences."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.gpu.shapes import random_checkpoint
from benchmarks.random_model import FAMILIES
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.parallel import CollectiveParallel, Parallel
from engine.rendezvous import Rendezvous
from engine.settings import EngineSettings
from engine.weights.stored import Module
from tests.support.checkpoints import tiny_model
from tests.support.devices import TINY, Rig
from tests.support.runners import (
    Bench,
    assert_close,
    compute_in_two_ranges,
    mixed_schedule,
    random_tokens,
)

TOKENS = random_tokens(70, vocab_size=256)
MIXTURES = [
    *("mixtral", "minimax_m2", "gpt_oss", "glm4_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2", "kimi_k25"),
]


def topology_of(checkpoint, ranks):
    settings = EngineSettings(tensor_parallel_size=ranks, enable_expert_parallel=True)
    return checkpoint.topology(settings)


@pytest.fixture
def on_ranks(tmp_path):
    """Runs `job(parallel)` on each rank of a new group, and returns their results."""

    def run(checkpoint, ranks, job):
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint.open(str(checkpoint))
        topology = topology_of(checkpoint, ranks)

        def as_rank(rank):
            meeting = Rendezvous(f"{tmp_path}/meet")
            return job(Parallel.join(rank, ranks, meeting, 60).within(topology))

        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(as_rank, range(ranks)))

    return run


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - MIXTURES))
def test_a_dense_model_is_refused(family):
    with pytest.raises(StartupError, match="needs a mixture of experts"):
        topology_of(Checkpoint.open(str(tiny_model(family))), 2)


@pytest.mark.parametrize(
    ("family", "ranks", "kernels", "overrides"),
    [
        *((family, 2, "auto", {}) for family in MIXTURES),
        ("gpt_oss", 4, "auto", {"num_local_experts": 7}),
        ("deepseek_v32", 4, "auto", {"attention_bias": True}),
        ("deepseek_v2", 2, "torch", {"n_routed_experts": 5, "topk_method": "greedy"}),
    ],
)
def test_ranks_compute_what_one_does_whatever_the_batch_and_the_home(
    on_ranks, family, ranks, kernels, overrides
):
    model = tiny_model(family, **overrides)

    def compute(parallel):
        bench = Bench(model, kernels, parallel=parallel)
        return bench.logits(TOKENS), mixed_schedule(bench, TOKENS)

    alone, mixed = on_ranks(model, ranks, compute)[0]
    assert_close(alone, Bench(model, kernels).logits(TOKENS), 0.02, share=0.5)
    if kernels == "torch":  # The reference kernels are not batch-invariant.
        assert_close(mixed, alone, 0.02, share=0.5)
    else:
        assert torch.equal(mixed, alone)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_rank_reads_only_its_own_experts(family, monkeypatch):
    model, read, experts = tiny_model(family), Module.read, set()

    def noting(module, last_name):
        if match := re.search(r"\.experts\.(\d+)?", module.name):
            experts.add(int(match[1] or module._expert))
        return read(module, last_name)

    monkeypatch.setattr(Module, "read", noting)
    checkpoint = Checkpoint.open(str(model))
    Bench(model, parallel=Parallel(1, 2, None).within(topology_of(checkpoint, 2)))
    count = checkpoint.config.experts.count
    assert experts == set(range(count // 2, count))


def test_only_a_sequence_s_home_has_its_kv_and_another_can_go_on_from_a_copy(on_ranks):
    model = tiny_model("deepseek_v32")

    def compute(parallel):
        bench = Bench(model, parallel=parallel)
        expected = bench.logits(TOKENS, chunk=69)[-1:]
        has_kv = bool(bench.memory.data.any())
        copies = list(zip(bench.tables[0][0], bench.tables[1][0], strict=True))
        logits = bench.run(bench.row(1, TOKENS[69:], start=69), copies=copies)
        return has_kv, torch.equal(logits, expected)

    assert on_ranks(model, 2, compute) == [(True, True), (False, True)]


def test_ranges_of_a_split_prompt_give_the_same_kv_in_their_home(on_ranks):
    model, tokens = tiny_model("deepseek_v3"), random_tokens(128)

    def compute(parallel):
        bench = Bench(model, parallel=parallel, sequences=8, home=1)
        bench.run(bench.row(0, tokens, logits=0))
        compute_in_two_ranges(bench, tokens, cut=80, chunk=23)
        return bool(bench.memory.data.any()), torch.equal(bench.kv(2), bench.kv(0))

    assert on_ranks(model, 2, compute) == [(False, True), (True, True)]


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa"])
def test_homes_share_a_graph_on_the_triton_kernels(on_ranks, family):
    """What runs over NCCL on GPUs, over gloo and in Triton's interpreter."""
    entries, cpu = TINY[family] | {"first_k_dense_replace": 1}, torch.device("cpu")

    def steps(rig):
        rig.run(rig.row(0, TOKENS[:9], logits=0), rig.row(1, TOKENS[:9], logits=0))
        return rig.run(rig.row(0, [5, 6], 9), rig.row(1, [5, 6], 9))

    def compute(parallel):
        collective = CollectiveParallel(parallel.rank, 2, parallel._group).within(topology)
        return steps(Rig(entries, cpu, seqs=2, invariant=True, parallel=collective, graph_rows=4))

    topology = topology_of(checkpoint := random_checkpoint(entries, cpu), 2)
    logits = on_ranks(checkpoint, 2, compute)[0]
    assert torch.equal(logits[:2], logits[2:])
    assert_close(logits, steps(Rig(entries, None, seqs=2)), 0.05)
