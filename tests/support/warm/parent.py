"""The process that imports kvrelay once, and forks a program for each message on its input."""

import fcntl
import gc
import importlib
import marshal
import os
import socket
import subprocess
import time

from tests.support.warm.programs import PR_SET_PDEATHSIG, become, matches, prctl

MODULES = ("kvrelay.cli", "kvrelay.launcher", "proxy.main")
MODULES += ("decode_node.service", "prefill_node.service")
"""NIXL is not among them, because UCX reads the environment as it is loaded."""

CHILDREN = (["kvrelay.service"], ["node.rank_main"], ["sandbox.forkserver", "api.preparation"])
"""A warm process forks these from itself. It starts them before it has threads that compute."""


def main():
    gc.disable()
    for module in MODULES:
        importlib.import_module(module)
    gc.freeze()
    fork_children_too()
    control = socket.socket(fileno=os.dup(0))
    control.send(b"!")
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 2**20, 64)
        if not message:
            os._exit(0)
        if (middle := os.fork()) == 0:
            orphan()
            take_over(*descriptors, **marshal.loads(message))
        os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def orphan():
    """Returns in a new process, once pytest has adopted it."""
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)


def take_over(
    answer, *descriptors, numbers, command, environment, folder, cores, new_session, death_signal
):
    """Takes on what the messenger had inherited, and runs its program."""
    # Move them out of the way first, since one may have the number that another needs.
    answer, *descriptors = (
        fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1)
        for each in (answer, *descriptors)
    )
    for descriptor, number in zip(descriptors, numbers, strict=True):
        os.dup2(descriptor, number)
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    if new_session:
        os.setsid()
    prctl(PR_SET_PDEATHSIG, death_signal)
    become(command, environment, numbers, lambda: os.write(answer, b"%d" % os.getpid()))


def fork_children_too():
    """Popen calls `preexec_fn` in its forked child. Ours never returns, so no exec follows."""
    cold_start, imported_under = subprocess.Popen.__init__, dict(os.environ)

    def start(process, args, *more, **how):
        if matches(CHILDREN, args, how, imported_under):
            prepare = how.get("preexec_fn") or (lambda: None)
            environment = dict(how.get("env") or os.environ)

            def instead_of_exec():
                prepare()
                become(args, environment, [0, 1, 2, *how.get("pass_fds", ())])

            how["preexec_fn"] = instead_of_exec
        cold_start(process, args, *more, **how)

    subprocess.Popen.__init__ = start


if __name__ == "__main__":
    main()
