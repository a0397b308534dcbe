"""Pipeline stages on threads: what they hold, and that they compute what one stage does."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from benchmarks.random_model import FAMILIES
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.parallel import CollectiveParallel, Parallel
from engine.plan import Row, StepPlan
from engine.ranks.gpu_sizing import size_buffers
from engine.ranks.rank import Rank, RankSetup
from engine.ranks.stage import Stage
from engine.rendezvous import Rendezvous
from engine.settings import EngineSettings
from engine.sizing import MemoryPlan
from engine.topology import Topology, cut_layers
from tests.support.checkpoints import SHARED_INDEXERS, tiny_model
from tests.support.devices import TINY, Rig
from tests.support.runners import random_tokens

TOKENS = random_tokens(70)
BLOCKS = 5


def start_ranks(model, folder, **options):
    checkpoint, settings = Checkpoint.open(str(model)), EngineSettings(**options)
    layout = checkpoint.layout(16)
    setup = RankSetup(
        folder=str(model),
        base_folder=str(model),
        layout=layout,
        topology=checkpoint.topology(settings),
        max_model_len=16 * BLOCKS,
        memory=MemoryPlan(2 * (BLOCKS * len(layout.groups) + layout.state_blocks), 8),
        gpus=[],
        threads=1,
        rendezvous=Rendezvous(f"{folder}/{settings.pipeline_parallel_size}-"),
        address="127.0.0.1",
    )
    with ThreadPoolExecutor(settings.ranks) as pool:
        return list(pool.map(lambda index: Rank(settings, setup, index), range(settings.ranks)))


def logits_of_steps_in_flight(ranks):
    """Two sequences in odd chunks, with and without logits. No step waits for the one before."""
    layout, blocks = ranks[0].cache.layout, iter(range(ranks[0].cache.blocks))

    def take(count):
        return array("i", [next(blocks) for _ in range(count)]).tobytes()

    held = [([take(BLOCKS) for _ in layout.groups], take(layout.state_blocks)) for _ in range(2)]
    steps, start = [], 0
    for count, wanted in [(33, (0, 0)), (14, (0, 14)), (20, (1, 0)), (1, (1, 1)), (2, (2, 2))]:
        rows = [
            Row(tokens[start : start + count], start, tables, logits, state)
            for tokens, (tables, state), logits in zip(
                [TOKENS, TOKENS[::-1]], held, wanted, strict=True
            )
        ]
        steps += [rank.run(StepPlan(rows), keep_logits) for rank in ranks]
        start += count
    return torch.cat([step.result(60) for step in steps[:: len(ranks)]])


def keep_logits(logits, drafted):
    return SimpleNamespace(tokens=None, read=lambda: logits)


CASES = {family: (family, {}, 2, 1) for family in FAMILIES} | {
    "glm_moe_dsa": ("glm_moe_dsa", SHARED_INDEXERS, 2, 1),
    "a stage for each window": ("gemma3", {}, 4, 1),
    "stages with only a recurrent layer": ("qwen3_next", {}, 4, 1),
    "two ranks in each stage": ("deepseek_v3", {}, 3, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_stages_give_the_logits_of_one_stage_bit_for_bit(tmp_path, name):
    family, config, stages, size = CASES[name]
    model = tiny_model(family, **config)
    whole = start_ranks(model, tmp_path, tensor_parallel_size=size)
    cut = start_ranks(model, tmp_path, tensor_parallel_size=size, pipeline_parallel_size=stages)
    expected = logits_of_steps_in_flight(whole)
    assert len(expected) == 21 and torch.equal(logits_of_steps_in_flight(cut), expected)
    assert all(rank.weight_bytes < whole[0].weight_bytes for rank in cut)


def test_a_stage_loads_only_its_own_weights(tmp_path):
    model = tiny_model(num_hidden_layers=4)
    [whole] = start_ranks(model, tmp_path)
    halves = start_ranks(model, tmp_path, pipeline_parallel_size=2)
    assert sum(rank.weight_bytes for rank in halves) == whole.weight_bytes
    assert all(rank.weight_bytes < 0.51 * whole.weight_bytes for rank in halves)
    assert all(2 * rank.cache.block_bytes == whole.cache.block_bytes for rank in halves)
    checkpoint = Checkpoint.open(str(model))
    assert sum(checkpoint.bytes_by_rank(Topology((0, 2, 4)))) == checkpoint.weight_bytes(1)


def test_a_later_stage_replays_its_graphs_on_the_triton_kernels(tmp_path):
    """What runs over NCCL on GPUs, over gloo and in Triton's interpreter."""
    entries, cpu = TINY["llama"] | {"num_hidden_layers": 2}, torch.device("cpu")

    def steps(stage):
        rig = Rig(entries, cpu, seqs=2, invariant=True, stage=stage)
        rig.runner.rehearse(1, 1)
        rig.run(rig.row(0, [3, 255, 200], logits=0))
        return rig.run(rig.row(0, [9], 3))

    def as_stage(index):
        group = Parallel.join(index, 2, Rendezvous(f"{tmp_path}/meet"), 60)._group
        stage = Stage(range(index, index + 1), CollectiveParallel(index, 2, group), cpu)
        assert stage.exchange(b"second" * index) == [b"", b"second"]
        return stage

    with ThreadPoolExecutor(2) as pool:
        first, last = pool.map(as_stage, range(2))
    # The interpreter runs one kernel at a time, so the first stage's sends wait in a list.
    passed, pass_on = [], first.pass_on
    first.pass_on = lambda hidden: passed.append(hidden.clone())
    steps(first)
    with ThreadPoolExecutor(1) as pool:
        pool.map(pass_on, passed)
        assert torch.equal(steps(last), steps(None))


