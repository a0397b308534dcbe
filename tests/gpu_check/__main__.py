"""Times the bare runner on one GPU, runs the GPU tests, and then times real servers.

It needs no weights. Other options go to `kvrelay bench gpu`, which times the servers, or with
`--only tests` to pytest.
"""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec

from engine.errors import StartupError
from tests.gpu_check.libraries import dependencies, is_installed
from tests.gpu_check.runner import gpu_test_files, run_tests

_TEST_SECONDS = 900
_ONLY = {"benchmark": ("runner", "servers")}
_FOR_THE_ENGINE = ("llguidance", "msgspec", "psutil", "pydantic_settings", "safetensors")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="at a tiny size, on the CPU")
    parser.add_argument("--only", choices=["runner", "servers", "benchmark", "tests"])
    options, others = parser.parse_known_args()
    if others and options.only == "runner":
        parser.error(f"the runner takes no {' '.join(others)}")
    if lacking := [name for name in ("torch", "triton", "numpy") if find_spec(name) is None]:
        raise StartupError(f"{sys.executable} lacks {', '.join(lacking)}. Set PYTHON.")
    if lacking := [name for name in _FOR_THE_ENGINE if find_spec(name) is None]:
        raise StartupError(f"The engine needs {', '.join(lacking)}. See --download in docs/gpu.md.")

    from engine.kernels.cuda import use_device

    device = str(use_device("cpu" if options.dry_run else "cuda"))
    every = ("runner", "tests", "servers")
    parts = _ONLY.get(options.only, (options.only,)) if options.only else every
    skipped, failed = [f"the {part}, as asked" for part in every if part not in parts], False
    if "runner" in parts:
        # Triton must be imported after use_device, which turns on its interpreter for a dry run.
        from benchmarks.gpu.table import print_table

        skipped += print_table(device, options.dry_run)
    if "tests" in parts:
        workers = min(8, len(os.sched_getaffinity(0)) // 2)
        words = [*map(str, gpu_test_files()), *(others if options.only else [])]
        outcomes, skips = run_tests(words, _TEST_SECONDS, workers)
        print(f"Tests: {outcomes['passed']} passed, {outcomes['failed']} failed.")
        skipped += [reason + f" ({count} times)" * (count > 1) for reason, count in skips.items()]
        failed = outcomes["failed"] > 0
    if "servers" in parts and (lacking := [n for n in dependencies() if not is_installed(n)]):
        skipped.append(f"the servers, which need {', '.join(lacking)}")
    elif "servers" in parts:
        command = [sys.executable, "-m", "kvrelay", "bench", "gpu", *others]
        failed |= subprocess.run(command + ["--dry-run"] * options.dry_run).returncode != 0
    print(*(f"Skipped {what}." for what in skipped or ["nothing"]), sep="\n")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartupError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(2)
