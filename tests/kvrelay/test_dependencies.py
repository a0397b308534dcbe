"""pyproject.toml declares all that the source imports, and gives each a range."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = {file.parent.name for file in ROOT.glob("*/__init__.py")}


def declared(with_dev):
    project = PYPROJECT["project"]
    extras = [
        own for name, own in project["optional-dependencies"].items() if with_dev or name != "dev"
    ]
    found = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    return {
        canonicalize_name(each.name): each.specifier for each in found if each.name != "kvrelay"
    }


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_range_has_both_ends_and_holds_the_pinned_release():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.partition(";")[0].split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in pins.items()}
    for name, allowed in declared(with_dev=True).items():
        assert {each.operator for each in allowed} in ({">=", "<"}, {"=="}), name
        assert pins[name] in allowed, name


def test_every_library_that_the_source_imports_is_declared():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    files.remove(ROOT / "benchmarks/workers/openvino_peer.py")  # It runs in the peer's own Python.
    modules = {module for file in files for module in imported(file)}
    # pydantic pins its own core.
    libraries = modules - PACKAGES - sys.stdlib_module_names - {"pydantic_core"}
    owners, ours = packages_distributions(), declared(with_dev=False).keys()
    assert "torch" in libraries
    assert not [name for name in libraries if not ours & set(map(canonicalize_name, owners[name]))]


def test_every_package_is_installed_copied_into_the_image_and_checked():
    tools = PYPROJECT["tool"]
    assert {
        name.rstrip("*") for name in tools["setuptools"]["packages"]["find"]["include"]
    } == PACKAGES
    assert set(tools["mypy"]["packages"]) == set(tools["importlinter"]["root_packages"]) == PACKAGES
    assert {f"!{name}" for name in PACKAGES} <= set((ROOT / ".dockerignore").read_text().split())
