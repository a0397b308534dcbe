"""Chooses the kernel set at run time."""

import logging

import torch

from engine.errors import StartupError
from engine.kernels.cuda import use_device
from engine.kernels.interface import Kernels
from engine.kernels.library import VNNI_OF_SET, Library, cpu_has, is_built, is_permitted
from engine.kernels.native import NativeKernels
from engine.kernels.reference import TorchKernels

logger = logging.getLogger(__name__)

REBUILD = "Install a C++ compiler, then reinstall kvrelay."
NOT_PERMITTED = "The operating system does not allow AMX, which needs Linux 5.16 or later."


def available_kernels() -> list[str]:
    """The sets that this machine runs, best first. The last is always "torch"."""
    return [*(name for name in _supported() if is_built(name) and is_permitted(name)), "torch"]


def resolve_kernels(name: str) -> str:
    """The set that a name or "auto" stands for here."""
    available = available_kernels()
    if name == "auto":
        name = available[0]
        if name == "torch":
            logger.warning(
                "The native kernels were not built. Falling back to torch, which is slow and "
                "whose tokens may depend on the batch. %s",
                REBUILD,
            )
        elif not is_permitted(best := _supported()[0]):
            logger.warning("%s Using the slower %s kernels.", NOT_PERMITTED, name)
        elif name != best:
            logger.warning("The faster %s kernels were not built; using %s.", best, name)
    if name in available or name == "triton":
        return name
    if name not in VNNI_OF_SET:
        cause = f"There are no kernels named {name!r}."
    elif name in _supported() and not is_permitted(name):
        cause = NOT_PERMITTED
    elif name in _supported() or not is_built("portable"):
        cause = f"The {name} kernels were not built. {REBUILD}"
    else:
        cause = f"This processor cannot run the {name} kernels."
    raise StartupError(f"{cause} --kernels can be: auto, {', '.join(available)}.")


def select_kernels(
    name: str, threads: int, device: str | torch.device = "cpu", batch_invariant: bool = False
) -> Kernels:
    """The named set, or the best one for "auto", computing on `threads` threads or on a GPU.

    Only the triton set needs to be asked to be `batch_invariant`. The native ones always are.
    """
    if name == "triton" or torch.device(device).type != "cpu":
        if name not in ("auto", "triton"):
            raise StartupError(f"The {name} kernels run only on the CPU, not on {device}.")
        torch.set_num_threads(threads)
        device = use_device(device)
        from engine.kernels.cuda.ops import TritonKernels  # Triton is an extra

        if device.type == "cpu":
            logger.warning(
                "The triton kernels run in Triton's interpreter, which is only for tests."
            )
        return TritonKernels(device, batch_invariant)
    name = resolve_kernels(name)
    if name == "torch":
        torch.set_num_threads(threads)
        return TorchKernels()
    torch.set_num_threads(1)  # torch's idle threads would spin on the cores that ours need
    return NativeKernels(Library(name, threads))


def _supported() -> list[str]:
    return list(filter(cpu_has, VNNI_OF_SET)) if is_built("portable") else []
