"""Rope, the KV write and attention against the torch reference."""

import mmap
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from engine.kernels.batch import Batch
from engine.kernels.cuda.batch import to_device
from engine.kernels.cuda.launch import launch
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.softmax import count_spans, span_of, span_start
from engine.kernels.cuda.tiles import Tuning
from engine.kernels.interface import Attention, Norm, Rope
from engine.kernels.reference import TorchKernels
from engine.plan import NO_BLOCK, Row
from kv_cache.layout import vector_bytes

LENGTH = 208


@dataclass
class Case:
    heads: int
    kv_heads: int
    width: int
    window: int | None = None
    latent: int | None = None
    normed: bool = False
    block: int = 16
    rotary: int | None = None
    sinks: bool = False
    gain_span: int | None = None


CASES = {
    "llama": Case(8, 2, 128),
    "multi-head": Case(2, 2, 16, block=1),
    "odd": Case(7, 1, 23, normed=True, block=13),
    "gemma": Case(2, 1, 256, window=70, normed=True),
    "window": Case(4, 2, 32, window=17),
    "window of one": Case(2, 1, 8, window=1),
    "mla": Case(40, 1, 56, latent=40),
    "deepseek": Case(2, 1, 576, latent=512),
    "sinks, partial rope, gains": Case(4, 2, 32, window=70, sinks=True, rotary=8, gain_span=64),
}
# (start, count), on and around the edges of blocks and of key tiles.
SPANS = [(0, 1), (127, 19), (207, 1), (0, 17), (64, 1), (63, 2)]


