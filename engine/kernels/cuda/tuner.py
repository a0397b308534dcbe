"""Chooses each shape's tiles, or a rival's kernel, by timing them at start-up."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.tiles import Choice, Rival, Shape
from engine.kernels.cuda.timings import Outcome, Timings, default_path
from engine.kernels.cuda.trial_process import Ended, TrialProcess
from engine.kernels.cuda.trials import Contest, contests

logger = logging.getLogger(__name__)

_MARGIN = 0.98
"""A choice must take less than this share of the default's time, or its lead may be noise."""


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
        try:
            _run_trials(kernels, entered, timings, deadline)
        except (Ended, OSError) as error:
            logger.warning("No more kernels are timed, as their process did not start: %s", error)
    results = [_judge(each, timings.of(each.shape)) for each in entered]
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


def _run_trials(
    kernels: TritonKernels, entered: list[Contest], timings: Timings, deadline: float
) -> None:
    process = None
    try:
        for contest, choice in _in_rounds(entered):
            known = timings.of(contest.shape)
            is_wanted = choice == contest.choices[0] or _has_baseline(contest, known)
            if str(choice) in known or not is_wanted or time.monotonic() >= deadline:
                continue
            process = process or TrialProcess(kernels)
            try:
                outcome = process.run(contest, choice)
            except Ended as fate:
                logger.warning("%s is ruled out: its trial for %s %s.", choice, contest.shape, fate)
                process, outcome = None, f"its trial {fate}"
                # It would most likely end the op's other trials too, and each costs a new process.
                for other in entered:
                    if other.shape.op == contest.shape.op and choice in other.choices[1:]:
                        timings.of(other.shape).setdefault(str(choice), outcome)
            if outcome is None:  # Another start may have more room.
                logger.warning("Too little memory to try %s for %s.", choice, contest.shape)
            else:
                known[str(choice)] = outcome
                timings.save()
    finally:
        if process:
            process.close()


def _has_baseline(contest: Contest, known: dict[str, Outcome]) -> bool:
    """Whether the default has been timed, without which no other choice can win."""
    return isinstance(known.get(str(contest.choices[0])), float)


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
    untried = 0
    for result in results:
        untimed = isinstance(result.outcomes[result.default], str)
        logger.log(logging.WARNING if untimed else logging.DEBUG, "%s", result)
        untried += 0 if untimed else list(result.outcomes.values()).count(None)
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
    if untried:
        logger.warning(
            "%d choices of kernels are untried. The next start goes on with them. To try them all "
            "at once, raise --gpu-tuning-seconds.",
            untried,
        )
