"""Runs in place of a program, and passes what it has inherited to the warm parent.

Its arguments are CONTROL,ANSWER[,DESCRIPTOR...] and then the program's command.
"""

import ctypes
import marshal
import os
import socket
import sys

PR_GET_PDEATHSIG = 2

if __name__ == "__main__":
    control, answer, *passed = map(int, sys.argv[1].split(","))
    ctypes.CDLL(None).prctl(PR_GET_PDEATHSIG, ctypes.byref(death_signal := ctypes.c_int()))
    inherited = {
        "command": sys.argv[2:],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "cores": os.sched_getaffinity(0),
        "new_session": os.getsid(0) == os.getpid(),
        "death_signal": death_signal.value,
        "numbers": (numbers := [0, 1, 2, *passed]),
    }
    socket.send_fds(socket.socket(fileno=control), [marshal.dumps(inherited)], [answer, *numbers])
