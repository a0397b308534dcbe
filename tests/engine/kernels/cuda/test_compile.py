"""Every kernel that real models launch compiles for real GPUs, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ahead_of_time import SHARED_BYTES

ROOT = Path(__file__).parents[4]


@pytest.fixture(scope="module")
def reports():
    """From processes of their own, since this one has Triton's interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.ahead_of_time"]
    runs = {
        arch: subprocess.Popen(
            [*command, str(arch)], cwd=ROOT, env=environment, stdout=subprocess.PIPE
        )
        for arch in (80, 90)
    }
    outputs = {arch: run.communicate()[0] for arch, run in runs.items()}
    assert [run.returncode for run in runs.values()] == [0, 0]
    return {arch: list(map(json.loads, text.splitlines())) for arch, text in outputs.items()}


@pytest.mark.parametrize("arch", [80, 90])
def test_every_kernel_compiles_within_the_shared_memory(reports, arch):
    source = "".join(path.read_text() for path in (ROOT / "engine/kernels/cuda").glob("*.py"))
    launched = set(re.findall(r"launch\(\s*(_\w+),", source))
    assert {kernel["name"] for kernel in reports[arch]} == launched
    for kernel in reports[arch]:
        assert kernel["shared"] <= SHARED_BYTES[arch], kernel
        assert kernel["stack"] == 0, kernel  # or it spills registers
        if kernel["name"] in ("_attend", "_attend_piece", "_multiply"):
            assert kernel["tensor_cores"], kernel
            one_turn = "DEPTH" in kernel and kernel["INPUTS"] <= kernel["DEPTH"]
            assert kernel["pipelined"] or one_turn, kernel
