"""Chooses the kernel set at run time."""

import logging

import torch

from engine.errors import StartupError
from engine.kernels.interface import Kernels
from engine.kernels.reference import TorchKernels

logger = logging.getLogger(__name__)


def available_kernels() -> list[str]:
    """The sets that this machine runs, best first. The last is always "torch"."""
    return ["torch"]


def select_kernels(name: str, threads: int) -> Kernels:
    """The named set, or the best one for "auto", computing on `threads` threads."""
    available = available_kernels()
    if name == "auto":
        name = available[0]
        if name == "torch":
            logger.warning("The native kernels were not built; computing with torch, slowly.")
    if name not in available:
        raise StartupError(
            f"The {name} kernels cannot run here. Choose --kernels from: {', '.join(available)}."
        )
    torch.set_num_threads(threads)
    return TorchKernels()
