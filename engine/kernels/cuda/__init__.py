"""The Triton kernels: for NVIDIA GPUs and, to test them without one, Triton's interpreter."""

import os
import sys
from importlib.util import find_spec

import torch

from engine.errors import StartupError


def use_device(name: str | torch.device) -> torch.device:
    """Check that the kernels can run there. It must come before any import of Triton.

    Triton chooses between compiler and interpreter as it is imported, for the whole process.
    """
    if find_spec("triton") is None:
        raise StartupError("The triton kernels need Triton: pip install 'kvrelay[cuda]'")
    device = torch.device(name)
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    from engine.kernels.cuda.launch import INTERPRETED

    if device.type == "cpu":
        if not INTERPRETED:
            raise StartupError("To run the triton kernels on the CPU, set TRITON_INTERPRET=1.")
        return device
    if device.type != "cuda" or not torch.cuda.is_available():
        raise StartupError(f"torch {torch.__version__} finds no NVIDIA GPU for {device}.")
    if INTERPRETED:
        raise StartupError("TRITON_INTERPRET is set, which keeps the kernels off the GPU.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(f"There is no {device}: torch finds {count} GPUs.")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError(
            f"The {torch.cuda.get_device_name(index)} has no bf16 tensor cores. "
            "The triton kernels need compute capability 8.0 (Ampere) or later."
        )
    return torch.device("cuda", index)
