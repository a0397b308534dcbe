"""Chooses each shape's tiles, or a rival's kernel, by timing them at start-up.

A tile counts only if it gives the default tile's very bits, so that with batch invariance two nodes
agree however their timings came out.
"""

import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.cuda.launch import ceil_div
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Choice, Rival, Shape
from engine.kernels.cuda.timings import Outcome, Timings, default_path
from engine.kernels.cuda.trials import Contest, contests

logger = logging.getLogger(__name__)

_MARGIN = 0.98
"""A choice must take less than this share of the default's time, or its lead may be noise."""
_TOLERANCE = 0.02
"""How far a rival may be from our result, as a share of its norm. bf16 rounds by up to 0.004."""
CHECKED_VALUES = 1 << 21
"""Rounding to bf16 hides all but one in 2^16 differences in a sum's last bit, so compare many."""


class Result(NamedTuple):
    shape: Shape
    default: Choice
    winner: Choice
    outcomes: dict[Choice, Outcome | None]
    """None for a choice that there was no time for."""

    def __str__(self) -> str:
        def show(outcome: Outcome | None) -> str:
            return f"{outcome * 1e6:.1f} us" if isinstance(outcome, float) else outcome or "untried"

        tried = "; ".join(f"{choice}: {show(each)}" for choice, each in self.outcomes.items())
        return f"{self.shape}: {self.winner} ({tried})"


def tune(
    kernels: TritonKernels, seconds: float, path: Path | None = None, *, ranks: int = 1
) -> list[Result]:
    """Choose for every shape that the kernels have been called with, and log the choices.

    It starts no trial after `seconds`, and a later call goes on with those that are left. Call it
    before graphs are captured. A step may have to compile what it chose, so rehearse again after.
    """
    deadline, entered = time.monotonic() + seconds, contests(kernels)
    if ranks > 1:  # They must round a router's logits alike, so none of them may leave cuBLAS.
        entered = [each for each in entered if not isinstance(each.choices[0], Rival)]
    timings = Timings(path or default_path(kernels.device, kernels.tuning.batch_invariant))
    with timings.turn(deadline):
        for contest, choice in _in_rounds(entered):
            if time.monotonic() < deadline:
                _try_once(kernels, contest, choice, timings)
    results = [_judge(each, timings.outcomes.get(str(each.shape), {})) for each in entered]
    kernels.tuning.chosen.update({r.shape: r.winner for r in results if r.winner != r.default})
    _log(results, timings.path)
    return results


def _in_rounds(entered: list[Contest]) -> Iterator[tuple[Contest, Choice]]:
    """Each shape gets its default and its best guess before any gets a second guess."""
    for contest in entered:
        for choice in contest.choices[:2]:
            yield contest, choice
    for place in range(2, max((len(contest.choices) for contest in entered), default=0)):
        for contest in entered:
            if place < len(contest.choices):
                yield contest, contest.choices[place]


def _try_once(kernels: TritonKernels, contest: Contest, choice: Choice, timings: Timings) -> None:
    known, name = timings.outcomes.setdefault(str(contest.shape), {}), str(choice)
    if name in known:
        return
    if choice != contest.choices[0]:  # If it crashes or hangs, the next start leaves it out.
        known[name] = "did not end its trial"
        timings.save()
    try:
        known[name] = _try(kernels, contest, choice)
    except torch.OutOfMemoryError:  # Another start may have more room.
        logger.warning("Too little memory to try %s for %s.", choice, contest.shape)
        known.pop(name, None)
    except Exception as error:  # A tile may not fit the GPU, and a rival may refuse the shape.
        known[name] = f"fails with {shorten(repr(error), 200)}"
    timings.save()
    if kernels.device.type == "cuda":
        torch.cuda.synchronize(kernels.device)  # If CUDA is broken now, blame no later choice.


def _try(kernels: TritonKernels, contest: Contest, choice: Choice) -> Outcome:
    default, device = contest.choices[0], kernels.device
    source = torch.Generator(device).manual_seed(0)
    x, run = contest.trial(source)
    usual, tried = (_with_choice(kernels, contest.shape, each) for each in (default, choice))
    if choice == default:
        run(usual)
        return measure(lambda: run(usual), device)

    exact = not isinstance(choice, Rival) and not isinstance(default, Rival)
    draws = ceil_div(CHECKED_VALUES, run(usual).numel()) if exact else 1
    run(tried)  # compiles it
    for _ in range(min(draws, 64)):
        x.normal_(generator=source)
        with _never_waiting(device):
            result = run(tried)
        if fault := _fault(result, run(usual), exact):
            return fault
    return measure(lambda: run(tried), device)


def _with_choice(kernels: TritonKernels, shape: Shape, choice: Choice) -> TritonKernels:
    other = copy(kernels)
    other.tuning = replace(kernels.tuning, chosen={shape: choice}, seen={})
    return other


def _fault(result: Tensor, expected: Tensor, exact: bool) -> str | None:
    if exact:
        same = torch.equal(result.view(torch.uint8), expected.view(torch.uint8))
        return None if same else "gives other bits"
    error = float((result - expected).norm() / expected.norm())
    return None if error <= _TOLERANCE else f"is off by {error:.1%}"


@contextmanager
def _never_waiting(device: torch.device) -> Iterator[None]:
    """A call that waits for the GPU could not be in a graph, nor in a step that runs ahead."""
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # torch calls the check a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def measure(call: Callable[[], object], device: torch.device) -> float:
    """The least of several calls' seconds on the GPU, each with a cold L2 cache, as in a step."""
    if device.type != "cuda":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    # Reading this much also keeps the GPU busy while the host enqueues the call.
    other_data = torch.empty(128 << 20, device=device)
    cuda: Any = torch.cuda  # its events are untyped
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    stream, times = torch.cuda.current_stream(device), list[float]()
    while len(times) < 9 and (len(times) < 3 or sum(times) < 0.02):
        for _ in range(4):
            other_data.sum()
        start.record(stream)
        call()
        end.record(stream)
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)


def _judge(contest: Contest, known: dict[str, Outcome]) -> Result:
    outcomes = {choice: known.get(str(choice)) for choice in contest.choices}
    times = {choice: each for choice, each in outcomes.items() if isinstance(each, float)}
    default = winner = contest.choices[0]
    if default in times:
        times[default] *= _MARGIN
        winner = min(times, key=times.__getitem__)
    return Result(contest.shape, default, winner, outcomes)


def _log(results: list[Result], path: Path) -> None:
    races: dict[tuple[str, Choice], Counter[str]] = {}
    for result in results:
        untimed = isinstance(result.outcomes[result.default], str)
        logger.log(logging.WARNING if untimed else logging.DEBUG, "%s", result)
        for choice, outcome in result.outcomes.items():
            if isinstance(choice, Rival) and choice != result.default and outcome is not None:
                verdict = "wins and is used" if choice == result.winner else "loses"
                verdicts = races.setdefault((result.shape.op, choice), Counter())
                verdicts[outcome if isinstance(outcome, str) else verdict] += 1
    for (op, rival), verdicts in races.items():
        told = "; ".join(f"{verdict} ({count})" for verdict, count in verdicts.items())
        logger.info("%s against our %s kernel, with the count of shapes: %s", rival, op, told)
    changed = sum(result.winner != result.default for result in results)
    logger.info("Timing chose other kernels for %d of %d shapes: %s", changed, len(results), path)
    if untried := sum(each is None for result in results for each in result.outcomes.values()):
        logger.warning(
            "%d choices of kernels are untried. The next start goes on with them. To try them all "
            "at once, raise --gpu-tuning-seconds.",
            untried,
        )