def test_all_gpus_get_the_smallest_cache_that_any_host_asks_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**35, 2**35))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    layout, cpu = Checkpoint.open(str(tiny_model())).layout(16), torch.device("cpu")
    meeting = Rendezvous(f"{tmp_path}/")

    def plan(index, tokens):
        stage, rank = divmod(index, 2)
        parallel = Parallel.join(rank, 2, meeting.of(f"stage-{stage}"), 60)
        link = Parallel.join(stage, 2, meeting.of(f"link-{rank}"), 60)
        runner = SimpleNamespace(parallel=parallel, stage=Stage(range(1), link, cpu), device=cpu)
        vars(runner).update(layout=layout, max_model_len=64, vocab_size=512, hidden_size=64)
        runner.rehearse = None
        settings = EngineSettings(tensor_parallel_size=2, kv_cache_tokens=tokens)
        return size_buffers(settings, runner, None, 64), runner  # No rank may leave early.

    with ThreadPoolExecutor(4) as pool:
        planned = list(pool.map(plan, range(4), [2048, 1024, 2048, 4096]))
    assert {each for each, _ in planned} == {MemoryPlan(64, 16)}


@pytest.mark.parametrize(
    ("layers", "stages", "joined", "cuts"),
    [
        (30, 2, (), (0, 15, 30)),
        (61, 4, (), (0, 16, 31, 46, 61)),
        (3, 3, (), (0, 1, 2, 3)),
        (8, 2, (3, 4, 5, 7), (0, 6, 8)),
        (8, 3, (3, 4, 5, 6, 7), (0, 1, 2, 8)),
    ],
)
def test_layers_are_cut_evenly_but_never_before_one_that_shares_an_indexer(
    layers, stages, joined, cuts
):
    assert cut_layers(layers, stages, joined) == cuts


@pytest.mark.parametrize(
    ("family", "stages", "cause"),
    [("llama", 3, "2 layers. The most is 2"), ("glm_moe_dsa", 2, "an indexer. The most is 1")],
)
def test_more_stages_than_the_model_can_have_are_refused(family, stages, cause):
    checkpoint = Checkpoint.open(str(tiny_model(family)))
    with pytest.raises(StartupError, match=cause):
        checkpoint.topology(EngineSettings(pipeline_parallel_size=stages))
