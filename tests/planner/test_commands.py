import asyncio
import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from pytest import approx
from typer.testing import CliRunner

from benchmarks.load import search
from benchmarks.load.client import Sample
from benchmarks.load.generator import Run
from benchmarks.load.workloads import Piece, Session, Turn
from benchmarks.options import Workload
from benchmarks.report.results import Report
from planner.accuracy import confirmed
from planner.advice import verdict
from planner.cli import app
from planner.profile import save
from planner.simulation import Topology
from tests.support.checkpoints import tiny_model
from tests.support.profiles import profile_of

LONG = "--input-len 400 --output-len 8 --search-steps 4"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(profile_of(), tmp_path / "profile.json")
    return tmp_path


def plan(words, *, status=0):
    result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def said(words):
    return " ".join(plan(words).stdout.split())


def test_tight_gaps_call_for_a_split_and_every_output_names_its_source(folder):
    save(profile_of(source="data sheet", model="<b>m</b>"), folder / "profile.json")
    words = f"{LONG} --nodes 4 --chunks 64 --goodput ttft:800 itl:20 --result-filename r"
    printed = said(f"{words} --output-len 24 --disaggregate always")
    saved, page = ((folder / f"bench-results/r.{kind}").read_text() for kind in ("json", "html"))
    for output in (printed, saved, page):
        assert "Disaggregate: run 3 prefill + 1 decode." in output
        assert "Simulated, from data-sheet figures, not measurements" in output
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 2 and "<b>" not in page
    rates = {r["prefill"]: r["rate"] for r in json.loads(saved)["data"]["simulated_goodput"]}
    assert 0 < rates[1] < rates[2] < rates[3] > rates[0] > 0


def test_the_default_is_told_the_targets_and_a_measured_profile_gives_a_range(folder):
    save(profile_of(spread=(0.7, 1.4), drift=0.3), folder / "profile.json")
    printed = said(f"{LONG} --nodes 2 --goodput ttft:1000 itl:80 --result-filename r")
    assert "Start with --prefill " in printed and "--ttft-target 1000 --itl-target 80." in printed
    assert "drifted by 30%" in printed and "took 70% to 140% of their usual time" in printed
    data = json.loads((folder / "bench-results/r.json").read_text())["data"]
    low, high = data["simulated_range"]
    assert 0 < low < max(each["rate"] for each in data["simulated_goodput"]) < high


@pytest.mark.parametrize("mode", ["auto", "always"])
def test_without_a_node_count_it_finds_the_fewest_that_carry_the_rate(folder, mode):
    words = "--input-len 400 --output-len 2 --search-steps 1 --request-rate 2.5 --chunks 512"
    words += f" --goodput ttft:1000 --disaggregate {mode}"
    assert "The fewest nodes that carry 2.50" in said(f"{words} --result-filename r")
    rows = json.loads((folder / "bench-results/r.json").read_text())["tables"][0]["rows"]
    fewest = min(nodes for _, nodes in rows)
    assert "does not carry" in said(f"{words} --nodes {fewest - 1} --no-save-result")


def test_a_difference_of_one_step_is_no_reason_to_disaggregate():
    split, whole = Topology(1, 1, 512), Topology(0, 2, 64)
    assert verdict({split: 1.1}, {whole: 1.0}, "t", 1.1).startswith("Too close to call")
    assert verdict({split: 1.0}, {whole: 1.2}, "t", 1.1).startswith("Stay colocated")
    assert verdict({split: 0.0}, {whole: 0.0}, "t", 1.1).startswith("No topology")
    assert verdict({}, {whole: 1.0}, "t", 1.1).startswith("One node cannot be split")


def test_the_default_keeps_its_prefill_nodes_unless_they_clearly_cost_goodput():
    split, whole = Topology(1, 1, 512, True), Topology(0, 2, 512, True)
    assert "--prefill 1 --decode 1" in verdict({split: 1.0}, {whole: 1.1}, "t", 1.1)
    assert "--prefill 0 --decode 2" in verdict({split: 1.0}, {whole: 1.2}, "t", 1.1)


def test_a_fleet_comparison_rests_on_trials_that_passed_and_failed(folder):
    save(profile_of(drift=0.3), folder / "profile.json")
    words = "compare --profile profile.json --nodes 2 --workloads short --length-scale 0.05"
    words += " --ttft-target 100 --gap-targets 30,60 --search-steps 2 --result-filename r"
    printed = said(words)
    assert "2 nodes, simulated: the default over the best fixed set-up" in printed
    assert "drifted by 30%" in printed
    report = json.loads((folder / "bench-results/r.json").read_text())
    cells, trials = report["data"]["cells"], report["data"]["trials"]
    default = {(gap, round(rate, 6)): ok for _, name, gap, rate, ok, _ in trials if "auto" in name}
    for cell in cells:
        assert default[cell["gap_ms"], round(cell["default"], 6)]
        assert not default[cell["gap_ms"], round(cell["default"] * 2**0.5, 6)]
    best_fixed = max(rate for _, name, _, rate, ok, _ in trials if ok and "auto" not in name)
    assert [cell["gap_ms"] for cell in cells] == [60, 30] and cells[0]["fixed"] == best_fixed
    assert any(name == "1 prefill + 1 decode" for _, name, *_ in trials)


