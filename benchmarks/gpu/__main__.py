"""Measures the engine on one GPU, then runs the GPU tests. It needs no network and no weights."""

import argparse
import gc
import os
import sys
import time
from importlib.util import find_spec

from benchmarks.gpu import stand_ins
from benchmarks.gpu.suite import gpu_test_files, run_tests
from engine.errors import StartupError

_SECONDS = 570


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="at a tiny size, on the CPU")
    parser.add_argument("--only", choices=["benchmark", "tests"])
    options = parser.parse_args()
    deadline = time.monotonic() + _SECONDS
    if lacking := [name for name in ("torch", "triton", "numpy") if find_spec(name) is None]:
        raise StartupError(f"{sys.executable} lacks {', '.join(lacking)}. Set PYTHON.")
    if missing := stand_ins.install():
        print(f"Standing in for {', '.join(missing)}.")

    from engine.kernels.cuda import use_device

    device = str(use_device("cpu" if options.dry_run else "cuda"))
    skipped, failed = [], False
    if options.only == "tests":
        skipped.append("the benchmark, as asked")
    else:
        skipped += _benchmark(device, options.dry_run)
    if options.only == "benchmark":
        skipped.append("the tests, as asked")
    else:
        # A worker would lack the stand-ins.
        workers = 1 if missing else min(8, len(os.sched_getaffinity(0)) // 2)
        outcomes, skips = run_tests(gpu_test_files(), deadline - time.monotonic(), workers)
        print(f"Tests: {outcomes['passed']} passed, {outcomes['failed']} failed.")
        skipped += [reason + f" ({count} times)" * (count > 1) for reason, count in skips.items()]
        failed = outcomes["failed"] > 0
    print(*(f"Skipped {what}." for what in skipped or ["nothing"]), sep="\n")
    return int(failed)


def _benchmark(device: str, dry: bool) -> list[str]:
    """Print the table, and return what it lacks."""
    import torch
    import triton

    from benchmarks.gpu import measure

    load = measure.DRY if dry else measure.FULL
    timer = measure.Timer(torch.device(device), load.repeats)
    bandwidth, peak = measure.device_limits(timer, load.probe)
    rates = []
    for invariant in (False, True):
        engine = measure.Engine(load, timer, invariant)
        prefill = load.long_prompt / engine.prefill_seconds()
        rates.append((engine.decode_rate(1), prefill, engine.decode_rate(load.streams)))
        limits = [bandwidth / engine.decode_bytes, peak / engine.prefill_operations]
        taken, room = (size >> 20 for size in engine.step_memory())
        print(f"Steps and graphs took {taken:,} MiB of the {room:,} that profiling set aside.")
        del engine
        gc.collect()  # its weights must go before the next ones come
    limits[1] *= load.long_prompt
    skipped = []
    if find_spec("transformers") is None:
        skipped.append("the comparison with transformers, which is not installed")
    limits.append(0.0 if skipped else measure.transformers_decode_rate(load, timer))
    gc.collect()
    torch.cuda.empty_cache()  # for the tests, which run in another process

    name = "A dry run, whose figures mean nothing" if dry else torch.cuda.get_device_name(device)
    print(f"\n{name}; torch {torch.__version__}, Triton {triton.__version__}")
    print(f"Measured limits: {bandwidth / 1e9:.0f} GB/s, {peak / 1e12:.0f} TFLOP/s in bf16\n")
    print("| | tokens/s | result | target on an H100 | tokens/s, batch-invariant |")
    print("| --- " * 5 + "|")
    rows = [
        ("decode, 1 stream", "{:.0%} of the memory-bandwidth limit", 0.75),
        (f"prefill, {load.long_prompt:,} tokens", "{:.0%} of the matmul peak", 0.6),
        (f"decode, {load.streams} streams", "{:.1f} times transformers", 4.0),
    ]
    for (row, form, target), rate, slower, limit in zip(rows, *rates, limits, strict=True):
        result = form.format(rate / limit) if limit else "skipped"
        verdict = "" if dry or not limit else ": met" if rate / limit >= target else ": missed"
        print(
            f"| {row} | {rate:,.0f} | {result} | {form.format(target)}{verdict} | {slower:,.0f} |"
        )
    print(flush=True)
    return skipped


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartupError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(2)
