"""Makes `subprocess.Popen` fork kvrelay's programs from a process that has done their imports.

Importing takes a node seconds, and the tests start hundreds of processes. A warm start still gives
a real child, with its own arguments, environment, descriptors, cores, session and signals. But all
warm processes share one hash seed and one address layout, and have torch in their memory.
"""

import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support.warm import messenger
from tests.support.warm.programs import LONGEST_COMMAND, PR_SET_CHILD_SUBREAPER, matches, prctl

PROGRAMS = (
    ["kvrelay"],
    ["planner.timed_node"],
    ["benchmarks.workers.limits"],
    ["benchmarks.workers.raw_nixl"],
)
"""The words after `python -P -m`. Any other command starts cold, and so do its children."""

_cold_start = subprocess.Popen.__init__


class WarmParent:
    """The tests' end of parent.py, which starts when it is first needed."""

    def __init__(self):
        self._owner = os.getpid()
        self._environment = dict(os.environ)
        self._lock = threading.Lock()
        self._process = None

    def start(self):
        """It does not wait for the imports."""
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        room = " " * LONGEST_COMMAND  # A process can only overwrite its arguments, not add to them.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.warm.parent", room],
                cwd=Path(__file__).parents[3],
                env=self._environment,
                stdin=theirs,
            )

    def install(self):
        def start(process, args, *more, **how):
            # A forked copy of pytest is no ancestor of the warm parent, and so cannot adopt.
            if os.getpid() == self._owner and matches(PROGRAMS, args, how, self._environment):
                with self._lock:
                    self._wait_ready()
                    self._fork(process, args, *more, **how)
            else:
                _cold_start(process, args, *more, **how)

        subprocess.Popen.__init__ = start

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._control.close()

    def _wait_ready(self):
        if not self._process:
            self.start()
        greeting = self._control.recv(1, socket.MSG_PEEK)
        assert greeting, "the warm parent could not import kvrelay; --cold-starts shows why"

    def _fork(self, process, args, *more, pass_fds=(), **how):
        """Popen really starts the messenger, and is then given the pid of its replacement."""
        control, (answer, their_answer) = self._control.fileno(), socket.socketpair()
        descriptors = (control, their_answer.fileno(), *pass_fds)
        command = [sys.executable, "-I", "-S", messenger.__file__, ",".join(map(str, descriptors))]
        with answer, _adopting_orphans():
            with their_answer:
                _cold_start(process, [*command, *args], *more, pass_fds=descriptors, **how)
            pid = answer.recv(16)
        assert process.wait() == 0 and pid, f"the warm parent could not start {args}"
        process.args, process.pid, process.returncode = args, int(pid), None


@contextmanager
def cold_starts():
    """Programs that start inside, and all their children, do their own imports as users' do."""
    usual, subprocess.Popen.__init__ = subprocess.Popen.__init__, _cold_start
    try:
        yield
    finally:
        subprocess.Popen.__init__ = usual


@contextmanager
def _adopting_orphans():
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0)
