"""The set-up scripts' decisions. A stand-in for .venv's Python records what they would install."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "setup.py", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("engine/kernel.cpp", "engine/model.py", "engine/_native.so", "kv_cache/sum.c"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def run(*words, **variables):
    return subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)


def test_serve_installs_once_and_again_only_when_the_build_is_stale(clone):
    program(clone / ".venv/bin/python", 'echo "$KVRELAY_MODEL: $*"')

    def installs():
        result = run(clone / "scripts/serve", "--port", "1")
        assert (
            result.stdout == "HuggingFaceTB/SmolLM2-360M-Instruct: -P -m kvrelay serve --port 1\n"
        )
        return [line.split()[-1] for line in result.stderr.splitlines() if "pip install" in line]

    assert installs() == ["torch==2.13.0", ".[mistral,s3,tiktoken,valkey]"]
    (clone / "engine/model.py").write_text("changed")
    assert not installs()
    for changed in ("engine/kernel.cpp", "pyproject.toml"):
        (clone / changed).write_text("changed")
        assert installs()
    (clone / "engine/_native.so").unlink()
    assert installs()
    assert not installs()


def test_a_missing_compiler_or_an_old_python_is_named(clone):
    assert "g++-0 is missing" in run(clone / "scripts/serve", CXX="g++-0").stderr
    old = program(clone / "python3.9", '[ "$1" = --version ] && echo Python 3.9.2')
    result = run(clone / "scripts/serve", PYTHON=old)
    assert result.returncode == 2
    assert f"Python 3.11 or later is needed, and {old} is Python 3.9.2" in result.stderr


@pytest.mark.parametrize(
    ("gpus", "cuda"), [("GPU 0: H100", None), ("GPU 0: H100", "13"), ("", None)]
)
def test_a_cpu_build_of_torch_is_replaced_only_on_a_machine_with_a_gpu(clone, gpus, cuda):
    program(clone / ".venv/bin/python", 'echo "$*"')
    program(clone / "bin/nvidia-smi", f"echo {gpus}")
    version = clone / ".venv/lib/python3.11/site-packages/torch/version.py"
    program(version, f"cuda: Optional[str] = {cuda!r}")
    path = f"{clone / 'bin'}:{os.environ['PATH']}"
    result = run(clone / "scripts/setup", PATH=path, KVRELAY_DEVICE="auto")
    assert result.returncode == 0
    assert ("torch===2.13.0" in result.stderr) == bool(gpus and not cuda)


def bare_machine(clone, user, *programs):
    """A PATH with the shell's own tools, and stand-ins for these programs."""
    folder = clone / "bin"
    program(folder / "id", f"echo {user}")
    for name in ("bash", "dirname", "sort", "xargs", "echo", "cp"):
        (folder / name).symlink_to(shutil.which(name))
    for name in programs:
        program(folder / name, "")
    program(clone / "scripts/setup", "echo the slow part began >&2; exit 1")
    return str(folder)


def test_all_that_the_tests_lack_is_named_before_anything_slow_begins(clone):
    result = run(clone / "scripts/test", PATH=bare_machine(clone, 1000, "git", "etcd"))
    assert result.returncode == 2
    _, debian, conda, promtool = result.stderr.splitlines()
    assert "sudo apt-get install build-essential ccache chromium" in debian and " git" not in debian
    assert "micromamba" in conda and "valkey-server" in conda and "etcd" not in conda
    assert "promtool" in promtool


def test_root_gets_the_systems_packages_installed(clone):
    present = "cc c++ ccache git ip ss mount nft openssl nsenter setpriv taskset unshare micromamba"
    path = bare_machine(clone, 0, *present.split())
    installs = f'[ "$1" = update ] || cp {path}/git {path}/chromium'
    program(clone / "bin/apt-get", f'echo "$*"; {installs}')
    result = run(clone / "scripts/tools", "--system", PATH=path)
    assert result.returncode == 0, result.stderr
    assert result.stdout == "update -qq\ninstall -qq --no-install-recommends chromium\n"
