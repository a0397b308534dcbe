"""Whole models on the Triton kernels, and the graphs' buckets, padding and fixed buffer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from engine.kernels.cuda.graphs import buckets
from engine.parallel import CollectiveParallel, Parallel
from engine.plan import NO_BLOCK, StepPlan
from engine.ranks.gpu_sizing import profile
from engine.rendezvous import Rendezvous
from tests.support.devices import TINY, Rig

TOKENS = [(37 * n + 11) % 256 for n in range(Rig.LENGTH)]
ONE_LAYER = TINY["llama"] | {"num_hidden_layers": 1}
HYBRID = TINY["qwen3"] | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}


def assert_near(logits, expected):
    assert logits.shape == expected.shape
    assert logits.dtype == torch.float32
    errors = (logits.cpu() - expected).square().mean(-1).sqrt() / expected.std(-1)
    assert errors.max() < 0.03, errors


def three_steps(rig):
    """Two prompts; a chunk beside a decoding row; and a graph's step."""
    return [
        rig.run(rig.row(0, TOKENS[:13]), rig.row(1, TOKENS[20:23], logits=0)),
        rig.run(rig.row(1, TOKENS[23:29], 3, logits=2), rig.row(0, TOKENS[13:14], 13)),
        rig.run(rig.row(0, TOKENS[14:15], 14), rig.row(1, TOKENS[29:30], 9)),
    ]


@pytest.mark.parametrize("family", TINY)
def test_every_family_gives_the_reference_s_logits_and_cache(device, family):
    rig, reference = Rig(TINY[family], device, seqs=2), Rig(TINY[family], None, seqs=2)
    for logits, expected in zip(three_steps(rig), three_steps(reference), strict=True):
        assert_near(logits, expected)
    cache, expected = rig.data.cpu().view(torch.bfloat16), reference.data.view(torch.bfloat16)
    torch.testing.assert_close(cache, expected, rtol=0.03, atol=0.08)


def test_graphs_fed_from_the_device_generate_the_plain_loop_s_tokens(device):
    """The batch shrinks through the buckets, and the host reads no token until the end."""
    rig, plain = (Rig(TINY["mistral"], device, invariant=True) for _ in range(2))
    plain.runner._graphs.covers = lambda step: False
    lengths = [7, 15, 2, 9]
    prompts = [rig.row(s, TOKENS[s : s + n], logits=1) for s, n in enumerate(lengths)]
    fed, read = [rig.run(*prompts).argmax(-1)], [plain.run(*prompts).argmax(-1).tolist()]
    live = [0, 1, 2, 3]
    for turn, following in enumerate([[3, 2, 1, 0], [1, 3, 0], [0, 1], [1]]):
        places = {s: (live.index(s), lengths[s] + turn) for s in following}
        rows = [rig.row(s, [-1 - place], at) for s, (place, at) in places.items()]
        logits = rig.run(*rows, previous=fed[-1])
        expected = plain.run(*[plain.row(s, [read[-1][p]], at) for s, (p, at) in places.items()])
        assert torch.equal(logits, expected)
        fed.append(logits.argmax(-1))
        read.append(expected.argmax(-1).tolist())
        live = following
    assert [tokens.tolist() for tokens in fed] == read
    assert len({token for tokens in read for token in tokens}) > 4
    assert torch.equal(rig.data, plain.data)


@pytest.mark.parametrize("entries", [TINY["mistral"], TINY["glm_moe_dsa"], HYBRID])
def test_a_graph_verifies_drafts_with_the_arithmetic_of_one_token_at_a_time(device, entries):
    """The second row is that of a recurrent stream after a rejection, with tokens to redo."""
    rig, plain = (Rig(entries, device, seqs=2, invariant=True, graph_rows=8) for _ in range(2))
    plain.runner._graphs.covers = lambda step: False
    for each in (rig, plain):
        each.run(each.row(0, TOKENS[:11], logits=0))
    rig.runner._forward = rig.runner._forward_but_last = None
    logits = rig.run(rig.row(0, TOKENS[11:14], 11), rig.row(1, TOKENS[20:23], logits=2))
    first = plain.run(plain.row(0, TOKENS[11:12], 11), plain.row(1, TOKENS[20:22], logits=1))
    rest = plain.run(plain.row(0, TOKENS[12:14], 12), plain.row(1, TOKENS[22:23], 2))
    assert torch.equal(logits, torch.cat([first, rest])[[0, 2, 3, 1, 4]])
    assert torch.equal(rig.data, plain.data)


def test_the_last_layer_computes_only_the_tokens_that_need_logits(device):
    rig, whole = (Rig(TINY["llama"], device, seqs=2, invariant=True) for _ in range(2))
    layer, computed = rig.runner.model.last_layer, []
    mlp = layer.mlp
    layer.mlp = lambda hidden, **named: computed.append(len(hidden)) or mlp(hidden, **named)
    expected = whole.run(whole.row(0, TOKENS[:5]), whole.row(1, TOKENS[5:14]))
    rig.run(rig.row(1, TOKENS[5:8], logits=0))
    logits = rig.run(rig.row(0, TOKENS[:5], logits=1), rig.row(1, TOKENS[8:14], 3, logits=2))
    assert computed == [3]
    assert torch.equal(logits, expected[[4, 12, 13]])
    assert torch.equal(rig.data, whole.data)


def test_capturing_and_rehearsing_leave_the_cache_alone(device):
    rig = Rig(ONE_LAYER, device, seqs=2)
    assert rig.runner.rehearse(20, per_row=16).shape == (20, 256)
    assert not rig.data.any()


