"""Layers with a recurrent state, in torch."""

from engine.kernels.interface import Kernels


class TorchRecurrence(Kernels):
    pass
