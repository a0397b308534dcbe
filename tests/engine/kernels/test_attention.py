from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from engine.kernels.batch import Batch, paged_cache
from engine.kernels.interface import Attention, Norm, Rope
from engine.kernels.reference import TorchKernels
from engine.plan import NO_BLOCK, Row
from kv_cache.layout import KVLayout, LayerGroup
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share
from tests.support.runners import BF16_SETS

LENGTH = 300


@dataclass
class Case:
    heads: int
    kv_heads: int
    width: int
    window: int | None = None
    latent: int | None = None
    normed: bool = False
    rotary: int | None = None
    sinks: bool = False
    gain_span: int | None = None
    kv_dtype: str = "bfloat16"
    length: int = LENGTH


CASES = {
    "grouped": Case(9, 3, 64),
    "narrow": Case(2, 2, 16),
    "odd": Case(7, 1, 23, normed=True),
    "wide": Case(2, 1, 160, normed=True),
    "window": Case(4, 2, 32, window=37),
    "long_window": Case(2, 1, 16, window=129),
    "window_of_one": Case(2, 1, 8, window=1),
    "mla": Case(16, 1, 56, latent=40),
    "sinks": Case(4, 2, 32, window=70, sinks=True),
    "partial_rope_and_gains": Case(2, 1, 32, normed=True, rotary=8, gain_span=70),
    "fp8": Case(6, 2, 64, kv_dtype="fp8"),
    "fp8_odd": Case(1, 1, 23, normed=True, kv_dtype="fp8"),
    "fp8_window": Case(2, 2, 48, window=37, sinks=True, kv_dtype="fp8"),
    "fp8_mla": Case(4, 1, 56, latent=48, kv_dtype="fp8"),
    "fp8_whole_mla": Case(2, 1, 128, latent=96, kv_dtype="fp8"),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class Sequences:
    """Two sequences' q, k and v, to be run through a cache in any order of pieces."""

    def __init__(self, case):
        self.case, length = case, case.length
        angles = torch.randn(length, (case.rotary or case.width - (case.latent or 0)) // 2)
        norm = Norm(torch.rand(case.latent or case.width) + 0.5, 1e-3)
        self.layer = Attention(
            group=1,
            slot=1,
            scale=case.width**-0.5,
            rope=Rope(angles.cos(), angles.sin(), bool(case.latent), leading=bool(case.rotary)),
            window=case.window,
            q_norm=norm if case.normed else None,
            k_norm=norm if case.normed or case.latent else None,
            latent=case.latent,
            sinks=2 * torch.randn(case.heads) + 2 if case.sinks else None,
            query_gains=torch.rand(length // case.gain_span + 1) + 0.5 if case.gain_span else None,
            gain_span=case.gain_span or 1,
        )
        self.widths = [n * case.width for n in (case.heads, case.kv_heads, case.kv_heads)]
        self.qkv = torch.randn(2, length, sum(self.widths))

    def run(self, kernels, sizes, block_size=16):
        """Each step takes the next `sizes[i]` tokens of sequence i. Unwritten slots hold NaN."""
        case, per_sequence = self.case, -(-self.case.length // block_size)
        layout = KVLayout(
            block_size=block_size,
            kv_heads=case.kv_heads,
            planes=1 if case.latent else 2,
            width=case.width,
            groups=(LayerGroup((0, 1, 2)),),
            config="",
            weights="",
            kv_dtype=case.kv_dtype,
        )
        self.memory = BlockMemory(Share(layout, range(case.kv_heads)), 2 * per_sequence)
        self.memory.data.fill(0xFF)
        self.tables = torch.randperm(2 * per_sequence).int().view(2, -1).numpy()
        cache = paged_cache(self.memory.layout, torch.from_numpy(self.memory.data))
        done, results = [0, 0], [[], []]
        while live := [i for i in range(2) if done[i] < case.length]:
            pieces = [self.qkv[i, done[i] : done[i] + sizes[i]] for i in live]
            rows = []
            for i, piece in zip(live, pieces, strict=True):
                table = self.tables[i].copy()
                table[: max(0, done[i] + 1 - (case.window or case.length)) // block_size] = NO_BLOCK
                other = np.full_like(table, NO_BLOCK)
                rows.append(Row([0] * len(piece), done[i], [other.tobytes(), table.tobytes()], 0))
            q, k, v = torch.cat(pieces).split(self.widths, 1)
            v = None if case.latent else v
            y = kernels.attention(q, k, v, self.layer, Batch.of(rows, cache))
            for i, piece in zip(live, y.split([len(piece) for piece in pieces]), strict=True):
                results[i].append(piece)
                done[i] += len(piece)
        return torch.stack([torch.cat(pieces) for pieces in results])


@every_case
def test_attention_agrees_with_the_reference(kernels, case):
    sequences = Sequences(case)
    expected = sequences.run(TorchKernels(), (LENGTH, 77))
    atol = 2e-2 if kernels.name in BF16_SETS else 4e-3  # a key may round the other way
    torch.testing.assert_close(sequences.run(kernels, (130, LENGTH)), expected, rtol=0, atol=atol)


@every_case
def test_a_token_ignores_chunking_company_block_size_and_threads(kernels, threaded, case):
    sequences = Sequences(case)
    sequences.qkv *= torch.linspace(0.5, 4, LENGTH)[:, None]  # so that the softmax keeps rescaling
    whole = sequences.run(kernels, (LENGTH, LENGTH))
    assert torch.equal(sequences.run(kernels, (1, 7)), whole)
    assert torch.equal(sequences.run(threaded, (64, 127), block_size=1), whole)
    assert torch.equal(sequences.run(threaded, (LENGTH, 13), block_size=7), whole)
    assert torch.equal(sequences.run(kernels, (129, 33), block_size=1024), whole)


@pytest.mark.parametrize(
    "case",
    [Case(2, 1, 32, sinks=True), Case(1, 1, 8, window=1030, kv_dtype="fp8")],
    ids=["sinks", "window"],
)
def test_keys_that_threads_share_in_segments_give_the_bits_of_a_prefill(kernels, threaded, case):
    sequences = Sequences(replace(case, length=2100))  # three segments
    sequences.qkv[0] *= torch.linspace(0.5, 1.5, 2100)[:, None]  # later segments weigh more
    sequences.qkv[1] *= torch.linspace(1.5, 0.5, 2100)[:, None]  # earlier ones do
    whole = sequences.run(kernels, (2100, 700))
    assert torch.equal(sequences.run(threaded, (15, 13)), whole)
    expected = sequences.run(TorchKernels(), (2100, 2100))
    atol = 4e-2 if kernels.name in BF16_SETS else 8e-3
    torch.testing.assert_close(whole, expected, rtol=0, atol=atol)


def test_scores_far_apart_neither_overflow_nor_vanish(kernels):
    sequences = Sequences(Case(2, 1, 16))
    identity = Rope(torch.ones(LENGTH, 8), torch.zeros(LENGTH, 8))
    sequences.layer = replace(sequences.layer, rope=identity, scale=40.0)
    sequences.qkv = sequences.qkv.bfloat16().float()
    expected = sequences.run(TorchKernels(), (LENGTH, LENGTH))
    torch.testing.assert_close(sequences.run(kernels, (50, 9)), expected, rtol=0, atol=2e-2)


def test_the_cache_holds_the_documented_bytes_and_nothing_else_is_written(kernels):
    sequences = Sequences(Case(2, 2, 8))
    identity = Rope(torch.ones(LENGTH, 4), torch.zeros(LENGTH, 4))
    sequences.layer = replace(sequences.layer, rope=identity)
    sequences.run(kernels, (100, 100))
    data = sequences.memory.data
    expected = np.full(data.shape, 0xFF, np.uint8).view("<i2").reshape(-1, 2, 3, 2, 16, 8)
    # [sequence, position, plane, head, width]
    kv = sequences.qkv[:, :, 16:].bfloat16().view(torch.int16).reshape(2, LENGTH, 2, 2, 8).numpy()
    for i, position in np.ndindex(2, LENGTH):
        block = sequences.tables[i, position // 16]
        expected[block, :, 1, :, position % 16] = kv[i, position].swapaxes(0, 1)
    assert data.tobytes() == expected.tobytes()


@pytest.mark.parametrize("case", [Case(1, 1, 22), Case(1, 1, 24, latent=16)], ids=["kv", "mla"])
def test_fp8_rows_are_torch_s_e4m3_with_a_scale_for_each_part(kernels, case):
    sequences = Sequences(replace(case, kv_dtype="fp8"))
    identity = Rope(torch.ones(LENGTH, 4), torch.zeros(LENGTH, 4))
    sequences.layer = replace(sequences.layer, rope=identity, k_norm=None)
    sequences.qkv *= torch.exp(3 * torch.randn(sequences.qkv.shape))  # some are too small to keep
    sequences.qkv[0, 5] = 0
    assert sequences.run(kernels, (100, 100)).isfinite().all()
    layout = sequences.memory.layout
    blocks = torch.from_numpy(sequences.memory.data[sequences.tables[0]])
    rows = blocks.view(-1, 3, layout.planes, 16, layout.row_bytes)[:, 1, 0].flatten(0, 1)[:LENGTH]
    keys = sequences.qkv[0, :, case.width : 2 * case.width]
    codes, scales = rows[:, :24].view(torch.float8_e4m3fn).float(), rows[:, 24:].view(torch.float32)
    parts = [slice(16), slice(16, 24)] if case.latent else [slice(22)]
    assert not codes[:, case.width :].any()
    for part, scale in zip(parts, scales.T, strict=True):
        top = keys[:, part].abs().amax(1, keepdim=True).clamp(min=2**-40)
        scaled = keys[:, part] * (torch.tensor(448.0) / top)
        expected = scaled.to(torch.float8_e4m3fn).float() * (scaled.abs() >= 2**-6)
        assert torch.equal(codes[:, part], expected)
        torch.testing.assert_close(scale, top[:, 0] / 448, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("start", "table", "message"),
    [
        (4, [NO_BLOCK, 0], "not in the cache"),
        (4, [0, 2], "not in the cache"),
        (4, [0], "needs 2 blocks"),
        (8, [0, 1, 1], "outside the rope table"),
    ],
)
def test_a_wrong_plan_is_an_error(kernels, start, table, message):
    cache = torch.zeros(2, 1, 1, 2, 4, 8, dtype=torch.bfloat16)
    layer = Attention(group=0, slot=0, scale=1, rope=Rope(torch.ones(8, 4), torch.ones(8, 4)))
    row, x = Row([0], start, [np.array(table, np.int32).tobytes()], 0), torch.ones(1, 8)
    with pytest.raises(ValueError, match=message):
        kernels.attention(x, x, x, layer, Batch.of([row], cache))
    assert not cache.any()
