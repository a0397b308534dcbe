"""Brings kvrelay's smaller dependencies to an interpreter that has only torch, Triton and numpy.

It imports nothing but the standard library.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

from tests.gpu_check.runner import ROOT

WHEELS = ROOT / ".wheels"
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_TOO_LARGE = ("torch", "numpy", "nixl")
_FOR_TESTS = ("httpx", "openai", "pytest", "pytest-asyncio", "pytest-timeout")


def dependencies() -> list[str]:
    names = (re.split(r"[^\w-]", line)[0] for line in _PROJECT["dependencies"])
    return [name for name in names if name not in _TOO_LARGE]


def is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def download(names: list[str], folder: Path, python: str | None = None) -> bool:
    """With what they depend on, for that version of Python. Returns whether pip could."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--retries=1", f"--dest={folder}", f"--constraint={ROOT / 'constraints.txt'}"]
    command += [f"--python-version={python}"] if python else []
    return subprocess.run([*command, *names]).returncode == 0


def unpack(into: Path, wheels: Path = WHEELS) -> None:
    """Without `wheels`, pip fetches them. A library that is installed is kept, at any version."""
    lacking = [name for name in (*dependencies(), *_FOR_TESTS) if not is_installed(name)]
    if lacking and not wheels.is_dir():
        print(f"Fetching {', '.join(lacking)} into a temporary folder.")
        if not download(lacking, wheels := into / ".wheels"):
            version = "{}.{}".format(*sys.version_info)
            print(
                "gpu-check: pip could not fetch them. Where there is a network, run "
                f"`scripts/gpu-check --download {version}`, and copy its .wheels into this clone.",
                file=sys.stderr,
            )
    for wheel in wheels.glob("*.whl"):
        if not is_installed(wheel.name.partition("-")[0]):
            with ZipFile(wheel) as archive:
                archive.extractall(into)
    if not is_installed("kvrelay"):  # It runs from the clone, but its servers read their version.
        version = _PROJECT["version"]
        (info := into / f"kvrelay-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: kvrelay\nVersion: {version}\n")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("--download", nargs="?", metavar="PYTHON_VERSION")
    parser.add_argument("--unpack", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.unpack:
        unpack(options.unpack)
    elif download([*dependencies(), *_FOR_TESTS], WHEELS, options.download):
        print(f"Copy {WHEELS} to the GPU machine, along with this clone.")
    else:
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
