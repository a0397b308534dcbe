"""The tuner's rules and its file, with made-up kernels that take made-up times."""

import fcntl
import json
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from engine.kernels.cuda import trial_run, tuner
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Rival, Shape, Tile
from engine.kernels.cuda.timings import default_path
from engine.kernels.cuda.trial_process import Ended
from engine.kernels.cuda.trials import Contest, Trial
from tests.support.devices import InThisProcess

CPU = torch.device("cpu")
SHAPES = [Shape("prompt", "made up", rows) for rows in (16, 32)]
DEFAULT, QUICK, SLOW, OTHER_BITS, TOO_LARGE = (Tile(16, 16, 4, stages) for stages in range(1, 6))
NEAR, WRONG, BROKEN = (Rival(name, torch.clone) for name in ("near", "wrong", "not finite"))
SECONDS = {DEFAULT: 10.0, QUICK: 8.0, SLOW: 12.0, NEAR: 5.0}
FACTORS = {OTHER_BITS: 1 + 2**-23, NEAR: 1.005, WRONG: 1.05, BROKEN: torch.nan}


class Bench:
    def __init__(self, path):
        self.path, self.choices, self.timed = path, [DEFAULT, SLOW, QUICK], []
        self.seconds = dict(SECONDS)

    def contest(self, shape):
        def trial(_):
            def run(kernels):
                self.last = shape, (choice := kernels.tuning.choose(shape, self.choices[0]))
                if choice == TOO_LARGE:
                    raise RuntimeError("out of resource: shared memory")
                return x * FACTORS.get(choice, 1.0)

            x = torch.ones(8)
            return Trial(x, run)

        return Contest(shape, self.choices, trial)

    def measure(self, call, _):
        call()
        self.timed.append(self.last)
        return self.seconds.get(self.last[1], 1.0)

    def tune(self, seconds=600, **named):
        kernels = TritonKernels(CPU)
        results = tuner.tune(kernels, seconds, self.path, **named)
        assert all(kernels.tuning.choose(r.shape, r.default) == r.winner for r in results)
        return results

    def winners(self, seconds=600):
        return [result.winner for result in self.tune(seconds)]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path / "cache" / "timings.json")
    monkeypatch.setattr(tuner, "contests", lambda _: [bench.contest(shape) for shape in SHAPES])
    monkeypatch.setattr(tuner, "TrialProcess", InThisProcess)
    monkeypatch.setattr(trial_run, "measure", bench.measure)
    return bench


def test_the_quickest_tile_with_the_default_s_bits_wins_and_is_timed_once(bench):
    bench.choices = [DEFAULT, OTHER_BITS, TOO_LARGE, SLOW, QUICK]
    first, _ = bench.tune()
    assert first.winner == QUICK
    assert first.outcomes[OTHER_BITS] == "gives other bits"
    assert "shared memory" in first.outcomes[TOO_LARGE]
    bench.timed.clear()
    assert bench.tune()[0] == first
    assert bench.timed == []


def failing(monkeypatch, choice, fault):
    """Returns the list of all the choices that are tried."""
    run, tried = InThisProcess.run, []

    def run_or_fail(self, contest, given):
        tried.append(given)
        return fault() if given == choice else run(self, contest, given)

    monkeypatch.setattr(InThisProcess, "run", run_or_fail)
    return tried


def crash(*_):
    raise Ended("crashed")


def test_a_choice_that_crashes_is_ruled_out_for_good_and_the_start_goes_on(
    bench, monkeypatch, caplog
):
    tried = failing(monkeypatch, SLOW, crash)
    assert bench.winners() == bench.winners() == [QUICK, QUICK]
    assert tried == [DEFAULT, SLOW, DEFAULT, QUICK, QUICK]
    assert "is ruled out: its trial for prompt made up rows=16 crashed" in caplog.text


def test_a_shape_whose_default_cannot_be_timed_keeps_it(bench, monkeypatch, caplog):
    tried = failing(monkeypatch, DEFAULT, crash)
    assert bench.winners() == tried == [DEFAULT, DEFAULT]
    assert "kernels are untried" not in caplog.text


