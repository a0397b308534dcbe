"""Runs seeds of the deterministic simulation, or replays one. See docs/testing.md."""

import argparse
import gc
import logging
import multiprocessing
import signal
import sys
import time
import zlib
from collections import Counter
from contextlib import suppress
from unittest.mock import MagicMock

# The nodes' modules import torch, which takes seconds, and a simulated node never calls it.
for name in ("torch", "torch.distributed", "torch.nn", "torch.nn.functional"):
    sys.modules[name] = MagicMock()

from tests.simulation.loop import Violation  # noqa: E402
from tests.simulation.simulator import Simulator  # noqa: E402

PIECE = 100
PROGRESS_SECONDS = 10
SPIN_SECONDS = 20
"""Of CPU, for a seed that needs a thousandth of that."""
STOP = multiprocessing.RawValue("b", False)
"""Shared with the workers, whose results nobody wants once it is set."""


def spins(*_):
    raise Violation(f"it has computed for {SPIN_SECONDS} s")


def run_seed(simulator, seed, verbose=False):
    signal.signal(signal.SIGVTALRM, spins)
    signal.setitimer(signal.ITIMER_VIRTUAL, SPIN_SECONDS, SPIN_SECONDS)
    try:
        return simulator.run(seed, verbose)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def run_piece(seeds):
    if STOP.value:
        return None
    failures, digests, started = [], [], time.process_time()
    with Simulator() as simulator:
        for seed in seeds:
            if STOP.value:
                return None
            if failure := run_seed(simulator, seed):
                failures.append((seed, failure))
            digests.append(simulator.world.digest)
            gc.collect(1)
        counts = simulator.totals.report()
    gc.collect()
    return failures, digests, counts, time.process_time() - started


def replay(seed):
    logging.getLogger().setLevel(logging.INFO)
    with Simulator() as simulator:
        failure = run_seed(simulator, seed, verbose=True)
    print(f"seed {seed}: {failure or 'passed'}, digest {simulator.world.digest:08x}")
    return 1 if failure else 0


class Summary:
    """Of the seeds that have ended, which are always a range from the first."""

    def __init__(self, first, count):
        self.first, self.count = first, count
        self.done = self.failed = self.digest = self.cpu_seconds = 0
        self.counts = Counter()
        self.started = self.shown = time.monotonic()

    def add(self, failures, digests, counts, cpu_seconds):
        for seed, failure in failures:
            print(f"FAILED, replay with `scripts/simulate --replay {seed}`: {failure}", flush=True)
        for each in digests:
            self.digest = zlib.crc32(each.to_bytes(4), self.digest)
        self.done += len(digests)
        self.failed += len(failures)
        self.counts += counts
        self.cpu_seconds += cpu_seconds
        if (now := time.monotonic()) - self.shown >= PROGRESS_SECONDS:
            left = (now - self.started) * (self.count / self.done - 1)
            progress = f"{self.done:,} of {self.count:,} seeds, {self.failed} failed"
            print(f"{progress}, {left:.0f} s left", file=sys.stderr, flush=True)
            self.shown = now

    def __str__(self):
        lines = [f"{total:12,} {name}" for name, total in sorted(self.counts.items())]
        if self.done < self.count:
            lines.append(f"interrupted after {self.done:,} of {self.count:,} seeds")
        if self.done:
            seconds, each = time.monotonic() - self.started, 1000 * self.cpu_seconds / self.done
            lines.append(f"{seconds:.0f} s, and {each:.1f} ms of CPU a seed")
            seeds = f"seeds {self.first} to {self.first + self.done - 1}"
            lines.append(f"{seeds}: {self.failed} failed, digest {self.digest:08x}")
        return "\n".join(lines)


def run(first, count, processes):
    last, summary, signals = first + count, Summary(first, count), []
    pieces = [range(start, min(start + PIECE, last)) for start in range(first, last, PIECE)]
    # Only noted, by the workers too: no piece is half counted, and none dies with a queue's lock.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    gc.disable()
    gc.freeze()
    pool = multiprocessing.get_context("fork").Pool(processes)
    try:
        results = pool.imap(run_piece, pieces)
        while summary.done < count and not signals:
            with suppress(multiprocessing.TimeoutError):
                summary.add(*results.next(timeout=0.2))
    finally:
        print(summary, flush=True)
        STOP.value = True
        pool.close()
        pool.join()
    if summary.failed:
        return 1
    return 0 if summary.done == count else 128 + signals[0]


def at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description=__doc__)
    parser.add_argument("--first", type=at_least(0), default=0, help="the first seed (0)")
    parser.add_argument("--count", type=at_least(1), default=100_000, help="seeds (100,000)")
    parser.add_argument("--processes", type=at_least(1), help="default: one for each core")
    parser.add_argument("--replay", type=at_least(0), metavar="SEED", help="tell one seed's story")
    options = parser.parse_args()
    if options.replay is not None:
        return replay(options.replay)
    return run(options.first, options.count, options.processes)


if __name__ == "__main__":
    sys.exit(main())
