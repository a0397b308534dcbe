"""The benchmarks' own arithmetic, and small real runs. Nothing here asserts a speed."""

import sys
from pathlib import Path

import psutil
import pytest

from benchmarks import machine, servers
from benchmarks.errors import BenchError
from benchmarks.load import search, trial
from benchmarks.load.client import Sample, until
from benchmarks.needs import needs
from benchmarks.options import Workload
from benchmarks.peers import Peers
from benchmarks.report.results import Report
from benchmarks.suites import blocks, compare, routing, speed
from benchmarks.suites.openvino import OpenVino
from benchmarks.suites.race import Setups
from benchmarks.suites.shapes import LIMIT
from engine.checkpoint import Checkpoint
from tests.support.checkpoints import tiny_model
from tests.support.fake_openai import fake_openai


@pytest.fixture
def model():
    return str(tiny_model(vocab_size=10240))


async def test_speed_measures_every_engine_on_every_shape(model):
    report = Report(benchmark="speed")
    sizes = {"prefill_lens": "64", "streams": "1", "context": 32, "steps": 300, "rounds": 1}
    sizes |= {"long_context": 100, "int8": False, "transformers": "float32"}
    await speed.run(report, Peers(), OpenVino(), model, 1, **sizes)
    rates, _, bounds = report.tables
    assert [row[0] for row in rates.rows] == [LIMIT, "kvrelay", "transformers (float32)"]
    assert all(cell.median > 0 for row in rates.rows for cell in row[1:])
    names = ["prefill 64", "decode, 1 stream", "decode, 1 stream, context 100"]
    assert [row[0] for row in bounds.rows] == names


async def test_compare_gives_a_verdict_and_no_goodput_to_a_peer_that_fails_requests(
    model, monkeypatch
):
    monkeypatch.setattr(trial, "LENGTH", 0)
    monkeypatch.setattr(search, "DOUBLINGS", 1)
    report, workload = Report(benchmark="compare"), Workload(num_prompts=10, random_output_len=2)
    async with fake_openai(fault="status") as fake:
        setups = Setups(model, splits=["1+1"], always=False, chunks="64", colocated_nodes="1")
        peers = Peers(peer=[f"flaky={fake.url}"])
        await compare.run(report, workload, setups, peers, goodput=["ttft:600000"])
    (default,), (together,), (flaky,) = report.data["goodput"].values()
    assert default > 0 and together > 0 and flaky == 0
    assert report.targets[0][0] == "the default over the best fixed set-up"
    assert any("No peer met the targets" in warning for warning in report.warnings)


async def test_a_window_bounds_what_is_held_and_sent():
    report = Report(benchmark="blocks")
    await blocks.run(report, prompt_len=64, entries=200, window=64, rounds=1)
    assert report.tables[1].rows[-1] == [12800, 576, 64, 63]


def test_a_decode_step_reads_every_weight_but_the_input_embeddings_and_norms(model):
    checkpoint = Checkpoint.open(model)
    operations, read = needs(checkpoint.config, tokens=0, streams=1, steps=0)
    assert (
        operations == read == pytest.approx(checkpoint.weight_bytes(1) - 10240 * 128 * 2, rel=0.002)
    )


def test_a_stream_reads_only_its_own_experts_and_fp8_leaves_the_head_whole():
    config = Checkpoint.open(str(tiny_model("qwen3_moe"))).config
    attention, router, experts, head = 128 * (2 * 256 + 128), 128 * 8, 2 * 3 * 128 * 128, 512 * 128
    layers = 2 * (attention + router + experts)
    assert needs(config, 0, 1, 0, layer_bytes=1) == (2 * (layers + head), layers + 2 * head)


def test_an_ideal_cache_computes_the_shared_prefix_and_each_turn_once():
    turns = [(0, 40, 9), (1, 60, 5), (0, 50, 5)]
    samples = [Sample(turn=t, prompt_tokens=p, output_tokens=o) for t, p, o in turns]
    assert routing.ideal(samples, shared=35) == 40 + (60 - 48) + (50 - 32)


def test_an_unknown_metric_is_an_error_not_zero():
    metrics = servers.Metrics(['# TYPE a_total counter\na_total{x="1"} 2\na_total{x="2"} 3\n'] * 2)
    assert (metrics("a_total"), metrics("a_total", x="1"), metrics("a_total", x="3")) == (10, 4, 0)
    with pytest.raises(BenchError, match="no metric b_total"):
        metrics("b_total")


async def test_a_server_that_cannot_start_is_reported_with_its_log():
    argv = [sys.executable, "-c", "raise SystemExit('no such model')"]
    with pytest.raises(BenchError, match=r"(?s)peer ended with status 1.*no such model"):
        async with servers.server("peer", argv, machine.cores()):
            pass


@pytest.mark.parametrize("start", ["10:01 WARNING", "WARNING", "warning:"])
async def test_what_a_server_warns_of_is_shown(start, capsys):
    argv = ["printf", f"10:00 INFO ready\n{start} slow kernels\n"]
    with servers.process("peer", argv, machine.cores()) as peer:
        await peer.finish()
        peer.show_warnings()
    assert capsys.readouterr().err == "peer warns: slow kernels\n"


async def test_a_process_is_pinned_and_its_children_end_with_it():
    code = "import os, subprocess; child = subprocess.Popen(['sleep', '600']);"
    code += "print([child.pid, *os.sched_getaffinity(0)], flush=True); os.read(0, 9); input()"
    with servers.process(
        "peer", [sys.executable, "-c", code], machine.cores(1), piped=True
    ) as peer:
        pid, *cores = await peer.ask(None)
        child = psutil.Process(pid)
    assert cores == machine.cores(1)

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(ended, "the child to end")


def test_a_peer_program_needs_its_model():
    with pytest.raises(BenchError, match="go together"):
        Peers(llama_server=Path(sys.executable)).contenders(Report(benchmark=""), "m", [0], 1, 8)