def test_with_batch_invariance_logits_ignore_chunks_and_company(device):
    rig = Rig(TINY["deepseek_v3"] | {"num_experts_per_tok": 2}, device, seqs=2, invariant=True)
    whole = rig.run(rig.row(0, TOKENS[:10]))
    pieces = [
        rig.run(rig.row(0, TOKENS[30:33], 10, logits=0), rig.row(1, TOKENS[:9])),
        rig.run(rig.row(1, TOKENS[9:10], 9)),
    ]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("most", [1, 3, 64, 100, 512])
def test_buckets_reach_the_largest_batch_with_little_padding(most):
    sizes = buckets(most)
    assert sizes[-1] == most
    assert len(sizes) < 24
    for rows in range(1, most + 1):
        assert min(size for size in sizes if size >= rows) - rows < max(8, rows / 4)


def test_copies_come_before_rows_and_a_wrong_plan_is_an_error(device):
    rig = Rig(ONE_LAYER, device, seqs=1)
    rig.data[2] = 7
    assert rig.runner.run(StepPlan([], copies=[(2, 3), (2, 0)])).shape == (0, 256)
    assert rig.data[:, 0, 0].tolist() == [7, 0, 7, 7, 0, 0]
    with pytest.raises(ValueError, match="token 256"):
        rig.run(rig.row(0, [256]))
    with pytest.raises(ValueError, match="needs 3 earlier samples"):
        rig.run(rig.row(0, [-3]), previous=torch.zeros(2, dtype=torch.int64, device=device))
    for block in (NO_BLOCK, len(rig.data)):
        rig.tables[0, 0, 0] = block
        with pytest.raises(ValueError, match="not in the cache"):
            rig.run(rig.row(0, [1], 8))


def test_a_state_is_rehearsed_in_scratch_and_a_wrong_one_is_an_error(device):
    rig = Rig(HYBRID, device, seqs=1)
    assert rig.runner.rehearse(3, per_row=2).shape == (3, 256)
    assert not rig.data.any()
    for block in (NO_BLOCK, len(rig.data)):
        rig.states[0, -1] = block
        with pytest.raises(ValueError, match="state is not in the cache"):
            rig.run(rig.row(0, [1]))
    rig.states = rig.states[:, 1:]
    with pytest.raises(ValueError, match="state must lie in"):
        rig.run(rig.row(0, [1]))


@pytest.mark.parametrize(("ranks", "invariant"), [(2, False), (4, True)])
def test_ranks_that_sum_by_collectives_give_one_rank_s_logits(tmp_path, ranks, invariant):
    """What runs over NCCL on GPUs, over gloo."""

    def run(rank):
        group = Parallel.join(rank, ranks, Rendezvous(f"{tmp_path}/meet"), 120)._group
        parallel = CollectiveParallel(rank, ranks, group, invariant)
        rig = Rig(ONE_LAYER, torch.device("cpu"), seqs=1, invariant=invariant, parallel=parallel)
        previous = parallel.broadcast(torch.tensor([200 + rank]))
        return rig.run(rig.row(0, [3, 255, -1]), previous=previous)

    with ThreadPoolExecutor(ranks) as pool:
        logits, *_ = pool.map(run, range(ranks))
    reference = Rig(ONE_LAYER, None, seqs=1)
    assert_near(logits, reference.run(reference.row(0, [3, 255, 200])))


def test_collectives_add_every_value_in_rank_order_wherever_it_lies(tmp_path):
    parts = torch.randn(3, 7, 50)  # the ranks cannot share its values evenly

    def run(rank):
        group = Parallel.join(rank, 3, Rendezvous(f"{tmp_path}/meet"), 120)._group
        parallel = CollectiveParallel(rank, 3, group, in_rank_order=True)
        return [parallel.sum(parts[rank, first:].clone()) for first in (0, 4)]

    expected = parts[0] + parts[1] + parts[2]
    with ThreadPoolExecutor(3) as pool:
        for whole, last_rows in pool.map(run, range(3)):
            assert torch.equal(whole, expected)
            assert torch.equal(last_rows, expected[4:])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3"])
def test_no_step_waits_for_the_gpu(family):
    rig = Rig(TINY[family], torch.device("cuda", 0), seqs=2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = three_steps(rig)[-1]
        logits = rig.run(rig.row(0, [-1], 15), previous=logits.argmax(-1))
        logits = rig.run(rig.row(0, TOKENS[16:18], 16))  # a draft, in a graph
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()


@pytest.mark.gpu
def test_the_largest_step_fits_into_what_profiling_sets_aside():
    rig = Rig(TINY["qwen3_moe"], torch.device("cuda", 0))
    room = profile(rig.runner, 64, 4)
    held = torch.cuda.memory_reserved()  # not what is free, which other tests change meanwhile
    rig.runner.attach(rig.data, 4)
    assert rig.run(rig.row(0, TOKENS), rig.row(1, TOKENS[:16])).isfinite().all()
    assert 0 < torch.cuda.memory_reserved() - held < room


@pytest.mark.gpu
def test_two_gpus_over_nccl_give_one_rank_s_logits(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    from tests.support.gpu_rank import logits_over_two_gpus

    reference = Rig(TINY["llama"], None, seqs=2)
    reference.run(reference.row(0, [3, 255, 200]))
    assert_near(logits_over_two_gpus(tmp_path), reference.run(reference.row(0, [9], 3)))
