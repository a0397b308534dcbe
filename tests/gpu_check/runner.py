"""Runs the tests that are marked `gpu`, and tells what could not run from what failed."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]


def gpu_test_files() -> list[Path]:
    """Only these are collected, since most others import what a GPU machine may lack."""
    marked = re.compile(r"mark\.gpu\b|def test_\w+\([^)]*\bdevice\b")
    return sorted(f for f in (ROOT / "tests").rglob("test_*.py") if marked.search(f.read_text()))


def run_tests(words: list[str], seconds: float, workers: int) -> tuple[Counter[str], Counter[str]]:
    """How many "passed" and "failed", and how many were skipped for each reason.

    `words` are pytest's files and options.
    """
    if find_spec("pytest") is None:
        return Counter(), Counter(["the tests, since pytest is not installed"])
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        command = [sys.executable, "-m", "pytest", *words]
        command += ["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
        command += ["-p", "no:cacheprovider", f"--basetemp={folder}/tests", f"--junitxml={report}"]
        # Only our own plugins, whatever else this machine has installed.
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        for plugin in ("pytest_timeout", "pytest_asyncio.plugin"):
            if find_spec(plugin.partition(".")[0]):
                command += ["-p", plugin]
        if workers > 1 and find_spec("xdist"):  # most of the time goes into compiling and starting
            command += ["-p", "xdist.plugin", f"-n{workers}", "--dist=worksteal"]
            environment["OMP_NUM_THREADS"] = "2"
        try:
            status = subprocess.run(command, cwd=ROOT, env=environment, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            return Counter(["failed"]), Counter([f"the tests that were left after {seconds:.0f} s"])
        if status not in (0, 1) or not report.exists():
            return Counter(["failed"]), Counter([f"the tests that pytest left at status {status}"])
        return read_report(report.read_text())


def read_report(xml: str) -> tuple[Counter[str], Counter[str]]:
    outcomes, skips = Counter[str](), Counter[str]()
    for case in ElementTree.fromstring(xml).iter("testcase"):
        faults = [part.text or "" for part in case if part.tag in ("failure", "error")]
        skipped = case.find("skipped")
        lacking = re.search(r"(?:No module named '|Error: import of )(\w+)", "".join(faults))
        if lacking and not (ROOT / lacking[1]).exists():
            skips[f"{case.get('name')}, which needs {lacking[1]}"] += 1
        elif faults:
            outcomes["failed"] += 1
        elif skipped is not None:
            skips[f"a test that {skipped.get('message')}"] += 1
        else:
            outcomes["passed"] += 1
    return outcomes, skips
