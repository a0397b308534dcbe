"""The tuner on the real kernels, and the rivals against ours."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from benchmarks.gpu.shapes import LLAMA_3_8B
from engine.kernels.cuda import attention_choice, launch, rivals, trial_run, trials, tuner
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Rival
from engine.kernels.cuda.trial_process import decode_order, encode_order
from engine.kernels.cuda.trial_run import fault_of, with_choice
from engine.kernels.interface import Routing
from engine.ranks.gpu_sizing import profile, tune_kernels
from tests.support.devices import TINY, InThisProcess, Rig
from tests.support.runners import assert_close, random_tokens

TOKENS = random_tokens(Rig.LENGTH, vocab_size=256)
LLAMA = TINY["llama"] | {"num_hidden_layers": 1}
MLA = TINY["deepseek_v2"] | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "kv_lora_rank": 64}


def rig_of(entries, device, **named):
    """Rows of more than 16 tokens count as long."""
    rig = Rig(entries, device, seqs=3, **named)
    kernels = rig.runner.kernels
    kernels.tuning = replace(kernels.tuning, long_row=16, seen={})
    return rig, kernels


def test_each_op_s_trial_runs_the_choice_that_it_is_given(device, monkeypatch):
    monkeypatch.setattr(trials, "_PREFIX", 3)
    rig, kernels = rig_of(MLA | {"qk_nope_head_dim": 8, "v_head_dim": 8}, device)
    rig.run(rig.row(0, TOKENS[:17]), rig.row(1, TOKENS[:2]), rig.row(2, TOKENS[:1]))
    by_op = {contest.shape.op: contest for contest in trials.contests(kernels)}
    assert set(by_op) == set(trials._OPS)
    for shape, (default, *others), _ in by_op.values():
        tile = next(choice for choice in others if not isinstance(choice, Rival))
        order = encode_order(shape, kernels.tuning.seen[shape], tile)
        contest, tile = decode_order(order, with_choice(kernels, shape, default))
        _, run = contest.trial(torch.Generator(device))
        usual, tried = (with_choice(kernels, shape, each) for each in (default, tile))
        assert fault_of(run(tried), run(usual), exact=False) is None
        assert list(tried.tuning.seen) == [shape]


def test_every_tile_that_the_tuner_keeps_gives_the_default_s_bits(device, tmp_path, monkeypatch):
    monkeypatch.setattr(trial_run, "CHECKED_VALUES", 1)
    monkeypatch.setattr(tuner, "TrialProcess", InThisProcess)
    kernels, x = TritonKernels(device, batch_invariant=True), torch.randn(3, 100).to(device)
    matrices = [kernels.pack(torch.randn(40, inputs)) for inputs in (60, 100)]
    expected = [kernels.linear(x[:, : matrix.inputs], matrix) for matrix in matrices]
    results = tuner.tune(kernels, 600, tmp_path / "timings.json")
    kept = []
    for result, matrix, bits in zip(results, matrices, expected, strict=True):
        kept += (tiles := [t for t, time in result.outcomes.items() if isinstance(time, float)])
        for tile in tiles:
            kernels.tuning.chosen[result.shape] = tile
            assert torch.equal(kernels.linear(x[:, : matrix.inputs], matrix), bits)
    assert len({tile[:2] for tile in kept}) > 2
    if device.type == "cpu":  # Unlike a tensor core, the interpreter rounds once for a whole turn.
        assert "gives other bits" in results[1].outcomes.values()


@pytest.mark.parametrize("invariant", [False, True])
def test_rivals_enter_only_without_batch_invariance_and_only_for_plain_layers(invariant):
    rig, kernels = rig_of(TINY["gemma3_text"], torch.device("cpu"), invariant=invariant)
    rig.runner.rehearse(17, 17)
    raced = {
        (shape.op, "window" in shape.sizes)
        for shape, choices, _ in trials.contests(kernels)
        if any(isinstance(choice, Rival) for choice in choices)
    }
    assert raced == (set() if invariant else {("linear", False), ("prompt", False)})


@pytest.mark.parametrize("entries", [LLAMA, MLA], ids=["llama", "mla"])
def test_start_up_tunes_every_shape_that_a_step_can_have(entries, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(launch, "interpret", lambda *_, **__: None)  # only the shapes matter
    rig = Rig(entries, torch.device("cpu"), seqs=3)
    tuned = {result.shape for result in tune_kernels(rig.runner, 100, 3, seconds=0)}
    for counts in ([1, 1, 1], [48, 48, 3], [1, 5], [1, 1, 17], [2]):
        rig.run(*(rig.row(n, TOKENS[:count]) for n, count in enumerate(counts)))
    assert set(rig.runner.kernels.tuning.seen) == tuned


def paged_attention(q, k_cache, v_cache, *, cache_seqlens, page_table, softmax_scale):
    """What FlashAttention-3 documents for these arguments, which only a Hopper GPU can run."""
    assert cache_seqlens.dtype == page_table.dtype == torch.int32
    results = []
    for query, length, table in zip(q, cache_seqlens.tolist(), page_table, strict=True):
        blocks = table[: -(-length // k_cache.shape[1])]
        k, v = (cache[blocks].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        results.append(rivals._torch_attention(query, k, v, softmax_scale))
    return torch.stack(results)


def test_a_ragged_step_gives_our_logits_when_rivals_take_its_long_rows_and_its_streams(
    device, monkeypatch
):
    rig, kernels = rig_of(LLAMA, device)
    rig.run(rig.row(0, TOKENS[:9], logits=0), rig.row(1, TOKENS[:11], logits=0))
    step = rig.row(2, TOKENS[:3]), rig.row(0, TOKENS[9:27], 9), rig.row(1, TOKENS[11:12], 11)
    expected, taken = rig.run(*step).cpu(), []

    def prompt(q, k, v, scale):
        taken.append((len(q), len(k)))
        return rivals._torch_attention(q, k, v, scale)

    def decode(*arguments):
        taken.append("decode")
        library = SimpleNamespace(flash_attn_with_kvcache=paged_attention)
        return rivals._paged_flash_attention(library, *arguments)

    for shape in kernels.tuning.seen:
        if shape.op == "decode" or (shape.op == "prompt" and shape.rows > 16):
            kernels.tuning.chosen[shape] = Rival("", decode if shape.op == "decode" else prompt)
    assert_close(rig.run(*step).cpu(), expected, 0.02)
    assert taken == ["decode", (18, 27)]
    monkeypatch.setattr(attention_choice, "SCRATCH_BYTES", 100)  # too little to copy a context
    assert_close(rig.run(*step).cpu(), expected, 0.02)
    assert taken[2:] == ["decode"]


@pytest.mark.parametrize(("first", "held"), [(0, 5), (1, 3)])
def test_grouped_mm_gives_our_experts_results_even_with_idle_and_absent_experts(
    device, first, held
):
    kernels, x, logits = TritonKernels(device), torch.randn(7, 32), torch.randn(7, 5)
    logits[:, 2] = -9
    pairs = [list(pair) for pair in torch.randn(held, 2, 16, 32) / 6]
    gate_up = kernels.pack_stack(pairs, held, activation="silu")
    down = kernels.pack_stack([[each] for each in torch.randn(held, 32, 16) / 4], held)
    arguments = x.to(device), logits.to(device), Routing(top_k=2, first=first), gate_up, down
    expected = kernels.experts(*arguments)
    (shape,), (rival,) = kernels.tuning.seen, rivals.expert_rivals(gate_up, down)
    kernels.tuning.chosen[shape] = rival
    torch.testing.assert_close(kernels.experts(*arguments), expected, rtol=0.02, atol=0.02)


def test_an_installed_library_is_raced_under_its_version_and_a_broken_one_is_reported(
    tmp_path, monkeypatch, caplog
):
    for package, module, source in [
        ("flashinfer_python", "flashinfer", ""),
        ("flash_attn", "flash_attn", "raise ImportError('undefined symbol')"),
    ]:
        (info := tmp_path / f"{package}-9.1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 9.1\n")
        (tmp_path / f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(rivals, "_installed", rivals._installed.__wrapped__)
    names = [rival.name for rival in rivals.prompt_rivals()]
    del sys.modules["flashinfer"]
    assert names == ["flashinfer-python 9.1", "torch's flash attention"]
    assert "flash-attn 9.1 is installed, but is not raced" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_tuned_kernels_give_the_default_s_logits_and_serving_compiles_nothing(
    invariant, tmp_path, monkeypatch
):
    """At a real model's sizes, with contexts of several spans, and with graphs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Rig, "LENGTH", 1024)
    entries = LLAMA_3_8B | {"num_hidden_layers": 1, "vocab_size": 256}
    rig = Rig(entries, torch.device("cuda", 0), seqs=2, invariant=invariant)
    tokens = random_tokens(700, vocab_size=256)
    expected = rig.run(rig.row(0, tokens))

    results = tune_kernels(rig.runner, 1024, 2, seconds=60)
    assert all(not isinstance(result.outcomes[result.default], str) for result in results)
    timed = [sum(isinstance(each, float) for each in r.outcomes.values()) for r in results]
    assert max(timed) > 1, "every other choice was ruled out"
    profile(rig.runner, 1024, 2)
    rig.runner.attach(rig.data, 2)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **of: compiled.append(of))
    spans = [(0, 300), (300, 640), (640, 690), *((at, at + 1) for at in range(690, 700))]
    logits = torch.cat([rig.run(rig.row(1, tokens[start:end], start)) for start, end in spans])
    assert not compiled
    assert_close(logits.cpu(), expected.cpu(), 0.03)
    assert torch.equal(logits, expected) or not invariant
