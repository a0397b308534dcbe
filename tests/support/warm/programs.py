"""Tells which commands a forked process can run, and does for it what exec and Python would."""

import asyncio
import atexit
import ctypes
import gc
import logging
import os
import runpy
import signal
import sys
import threading
import traceback
from pathlib import Path

from tests.support.startup import sitecustomize

LONGEST_COMMAND = 4096
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_READ_ON_IMPORT = ("PYTHON", "LD_", "OMP_", "OPENBLAS_", "TORCH_", "PYDANTIC_", "TMPDIR")
"""How the names of the variables begin that a forked process would be too late to heed."""

prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def matches(programs, args, how, imported_under):
    """Whether this call of Popen runs one of the programs, in an environment that allows a fork."""
    words = list(args) if isinstance(args, list | tuple) else []
    starts = ([sys.executable, "-P", "-m", *program] for program in programs)
    if not any(words[: len(start)] == start for start in starts):
        return False
    wanted = how.get("env") or os.environ
    changed = {name for name, _ in set(wanted.items()) ^ set(imported_under.items())}
    too_late = _READ_ON_IMPORT + (("HF_",) if "huggingface_hub" in sys.modules else ())
    return not any(name.startswith(too_late) for name in changed)


def become(command, environment, descriptors, announce=lambda: None):
    """Runs `python -P -m MODULE ...` in this process, and never returns."""
    status = 1
    try:
        gc.freeze()
        gc.enable()
        _show_as(command)
        os.environ.clear()
        os.environ.update(environment)
        _reset_signals()
        announce()
        _keep_only(descriptors)
        _reset_python()
        status = _run(*command[3:])
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(status)


def _show_as(command):
    """Overwrites the arguments that /proc shows."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    shown = b"\0".join(map(os.fsencode, command))
    assert len(shown) < end - start, "the command is longer than LONGEST_COMMAND"
    ctypes.memmove(start, shown.ljust(end - start, b"\0"), end - start)


def _reset_signals():
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)


def _keep_only(descriptors):
    """The others are not closed but lead nowhere, since the parent's objects may yet close them."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {nowhere, *descriptors}:
        os.dup2(nowhere, number, inheritable=False)


def _reset_python():
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    atexit._clear()
    asyncio._set_running_loop(None)
    logging.root.handlers.clear()
    sitecustomize.write_stacks_on_signal(os.environ[sitecustomize.VARIABLE])


def _run(module, *arguments):
    sys.argv = [module, *arguments]
    sys.modules.pop(module, None)  # or runpy would warn that it has been imported
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    return 0
