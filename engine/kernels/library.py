"""Finds and loads the compiled kernel sets. ctypes releases the GIL around every call."""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec

from engine.errors import StartupError

# The kernel sets, best first, each with the processor feature that speeds up its int8 matmul.
VNNI_OF_SET = {
    "amx": "avx512_vnni",
    "avx512_bf16": "avx512_vnni",
    "avx512": "avx512_vnni",
    "avx2": "avx_vnni",
    "portable": "",
}


def is_built(name: str) -> bool:
    return find_spec(f"engine.kernels._{name}") is not None


def cpu_has(feature: str) -> bool:
    """Whether the processor has a set's instructions, or a kind of VNNI."""
    return feature == "portable" or bool(_load("portable").kernels_cpu_has(feature.encode()))


def is_permitted(name: str) -> bool:
    """Whether the operating system lets this process use a set's registers."""
    return name != "amx" or bool(_load("portable").kernels_request_amx())


class Library:
    """One kernel set and its threads. `vnni=False` leaves VNNI unused, for the same results."""

    def __init__(self, name: str, threads: int, *, vnni: bool = True) -> None:
        if threads < 1:
            raise ValueError(f"the kernels need at least one thread, not {threads}")
        self.name = name
        self._functions = _load(name)
        self.lanes: int = self._functions.kernels_lanes()
        self.compresses = hasattr(self._functions, "kernels_compress")
        """Whether the set holds bf16 weights in twelve bits."""
        self._context = self._functions.kernels_open(threads, vnni and cpu_has(VNNI_OF_SET[name]))
        if not self._context:
            raise StartupError(f"Could not start {threads} compute threads. Lower --threads.")
        # Do not close it when Python exits, since another thread may still be inside a step.
        weakref.finalize(self, self._functions.kernels_close, self._context).atexit = False

    def run(self, program: bytes, tokens: int, batch: bytes | None) -> None:
        error = self._functions.kernels_run(self._context, program, len(program), tokens, batch)
        if error == b"std::bad_alloc":
            raise MemoryError("the kernels ran out of memory")
        if error is not None:
            raise ValueError(error.decode())

    def most_compressed(self, inputs: int) -> int:
        """The most bytes that a panel of bf16 weights can take."""
        return int(self._functions.kernels_most_compressed(inputs))

    def compress(
        self, data: int, starts: int, panels: int, count: int, size: int, inputs: int
    ) -> None:
        """The first three are addresses. csrc/library.cpp says what they hold."""
        self._functions.kernels_compress(data, starts, panels, count, size, inputs)

    def spin(self, rounds: int, int8: bool) -> int:
        """Do only arithmetic, and return the number of operations."""
        return int(self._functions.kernels_spin(self._context, rounds, int8))

    def read(self, address: int, size: int, streams: int, ahead: int) -> int:
        """Only read memory, and return the number of bytes."""
        return int(self._functions.kernels_read(self._context, address, size, streams, ahead))


@cache
def _load(name: str) -> ctypes.CDLL:
    spec = find_spec(f"engine.kernels._{name}")
    assert spec is not None
    try:
        functions = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise StartupError(f"The {name} kernels do not load: {error}. Reinstall.") from error
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "lanes": (c_int64, []),
        "cpu_has": (c_bool, [c_char_p]),
        "request_amx": (c_bool, []),
        "open": (c_void_p, [c_int64, c_bool]),
        "close": (None, [c_void_p]),
        "run": (c_char_p, [c_void_p, c_char_p, c_int64, c_int64, c_char_p]),
        "spin": (c_int64, [c_void_p, c_int64, c_bool]),
        "read": (c_int64, [c_void_p, c_void_p, c_int64, c_int64, c_int64]),
    }
    if hasattr(functions, "kernels_compress"):
        signatures["most_compressed"] = c_int64, [c_int64]
        signatures["compress"] = None, [*[c_void_p] * 3, *[c_int64] * 3]
    for suffix, (result, arguments) in signatures.items():
        function = getattr(functions, f"kernels_{suffix}")
        function.restype, function.argtypes = result, arguments
    return functions
