import pytest

from benchmarks import machine


@pytest.fixture(autouse=True)
def pytest_stays_unpinned(monkeypatch):
    monkeypatch.setattr(machine, "keep_off", lambda cores: machine.cores())