@pytest.mark.parametrize("fault", ["memory", "no process", "interrupted"])
def test_a_fault_that_is_not_the_choice_s_own_is_not_held_against_it(bench, monkeypatch, fault):
    with monkeypatch.context() as patch:
        if fault == "interrupted":
            failing(patch, QUICK, sys.exit)
            with pytest.raises(SystemExit):
                bench.tune()
        else:
            failing(patch, QUICK, lambda: None)
            if fault == "no process":
                patch.setattr(tuner, "TrialProcess", crash)
            assert bench.winners() == [DEFAULT, DEFAULT]
    assert bench.winners() == [QUICK, QUICK]


def test_with_batch_invariance_a_rare_difference_is_found_in_a_small_result(monkeypatch):
    monkeypatch.setattr(trial_run, "CHECKED_VALUES", 8 * 300)
    calls = count()

    def run(kernels):
        differs = kernels.tuning.chosen[SHAPES[0]] == QUICK and next(calls) == 300
        return torch.ones(8) + differs

    contest = Contest(SHAPES[0], [DEFAULT, QUICK], lambda _: Trial(torch.ones(8), run))
    assert trial_run.run_trial(TritonKernels(CPU, True), contest, QUICK) == "gives other bits"


def test_a_lead_within_the_noise_keeps_the_default(bench):
    bench.seconds[QUICK] = 9.9
    assert bench.winners() == [DEFAULT, DEFAULT]


def test_a_rival_must_agree_and_win_and_the_log_tells_of_it(bench, caplog):
    caplog.set_level(logging.INFO)
    bench.choices = [DEFAULT, WRONG, BROKEN, NEAR, QUICK]
    assert bench.winners() == [NEAR, NEAR]
    assert "near against our prompt kernel, with the count of shapes: wins and is" in caplog.text
    assert "is off by 5.0% (2)" in caplog.text
    bench.choices.remove(NEAR)  # it has been uninstalled
    assert bench.winners() == [QUICK, QUICK]


def test_several_ranks_all_keep_a_library_s_matmul(bench):
    bench.choices, bench.seconds[NEAR] = [NEAR, QUICK], 20.0
    assert bench.tune(ranks=2) == []
    assert bench.winners() == [QUICK, QUICK]


def test_when_time_runs_out_every_shape_has_had_a_guess_and_the_next_start_goes_on(
    bench, monkeypatch, caplog
):
    monkeypatch.setattr(time, "monotonic", lambda: len(bench.timed))  # a second for each
    assert bench.winners(seconds=5) == [QUICK, DEFAULT]
    assert bench.timed[:4] == [(shape, tile) for shape in SHAPES for tile in (DEFAULT, SLOW)]
    assert "1 choices of kernels are untried" in caplog.text
    assert bench.winners(seconds=5) == [QUICK, QUICK]
    assert len(bench.timed) == 6


def test_ranks_that_start_together_time_each_choice_once(bench):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bench.winners, [600] * 4)) == [[QUICK, QUICK]] * 4
    assert len(bench.timed) == 6


def test_a_frozen_holder_of_the_file_costs_only_the_time_limit(bench):
    bench.tune()
    with bench.path.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert bench.winners(seconds=0.1) == [QUICK, QUICK]


@pytest.mark.parametrize(
    "content",
    [b"", b'{"version": 1, "outc', b"\xff\x00", b'{"version": 1, "outcomes": {"a": {"b": []}}}'],
)
def test_a_damaged_file_is_reported_and_replaced(bench, caplog, content):
    bench.path.parent.mkdir()
    bench.path.write_bytes(content)
    assert bench.winners() == [QUICK, QUICK]
    assert "is unreadable" in caplog.text
    assert len(json.loads(bench.path.read_text())["outcomes"]) == 2


def test_a_folder_that_cannot_be_written_gets_a_warning_and_the_timings_are_used(bench, caplog):
    bench.path.parent.touch()  # Root could write to a read-only folder, but not below a file.
    assert bench.winners() == [QUICK, QUICK]
    assert caplog.text.count("cannot be saved") == 1


def test_the_file_is_in_the_user_s_cache_folder_and_invariance_has_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert default_path(CPU, False).parent == tmp_path / ".cache/kvrelay/tuning"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))
    assert default_path(CPU, False).parent == tmp_path / "own/kvrelay/tuning"
    assert default_path(CPU, False) != default_path(CPU, True)
