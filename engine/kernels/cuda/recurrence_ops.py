"""Layers with a recurrent state, on a GPU."""

from engine.kernels.cuda.backend import TritonBackend


class TritonRecurrence(TritonBackend):
    pass
