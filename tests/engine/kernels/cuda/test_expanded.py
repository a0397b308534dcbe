"""MLA over expanded keys, against the reference, which attends in the latent space."""

from dataclasses import replace

import pytest
import torch

from engine.kernels.batch import Batch
from engine.kernels.cuda import expanded
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.interface import Attention, Matrix, Norm, Rope
from engine.kernels.reference import TorchKernels
from engine.plan import Row
from kv_cache.layout import vector_bytes
from tests.support.parts import SCHEMES, random_part

HEADS, RANK, PLAIN, ROPE, VALUE, LENGTH, BLOCK = 2, 48, 12, 8, 10, 208, 8


class Scene:
    """Four sequences. Whatever has not been written holds NaN."""

    def __init__(self, fp8=False):
        row = vector_bytes(RANK + ROPE, fp8, latent=True)
        self.cache = torch.full((4 * LENGTH // BLOCK, 1, 2, 1, BLOCK, row), 0xFF, dtype=torch.uint8)
        self.cache = self.cache if fp8 else self.cache.view(torch.bfloat16)
        self.tables = torch.randperm(len(self.cache)).int().view(4, -1).numpy()
        self.q = torch.randn(4, LENGTH, HEADS * (PLAIN + ROPE))
        self.latent, self.angles = torch.randn(4, LENGTH, RANK + ROPE), torch.randn(LENGTH, 4)
        self.keys = [[torch.randn(RANK, PLAIN) * RANK**-0.5] for _ in range(HEADS)]
        self.values = [[torch.randn(VALUE, RANK) * RANK**-0.5] for _ in range(HEADS)]
        if fp8:  # as DeepSeek's own checkpoints have them
            self.values = [[random_part(SCHEMES["fp8 blocks"], VALUE, RANK)] for _ in range(HEADS)]

    def run(self, kernels, spans, cache=None):
        """`spans` maps sequences to (start, count). Without a `cache`, it writes to a copy."""
        device = kernels.device
        cache = self.cache.to(device, copy=True) if cache is None else cache
        rope = Rope(self.angles.cos().to(device), self.angles.sin().to(device), interleaved=True)
        norm = Norm(torch.ones(RANK, device=device), 1e-6)
        layer = Attention(group=0, slot=1, scale=0.3, rope=rope, k_norm=norm, latent=RANK)
        rows = [Row([0] * n, at, [self.tables[s].tobytes()], 0) for s, (at, n) in spans.items()]
        q, latent = (
            torch.cat([each[s, at : at + n] for s, (at, n) in spans.items()]).to(device)
            for each in (self.q, self.latent)
        )
        matrices = kernels.pack_stack(self.keys, HEADS), kernels.pack_stack(self.values, HEADS)
        batch = kernels.prepare(Batch.of(rows, cache), None)
        return kernels.latent_attention(q, latent, *matrices, layer, batch).float().cpu()


def expanding(device, invariant=False):
    kernels = TritonKernels(device, invariant)
    kernels.tuning = replace(kernels.tuning, long_row=16)
    return kernels


@pytest.fixture
def pieces(monkeypatch):
    """The length of each piece of context that is expanded."""
    lengths, attend = [], expanded.attend_piece

    def noting(*arguments):
        lengths.append(len(arguments[4].rotated))
        attend(*arguments)

    monkeypatch.setattr(expanded, "attend_piece", noting)
    return lengths


@pytest.mark.parametrize("fp8", [False, True])
def test_long_rows_among_short_ones_agree_with_the_reference(device, fp8, pieces, monkeypatch):
    monkeypatch.setattr(expanded, "SCRATCH_BYTES", 72 * 760)  # 72 positions at a time
    scene = Scene(fp8)
    scene.run(TorchKernels(), {0: (0, 9), 1: (0, 10), 3: (0, 150)}, scene.cache)
    # The second row's first tile of queries ends a piece before its second.
    spans = {0: (9, 3), 1: (10, 140), 2: (0, 1), 3: (150, 17)}
    cache = scene.cache.to(device, copy=True)
    result = scene.run(expanding(device), spans, cache)
    assert pieces == [72, 72, 6, 72, 72, 23]
    expected = scene.run(TorchKernels(), spans, scene.cache)
    torch.testing.assert_close(result, expected, rtol=0.03, atol=0.04 * expected.std())
    assert (cache.cpu().view(torch.uint8) != scene.cache.view(torch.uint8)).float().mean() < 0.01


def test_short_rows_and_batch_invariance_expand_nothing(device, pieces):
    scene = Scene()
    scene.run(expanding(device), {0: (0, 16)})
    kernels, cache = expanding(device, invariant=True), scene.cache.to(device, copy=True)
    whole = scene.run(kernels, {0: (0, 20)}, cache)
    assert torch.equal(scene.run(kernels, {0: (19, 1)}, cache), whole[19:])
    assert pieces == []


def test_a_row_must_be_long_enough_to_pay_for_its_prefix():
    def break_even(rank, plain, value):
        nothing = torch.empty(0)
        return expanded.break_even(Matrix(rank, plain, nothing), Matrix(value, rank, nothing))

    assert round(break_even(512, 128, 128)) == 171
    assert break_even(128, 128, 128) == float("inf")
