"""scripts/gpu-check, as far as it goes without a GPU."""

import os
import subprocess
import sys
from importlib import metadata
from zipfile import ZipFile

import pytest
import torch

from benchmarks.gpu import measure
from benchmarks.load import search, trial
from benchmarks.report.results import Report
from benchmarks.suites import gpu, shapes
from tests.gpu_check import libraries
from tests.gpu_check.runner import ROOT, read_report

LACKING = ["transformers", "fastapi", "starlette", "uvloop", "websockets", "nixl", "typer"]


def gpu_check(*words, **environment):
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""} | environment
    del environment["TRITON_INTERPRET"]  # pytest sets it, but a user does not
    command = [ROOT / "scripts/gpu-check", *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_dry_run_needs_only_the_engines_libraries_and_says_what_it_skipped(tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({LACKING}))"
    hide += f"""
from importlib import metadata
found = metadata.distributions
metadata.distributions = lambda **of: () if of.get("name") in {LACKING} else found(**of)"""
    (tmp_path / "sitecustomize.py").write_text(hide)
    run = gpu_check("--dry-run", PYTHONPATH=str(tmp_path), PIP_NO_INDEX="1")
    assert run.returncode == 0, run.stdout + run.stderr
    for text in [
        "figures mean nothing",
        "| decode, 1 stream |",
        "| prefill, 20 tokens |",
        "Skipped the comparison with transformers",
        "Skipped the servers, which need fastapi, ",
        "Tests: 0 passed, 0 failed.",
        "Skipped a test that needs an NVIDIA GPU",
    ]:
        assert text in run.stdout
    assert "tests.engine.kernels.cuda" not in run.stdout.partition("Tests: ")[2]


async def test_real_servers_are_timed_beside_the_limits_and_the_bare_runner(monkeypatch):
    monkeypatch.setattr(trial, "LENGTH", 0)
    monkeypatch.setattr(search, "DOUBLINGS", 0)
    sizes = gpu.DRY._replace(targets={"ttft": 600_000})
    monkeypatch.setattr(gpu, "DRY", sizes)
    monkeypatch.setattr(shapes, "steady_rate", lambda samples: float(len(samples)))
    await gpu.run(report := Report(benchmark=""), "moe", "fp8", rounds=1, dry_run=True)
    assert [what.partition(": ")[2] for what, *_ in report.targets] == [
        *("of the memory limit", "of the matmul peak", "of the bare runner"),
        *["cost of identical tokens"] * 3,
        "hand-off, of the first token",
    ]
    [[server, first_token, *figures]] = report.tables[-1].rows
    assert server == "kvrelay, 1 + 1" and first_token.median > 0 and figures[-1] > 0
    assert any("vLLM is not measured" in warning for warning in report.warnings)


@pytest.fixture
def without_msgspec(monkeypatch):
    monkeypatch.setattr(libraries, "is_installed", lambda name: name not in ("msgspec", "kvrelay"))


def test_only_the_wheels_of_missing_libraries_are_unpacked(tmp_path, without_msgspec):
    (wheels := tmp_path / "wheels").mkdir()
    for name in ("msgspec", "psutil"):
        with ZipFile(wheels / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    libraries.unpack(into := tmp_path / "unpacked", wheels)
    assert [path.name for path in into.glob("*.py")] == ["msgspec.py"]
    (stand_in,) = metadata.distributions(path=[str(into)])
    assert (stand_in.name, stand_in.version) == ("kvrelay", metadata.version("kvrelay"))


def test_without_a_network_it_says_how_to_bring_the_wheels(
    tmp_path, without_msgspec, monkeypatch, capsys
):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    libraries.unpack(tmp_path, tmp_path / "absent")
    printed = capsys.readouterr()
    assert "Fetching msgspec into" in printed.out and "gpu-check --download 3." in printed.err


def test_without_a_gpu_it_says_so():
    run = gpu_check()
    assert run.returncode == 2
    assert "finds no NVIDIA GPU" in run.stderr


def test_the_peer_decodes_the_same_workload():
    assert measure.transformers_decode_rate(measure.DRY, measure.Timer(torch.device("cpu"), 1)) > 0


def test_a_missing_library_is_a_skip_but_a_missing_module_of_ours_is_a_failure():
    outcomes, skips = read_report("""<suite><testcase name="a"/>
        <testcase name="b"><failure>assert 1 == 2</failure></testcase>
        <testcase name="c"><error>No module named 'nixl'</error></testcase>
        <testcase name="d"><error>No module named 'engine.gone'</error></testcase></suite>""")
    assert outcomes == {"passed": 1, "failed": 2}
    assert skips == {"c, which needs nixl": 1}
