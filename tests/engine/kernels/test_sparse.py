"""The indexer, and attention over the tokens that it chooses."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from engine.kernels.reference import TorchKernels
from tests.support.runners import BF16_SETS
from tests.support.sparse_scene import SparseScene, agreement

both_dtypes = pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8"])
WHOLE = {0: (0, 150), 1: (0, 150)}


@pytest.mark.parametrize(("kv_dtype", "interleaved"), [("bfloat16", False), ("fp8", True)])
def test_the_choice_and_its_attention_agree_with_the_reference(kernels, kv_dtype, interleaved):
    scene, spans = SparseScene(150, 70, kv_dtype, interleaved), {1: (0, 150)}
    scene.use(kernels).write_index(spans)
    chosen = scene.select(spans)
    result, rows = scene.attend(spans, chosen), scene.rows(1)
    scene.use(TorchKernels()).write_index(spans)
    assert agreement(chosen, scene.select(spans)) > 0.998
    atol = 3e-2 if kernels.name in BF16_SETS or kv_dtype == "fp8" else 4e-3
    torch.testing.assert_close(result, scene.attend(spans, chosen), rtol=0, atol=atol)
    assert (rows != scene.rows(1)).float().mean() < 0.02  # a scale's last bit, or a rounding


@both_dtypes
def test_a_token_ignores_chunking_company_block_size_and_threads(kernels, threaded, kv_dtype):
    scene = SparseScene(150, 70, kv_dtype)
    whole, rows = scene.use(kernels).run(WHOLE)[:150], scene.rows(0)
    cuts = [0, 1, 68, 69, 73, 74, 75, 127, 129, 150]
    for ops, block_size in [(kernels, 7), (threaded, 1)]:
        scene.use(ops, block_size)
        pieces = [scene.run({0: span}) for span in pairwise(cuts)]
        assert torch.equal(torch.cat(pieces), whole)
        assert torch.equal(scene.rows(0), rows)


def test_threads_that_share_a_long_list_in_segments_change_no_bit(kernels, threaded):
    scene, last = SparseScene(1104, 1100), {0: (1102, 1104)}
    expected = scene.use(kernels).run({0: (0, 1104)})[-2:]
    chosen = scene.select(last)
    scene.kernels = threaded
    assert torch.equal(scene.attend(last, chosen), expected)
    scene.kernels = TorchKernels()
    torch.testing.assert_close(scene.attend(last, chosen), expected, rtol=0, atol=3e-2)


def test_a_context_that_overflows_the_shortlist_loses_no_good_token(kernels):
    scene, past, last = SparseScene(5000, 100), {0: (0, 5000)}, {0: (4990, 5000)}
    scene.use(kernels).write_index(past)
    chosen = scene.select(last)
    scene.kernels = TorchKernels()
    assert agreement(chosen, scene.select(last)) > 0.99


def test_ties_go_to_the_earlier_position(kernels):
    scene, winners = SparseScene(3000, 6), [700, 2900]
    scene.angles.zero_()
    key = scene.inputs["index_k"][0, 0].clone()
    scene.inputs["index_k"][:] = -key  # every head's product is negative, so these all score zero
    scene.inputs["index_k"][0, winners] = key
    scene.inputs["index_q"][:] = (key - key.mean()).repeat(9)
    scene.inputs["weights"].abs_()
    for ops in (kernels, TorchKernels()):
        scene.use(ops).write_index({0: (0, 3000)})
        assert scene.select({0: (2999, 3000)}).tolist() == [[0, 1, 2, 3, *winners]]


@both_dtypes
def test_attention_reads_only_the_chosen_tokens(kernels, kv_dtype):
    scene, last = SparseScene(150, 70, kv_dtype), {0: (149, 150)}
    expected = scene.use(kernels).run({0: (0, 150)})[-1:]
    chosen = scene.select(last)
    scene.spoil(0, sorted(set(range(150)) - set(chosen[0].tolist())))
    assert torch.equal(scene.attend(last, chosen), expected)


@both_dtypes
def test_a_layer_without_an_indexer_leaves_no_old_bytes_in_its_rows(kernels, kv_dtype):
    scene, spans = SparseScene(20, 8, kv_dtype), {0: (0, 20)}
    for ops in (kernels, TorchKernels()):
        scene.use(ops)
        scene.layer = replace(scene.layer, indexer=None)
        scene.attend(spans, None)
        assert not scene.rows(0)[:, 64 if kv_dtype == "fp8" else 112 :].any()


def test_a_wrong_list_cannot_lead_out_of_the_sequence(kernels):
    scene = SparseScene(20, 4)
    scene.use(kernels).run({0: (0, 20)})
    wrong = torch.tensor([[-5, 3, torch.nan, 1e9]])
    clamped = torch.tensor([[0.0, 3, 19, 19]])
    assert torch.equal(scene.attend({0: (19, 20)}, wrong), scene.attend({0: (19, 20)}, clamped))
