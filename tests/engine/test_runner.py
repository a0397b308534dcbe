import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.random_model import FAMILIES
from engine.checkpoint import Checkpoint
from engine.kernels.select import available_kernels
from engine.plan import NO_BLOCK, StepPlan
from tests.support.checkpoints import REAL_MODEL, tiny_model
from tests.support.runners import Bench, assert_close, random_tokens, reference_logits

TOKENS = random_tokens(100)


def test_a_step_without_logits_returns_none():
    bench = Bench(tiny_model())
    assert bench.run().shape == (0, 512)
    assert bench.run(bench.row(0, [])).shape == (0, 512)
    assert bench.run(bench.row(0, TOKENS, logits=0)).shape == (0, 512)


@pytest.mark.parametrize("kernels", available_kernels())
def test_logits_are_those_of_each_rows_last_tokens_in_row_order(kernels):
    bench = Bench(tiny_model(), kernels)
    first, second = bench.logits(TOKENS[:30]), bench.logits(TOKENS[30:50])
    logits = bench.run(
        bench.row(0, TOKENS[30:50], logits=3),
        bench.row(1, TOKENS[50:], logits=0),
        bench.row(2, TOKENS[:30], logits=1),
    )
    assert logits.dtype == torch.float32
    assert_close(logits, torch.cat([second[-3:], first[-1:]]), 0.01)


@pytest.mark.parametrize("kernels", available_kernels())
def test_a_negative_token_stands_for_a_sample_of_the_step_before(kernels):
    bench = Bench(tiny_model(), kernels)
    for prompt in ([], [bench.row(2, TOKENS[:9], logits=1)]):
        known = bench.run(bench.row(0, [7]), *prompt, bench.row(1, [300]))
        plan = StepPlan([bench.row(0, [-3]), *prompt, bench.row(1, [-1])])
        assert torch.equal(bench.runner.run(plan, torch.tensor([300, 5, 7])), known)


def test_logits_outlive_the_next_step():
    bench = Bench(tiny_model())
    logits = bench.run(bench.row(0, TOKENS[:4]))
    kept = logits.clone()
    bench.run(bench.row(1, TOKENS[4:8]))
    assert torch.equal(logits, kept)


def test_copies_come_before_the_rows():
    bench = Bench(tiny_model())
    bench.logits(TOKENS[:20])
    expected = bench.run(bench.row(0, TOKENS[20:21], start=20))
    copies = list(zip(bench.tables[0][0][:2], bench.tables[1][0], strict=False))
    assert torch.equal(bench.run(bench.row(1, TOKENS[20:21], start=20), copies=copies), expected)


@pytest.mark.parametrize("kernels", available_kernels())
@pytest.mark.parametrize("family", ["mistral", "gemma3"])
def test_blocks_that_left_the_window_are_never_read(family, kernels):
    bench = Bench(tiny_model(family), kernels)
    bench.logits(TOKENS[:87])
    expected = bench.run(bench.row(0, TOKENS[87:], start=87, logits=13))
    for group, table in zip(bench.layout.groups, bench.tables[0], strict=True):
        if group.window:  # position 87 sees 48, the first of the fourth block
            bench.memory.data[table[:3]] = 0xFF
            table[:3] = [NO_BLOCK] * 3
    assert torch.equal(bench.run(bench.row(0, TOKENS[87:], start=87, logits=13)), expected)


@pytest.mark.parametrize("block_size", [1, 7, 128])
def test_the_block_size_does_not_change_the_logits(block_size):
    logits = Bench(tiny_model("gemma3"), block_size=block_size).logits(TOKENS, chunk=33)
    assert torch.equal(logits, Bench(tiny_model("gemma3")).logits(TOKENS, chunk=33))


def test_steps_may_grow_and_cross_the_pages_of_the_rope_table():
    model, tokens = tiny_model(), random_tokens(1100)
    bench = Bench(model, length=1100, sequences=1)
    spans = [(0, 10), (10, 512), (512, 513), (513, 1100)]
    logits = torch.cat([bench.run(bench.row(0, tokens[a:b], a)) for a, b in spans])
    assert_close(logits, reference_logits(model, tokens), 0.04)


def test_a_row_past_the_models_length_is_refused():
    bench = Bench(tiny_model(), length=99)
    with pytest.raises(ValueError, match="past the 99 positions"):
        bench.run(bench.row(0, TOKENS))


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_checkpoint_foretells_the_weights_memory(family, quantization):
    foretold = Checkpoint.open(str(tiny_model(family))).weight_bytes(1, quantization)
    plain, best = (
        Bench(tiny_model(family), kernels, quantization=quantization).runner.weight_bytes
        for kernels in ("portable", "auto")
    )
    assert foretold <= plain < 1.15 * foretold
    assert 0.75 * foretold <= best < 1.15 * foretold  # a set may hold bf16 in twelve bits


def test_no_page_of_the_checkpoint_stays_mapped():
    model = tiny_model(seed=77)
    bench = Bench(model)
    bench.logits(TOKENS)
    assert not [area for area in psutil.Process().memory_maps() if str(model) in area.path]


def test_loading_takes_little_more_than_the_weights_whatever_the_context():
    script = f"""
import psutil
from tests.support.runners import *
checkpoint = Checkpoint.open({REAL_MODEL!r})
layout = checkpoint.layout(16)
kernels = select_kernels("auto", 1)
before = psutil.Process().memory_info().rss
runner = Runner(checkpoint, layout, kernels, Parallel.single(), 1_000_000)
print((psutil.Process().memory_info().rss - before) / runner.weight_bytes)
"""
    root = Path(__file__).parents[2]
    growth = float(subprocess.check_output([sys.executable, "-c", script], cwd=root))
    assert 0.9 < growth < 1.15