def test_a_file_of_prompts_is_counted_in_tokens(folder):
    (folder / "prompts.txt").write_text("hello there\n" * 3)
    words = f"speed --dataset-name custom --dataset-path prompts.txt --tokenizer {tiny_model()}"
    printed = plan(f"{words} --output-len 5 --markdown --no-save-result").stdout
    assert "| requests answered | 3 |" in printed and "| output tokens | 15 |" in printed


def test_accuracy_is_judged_against_the_rates_that_passed_and_failed(folder):
    def judged(passed, failed, bound=100):
        trials = [
            {"server": server, "rate": rate, "targets_ms": {"ttft": 800}, "passed": good}
            for server, rate, good in [
                ("disaggregated (1+1 nodes)", 2 * failed, False),
                ("disaggregated (1+1 nodes)", failed, False),
                ("disaggregated (1+1 nodes)", passed, True),
                ("disaggregated (1+1 nodes)", passed / 2, True),
                ("colocated (2 nodes, chunks of 8)", bound, False),
                ("colocated (1 node, chunks of 8)", passed, True),
                ("llama.cpp", passed, True),
            ]
        ]
        settings = asdict(Workload(num_prompts=20, random_output_len=8))
        settings |= {"cores": 2, "model": "made-up", "request_rate": "inf"}
        saved = {"format_version": 1, "benchmark": "compare", "settings": settings}
        (folder / "c.json").write_text(json.dumps(saved | {"data": {"trials": trials}}))
        plan("accuracy --profile profile.json --result c.json --result-filename r")
        return json.loads((folder / "bench-results/r.json").read_text())

    report = judged(40, 90)
    [[*_, passed, failed, simulated, error]] = report["tables"][0]["rows"]
    assert (passed, failed, error) == approx((40, 90, 100 * (simulated / 60 - 1)))
    assert report["targets"][0][-1] == "MISSED" and len(report["warnings"]) == 1
    [[*_, passed, failed, _, error]] = report["tables"][1]["rows"]
    assert (passed, failed, error) == (None, 100, 0)
    assert judged(simulated, simulated * 1.1)["targets"][0][-1] == "met"
    past_a_bound = judged(simulated, simulated * 1.1, bound=0.5)
    assert past_a_bound["targets"][0][-1] == "MISSED"
    assert "with one bound, 1 are over" in past_a_bound["verdict"]


def test_a_measured_goodput_does_not_rest_on_one_spoilt_trial(monkeypatch):
    rates = []

    async def play(client, sessions, **options):
        rates.append(rate := round(1 / sessions[1].at))
        seconds = 9 if rate > 8 or len(rates) == 1 else 0.01
        samples = [Sample(planned=s.at, ended=s.at + seconds, counted=True) for s in sessions]
        return Run(samples, requests=len(samples), end=99)

    def source(count):
        return [Session((Turn((Piece(at, 1),), 1),), at=at) for at in range(count)]

    monkeypatch.setattr(search, "play", play)
    ladder = search.Ladder(report := Report(benchmark=""), "node", None, source, steps=1)
    assert ladder.rate(asyncio.run(confirmed(ladder, {"ttft": 100}, start=2))) == 8
    assert rates.count(16) == 2
    assert report.warnings == ["node failed at 4.00 arrivals a second, and then passed."]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nodes 2", "Give latency targets"),
        ("--goodput ttft:500", "Give --nodes, or the load"),
        ("--goodput ttft:500 --profile none.json", "Measure one with `kvrelay plan profile"),
        ("--goodput ttft:500 --nodes 2 --input-len 5000", "longer than the nodes' 2,048 tokens"),
        ("--goodput ttft:500 --nodes 2 --num-prompts 5", "at least 10"),
        ("--goodput ttft:500 --chunks x", "--chunks takes"),
        ("--goodput ttft:500 --routing-policy best", "must be one of"),
        ("--goodput ttft:1 --request-rate 1 --num-prompts 10 --chunks 8", "not even 256 nodes"),
        ("datasheet --model m --tflops 100", "Give --gpu"),
        ("datasheet --model m --gpu h100 --memory 0", "--memory must be above 0"),
        ("datasheet --model ./none --gpu h100", "is not a folder"),
        ("compare --nodes 1", "--nodes of 2 or more"),
        ("compare --workloads code", "needs --traces"),
        ("accuracy", "Give --timed-steps, or"),
        ("accuracy --timed-steps --result c.json", "takes no --result"),
        ("accuracy --profile profile.json --result profile.json", "is not a result of"),
        ("accuracy --profile profile.json --profile profile.json", "same number of cores"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(words, message):
    last = plan(f"{words} --no-save-result", status=2).stderr.splitlines()[-1]
    assert last.startswith("kvrelay plan: ") and message in last


def test_the_command_line_loads_no_simulator():
    heavy = "{'torch', 'numpy', 'engine.scheduler', 'planner.simulation'}"
    code = f"import sys, planner.cli; sys.exit(bool({heavy} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