class Scene:
    """Sequences with their past in the cache. Whatever no query may see holds NaN."""

    def __init__(self, case, spans, device):
        self.case, self.device = case, device
        per_table = LENGTH // case.block
        self.tables = torch.randperm(len(spans) * per_table).int().view(len(spans), -1).numpy()
        planes = 1 if case.latent else 2
        shape = (self.tables.size, case.kv_heads, 2, planes, case.block, case.width)
        self.cache = torch.full(shape, torch.nan, dtype=torch.bfloat16)
        for table, (start, _) in zip(self.tables, spans, strict=True):
            past = np.arange(self.oldest(start), start)
            values = torch.randn(len(past), case.kv_heads, planes, case.width).bfloat16()
            self.cache[table[past // case.block], :, 1, :, past % case.block] = values
        self.widths = [n * case.width for n in (case.heads, case.kv_heads, case.kv_heads)]
        self.qkv = torch.randn(len(spans), LENGTH, sum(self.widths))
        self.angles = torch.randn(LENGTH, (case.rotary or case.width - (case.latent or 0)) // 2)
        self.weight = torch.rand(case.latent or case.width) + 0.5

    def oldest(self, start):
        return max(0, start + 1 - (self.case.window or LENGTH))

    def run(self, kernels, cache, spans, pad_to=0):
        """`spans` maps sequences to (start, count)."""
        case, device = self.case, cache.device
        norm = Norm(self.weight.to(device), 1e-3)
        cos, sin = self.angles.cos().to(device), self.angles.sin().to(device)
        layer = Attention(
            group=1,
            slot=1,
            scale=2 * case.width**-0.5,
            rope=Rope(cos, sin, case.heads > 8, leading=bool(case.rotary)),
            window=case.window,
            q_norm=norm if case.normed else None,
            k_norm=norm if case.normed or case.latent else None,
            latent=case.latent,
            sinks=torch.linspace(-1, 6, case.heads).to(device) if case.sinks else None,
            query_gains=torch.linspace(1, 0.4, 4).to(device) if case.gain_span else None,
            gain_span=case.gain_span or 1,
        )
        rows, pieces = [], []
        for sequence, (start, count) in spans.items():
            table = self.tables[sequence].copy()
            table[: self.oldest(start) // case.block] = NO_BLOCK
            other = np.full_like(table, NO_BLOCK)
            rows.append(Row([0] * count, start, [other.tobytes(), table.tobytes()], 0))
            pieces.append(self.qkv[sequence, start : start + count])
        batch = Batch.of(rows, cache)
        pieces.append(torch.randn(max(0, pad_to - len(batch.tokens)), sum(self.widths)))
        if isinstance(kernels, TritonKernels):
            batch = to_device(batch, pad_to=pad_to)
        q, k, v = torch.cat(pieces).to(device).split(self.widths, 1)
        return kernels.attention(q, k, None if case.latent else v, layer, batch).float().cpu()


def assert_near(result, expected):
    """Queries, weights and results are each rounded to bf16 once."""
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.04)
    assert (result - expected).abs().mean() < 0.004


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_ragged_step_agrees_with_the_reference(device, case):
    scene, spans = Scene(case, SPANS, device), dict(enumerate(SPANS))
    cache = scene.cache.to(device, copy=True)
    result = scene.run(TritonKernels(device), cache, spans)
    assert_near(result, scene.run(TorchKernels(), scene.cache, spans))
    torch.testing.assert_close(cache.cpu(), scene.cache, rtol=2**-7, atol=1e-5, equal_nan=True)
    assert (cache.cpu().view(torch.int16) != scene.cache.view(torch.int16)).float().mean() < 1e-4


@pytest.mark.parametrize(
    "case", [Case(6, 2, 23, window=70, sinks=True), Case(4, 1, 56, latent=40)], ids=["kv", "mla"]
)
def test_fp8_agrees_with_the_reference_and_is_batch_invariant(device, case):
    scene, spans = Scene(case, [(0, 0)] * 2, device), {0: (120, 12), 1: (70, 1)}
    row = vector_bytes(case.width, fp8=True, latent=bool(case.latent))
    past = torch.full((*scene.cache.shape[:-1], row), 0xFF, dtype=torch.uint8)
    scene.run(TorchKernels(), past, {0: (0, 120), 1: (0, 70)})
    cache, expected = past.to(device, copy=True), past.clone()
    result = scene.run(TritonKernels(device), cache, spans)
    assert_near(result, scene.run(TorchKernels(), expected, spans))
    assert (cache.cpu() != expected).sum() < 0.03 * (expected != past).sum()  # scales' last bits

    kernels, cache = TritonKernels(device, batch_invariant=True), past.to(device, copy=True)
    whole = scene.run(kernels, past.to(device, copy=True), {0: (120, 12)})
    pieces = [scene.run(kernels, cache, {0: span}) for span in [(120, 1), (121, 11)]]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("window", [None, 150])
def test_a_prompt_of_many_tiles_agrees_with_the_reference(device, window):
    scene, spans = Scene(Case(3, 1, 16, window), [(0, LENGTH)], device), {0: (0, LENGTH)}
    result = scene.run(TritonKernels(device), scene.cache.to(device, copy=True), spans)
    assert_near(result, scene.run(TorchKernels(), scene.cache, spans))


def test_decode_with_more_splits_than_tiles_of_keys_agrees_with_the_reference(device):
    scene, spans = Scene(Case(3, 1, 16), [(200, 1)], device), {0: (200, 1)}
    kernels = TritonKernels(device)
    kernels.tuning = replace(kernels.tuning, processors=132)
    result = scene.run(kernels, scene.cache.to(device, copy=True), spans)
    assert_near(result, scene.run(TorchKernels(), scene.cache, spans))


@pytest.mark.parametrize("name", ["odd", "gemma", "deepseek"])
def test_with_batch_invariance_a_token_ignores_its_chunk_and_company(device, name):
    scene = Scene(CASES[name], [(110, 24), (5, 1)], device)
    kernels = TritonKernels(device, batch_invariant=True)
    whole = scene.run(kernels, scene.cache.to(device, copy=True), {0: (110, 24)})
    cache = scene.cache.to(device, copy=True)
    pieces = [
        scene.run(kernels, cache, {1: (5, 1), 0: span})[1:]
        for span in [(110, 17), (127, 1), (128, 5), (133, 1)]
    ]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize(
    ("case", "fp8"),
    [(Case(2, 1, 16, sinks=True), False), (Case(2, 1, 16, window=70), True)],
    ids=["sinks", "fp8 window"],
)
def test_decode_that_shares_out_the_spans_gives_a_prompt_s_bits(device, case, fp8, monkeypatch):
    scene, kernels = Scene(case, [(0, 0)], device), TritonKernels(device, batch_invariant=True)
    row = vector_bytes(case.width, fp8=True, latent=False)
    past = torch.zeros(*scene.cache.shape[:-1], row, dtype=torch.uint8) if fp8 else scene.cache
    scene.run(TorchKernels(), past, {0: (0, 190)})
    kernels.tuning = replace(kernels.tuning, span=64)
    prompt = scene.run(kernels, past.to(device, copy=True), {0: (190, 4)})
    cache = past.to(device, copy=True)
    assert_near(prompt, scene.run(TorchKernels(), past, {0: (190, 4)}))
    for position, programs in zip(range(190, 194), (1, 2, 3, 4), strict=True):
        monkeypatch.setattr(Tuning, "splits", lambda *_, programs=programs: programs)
        assert torch.equal(scene.run(kernels, cache, {0: (position, 1)})[0], prompt[position - 190])


def test_spans_grow_with_the_position_and_the_host_counts_them_as_the_kernels_do(device):
    positions = torch.tensor([-1, 0, 255, 256, 4095, 4096, 4607, 4608, 8192, 131_071, 2**20])
    spans, starts = torch.empty(2, len(positions), dtype=torch.int32, device=device)
    launch(_find_spans, (len(positions),), spans, starts, positions.int().to(device))
    assert spans.tolist() == [-1, 0, 0, 1, 15, 16, 16, 17, 24, 55, 80]
    assert starts.tolist()[1:] == [0, 0, 256, 3840, 4096, 4096, 4608, 8192, 122_880, 2**20]
    assert [count_spans(n + 1, 256) - 1 for n in positions.tolist()[1:]] == spans.tolist()[1:]


@triton.jit
def _find_spans(spans, starts, positions):
    span = span_of(tl.load(positions + tl.program_id(0)), 256)
    tl.store(spans + tl.program_id(0), span)
    tl.store(starts + tl.program_id(0), span_start(span, 256))


@pytest.mark.parametrize("invariant", [False, True])
def test_padding_writes_no_kv_and_attends_to_nothing(device, invariant):
    scene, spans = Scene(Case(2, 1, 16), [(20, 1)], device), {0: (20, 1)}
    plain, padded = (scene.cache.to(device, copy=True) for _ in range(2))
    kernels = TritonKernels(device, invariant)
    expected = scene.run(kernels, plain, spans)
    result = scene.run(kernels, padded, spans, pad_to=4)
    assert torch.equal(result[:1], expected)
    assert torch.equal(result[1:], torch.zeros(3, 32))
    assert torch.equal(padded.view(torch.int16), plain.view(torch.int16))


def test_blocks_beyond_the_reach_of_32_bit_offsets_work(device):
    scene, spans = Scene(Case(2, 1, 16), [(20, 3), (40, 1)], device), {0: (20, 3), 1: (40, 1)}
    skipped = 2**31 // scene.cache[0].numel()
    shape = (skipped + len(scene.cache), *scene.cache.shape[1:])
    if device.type == "cuda":
        cache = torch.empty(shape, dtype=torch.bfloat16, device=device)
    else:
        flags = mmap.MAP_PRIVATE | 0x4000  # MAP_NORESERVE: only its last pages are ever touched
        pages = mmap.mmap(-1, 2 * int(np.prod(shape)), flags=flags)
        cache = torch.frombuffer(pages, dtype=torch.bfloat16).view(shape)
    cache[skipped:] = scene.cache
    expected = scene.run(TorchKernels(), scene.cache, spans)
    scene.tables += skipped
    assert_near(scene.run(TritonKernels(device), cache, spans), expected)
