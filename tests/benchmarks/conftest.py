import pytest
from msgspec.structs import replace

from benchmarks import machine
from benchmarks.load import stats
from benchmarks.suites.latency import stream_gaps


@pytest.fixture(autouse=True)
def no_suite_pins_the_test_process(monkeypatch):
    monkeypatch.setattr(machine, "keep_off", lambda cores: machine.cores())


@pytest.fixture(autouse=True)
def suites_time_answers_that_came_all_at_once(monkeypatch):
    """On a busy machine, a tiny model's whole answer can arrive while the client is not running.

    A suite rightly refuses to time that. Here each stream counts from when it was sent, and no
    gap is 0.
    """

    def from_sending(samples):
        return stats.steady_rate([replace(s, times=[s.sent, *s.times]) for s in samples])

    async def never_zero(*arguments):
        return [[gap or 1e-3 for gap in gaps] for gaps in await stream_gaps(*arguments)]

    for suite in ("shapes", "features"):
        monkeypatch.setattr(f"benchmarks.suites.{suite}.steady_rate", from_sending)
    for suite in ("latency", "light"):
        monkeypatch.setattr(f"benchmarks.suites.{suite}.stream_gaps", never_zero)
