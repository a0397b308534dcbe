import pytest

from benchmarks import machine


@pytest.fixture(autouse=True)
def no_suite_pins_the_test_process(monkeypatch):
    monkeypatch.setattr(machine, "keep_off", lambda cores: machine.cores())
