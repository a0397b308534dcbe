import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from benchmarks.cli import SUITES, app, drive
from benchmarks.command import command, publishable
from benchmarks.errors import BenchError
from benchmarks.load import search, trial
from benchmarks.load.client import until
from benchmarks.options import Workload
from benchmarks.report.results import Repeats, Report
from benchmarks.servers import free_port
from tests.support.cluster import KVRELAY
from tests.support.fake_openai import fake_openai


async def test_a_run_prints_a_table_and_saves_json_and_one_safe_page(tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("one\ntwo\nthree\nfour\n")
    async with fake_openai(fault="status") as fake:
        words = f"""--base-url {fake.url}/v1/ --api-key hunter2 --dataset-name custom --markdown
            --dataset-path {prompts} --custom-output-len 5 --goodput ttft:60000 tpot:60000
            --num-warmups 0 --result-dir {tmp_path} --result-filename run.json"""
        process = await asyncio.create_subprocess_exec(
            *KVRELAY, "bench", *words.split(), stdout=subprocess.PIPE
        )
        printed = (await process.communicate())[0].decode()
    assert fake.headers[0]["Authorization"] == "Bearer hunter2"
    assert "| output tokens | 10 |" in printed and "| within targets, % | 50.0 |" in printed
    saved, page = ((tmp_path / f"run.{kind}").read_text() for kind in ("json", "html"))
    result = json.loads(saved)
    assert result["format_version"] == 1 and result["machine"]["cores"] and result["versions"]
    assert result["settings"]["dataset_path"] == "prompts.txt"
    assert len(result["data"]["requests"]) == 4
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 5
    assert "no room" in page and "<script" not in page
    for private in ("hunter2", str(tmp_path)):
        assert private not in saved + page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "No answer to GET /v1/models"),
        ("--model m --num-prompts 2", "Every request failed"),
        ("--goodput ttft:fast", "--goodput takes"),
        ("--port 1", "either --base-url, or --host and --port"),
        ("--search", "--search needs --goodput"),
        ("--model m --search --goodput ttft:9 --num-prompts 5", "needs at least 10"),
        ("--length-scale 2", "--length-scale applies only to"),
        ("--request-rate 0", "--request-rate must be a number above 0"),
        ("--dataset-name azure", "needs --dataset-path"),
        ("--dataset-name azure --dataset-path missing.csv", "Cannot read missing.csv"),
        ("--extra-body [1]", "must be a JSON object"),
        ("compare", "before `compare`"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(words, message):
    url = f"http://127.0.0.1:{free_port()}"
    result = CliRunner().invoke(app, ["--base-url", url, "--no-save-result", *words.split()])
    assert result.exit_code == 2
    assert message in result.stderr and result.stderr.count("\n") == 1


async def test_a_search_sizes_its_trial_by_the_rate_and_sends_only_new_prompts(monkeypatch):
    monkeypatch.setattr(search, "DOUBLINGS", 0)
    monkeypatch.setattr(trial, "LENGTH", 0.02)  # of a target that no slow machine misses
    monkeypatch.setattr(trial, "queue_grows", lambda *given: False)
    report, workload = Report(benchmark=""), Workload(num_prompts=10, random_output_len=2)
    async with fake_openai(delay=0.1) as fake:
        await drive(report, workload, fake.url, goodput=["ttft:50000"], search=True)
    [entry] = report.data["trials"]
    assert entry["passed"] and entry["rate"] == report.data["goodput"]
    assert len(report.data["requests"]) == entry["requests"] > entry["rate"]
    assert len({str(body["prompt"]) for body in fake.bodies}) == len(fake.bodies)


def test_a_long_run_saves_what_it_has_measured_as_it_goes(tmp_path, monkeypatch):
    async def benchmark(report):
        report.data["bests"] = [7]
        await until((tmp_path / "run.json").exists, "the file")
        seen.append(json.loads((tmp_path / "run.json").read_text()))

    seen = []
    monkeypatch.setattr("benchmarks.command.SAVE_SECONDS", 0.01)
    (program := typer.Typer()).command()(command("long", benchmark))
    CliRunner().invoke(program, ["--result-dir", str(tmp_path), "--result-filename", "run"])
    assert seen[0]["cut_short"] and seen[0]["data"] == {"bests": [7]}
    assert not json.loads((tmp_path / "run.json").read_text())["cut_short"]


def test_host_and_port_name_the_server():
    port = free_port()
    result = CliRunner().invoke(app, f"--host 127.0.0.1 --port {port} --no-save-result".split())
    assert f"127.0.0.1:{port}" in result.stderr


@pytest.mark.parametrize(("ending", "status"), [("error", 2), (signal.SIGTERM, 143)])
def test_a_run_that_is_cut_short_keeps_what_it_had_measured(tmp_path, ending, status):
    async def benchmark(report):
        report.table("Speeds", "engine", "first", "second").append(["a", Repeats([7]), Repeats()])
        if ending == "error":
            raise BenchError("A server ended.")
        signal.raise_signal(ending)
        await asyncio.sleep(60)

    (program := typer.Typer()).command()(command("cut", benchmark))
    words = ["--result-dir", str(tmp_path), "--result-filename", "run", "--markdown"]
    result = CliRunner().invoke(program, words)
    assert result.exit_code == status
    assert "| a | 7 | - |" in result.stdout and "cut short" in result.stdout
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["cut_short"] and saved["tables"][0]["rows"][0][1] == {"values": [7]}


def test_every_benchmark_is_listed_and_none_is_loaded_before_it_is_used():
    listed = CliRunner().invoke(app, ["--help"]).stdout
    assert all(f" {name} " in listed for name in (*SUITES, "soak"))
    code = "import sys, benchmarks.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "matplotlib", "aiohttp", "numpy"} & set(loaded)


@pytest.mark.parametrize(
    ("setting", "saved"),
    [
        (Path("/home/me/trace.csv"), "trace.csv"),
        ("/home/me/model", "model"),
        ("org/model", "org/model"),
        ("/v1/chat/completions", "/v1/chat/completions"),
        ("--disk-cache=/var/kv --seed 1", "--disk-cache=kv --seed 1"),
        ("peer=http://me:secret@host:80/v1?key=secret", "peer=http://host:80/v1"),
    ],
)
def test_saved_settings_hold_no_paths_and_no_passwords(setting, saved):
    assert publishable(setting) == saved
