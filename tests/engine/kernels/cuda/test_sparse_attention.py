"""The indexer and sparse attention against the torch reference."""

from dataclasses import replace

import pytest
import torch

from engine.kernels.cuda import sparse
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.reference import TorchKernels
from tests.support.sparse_scene import SparseScene, agreement

PAST = {0: (0, 137), 1: (0, 68)}
RAGGED = {0: (137, 140), 1: (68, 72)}  # the second row passes top_k
DECODE = {1: (72, 73), 0: (140, 141)}


def with_past(scene, kernels):
    """The reference writes it, since the interpreter is slow."""
    scene.use(TorchKernels()).write_index(PAST)
    scene.attend(PAST, None)
    past = scene.cache
    scene.use(kernels).cache.copy_(past)
    return scene


@pytest.mark.parametrize(("kv_dtype", "interleaved"), [("bfloat16", False), ("fp8", True)])
def test_the_choice_and_its_attention_agree_with_the_reference(device, kv_dtype, interleaved):
    scene = with_past(SparseScene(144, 70, kv_dtype, interleaved), TritonKernels(device))
    steps = []
    for spans in (RAGGED, DECODE):
        scene.write_index(spans)
        chosen = scene.select(spans)
        steps.append((spans, chosen.cpu(), scene.attend(spans, chosen)))
    rows = scene.rows(0)
    with_past(scene, TorchKernels())
    for spans, chosen, result in steps:
        scene.write_index(spans)
        assert agreement(chosen, scene.select(spans)) > 0.98
        torch.testing.assert_close(result, scene.attend(spans, chosen), rtol=0.02, atol=0.04)
    assert (rows != scene.rows(0))[137:141].float().mean() < 0.03


def test_with_batch_invariance_a_token_ignores_its_chunk_and_the_room_for_scores(
    device, monkeypatch
):
    scene, kernels = SparseScene(144, 70, "fp8"), TritonKernels(device, batch_invariant=True)
    kernels.tuning = replace(kernels.tuning, span=64)  # so that the single token's list is split
    single = with_past(scene, kernels).run({0: (137, 138)})
    monkeypatch.setattr(sparse, "SCORES", 512)  # for two tokens at a time
    assert torch.equal(with_past(scene, kernels).run({1: (68, 71), 0: (137, 139)})[3:4], single)


def test_ties_go_to_the_earlier_position(device):
    scene, winners = SparseScene(2200, 6), [700, 2100]
    scene.angles.zero_()
    key = scene.inputs["index_k"][0, 0].clone()
    scene.inputs["index_k"][:] = -key  # every head's product is negative, so these all score zero
    scene.inputs["index_k"][0, winners] = key
    scene.inputs["index_q"][:] = (key - key.mean()).repeat(9)
    scene.inputs["weights"].abs_()
    scene.use(TorchKernels()).write_index({0: (0, 2200)})
    past = scene.cache
    scene.use(TritonKernels(device)).cache.copy_(past)
    assert scene.select({0: (2199, 2200)}).tolist() == [[0, 1, 2, 3, *winners]]


def test_attention_reads_only_the_chosen_tokens(device):
    scene, last = with_past(SparseScene(144, 70), TritonKernels(device)), {0: (136, 137)}
    chosen = scene.select(last)
    expected = scene.attend(last, chosen)
    scene.spoil(0, sorted(set(range(137)) - set(chosen[0].tolist())))
    assert torch.equal(scene.attend(last, chosen), expected)


def test_a_layer_without_an_indexer_leaves_no_old_bytes_in_its_rows(device):
    scene = SparseScene(4, 8).use(TritonKernels(device))
    scene.layer = replace(scene.layer, indexer=None)
    scene.attend({0: (0, 4)}, None)
    assert not scene.rows(0)[:, 112:].any()
