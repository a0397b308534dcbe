"""`kvrelay bench formats` on a tiny model. Nothing here asserts a speed."""

import os

import psutil
import pytest

from benchmarks import machine, servers
from benchmarks.errors import BenchError
from benchmarks.report.results import Repeats, Report
from benchmarks.suites import formats
from benchmarks.suites.format_options import FormatOptions
from benchmarks.suites.shapes import Shape
from benchmarks.workers.bare_runner import BareRunner
from tests.support.checkpoints import tiny_model


def test_each_format_is_held_to_its_own_targets():
    wanted = [Shape(8), Shape(8, 1, 4), Shape(8, 16, 4)]
    speeds = {"bf16": [10, 10, 10], "fp8": [8, 17, 9], "int4": [9, 24, 30], "int8": [10, 11, 10]}
    speeds[formats.LLAMA] = [5, 25, 20]
    rates = {
        (name, ""): {shape: Repeats([rate]) for shape, rate in zip(wanted, row, strict=True)}
        for name, row in speeds.items()
    }
    formats._judge_speed(report := Report(benchmark=""), rates, ["fp8", "int4", "int8"], wanted)
    assert {what: (measured, result) for what, measured, _, result in report.targets} == {
        "fp8, prefill 8: over bf16": ("0.800x", "MISSED"),
        "fp8, decode, 1 stream: over bf16": ("1.70x", "met"),
        "int4, prefill 8: over bf16": ("0.900x", "met"),
        "int4, prefill 8: over llama.cpp Q4_0": ("1.80x", "met"),
        "int4, decode, 1 stream: over bf16": ("2.40x", "MISSED"),
        "int4, decode, 1 stream: over llama.cpp Q4_0": ("0.960x", "MISSED"),
        "int4, decode, 16 streams: over llama.cpp Q4_0": ("1.50x", "met"),
        "int8, prefill 8: over bf16": ("1.00x", "met"),
    }


@pytest.mark.parametrize("family", ["gemma3", "qwen3_next"])
def test_filled_streams_share_no_block_and_none_is_empty(family):
    bare = BareRunner(str(tiny_model(family)), "fp8", 66)
    size, blocks = bare.fill(3), bare._runner.blocks
    ids = b"".join(b"".join(tables) + state for tables, state in bare._streams)
    assert sorted(memoryview(ids).cast("i")) == list(range(len(blocks)))
    assert size == blocks.numel() and blocks.flatten(1).any(1).all()
    assert bare.decode(64, 2) > 0


def test_pinning_moves_a_programs_children_too():
    cores = machine.cores()
    with servers.process("sh", ["sh", "-c", "sleep 60 & echo; wait"], cores, piped=True) as shell:
        shell.handle.stdout.readline()
        shell.pin(cores[-1:])
        [child] = psutil.Process(shell.handle.pid).children()
        assert (
            os.sched_getaffinity(child.pid) == os.sched_getaffinity(shell.handle.pid) == {cores[-1]}
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": "sped"}, "--parts takes some of memory,"),
        ({"formats": "nvfp4"}, "--formats takes some of fp8,"),
        ({"formats": "fp8", "timed": "int4"}, "--timed takes some of fp8, not"),
        ({}, "needs --text"),
        ({"parts": "speed", "gguf_q4": "a"}, "go together"),
    ],
)
async def test_wrong_options_are_refused_before_any_work(options, message):
    with pytest.raises(BenchError, match=message):
        await formats.run(Report(benchmark=""), FormatOptions(model="/absent", **options))


async def test_a_run_quantizes_once_and_measures_each_set_up(monkeypatch, tmp_path):
    model = str(tiny_model(vocab_size=10240))  # made-up prompts have ids up to 9,999
    sizes = {"rounds": 1, "prefill_len": 32, "streams": "1", "context": 16, "steps": 64}
    options = FormatOptions(model, "speed", "int4", cache_dir=tmp_path, **sizes)
    await formats.run(report := Report(benchmark=""), options)
    [table], [folder] = report.tables, tmp_path.iterdir()
    assert [row[0] for row in table.rows] == ["bf16", "int4"] and len(report.targets) == 2
    monkeypatch.delattr(servers, "process")
    setups = formats.Setups(report, options, formats.unquantized_folder(model), None)
    assert await setups._quantized("int4", tmp_path) == folder
    with pytest.raises(BenchError, match="must be in bf16"):
        formats.unquantized_folder(str(folder))
