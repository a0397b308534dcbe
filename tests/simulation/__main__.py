"""Runs seeds of the deterministic simulation, or replays one. See docs/testing.md."""

import argparse
import gc
import logging
import multiprocessing
import sys
import time
import zlib
from collections import Counter
from unittest.mock import MagicMock

# The nodes' modules import torch, which takes seconds, and a simulated node never calls it.
for name in ("torch", "torch.distributed", "torch.nn", "torch.nn.functional"):
    sys.modules[name] = MagicMock()

from tests.simulation.simulator import Simulator  # noqa: E402

PIECE = 150


def run_piece(seeds):
    failures, digests = [], []
    with Simulator() as simulator:
        for seed in seeds:
            if failure := simulator.run(seed):
                failures.append((seed, failure))
            digests.append(simulator.world.digest)
            if seed % 10 == 0:
                gc.collect()
        return seeds, failures, digests, simulator.totals.report()


def replay(seed):
    logging.getLogger().setLevel(logging.INFO)
    with Simulator() as simulator:
        failure = simulator.run(seed, verbose=True)
    print(f"seed {seed}: {failure or 'passed'}, digest {simulator.world.digest:08x}")
    return bool(failure)


def run(first, count, processes):
    last, started = first + count, time.monotonic()
    pieces = [range(start, min(start + PIECE, last)) for start in range(first, last, PIECE)]
    counts, failed, digest = Counter(), 0, 0
    gc.disable()
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        for seeds, failures, digests, more in pool.imap(run_piece, pieces):
            for seed, failure in failures:
                print(f"FAILED, replay with `scripts/simulate --replay {seed}`: {failure}")
            for each in digests:
                digest = zlib.crc32(each.to_bytes(4), digest)
            counts, failed = counts + more, failed + len(failures)
            seconds = time.monotonic() - started
            progress = f"{seeds.stop - first} of {count} seeds, {failed} failed, {seconds:.0f} s"
            print(progress, file=sys.stderr, flush=True)
    for name, total in sorted(counts.items()):
        print(f"{total:12,} {name}")
    print(f"seeds {first} to {last - 1}: {failed} failed, digest {digest:08x}")
    return bool(failed)


def at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/simulate", description=__doc__)
    parser.add_argument("--first", type=at_least(0), default=0, help="the first seed (0)")
    parser.add_argument("--count", type=at_least(1), default=100_000, help="seeds (100,000)")
    parser.add_argument("--processes", type=at_least(1), help="default: one for each core")
    parser.add_argument("--replay", type=at_least(0), metavar="SEED", help="tell one seed's story")
    options = parser.parse_args()
    if options.replay is not None:
        sys.exit(replay(options.replay))
    sys.exit(run(options.first, options.count, options.processes))
