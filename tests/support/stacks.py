"""Shows where every process of a test is, when the test hangs."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.startup import sitecustomize

STARTUP = str(Path(sitecustomize.__file__).parent)
ANSWER_SECONDS = 2


def collect_stacks_in(file):
    """From now on, this process and each Python process below it can be asked for its stacks."""
    os.environ[sitecustomize.VARIABLE] = file
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys([STARTUP, *folders])))
    sitecustomize.write_stacks_on_signal(file)


def all_stacks():
    """The threads and asyncio tasks of this process and of all its descendants."""
    own, parts = psutil.Process(), []
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error, OSError):  # it may end meanwhile
            command = " ".join(process.cmdline()).strip()[:200]
            parts.append(f"--- stacks of process {process.pid}, {process.status()}: {command}\n")
            parts.append(_stacks_of(process))
    return "".join(parts)


def note_stacks_if_timed_out(error):
    """Adds the stacks to a time-out's message, once. Call it before the processes are ended."""
    # The time-outs of asyncio, httpx, openai and subprocess have no base class in common.
    if "Timeout" in type(error).__name__ and not hasattr(error, "__notes__"):
        error.add_note(all_stacks())


def _stacks_of(process):
    path = os.path.realpath(os.environ.get(sitecustomize.VARIABLE, ""))
    # The signal would kill a process that has not set up its handler, and so lacks the file.
    can_answer = any(each.path == path for each in process.open_files())
    if not can_answer or process.status() == psutil.STATUS_STOPPED:
        waits = (task.read_text() for task in Path(f"/proc/{process.pid}/task").glob("*/wchan"))
        return f"No Python stacks. In the kernel, its threads are at: {', '.join(waits)}\n"
    with open(path, errors="replace") as file:
        file.seek(0, os.SEEK_END)
        process.send_signal(signal.SIGUSR2)
        text, deadline = "", time.monotonic() + ANSWER_SECONDS
        while not text.endswith(sitecustomize.END):
            if time.monotonic() > deadline:
                return f"{text}No tasks: its main thread ran no Python for {ANSWER_SECONDS} s.\n"
            time.sleep(0.02)
            text += file.read()
    return text.removesuffix(sitecustomize.END)
